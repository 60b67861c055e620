"""The channels of one epoch: credit, ordering and priority. Frames in, frames out."""

import struct
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from .frames import MAX_PAYLOAD, Frame, Kind, ProtocolError

WINDOW = 256 * 1024
MAX_CHANNELS = 1024
_CREDIT = struct.Struct(">I")


@dataclass
class _Channel:
    outbox: bytearray = field(default_factory=bytearray)
    may_send: int = WINDOW
    may_receive: int = WINDOW
    consumed: int = 0
    ending: bool = False
    sent_end: bool = False
    got_end: bool = False
    closing: bool = False


class Multiplexer:
    """The host opens odd channels and the sandbox even ones, each in rising order."""

    def __init__(self, epoch: int, *, is_host: bool) -> None:
        self.epoch = epoch
        self._next_own = 1 if is_host else 2
        self._next_peer = 2 if is_host else 1
        self._channels: dict[int, _Channel] = {}
        self._control: deque[Frame] = deque()
        self._turns: OrderedDict[int, None] = OrderedDict()
        self._quiescing = False
        self._silent = False
        self.peer_is_silent = False

    def open(self, purpose: bytes) -> int:
        number, self._next_own = self._next_own, self._next_own + 2
        self._channels[number] = _Channel()
        self._control.append(Frame(Kind.OPEN, self.epoch, number, purpose))
        # A new channel goes first, so that a short call overtakes bulk transfers.
        self._turns[number] = None
        self._turns.move_to_end(number, last=False)
        return number

    def send(self, number: int, data: bytes) -> None:
        self._channels[number].outbox += data
        self._turns.setdefault(number)

    def end(self, number: int) -> None:
        """Say, after all that was sent, that nothing more will be."""
        if channel := self._channels.get(number):
            channel.ending = True
            self._turns.setdefault(number)

    def close(self, number: int) -> None:
        """Stop listening. What was sent is still delivered if `end` came first, and abandoned if not."""
        channel = self._channels.get(number)
        if channel is None:
            return
        if channel.ending and not channel.sent_end:
            channel.closing = True
            return
        del self._channels[number]
        if not (channel.sent_end and channel.got_end):
            self._control.append(Frame(Kind.RESET, self.epoch, number))

    def consume(self, number: int, count: int) -> None:
        """Acknowledge bytes that were read, which lets the peer send as many more."""
        if (channel := self._channels.get(number)) is None:
            return
        channel.consumed += count
        if channel.consumed >= WINDOW // 4 and not channel.got_end:
            self._control.append(Frame(Kind.CREDIT, self.epoch, number, _CREDIT.pack(channel.consumed)))
            channel.may_receive += channel.consumed
            channel.consumed = 0

    def backlog(self, number: int) -> int:
        return len(self._channels[number].outbox)

    def quiesce(self) -> None:
        """Make the next frame this end's last of the epoch. The peer answers with its own last."""
        self._quiescing = True

    def next_frame(self) -> Frame | None:
        """Control frames first; then the channels that have data and credit, a frame each in turn."""
        if self._silent:
            return None
        if self._quiescing:
            self._silent = True
            return Frame(Kind.QUIESCE, self.epoch)
        if self._control:
            return self._control.popleft()
        while self._turns:
            number, _ = self._turns.popitem(last=False)
            if (channel := self._channels.get(number)) and (frame := self._take_turn(number, channel)):
                return frame
        return None

    def _take_turn(self, number: int, channel: _Channel) -> Frame | None:
        if size := min(len(channel.outbox), channel.may_send, MAX_PAYLOAD):
            payload = bytes(channel.outbox[:size])
            del channel.outbox[:size]
            channel.may_send -= size
            self._turns[number] = None
            return Frame(Kind.DATA, self.epoch, number, payload)
        if channel.outbox or not channel.ending or channel.sent_end:
            return None
        channel.sent_end = True
        if channel.closing:
            self.close(number)
        return Frame(Kind.END, self.epoch, number)

    def receive(self, frame: Frame) -> bool:
        """Check a frame and apply it. False means that its channel was closed while it travelled."""
        if frame.epoch != self.epoch or self.peer_is_silent or frame.kind in (Kind.HELLO, Kind.WELCOME):
            raise ProtocolError(f"a {frame.kind.name} frame outside its epoch")
        if frame.kind is Kind.QUIESCE:
            self.peer_is_silent = self._quiescing = True
        elif frame.kind is Kind.OPEN:
            self._accept(frame.channel)
        elif channel := self._channels.get(frame.channel):
            self._apply(frame, channel)
        else:
            is_own = frame.channel % 2 == self._next_own % 2
            if not 0 < frame.channel < (self._next_own if is_own else self._next_peer):
                raise ProtocolError(f"a {frame.kind.name} frame for channel {frame.channel}, never opened")
            return False
        return True

    def _accept(self, number: int) -> None:
        if number != self._next_peer:
            raise ProtocolError(f"channel {number} was opened where {self._next_peer} was due")
        if len(self._channels) >= MAX_CHANNELS:
            raise ProtocolError(f"more than {MAX_CHANNELS} open channels")
        self._next_peer += 2
        self._channels[number] = _Channel()

    def _apply(self, frame: Frame, channel: _Channel) -> None:
        if frame.kind is Kind.RESET:
            del self._channels[frame.channel]
        elif frame.kind is Kind.CREDIT:
            if len(frame.payload) != _CREDIT.size:
                raise ProtocolError("a malformed CREDIT frame")
            channel.may_send += _CREDIT.unpack(frame.payload)[0]
            if channel.may_send > WINDOW:
                raise ProtocolError("credit for more than was sent")
            self._turns.setdefault(frame.channel)
        elif channel.got_end:
            raise ProtocolError(f"a {frame.kind.name} frame after its channel's end")
        elif frame.kind is Kind.END:
            channel.got_end = True
        else:
            channel.may_receive -= len(frame.payload)
            if channel.may_receive < 0:
                raise ProtocolError("data beyond the channel's credit")
