"""What the supervisor reads from a kernel, which user code can make anything at all."""

import asyncio
from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from interpreter.kernels import inband
from interpreter.kernels.link.records import MAX_MESSAGE, pack_parts
from interpreter.kernels.supervisor import messages, zmtp
from interpreter.kernels.supervisor.output import TextMerger
from tests.support.strategies import cuts, split

MARKER = b"\xff\x9e\x37\x79\xb9\x7f\x4a\x7c"
raw = st.binary(min_size=1, max_size=30) | st.sampled_from([MARKER[:1], MARKER[:7] + b"!"])
large = st.builds(bytes.__mul__, st.binary(min_size=1, max_size=9), st.integers(1, 1500))
writes = st.tuples(st.just(inband.PacketKind.RAW), raw) | st.tuples(
    st.sampled_from([inband.PacketKind.STDOUT, inband.PacketKind.STDERR]), large
)


def joined(pairs):
    return [
        (key, run[0][1][:0].join(data for _, data in run))
        for key, group in groupby(pairs, lambda pair: pair[0])
        if (run := list(group))
    ]


@given(st.lists(writes, max_size=6), cuts)
def test_packets_and_raw_bytes_come_apart_in_order(written, sizes):
    atoms = [
        [data] if kind is inband.PacketKind.RAW else list(inband.encode(MARKER, kind, b"tag", data))
        for kind, data in written
    ]
    assert all(len(atom) <= 4096 for write in atoms for atom in write)
    splitter = inband.Splitter(MARKER)
    found = [
        (p.kind, p.data)
        for piece in split(b"".join(map(b"".join, atoms)), sizes)
        for p in splitter.split(piece)
    ]
    found += [(inband.PacketKind.RAW, rest) for rest in [splitter.rest()] if rest]
    assert joined(found) == joined(written)


@given(st.lists(st.binary(max_size=20) | st.just(MARKER), max_size=9))
def test_forged_packets_never_yield_more_than_was_written(pieces):
    splitter = inband.Splitter(MARKER)
    assert sum(len(packet.data) for piece in pieces for packet in splitter.split(piece)) <= sum(
        map(len, pieces)
    )


@given(
    st.lists(
        st.binary(max_size=12) | st.sampled_from([b"<IDS|MSG>", b"{}", b'{"msg_id": []}', b"[" * 9999]),
        max_size=9,
    )
)
def test_any_frames_are_a_whole_message_or_none(frames):
    message = messages.Assembler().finish(b"tag", pack_parts(frames))
    assert message is None or (len(message.parts) >= 4 and isinstance(message.content, dict))


def receive_over_zmtp(stream):
    async def receive():
        reader = asyncio.StreamReader()
        reader.feed_data(stream)
        return await zmtp.Socket(reader, None).receive()

    return asyncio.run(receive())


def zmtp_frames(parts):
    flags = [3] * (len(parts) - 1) + [2]
    return b"".join(
        bytes([flag]) + len(part).to_bytes(8) + part for flag, part in zip(flags, parts, strict=True)
    )


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=6))
def test_zmtp_messages_are_read_past_commands(parts):
    assert receive_over_zmtp(b"\x04\x05\x04PING" + zmtp_frames(parts)) == (parts, sum(map(len, parts)))


def test_an_oversized_message_keeps_only_its_headers():
    frames = messages.to_wire(
        messages.compose("display_data", {"x": "x" * MAX_MESSAGE}, b'{"msg_id": "p"}'), b"key"
    )
    assembler, packed = messages.Assembler(), pack_parts(frames)
    assembler.add(b"tag", packed[:9999])
    for message in (
        assembler.finish(b"tag", packed[9999:]),
        messages.from_wire(*receive_over_zmtp(zmtp_frames(frames))),
    ):
        assert (message.type, message.parent_id, message.content) == ("display_data", "p", {})
        assert message.dropped_bytes > MAX_MESSAGE


@given(st.text().map(str.encode) | st.binary(), cuts)
def test_text_is_decoded_alike_wherever_it_is_cut(data, sizes):
    async def merge():
        emitted = []
        merger = TextMerger(lambda *chunk: emitted.append(chunk[2]))
        for piece in split(data, sizes):
            merger.add("stdout", "", piece)
            merger.flush()
        merger.finish("")
        return "".join(emitted)

    assert asyncio.run(merge()) == data.decode(errors="replace")
