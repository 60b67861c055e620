"""The host's end of a pod's stdio, which attaches again whenever the connection is lost."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from interpreter.common.limits import KIB
from interpreter.common.tasks import Background, first_of
from interpreter.kernels.link import resumable
from interpreter.kernels.link.resumable import PacketDecoder, PacketKind, ResumablePipe, Stream
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes import spec, status
from interpreter.sandbox.kubernetes.api import Api, NotFound
from interpreter.sandbox.kubernetes.status import Ending

logger = logging.getLogger(__name__)

_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_STDERR_TAIL = 4 * KIB
_CODE_CHUNK = 64 * KIB
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.25, 4
_SILENCE_S = 10
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 2


class AttachedPipe(ResumablePipe):
    """A pod's stdin and stdout, as a `BytePipe`. It ends with the pod, and not with a connection."""

    def __init__(
        self, api: Api, name: str, code: bytes, lifetime_s: float, on_usage: Callable[[int, int], None]
    ) -> None:
        """Start attaching. A new pod is first sent `code`. `on_usage` gets what the pod says it uses."""
        super().__init__(Stream(secrets.randbits(64), secrets.token_bytes(resumable.KEY_BYTES), is_host=True))
        self._api, self._name, self._code = api, name, code
        self._lifetime_s, self._on_usage = lifetime_s, on_usage
        self._heard_at = time.monotonic()
        self._has_answered, self._is_over = asyncio.Event(), asyncio.Event()
        self._stderr, self._last_error = b"", ""
        self.ending: Ending | None = None
        self._background = Background()
        self._attaching = self._background.spawn(self._stay_attached())

    def describe_end(self) -> str:
        """Return the end of the pod's stderr and why it ended, as far as they are known."""
        stderr = self._stderr.decode(errors="replace").strip()
        cause = self.ending.cause if self.ending else self._last_error
        return f"{cause}. It said: {stderr}" if cause and stderr else cause or stderr

    async def wait_for_answer(self, within_s: float) -> None:
        """Wait until the pod has answered a poll. Raise `SandboxError` if it does not."""
        await first_of(self._has_answered, self._is_over, within_s=within_s)
        if not self._has_answered.is_set():
            raise SandboxError(self.describe_end() or f"its pod did not answer in {within_s:g} s")

    def set_lifetime(self, seconds: float) -> None:
        """Set how long the pod lives on when it no longer hears from this server."""
        self._lifetime_s = seconds
        self._poll()

    def close(self) -> None:
        super().close()
        self._attaching.cancel()

    def _poll(self) -> None:
        self._send_control(PacketKind.POLL, resumable.POLL.pack(self._stream.key, self._lifetime_s))

    async def _stay_attached(self) -> None:
        retry_s = _FIRST_RETRY_S
        try:
            while self.ending is None:
                attached_at = time.monotonic()
                try:
                    await self._attach_once()
                except SandboxError as error:
                    self._last_error = str(error)
                retry_s = _FIRST_RETRY_S if self._heard_at > attached_at else 1.5 * retry_s
                await asyncio.sleep(retry_s := min(retry_s, _LONGEST_RETRY_S))
                self.ending = await self._find_ending()
        finally:
            self._is_over.set()
            self._end()

    async def _find_ending(self) -> Ending | None:
        try:
            if ending := status.ending(await self._api.pod(self._name)):
                return ending
        except NotFound:
            return Ending("its pod was deleted")
        except SandboxError as error:
            self._last_error = str(error)
        if time.monotonic() - self._heard_at > self._lifetime_s:
            return Ending(f"its pod was out of reach for {self._lifetime_s:g} s ({self._last_error})")
        return None

    async def _attach_once(self) -> None:
        """Carry the stream over one connection, until that ends or falls silent."""
        async with self._api.attach(self._name, spec.CONTAINER) as socket:
            tasks = [self._background.spawn(work) for work in (self._read(socket), self._write(socket))]
            attached_at = time.monotonic()
            try:
                while not any(task.done() for task in tasks):
                    self._poll()
                    # A poll shows both ends what was lost, and a young sandbox's use changes fastest.
                    pause_s = max((time.monotonic() - attached_at) / 4, _SHORTEST_POLL_S)
                    pause_s = min(pause_s, _LONGEST_POLL_S, self._lifetime_s / 4)
                    await asyncio.wait(tasks, timeout=pause_s, return_when=asyncio.FIRST_COMPLETED)
                    silence_s = time.monotonic() - max(self._heard_at, attached_at)
                    if silence_s > (_SILENCE_S if self._has_answered.is_set() else self._lifetime_s):
                        logger.info("a pod is silent, and is attached to again", extra={"pod": self._name})
                        return
            finally:
                for task in tasks:
                    task.cancel()

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async def write(data: bytes) -> None:
            await socket.send_bytes(_STDIN + data)

        code, self._code = self._code, b""
        with suppress(OSError, aiohttp.ClientError):
            for start in range(0, len(code), _CODE_CHUNK):
                await write(code[start : start + _CODE_CHUNK])
            # This ends any line that an earlier connection left unfinished.
            await write(b"\n")
            await self._write_packets(write)

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        decoder = PacketDecoder()
        async for message in socket:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            descriptor, data = message.data[:1], message.data[1:]
            if descriptor == _STDERR:
                self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
            elif descriptor == _STDOUT:
                for packet in decoder.feed(data):
                    if packet.stream == self._stream.id:
                        self._on_packet(packet)

    def _on_packet(self, packet: resumable.Packet) -> None:
        self._heard_at, self._last_error = time.monotonic(), ""
        self._has_answered.set()
        if packet.kind is PacketKind.STATUS and len(packet.payload) == resumable.STATUS.size:
            self._on_usage(*resumable.STATUS.unpack(packet.payload))
        self._receive(packet)
