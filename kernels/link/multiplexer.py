"""The state machine for one epoch's channels: credit, ordering and priority. Frames in, frames out."""

import struct
from collections import OrderedDict, deque

from .byte_queue import ByteQueue
from .frames import MAX_BULK_PAYLOAD, MAX_PAYLOAD, Frame, FrameKind, ProtocolError

WINDOW, BULK_WINDOW = 256 * 1024, 2 << 20
MAX_CHANNELS = 1024
OPENING = (FrameKind.OPEN, FrameKind.OPEN_BULK)
_CREDIT = struct.Struct(">I")


class _ChannelState:
    """One channel's send buffer, credit and half-close flags."""

    def __init__(self, *, is_bulk: bool) -> None:
        self.window, self.max_payload = (BULK_WINDOW, MAX_BULK_PAYLOAD) if is_bulk else (WINDOW, MAX_PAYLOAD)
        self.send_buffer = ByteQueue()
        self.send_credit = self.receive_credit = self.window
        self.consumed = 0
        self.ending = self.sent_end = self.received_end = self.closing = False


class Multiplexer:
    """One side's channels in an epoch. The host opens odd ones and the sandbox even, in rising order."""

    def __init__(self, epoch: int, *, is_host: bool) -> None:
        self.epoch = epoch
        self._next_own = 1 if is_host else 2
        self._next_peer = 2 if is_host else 1
        self._channels: dict[int, _ChannelState] = {}
        self._control: deque[Frame] = deque()
        self._send_order: OrderedDict[int, None] = OrderedDict()
        self._quiescing = False
        self._has_quiesced = False
        self.peer_has_quiesced = False

    def open(self, purpose: bytes, *, is_bulk: bool = False) -> int:
        """Open a channel and return its number. A bulk channel has more credit, and larger frames."""
        number, self._next_own = self._next_own, self._next_own + 2
        self._channels[number] = _ChannelState(is_bulk=is_bulk)
        kind = FrameKind.OPEN_BULK if is_bulk else FrameKind.OPEN
        self._control.append(Frame(kind, self.epoch, number, purpose))
        # A new channel goes first, so that a short call overtakes bulk transfers.
        self._send_order[number] = None
        self._send_order.move_to_end(number, last=False)
        return number

    def send(self, number: int, data: bytes) -> None:
        self._channels[number].send_buffer.put(data)
        self._send_order.setdefault(number)

    def end(self, number: int) -> None:
        """Half-close a channel: queue an END after all that was sent."""
        if channel := self._channels.get(number):
            channel.ending = True
            self._send_order.setdefault(number)

    def close(self, number: int) -> None:
        """Close a channel. What was sent is still delivered if `end` came first, and abandoned if not."""
        channel = self._channels.get(number)
        if channel is None:
            return
        if channel.ending and not channel.sent_end:
            channel.closing = True
            return
        del self._channels[number]
        if not (channel.sent_end and channel.received_end):
            self._control.append(Frame(FrameKind.RESET, self.epoch, number))

    def consume(self, number: int, count: int) -> None:
        """Acknowledge bytes that were read, which lets the peer send as many more."""
        if (channel := self._channels.get(number)) is None:
            return
        channel.consumed += count
        if channel.consumed >= channel.window // 4 and not channel.received_end:
            self._control.append(Frame(FrameKind.CREDIT, self.epoch, number, _CREDIT.pack(channel.consumed)))
            channel.receive_credit += channel.consumed
            channel.consumed = 0

    def backlog(self, number: int) -> int:
        """Return how many bytes a channel has queued and not yet sent."""
        return self._channels[number].send_buffer.size

    def quiesce(self) -> None:
        """Make the next frame this end's last of the epoch. The peer answers with its own last."""
        self._quiescing = True

    def next_frame(self) -> Frame | None:
        """Return the next frame to send, or None.

        Control frames go first; then the channels that have data and credit, a frame each in turn.
        """
        if self._has_quiesced:
            return None
        if self._quiescing:
            self._has_quiesced = True
            return Frame(FrameKind.QUIESCE, self.epoch)
        if self._control:
            return self._control.popleft()
        while self._send_order:
            number, _ = self._send_order.popitem(last=False)
            if (channel := self._channels.get(number)) and (frame := self._next_frame_of(number, channel)):
                return frame
        return None

    def _next_frame_of(self, number: int, channel: _ChannelState) -> Frame | None:
        if size := min(channel.send_buffer.size, channel.send_credit, channel.max_payload):
            payload = channel.send_buffer.take(size)
            channel.send_credit -= size
            self._send_order[number] = None
            return Frame(FrameKind.DATA, self.epoch, number, payload)
        if channel.send_buffer.size or not channel.ending or channel.sent_end:
            return None
        channel.sent_end = True
        if channel.closing:
            self.close(number)
        return Frame(FrameKind.END, self.epoch, number)

    def receive(self, frame: Frame) -> bool:
        """Check a frame and apply it. Return False if its channel was closed while it was in flight."""
        if (
            frame.epoch != self.epoch
            or self.peer_has_quiesced
            or frame.kind in (FrameKind.HELLO, FrameKind.WELCOME)
        ):
            raise ProtocolError(f"a {frame.kind.name} frame outside its epoch")
        if frame.kind is FrameKind.QUIESCE:
            self.peer_has_quiesced = self._quiescing = True
        elif frame.kind in OPENING:
            self._accept(frame.channel, is_bulk=frame.kind is FrameKind.OPEN_BULK)
        elif channel := self._channels.get(frame.channel):
            self._apply(frame, channel)
        else:
            is_own = frame.channel % 2 == self._next_own % 2
            if not 0 < frame.channel < (self._next_own if is_own else self._next_peer):
                raise ProtocolError(f"a {frame.kind.name} frame for channel {frame.channel}, never opened")
            return False
        return True

    def _accept(self, number: int, *, is_bulk: bool) -> None:
        if number != self._next_peer:
            raise ProtocolError(f"channel {number} was opened where {self._next_peer} was due")
        if len(self._channels) >= MAX_CHANNELS:
            raise ProtocolError(f"more than {MAX_CHANNELS} open channels")
        self._next_peer += 2
        self._channels[number] = _ChannelState(is_bulk=is_bulk)

    def _apply(self, frame: Frame, channel: _ChannelState) -> None:
        if frame.kind is FrameKind.RESET:
            del self._channels[frame.channel]
        elif frame.kind is FrameKind.CREDIT:
            if len(frame.payload) != _CREDIT.size:
                raise ProtocolError("a malformed CREDIT frame")
            channel.send_credit += _CREDIT.unpack(frame.payload)[0]
            if channel.send_credit > channel.window:
                raise ProtocolError("credit for more than was sent")
            self._send_order.setdefault(frame.channel)
        elif channel.received_end:
            raise ProtocolError(f"a {frame.kind.name} frame after its channel's end")
        elif frame.kind is FrameKind.END:
            channel.received_end = True
        else:
            channel.receive_credit -= len(frame.payload)
            if channel.receive_credit < 0:
                raise ProtocolError("data beyond the channel's credit")
