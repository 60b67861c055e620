"""The host's end of the link: calls to one sandbox's supervisor, whose replies are never trusted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Annotated, Any, Generic, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from interpreter.common.limits import MAX_PATH_CHARS, MAX_PATHS_IN_USE
from interpreter.kernels.link.channels import Channel, ChannelClosed
from interpreter.kernels.link.endpoints import HostEndpoint
from interpreter.kernels.link.frames import ProtocolError
from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import FileEntry, Limits
from interpreter.models.policy import MAX_TCP_RULES
from interpreter.sandbox.journal import Count, Entry, JournalReader
from interpreter.sandbox.tunnel import Tunnel

Answer = TypeVar("Answer", bound=BaseModel)
_JOB_CALLS = ("execute", "run_command", "open_terminal")
_BULK_CALLS = ("read_file", "write_file", "read_folder", "pack", "unpack")


class LinkLost(Exception):
    """The loss of a link, because the sandbox died or broke the protocol. The link is closed."""


class Refused(Exception):
    """An error reply from the supervisor. The code and the message come from the sandbox."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class EmptyReply(BaseModel):
    """The reply to a call that returns nothing."""


class Budget(BaseModel):
    """The memory and CPUs that a supervisor holds its sandbox to, and shows to libraries."""

    memory_mb: int
    cpus: float


class _BindReply(BaseModel):
    """The reply to `bind` and `rebind`."""

    journal_end: Count
    budget: Budget | None = None
    has_functions: bool = False


class _SaveReply(BaseModel):
    """The reply to `before_save`."""

    paths_in_use: list[Annotated[str, Field(max_length=MAX_PATH_CHARS)]] = Field(
        [], max_length=MAX_PATHS_IN_USE
    )


class _IdleReply(_BindReply):
    """The reply to `is_quiet`."""

    is_quiet: bool


class _AcceptReply(BaseModel):
    """The reply to `accept`."""

    rule: str | None = Field(None, pattern=r"^[A-Z][A-Z0-9_]{0,63}$")


class _ListenReply(BaseModel):
    """The reply to `listen`."""

    taken: list[int] = Field(max_length=MAX_TCP_RULES)


class _ArchivePart(BaseModel):
    """One of the replies to `pack`. A supervisor of 0.1.0 sends only the fields that have no default."""

    is_last: bool
    left_out: Count
    is_whole: bool = True
    is_empty: bool = False


class Packed(NamedTuple):
    """What kind of layer a pack of the workspace gave."""

    is_whole: bool
    """Whether it holds the whole workspace, and so starts a new chain."""
    is_empty: bool
    """Whether it is an increment with no change. Discard it, and go on using the same `since`."""
    left_out: int
    """How many files the whole chain lacks, as of this layer."""


class _ErrorReply(BaseModel):
    """The error in a reply."""

    code: str = Field(max_length=64)
    message: str = Field(max_length=8192)


class _Reply(BaseModel, Generic[Answer]):
    """The envelope of every reply: a result or an error."""

    result: Answer | None = None
    error: _ErrorReply | None = None


class Binding(BaseModel):
    """The arguments of `bind`: a sandbox's identity, environment and budget."""

    session: str
    env: Mapping[str, str]
    memory_mb: int
    cpus: float
    pids: int
    grace_s: float
    start_timeout_s: float
    syscall_allowlist: bool = True
    workdir: str | None = None
    python: str | None = None
    """The image's Python, if the supervisor's scripts can run on it. They may need its packages."""
    certificate: str = ""
    """The egress proxy's authority, as PEM."""
    position: int | None = 0
    """How much of the journal the host has stored. With None, the journal is not read yet."""

    @classmethod
    def from_limits(cls, limits: Limits, **fields: object) -> Self:
        """Return a binding with the budget from `limits`, and these other fields."""
        return cls.model_validate({**limits.model_dump(), **fields})


class Rebinding(BaseModel):
    """The arguments of `rebind`: what makes a restored clone differ from its original."""

    session: str
    kernels: Mapping[str, str]
    """Each kernel's new id, by its old one."""
    env: Mapping[str, str] = {}
    renew: bool = True
    """Whether to give the kernels new signing keys."""
    reseed: bool = False
    is_unused: bool = False


