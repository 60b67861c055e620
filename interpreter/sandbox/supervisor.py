"""The host's end of the link: calls to one sandbox's supervisor, whose replies are never trusted."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Generic, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from interpreter.kernels.link.channels import Channel, ChannelClosed
from interpreter.kernels.link.ends import HostEnd
from interpreter.kernels.link.frames import ProtocolError
from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import FileEntry, Limits
from interpreter.sandbox.journal import Count, Entry, JournalReader

Answer = TypeVar("Answer", bound=BaseModel)


class LinkLost(Exception):
    """The sandbox died, or broke the protocol. The link is closed."""


class Refused(Exception):
    """The supervisor could not do what was asked. The code and the message are the sandbox's words."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class Done(BaseModel):
    pass


class _Bound(BaseModel):
    journal_end: Count


class _Refusal(BaseModel):
    code: str = Field(max_length=64)
    message: str = Field(max_length=8192)


class _Reply(BaseModel, Generic[Answer]):
    result: Answer | None = None
    error: _Refusal | None = None


class Binding(BaseModel):
    session: str
    env: Mapping[str, str]
    memory_mb: int
    cpus: float
    pids: int
    grace_s: float
    start_timeout_s: float
    position: int = 0
    """How much of the journal the host has stored."""

    @classmethod
    def within(cls, limits: Limits, **fields: object) -> Self:
        return cls.model_validate({**limits.model_dump(), **fields})


class Supervisor:
    """Every wait for the sandbox is bounded by `patience_s`, and raises `TimeoutError` past it."""

    def __init__(self, pipe: BytePipe, *, resuming: bool, patience_s: float) -> None:
        self._link = HostEnd(pipe, resuming=resuming)
        self._patience_s = patience_s

    async def bind(self, binding: Binding) -> int:
        """Shake hands and give the sandbox its identity. Returns how long its journal is."""
        with self._faults():
            await asyncio.wait_for(self._link.connect(), binding.start_timeout_s)
        bound = await self.call("bind", binding.model_dump(), _Bound)
        with self._faults():
            self.journal = JournalReader(self._link.open(b"journal"), binding.position)
        return bound.journal_end

    async def next_entry(self) -> Entry:
        with self._faults():
            return await self.journal.read()

    async def close(self) -> None:
        await self._link.aclose()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (ChannelClosed, ProtocolError) as error:
            self._link.close(error if isinstance(error, ProtocolError) else None)
            failure = self._link.failure
            raise LinkLost(f"it broke the link's protocol ({failure})" if failure else "it died") from None

    async def _reply(self, channel: Channel, answer: type[Answer], extra_s: float = 0) -> Answer:
        async with asyncio.timeout(self._patience_s + extra_s):
            head, _ = await channel.read_record()
        try:
            reply = _Reply[answer].model_validate_json(head)  # type: ignore[valid-type]
        except ValidationError:
            # Not a breach: some replies pass on what user code said.
            raise Refused("malformed_reply", "its reply was malformed") from None
        if reply.error:
            raise Refused(reply.error.code, reply.error.message)
        if reply.result is None:
            raise ProtocolError("a reply with neither result nor error")
        return reply.result

    @contextmanager
    def _open(
        self, name: str, arguments: Mapping[str, object], parts: Sequence[bytes] = ()
    ) -> Iterator[Channel]:
        with self._faults(), self._link.open(name.encode()) as channel:
            channel.send_record(arguments, parts)
            yield channel

    async def call(
        self,
        name: str,
        arguments: Mapping[str, object],
        answer: type[Answer],
        *,
        parts: Sequence[bytes] = (),
        extra_s: float = 0,
    ) -> Answer:
        with self._open(name, arguments, parts) as channel:
            channel.end()
            return await self._reply(channel, answer, extra_s)

    @asynccontextmanager
    async def read_file(self, path: str) -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        with self._open("read_file", {"path": path}) as channel:
            channel.end()
            entry = await self._reply(channel, FileEntry)
            yield entry, self._chunks(channel, entry.size)

    async def _chunks(self, channel: Channel, size: int) -> AsyncIterator[bytes]:
        while size > 0:
            async with asyncio.timeout(self._patience_s):
                data = await channel.read()
            if not data:
                raise Refused("file_changed", "It shrank while it was read")
            size -= len(data)
            if size < 0:
                raise ProtocolError("more of a file than was announced")
            yield data

    async def write_file(self, path: str, size: int | None, chunks: AsyncIterator[bytes]) -> FileEntry:
        """Leaving early, by any exception, abandons the upload and keeps the old file."""
        with self._open("write_file", {"path": path, "size": size}) as channel:
            await self._reply(channel, Done)
            # If the supervisor gives up midway, its reply says why.
            with suppress(ChannelClosed):
                async for chunk in chunks:
                    async with asyncio.timeout(self._patience_s):
                        await channel.write(chunk)
                channel.end()
            return await self._reply(channel, FileEntry)
