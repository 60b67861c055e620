"""Both ends, joined by real pipes."""

import asyncio
import fcntl
import os

import pytest

from interpreter.kernels.link import handshake
from interpreter.kernels.link.channels import ChannelClosed
from interpreter.kernels.link.endpoints import HostEndpoint, SandboxEndpoint
from interpreter.kernels.link.frames import MAX_BULK_PAYLOAD, MAX_PAYLOAD, Frame, FrameKind
from interpreter.kernels.link.pipe import DescriptorPipe
from tests.support.client import eventually


@pytest.fixture
async def pipe():
    """The host's side of a pipe to an end that echoes."""
    (down_out, down_in), (up_out, up_in) = os.pipe(), os.pipe()
    inner, outer, echoes = DescriptorPipe(down_out, up_in), DescriptorPipe(up_out, down_in), []

    async def echo(channel):
        with channel:
            while data := await channel.read():
                await channel.write(data)
            channel.end()

    def on_open(channel, _):
        echoes.append(asyncio.create_task(echo(channel)))
        channel.on_close = echoes[-1].cancel

    sandbox = SandboxEndpoint(inner, on_open)
    yield outer
    await sandbox.aclose()
    inner.close()
    outer.close()


async def connected(pipe, *, resuming):
    host = HostEndpoint(pipe, resuming=resuming)
    await host.connect()
    return host


async def echoed(host, data, is_bulk=False):
    with host.open(b"echo", is_bulk=is_bulk) as channel:
        channel.send(data)
        channel.end()
        received = b""
        while chunk := await channel.read():
            received += chunk
    return received


async def test_channels_carry_their_own_bytes_at_once(pipe):
    host, payloads = (
        await connected(pipe, resuming=False),
        [os.urandom(size) for size in (0, 5, 10**6, 2 * 10**6)],
    )
    assert await asyncio.gather(*(echoed(host, payload) for payload in payloads)) == payloads
    await host.aclose()


async def test_a_new_host_resumes_after_one_that_died_in_mid_frame(pipe):
    first = await connected(pipe, resuming=False)
    unread = first.open(b"echo")
    await unread.write(os.urandom(500_000))
    await first.aclose()
    with pytest.raises(ChannelClosed):
        unread.send(b"x")
    await pipe.write(Frame(FrameKind.DATA, 7, 1, b"x" * 999).encode()[:500])

    second = await connected(pipe, resuming=True)
    assert await echoed(second, b"again") == b"again"
    await second.aclose()


async def test_after_quiescing_nothing_is_in_flight_and_a_new_epoch_needs_no_padding(pipe):
    first = await connected(pipe, resuming=False)
    await first.open(b"echo").write(os.urandom(400_000))
    await first.quiesce()
    stray = []
    pipe.listen(stray.append)
    await asyncio.sleep(0.05)
    assert stray == []

    second = await connected(pipe, resuming=False)
    assert await echoed(second, b"again") == b"again"
    await second.aclose()


async def test_an_unexpected_failure_of_the_writer_closes_the_link_and_is_reported(pipe, monkeypatch):
    host, reported = await connected(pipe, resuming=False), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))

    async def fail(_):
        raise RuntimeError("a bug")

    monkeypatch.setattr(pipe, "write", fail)
    with pytest.raises(ChannelClosed):
        await asyncio.wait_for(echoed(host, b"x"), 5)
    assert [str(error) for error in reported] == ["a bug"]


@pytest.mark.parametrize(("versions", "largest"), [((1,), MAX_PAYLOAD), ((1, 2), MAX_BULK_PAYLOAD)])
async def test_bulk_frames_are_sent_only_where_both_ends_know_them(pipe, monkeypatch, versions, largest):
    sent, encode = [], Frame.encode
    monkeypatch.setattr(handshake, "VERSIONS", versions)
    monkeypatch.setattr(Frame, "encode", lambda frame: sent.append(frame) or encode(frame))
    host, payload = await connected(pipe, resuming=False), os.urandom(5 * 10**6)
    assert await echoed(host, payload, is_bulk=True) == payload
    assert max(len(frame.payload) for frame in sent) == largest
    assert any(frame.kind is FrameKind.OPEN_BULK for frame in sent) == (2 in versions)
    await host.aclose()


async def test_a_pipe_is_large_only_during_bulk_traffic(monkeypatch):
    monkeypatch.setattr("interpreter.kernels.link.pipe._LARGE_FOR_S", 0.01)
    reading, writing = os.pipe()
    pipe, usual = DescriptorPipe(reading, writing), fcntl.fcntl(reading, fcntl.F_GETPIPE_SZ)
    await pipe.write(bytes(200_000))
    await asyncio.sleep(0.05)
    assert len(os.read(reading, 10**6)) == 200_000
    await eventually(lambda: fcntl.fcntl(reading, fcntl.F_GETPIPE_SZ) == usual)
    pipe.close()