class Replies:
    """The replies to a call that has many."""

    _MAX_WAITS = 600
    """How many may say only that the work goes on. The supervisor sends one a second."""

    def __init__(self, channel: Channel, timeout_s: float) -> None:
        self._channel, self._timeout_s = channel, timeout_s
        self._waits = 0

    async def next(self, answer: type[Answer]) -> tuple[Answer, bytes]:
        async with asyncio.timeout(self._timeout_s):
            head, parts = await self._channel.read_record()
        return _parse(head, answer), b"".join(parts)

    def count_wait(self) -> None:
        self._waits += 1
        if self._waits > self._MAX_WAITS:
            raise TimeoutError


class Supervisor:
    """The client of one sandbox's supervisor.

    Every wait for the sandbox is bounded by the timeout that it is given, and raises `TimeoutError` past it.
    """

    def __init__(self, pipe: BytePipe, *, timeout_s: float) -> None:
        self._pipe, self._timeout_s = pipe, timeout_s
        self._epoch: HostEndpoint | None = None
        self._accepts_calls, self._has_no_calls = asyncio.Event(), asyncio.Event()
        self._has_no_calls.set()
        self._calls = 0
        self._is_closed = False
        self.has_functions = False
        """Whether its cells can call functions, which those of release 0.1.0 cannot."""
        self.budget: Budget | None = None
        """What it has now. A supervisor of 0.1.0 does not say, and keeps its first for life."""
        self._before_jobs: asyncio.Task[None] | None = None

    @property
    def _link(self) -> HostEndpoint:
        if self._epoch is None:
            raise LinkLost("it was never reached")
        return self._epoch

    @property
    def is_lost(self) -> bool:
        return self._link.closed.is_set() and not self.is_paused

    @property
    def is_paused(self) -> bool:
        return not self._accepts_calls.is_set()

    async def bind(self, binding: Binding, *, resuming: bool, within_s: float | None = None) -> int:
        """Shake hands and give the sandbox its identity. Return the position of its journal's end."""
        if self._epoch:
            await self._epoch.aclose()
        if self._is_closed:
            raise LinkLost("it was let go")
        self._epoch = HostEndpoint(self._pipe, resuming=resuming)
        try:
            with self._translate_errors():
                await asyncio.wait_for(self._link.connect(), within_s or binding.start_timeout_s)
                with self._link.open(b"bind") as channel:
                    channel.send_record(binding.model_dump())
                    channel.end()
                    bound = await self._reply(channel, _BindReply)
            if binding.position is not None:
                self.open_journal(binding.position)
        finally:
            self._accepts_calls.set()
        self.budget, self.has_functions = bound.budget, bound.has_functions
        return bound.journal_end

    async def resize(self, budget: Budget, *, only_if_it_fits: bool = False) -> None:
        await self.call("resize", {**dict(budget), "only_if_it_fits": only_if_it_fits}, EmptyReply)
        self.budget = budget

    async def prepare_to_save(self, *, has_volumes: bool) -> list[str]:
        """Check that a checkpoint could be restored. Return the paths in use under /mnt/volumes."""
        arguments = {"max_paths": MAX_PATHS_IN_USE if has_volumes else 0}
        return (await self.call("before_save", arguments, _SaveReply)).paths_in_use

    async def rebind(self, rebinding: Rebinding, extra_s: float) -> int:
        """Give a restored clone its own identity. Return the position of its journal's end."""
        return (await self.call("rebind", rebinding.model_dump(), _BindReply, extra_s=extra_s)).journal_end

    def open_journal(self, position: int) -> None:
        with self._translate_errors():
            self.journal = JournalReader(self._link.open(b"journal"), position)

    async def pause(self) -> None:
        """Hold back new calls until the next `bind`, and wait for those under way."""
        self._accepts_calls.clear()
        try:
            await asyncio.wait_for(self._has_no_calls.wait(), self._timeout_s)
        except BaseException:
            self._accepts_calls.set()
            raise

    async def quiesce(self) -> None:
        """Empty both pipes, as a checkpoint needs. `bind` starts a new epoch."""
        with self._translate_errors():
            await asyncio.wait_for(self._link.quiesce(), self._timeout_s)

    async def is_idle(self) -> bool:
        """Return whether no user code is running, and the journal has been read to its end."""
        answer = await self.call("is_quiet", {}, _IdleReply)
        return answer.is_quiet and self.journal.position >= answer.journal_end

    async def next_entry(self) -> Entry:
        """Wait for the journal's next entry, however long that takes."""
        with self._translate_errors():
            return await self.journal.read()

    async def close(self) -> None:
        self._is_closed = True
        self._accepts_calls.set()
        if self._epoch:
            await self._epoch.aclose()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn a closed channel or a protocol error into `LinkLost`, and close the link."""
        link = self._link
        try:
            yield
        except (ChannelClosed, ProtocolError) as error:
            link.close(error if isinstance(error, ProtocolError) else None)
            failure = link.failure
            raise LinkLost(f"it broke the link's protocol ({failure})" if failure else "it died") from None

    async def _reply(self, channel: Channel, answer: type[Answer], extra_s: float = 0) -> Answer:
        async with asyncio.timeout(self._timeout_s + extra_s):
            head, _ = await channel.read_record()
        return _parse(head, answer)

    @asynccontextmanager
    async def _open(
        self, name: str, arguments: Mapping[str, object], parts: Sequence[bytes] = ()
    ) -> AsyncIterator[Channel]:
        while self.is_paused:
            await self._accepts_calls.wait()
        self._calls += 1
        self._has_no_calls.clear()
        try:
            with (
                self._translate_errors(),
                self._link.open(name.encode(), is_bulk=name in _BULK_CALLS) as channel,
            ):
                channel.send_record(arguments, parts)
                yield channel
        finally:
            self._calls -= 1
            if not self._calls:
                self._has_no_calls.set()

    @asynccontextmanager
    async def stream(self, name: str, arguments: Mapping[str, object]) -> AsyncIterator[Replies]:
        """Make a call that has many replies."""
        async with self._open(name, arguments) as channel:
            channel.end()
            yield Replies(channel, self._timeout_s)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, object],
        answer: type[Answer],
        *,
        parts: Sequence[bytes] = (),
        extra_s: float = 0,
    ) -> Answer:
        """Make a call and return its validated reply. `extra_s` is added to the timeout."""
        while name in _JOB_CALLS and self._before_jobs and not self._before_jobs.done():
            await asyncio.wait([self._before_jobs])
        async with self._open(name, arguments, parts) as channel:
            channel.end()
            return await self._reply(channel, answer, extra_s)

    def hold_jobs_until(self, preparation: asyncio.Task[None]) -> None:
        """Send no job until a task has ended, however it ends."""
        self._before_jobs = preparation

    async def listen(self, ports: Mapping[str, int]) -> list[int]:
        """Open a port inside the sandbox for each TCP rule. Return those that user code has taken."""
        return (await self.call("listen", {"ports": ports}, _ListenReply)).taken

    async def accept(self) -> tuple[Tunnel, str | None]:
        """Return the next connection that code makes to the host, however long that takes.

        With it comes the name of the TCP rule whose port it was made to, or None for the proxy's port.
        """
        tunnel, reply = await self._tunnel("accept", {}, _AcceptReply, None)
        return tunnel, reply.rule

    async def connect(self, port: int) -> Tunnel:
        """Connect to a port inside the sandbox."""
        return await self.tunnel("connect", {"port": port})

    async def tunnel(self, name: str, arguments: Mapping[str, object]) -> Tunnel:
        """Make a call whose channel goes on as a stream of bytes."""
        return (await self._tunnel(name, arguments, EmptyReply, self._timeout_s))[0]

    async def wait(self, name: str, arguments: Mapping[str, object]) -> None:
        """Make a call that may take for ever to reply. A checkpoint does not wait for it, but cuts it."""
        tunnel, _ = await self._tunnel(name, arguments, EmptyReply, None)
        async with tunnel:
            pass

    async def _tunnel(
        self, name: str, arguments: Mapping[str, object], answer: type[Answer], within_s: float | None
    ) -> tuple[Tunnel, Answer]:
        """Open a tunnel. Unlike a call, it is not waited for by `pause`: a checkpoint cuts it."""
        while self.is_paused:
            await self._accepts_calls.wait()
        with self._translate_errors(), ExitStack() as close_on_error:
            channel = close_on_error.enter_context(self._link.open(name.encode()))
            channel.send_record(arguments)
            async with asyncio.timeout(within_s):
                reply = _parse((await channel.read_record())[0], answer)
            close_on_error.pop_all()
        return Tunnel(channel), reply

    @asynccontextmanager
    async def read_file(self, path: str) -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        """Yield a file's entry and an iterator of its bytes."""
        async with self._open("read_file", {"path": path}) as channel:
            channel.end()
            entry = await self._reply(channel, FileEntry)
            yield entry, self._chunks(channel, entry.size)

    async def _chunks(self, channel: Channel, size: int) -> AsyncIterator[bytes]:
        while size > 0:
            async with asyncio.timeout(self._timeout_s):
                data = await channel.read()
            if not data:
                raise Refused("file_changed", "It shrank while it was read")
            size -= len(data)
            if size < 0:
                raise ProtocolError("more of a file than was announced")
            yield data

    async def write_file(self, path: str, size: int | None, chunks: AsyncIterator[bytes]) -> FileEntry:
        """Upload a file and return its entry.

        Leaving early, by any exception, abandons the upload and keeps the old file.
        """
        return await self._upload("write_file", {"path": path, "size": size}, chunks, FileEntry)

    async def unpack_workspace(
        self, chunks: AsyncIterator[bytes], label: str = "", *, is_first: bool = False
    ) -> None:
        """Apply a whole layer to a new workspace, if `is_first`, or an increment to the state before it.

        With a `label`, a later pack can name the resulting state as its `since`.
        """
        await self._upload("unpack", {"label": label, "is_first": is_first}, chunks, EmptyReply)

    async def pack_workspace(
        self,
        max_bytes: int,
        write: Callable[[bytes], Awaitable[None]],
        *,
        label: str = "",
        since: str | None = None,
        min_kept_bytes: int = 0,
        in_background: bool = False,
    ) -> Packed:
        """Pass the workspace to `write` as a tar archive: whole, or what changed after the state `since`.

        `label` names the state as this pack begins. The layer is whole if the supervisor does not know
        `since`, or if what is unchanged since then takes fewer than `min_kept_bytes` in an archive.
        `max_bytes` bounds the layer together with what is unchanged. `in_background` gives way to jobs.
        """
        arguments = {
            "max_bytes": max_bytes,
            "label": label,
            "since": since,
            "min_kept_bytes": min_kept_bytes,
            "in_background": in_background,
        }
        async with self._open("pack", arguments) as channel:
            channel.end()
            while True:
                async with asyncio.timeout(self._timeout_s):
                    head, parts = await channel.read_record()
                answer, data = _parse(head, _ArchivePart), b"".join(parts)
                if not data or (max_bytes := max_bytes - len(data)) < 0:
                    raise ProtocolError("an archive that is empty, or larger than was allowed")
                if not answer.is_whole and since is None:
                    raise ProtocolError("an increment where a whole archive was due")
                await write(data)
                if answer.is_last:
                    return Packed(answer.is_whole, answer.is_empty and not answer.is_whole, answer.left_out)

    async def _upload(
        self, name: str, arguments: Mapping[str, object], chunks: AsyncIterator[bytes], answer: type[Answer]
    ) -> Answer:
        async with self._open(name, arguments) as channel:
            await self._reply(channel, EmptyReply)
            # If the supervisor gives up midway, its reply says why.
            with suppress(ChannelClosed):
                async for chunk in chunks:
                    async with asyncio.timeout(self._timeout_s):
                        await channel.write(chunk)
                channel.end()
            return await self._reply(channel, answer)


@cache
def _reply_model(answer: type[BaseModel]) -> type[_Reply[Any]]:
    return _Reply[answer]  # type: ignore[valid-type]


def _parse(head: bytes, answer: type[Answer]) -> Answer:
    try:
        reply: _Reply[Answer] = _reply_model(answer).model_validate_json(head)
    except ValidationError:
        # Not a protocol error: some replies pass on what user code said.
        raise Refused("malformed_reply", "its reply was malformed") from None
    if reply.error:
        raise Refused(reply.error.code, reply.error.message)
    if reply.result is None:
        raise ProtocolError("a reply with neither result nor error")
    return reply.result
