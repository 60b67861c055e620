import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.kernels.link import handshake
from interpreter.kernels.link.byte_queue import ByteQueue
from interpreter.kernels.link.frames import (
    MAX_BULK_PAYLOAD,
    MAX_FRAME,
    MAX_PAYLOAD,
    Decoder,
    Frame,
    FrameKind,
    ProtocolError,
)
from interpreter.kernels.link.records import MAX_RECORD, RecordDecoder, encode_record
from tests.support.strategies import cuts, split

epochs = st.integers(0, 2**64 - 1)
frames = st.builds(
    Frame, st.sampled_from(FrameKind), epochs, st.integers(0, 2**32 - 1), st.binary(max_size=200)
)


def decode(pieces, *, leniently=False):
    decoder, decoded = Decoder(), []
    for piece in pieces:
        decoder.feed(piece)
        while True:
            with suppress(*[ProtocolError] * leniently):
                if (frame := decoder.next_frame()) is None:
                    break
                decoded.append(frame)
    return decoded


@given(st.lists(frames), cuts)
def test_any_split_of_the_bytes_gives_the_same_frames(sent, sizes):
    assert decode(split(b"".join(frame.encode() for frame in sent), sizes)) == sent


@given(st.binary(min_size=1, max_size=300).filter(any), cuts)
def test_garbage_is_a_protocol_error_within_one_frames_length(garbage, sizes):
    with pytest.raises(ProtocolError):
        decode([*split(garbage, sizes), bytes(MAX_FRAME)])


@given(frames, st.data())
def test_a_flipped_bit_is_never_a_frame(frame, data):
    damaged = bytearray(frame.encode())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert decode([damaged, bytes(MAX_FRAME)], leniently=True) == []


@pytest.mark.parametrize(
    ("kind", "most"), [(FrameKind.DATA, MAX_BULK_PAYLOAD), (FrameKind.OPEN, MAX_PAYLOAD)]
)
def test_an_oversized_frame_is_refused_by_its_header(kind, most):
    largest = Frame(kind, 1, 1, bytes(most))
    assert decode([largest.encode()]) == [largest]
    with pytest.raises(ProtocolError, match=f"length {most + 1}"):
        decode([Frame(kind, 1, 1, bytes(most + 1)).encode()[:17]])


def test_a_frame_of_version_1_is_encoded_as_the_first_release_did():
    body = b"\4" + (7).to_bytes(8) + (3).to_bytes(4) + MAX_PAYLOAD.to_bytes(4) + b"x" * MAX_PAYLOAD
    assert Frame(FrameKind.DATA, 7, 3, b"x" * MAX_PAYLOAD).encode() == body + zlib.crc32(body).to_bytes(4)


@given(
    st.lists(st.tuples(st.binary(max_size=9), st.sampled_from([1, 600]), st.integers(0, 6000), st.booleans()))
)
def test_a_queue_gives_back_the_bytes_that_it_was_given(steps):
    queue, model = ByteQueue(), b""
    for data, repeats, wanted, skips_zeros in steps:
        queue.put(data * repeats)
        model += data * repeats
        if skips_zeros:
            queue.skip_zeros()
            model = model.lstrip(b"\0")
        assert queue.take(min(wanted, queue.size)) == model[:wanted]
        model = model[wanted:]
        assert queue.size == len(model)


@given(epochs, st.sampled_from([0, 100, MAX_PAYLOAD - 100, MAX_BULK_PAYLOAD - 100]), st.data())
def test_hello_is_found_after_any_partial_frame_and_not_inside_one(epoch, padding, data):
    forged = Frame(FrameKind.HELLO, epoch ^ 1, payload=b"\1").encode()
    upload = Frame(FrameKind.DATA, 5, 1, forged + b"x" * padding + forged).encode()
    partial = upload[: data.draw(st.integers(0, len(upload) - 5))]
    [hello] = decode([partial, handshake.hello(epoch, resuming=True)], leniently=True)
    assert (hello.kind, hello.epoch) == (FrameKind.HELLO, epoch)


@given(st.binary(), st.lists(frames, max_size=3), cuts)
def test_welcome_is_found_after_any_stale_bytes(stale, following, sizes):
    epoch = 0x9E3779B97F4A7C15
    welcome, older = (
        handshake.welcome(Frame(FrameKind.HELLO, number, payload=b"\1")) for number in (epoch, 1)
    )
    stream = stale + b"".join(frame.encode() for frame in [older, welcome, *following])
    assert decode(map(handshake.StaleBytes(epoch).skip, split(stream, sizes))) == [welcome, *following]


def test_stale_bytes_are_bounded():
    with pytest.raises(ProtocolError, match="no answer"):
        handshake.StaleBytes(1).skip(b"x" * (handshake.MAX_STALE_BYTES + 1))


def test_the_ends_agree_on_a_version_or_name_both():
    for offered, agreed in ((b"\1", b"\1"), (b"\1\2\3", b"\2")):
        assert handshake.welcome(Frame(FrameKind.HELLO, 1, payload=offered)).payload == agreed
    with pytest.raises(ProtocolError, match=r"version \[9\], and this server \[1, 2\]"):
        handshake.check_version(Frame(FrameKind.WELCOME, 1, payload=b"\x09"))


@given(st.lists(st.lists(st.binary(max_size=50), max_size=4), max_size=5), cuts)
def test_any_split_gives_the_same_records_and_position(records, sizes):
    stream = b"".join(encode_record({"n": 1}, parts) for parts in records)
    decoder, decoded = RecordDecoder(), []
    for piece in split(stream, sizes):
        decoder.feed(piece)
        decoded += iter(decoder.next_record, None)
    assert decoded == [(b'{"n":1}', parts) for parts in records]
    assert decoder.position == len(stream)


@given(st.binary(min_size=1, max_size=40))
def test_a_garbage_record_is_refused_or_read_exactly(body):
    decoder = RecordDecoder()
    decoder.feed(len(body).to_bytes(4) + body)
    with suppress(ProtocolError):
        head, parts = decoder.next_record()
        assert sum(4 + len(part) for part in [head, *parts]) == len(body)


def test_an_oversized_record_is_refused_by_its_length():
    decoder = RecordDecoder()
    decoder.feed((MAX_RECORD + 1).to_bytes(4))
    with pytest.raises(ProtocolError, match="limit"):
        decoder.next_record()
