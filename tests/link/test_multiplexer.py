from collections import defaultdict, deque
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

from interpreter.kernels.link.frames import MAX_PAYLOAD, Frame, FrameKind, ProtocolError
from interpreter.kernels.link.multiplexer import BULK_WINDOW, MAX_CHANNELS, WINDOW, Multiplexer


class TwoEnds(RuleBasedStateMachine):
    """The host writes, the sandbox reads at its own pace, and frames are delayed in both directions."""

    channels = Bundle("channels")

    def __init__(self):
        super().__init__()
        self.host, self.sandbox = Multiplexer(1, is_host=True), Multiplexer(1, is_host=False)
        self.in_flight = {self.host: deque(), self.sandbox: deque()}
        self.sent, self.received = defaultdict(bytes), defaultdict(bytes)
        self.unread, self.windows = defaultdict(int), {}
        self.abandoned, self.ended, self.seen_ending = set(), set(), set()

    @rule(target=channels, is_bulk=st.booleans())
    def open(self, is_bulk):
        channel = self.host.open(b"", is_bulk=is_bulk)
        self.windows[channel] = BULK_WINDOW if is_bulk else WINDOW
        return channel

    @rule(
        channel=channels,
        size=st.sampled_from([1, 1000, MAX_PAYLOAD + 1, WINDOW + 1]),
        byte=st.binary(min_size=1, max_size=1),
    )
    def send(self, channel, size, byte):
        self.sent[channel] += byte * size
        self.host.send(channel, byte * size)

    @rule(channel=consumes(channels), gracefully=st.booleans())
    def close(self, channel, gracefully):
        (self.ended if gracefully else self.abandoned).add(channel)
        if gracefully:
            self.host.end(channel)
        self.host.close(channel)

    @rule(count=st.integers(1, 9), from_host=st.booleans())
    def transmit(self, count, from_host):
        sender = self.host if from_host else self.sandbox
        self.in_flight[sender].extend(filter(None, (sender.next_frame() for _ in range(count))))

    @rule(from_host=st.booleans())
    def deliver(self, from_host):
        sender, receiver = (self.host, self.sandbox) if from_host else (self.sandbox, self.host)
        while self.in_flight[sender]:
            if receiver.receive(frame := self.in_flight[sender].popleft()) and frame.kind is FrameKind.DATA:
                self.received[frame.channel] += frame.payload
                self.unread[frame.channel] += len(frame.payload)
            if frame.kind is FrameKind.END:
                self.seen_ending.add(frame.channel)

    @rule()
    def read(self):
        while self.unread:
            self.sandbox.consume(*self.unread.popitem())

    @invariant()
    def bytes_keep_their_order_and_buffers_their_bound(self):
        assert all(self.sent[channel].startswith(data) for channel, data in self.received.items())
        assert all(count <= self.windows[channel] for channel, count in self.unread.items())

    def teardown(self):
        for _ in range(sum(map(len, self.sent.values())) // MAX_PAYLOAD + 3):
            for from_host in (True, False):
                self.transmit(99, from_host)
                self.deliver(from_host)
                self.read()
        assert all(
            self.received[channel] == self.sent[channel] for channel in self.sent.keys() - self.abandoned
        )
        assert self.seen_ending == self.ended


TestTwoEnds = TwoEnds.TestCase
TestTwoEnds.settings = settings(max_examples=60, stateful_step_count=30)


def test_a_new_call_overtakes_queued_bulk_data():
    host = Multiplexer(1, is_host=True)
    host.send(bulk := host.open(b"upload"), bytes(10 * WINDOW))
    assert [host.next_frame().kind for _ in range(2)] == [FrameKind.OPEN, FrameKind.DATA]
    host.send(urgent := host.open(b"stop"), b"now")
    assert [host.next_frame().channel for _ in range(3)] == [urgent, urgent, bulk]


@pytest.mark.parametrize(("is_bulk", "window"), [(False, WINDOW), (True, BULK_WINDOW)])
def test_a_stalled_channel_holds_up_no_other(is_bulk, window):
    host = Multiplexer(1, is_host=True)
    host.send(host.open(b"", is_bulk=is_bulk), bytes(2 * window))
    assert sum(len(frame.payload) for frame in iter(host.next_frame, None)) == window
    host.send(host.open(b""), b"through")
    assert list(iter(host.next_frame, None))[-1].payload == b"through"


FULL = Frame(FrameKind.DATA, 1, 1, bytes(MAX_PAYLOAD))
BREACHES = {
    "beyond the channel's credit": [FULL] * 5,
    "never opened": [Frame(FrameKind.DATA, 1, 3, b"x")],
    "outside its epoch": [Frame(FrameKind.DATA, 2, 1, b"x")],
    "after its channel's end": [Frame(FrameKind.END, 1, 1), FULL],
    "more than was sent": [Frame(FrameKind.CREDIT, 1, 1, b"\0\0\0\1")],
    "malformed CREDIT": [Frame(FrameKind.CREDIT, 1, 1, b"\1")],
    "was due": [Frame(FrameKind.OPEN, 1, 1)],
    "open channels": [Frame(FrameKind.OPEN, 1, 2 * n + 2) for n in range(MAX_CHANNELS)],
}


@pytest.mark.parametrize(("cause", "frames"), BREACHES.items(), ids=BREACHES)
def test_each_breach_is_named(cause, frames):
    host = Multiplexer(1, is_host=True)
    host.open(b"")
    for frame in frames[:-1]:
        host.receive(frame)
    with pytest.raises(ProtocolError, match=cause):
        host.receive(frames[-1])


@given(
    st.lists(
        st.builds(Frame, st.sampled_from(FrameKind), st.just(1), st.integers(0, 4), st.binary(max_size=4))
    )
)
def test_no_frames_raise_anything_but_a_protocol_error_or_earn_extra_credit(frames):
    host = Multiplexer(1, is_host=True)
    host.send(host.open(b""), bytes(2 * WINDOW))
    for frame in frames:
        with suppress(ProtocolError):
            host.receive(frame)
            continue
        return
    assert sum(len(frame.payload) for frame in iter(host.next_frame, None)) <= WINDOW
