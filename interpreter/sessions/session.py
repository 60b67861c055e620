"""A session: a workspace, its kernels, and the one gate that all code passes."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from interpreter import limits, models
from interpreter.errors import Conflict, Gone, Invalid, RequestError, TooMany, Unavailable
from interpreter.models import CloseReason, CommandRequest, ExecutionRequest
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.supervisor import Done, LinkLost, Refused, Supervisor
from interpreter.sessions import notes
from interpreter.sessions.commands import Command
from interpreter.sessions.dispatch import Dispatcher
from interpreter.sessions.executions import Execution
from interpreter.sessions.files import Files
from interpreter.sessions.history import History
from interpreter.sessions.jobs import Bookkeeping, Job, Origin, Scope, fingerprint
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.jupyter.requests import Cell
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.kernels import Kernels
from interpreter.sessions.log import SessionLog
from interpreter.sessions.messages import Message
from interpreter.sessions.record import SessionRecord, now
from interpreter.sessions.requests import refuse_reserved, timeout_for
from interpreter.sessions.runner import Runner
from interpreter.settings import Settings
from interpreter.store.queries import Store
from interpreter.tasks import Background

SomeJob = TypeVar("SomeJob", bound=Job[Any])


class Session:
    def __init__(
        self,
        record: SessionRecord,
        last_seq: int,
        settings: Settings,
        store: Store,
        backend: Backend,
        background: Background,
    ) -> None:
        self.record, self.id = record, record.id
        self._settings, self._background = settings, background
        self.log = SessionLog(record, last_seq, store, settings.log_quota_mb * limits.MIB, background)
        self._scope = Scope(record, self.log, settings)
        self._jobs: dict[str, Job[Any]] = {}
        self._visitors = 0
        self._submission = asyncio.Lock()
        self.relays = Relays(self._jobs, background)
        dispatcher = Dispatcher(self._scope, self._jobs, self.relays)
        self._keeper = SandboxKeeper(
            self._scope, backend, background, dispatcher.apply, dispatcher.lose_sandbox
        )
        self._runner = Runner(self._scope, self._keeper)
        self.history = History(self._scope, store, self._jobs)
        self.kernels = Kernels(self._scope, self._jobs, self._runner, self.relays, self._visit, background)
        self.files = Files(self._visit, settings.max_upload_mb)
        self.has_started = asyncio.Event()
        self.has_closed = asyncio.Event()

    def view(self) -> models.Session:
        record = self.record
        fields = {name: getattr(record, name) for name in models.Session.model_fields if name != "busy"}
        fields |= {"image": record.image.name, "name": None if record.is_one_shot else record.name}
        return models.Session(**fields, busy=bool(self._unfinished()))

    def _unfinished(self) -> list[Job[Any]]:
        return [job for job in self._jobs.values() if not job.has_ended.is_set()]

    @property
    def memory_mb(self) -> int:
        return self.record.limits.memory_mb

    def memory_bytes(self) -> int:
        return self._keeper.memory_bytes()

    async def start(self) -> None:
        await self.kernels.start(self.id)
        self.record.require_open()
        self.record.state = "running"
        self.log.append("session", state="running", change="started")
        await self.log.commit()
        self.has_started.set()

    async def resume(self) -> None:
        """Carry on from what a server that died had stored."""
        await self.log.measure()
        jobs = await self.history.reload_unfinished()
        self._jobs.update((job.id, job) for job in jobs)
        for job in jobs:
            self.relays.follow(job)
            self.relays.expect_return(job)
        self.record.last_activity = now()
        if self.record.sandbox_id:
            await self._keeper.adopt(self.record.sandbox_id)
        for job in jobs:
            self._background.spawn(self._run(job))
        self.has_started.set()
        if self.record.is_one_shot and not jobs:
            self.close("finished")

    def expiry(self) -> CloseReason | None:
        """A session that is working is never idle, and its lifetime ends only when that work does."""
        if self._visitors or self._jobs or self.record.state != "running":
            return None
        if self._is_past_lifetime():
            return "ttl"
        if self.relays.has_connections:
            self.record.last_activity = now()
        is_idle = (now() - self.record.last_activity).total_seconds() >= self._settings.idle_timeout_s
        return "idle_timeout" if is_idle else None

    def _is_past_lifetime(self) -> bool:
        ttl_s = self.record.limits.ttl_s
        return ttl_s is not None and (now() - self.record.created_at).total_seconds() >= ttl_s

    def close(self, reason: CloseReason) -> None:
        record = self.record
        if record.state == "closed":
            return
        self._keeper.release()
        # The newest first, or a notebook's queued cells would be aborted with no reason given.
        for job in reversed(self._unfinished()):
            job.model.state_lost = True
            job.end("killed" if job.model.started_at else "cancelled", None, notes.session_closed(reason))
        record.state, record.close_reason, record.closed_at = "closed", reason, now()
        record.sandbox_id, record.env = None, {}
        self.log.append("session", state="closed", change="closed", close_reason=reason)
        for kernel_id in record.kernels:
            self.relays.close(kernel_id)
        self.has_started.set()
        self.has_closed.set()

    def _require_time_left(self) -> None:
        self.record.require_open()
        if self.record.state == "running" and self._is_past_lifetime():
            raise Gone("session_expired", "The session has expired: its ttl_s is over. Create a new one.")

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Supervisor]:
        """For all that needs the sandbox but runs no code. It counts as work."""
        self._require_time_left()
        if self._visitors >= limits.MAX_SANDBOX_REQUESTS:
            message = (
                f"The session has {limits.MAX_SANDBOX_REQUESTS} requests under way. Wait for one to end."
            )
            raise TooMany("too_many_requests", message, retry_after_s=1)
        self._visitors += 1
        try:
            async with self._sandbox_faults():
                yield await self._keeper.supervisor()
        finally:
            self._visitors -= 1
            self.record.last_activity = now()

    @asynccontextmanager
    async def _sandbox_faults(self) -> AsyncIterator[None]:
        try:
            yield
        except LinkLost as error:
            self.record.require_open()
            raise Unavailable("sandbox_lost", notes.sandbox_lost(str(error)), retry_after_s=1) from None
        except TimeoutError:
            message = (
                "The sandbox did not answer in time. Try again; running a cell replaces a stuck sandbox."
            )
            raise Unavailable("sandbox_unresponsive", message, retry_after_s=5) from None

    async def execute(
        self, request: ExecutionRequest, key: str | None = None, asked: str | None = None
    ) -> Execution:
        """`asked` is the request's fingerprint, where a front door's own request held more than this one."""
        refuse_reserved(dry_run=request.dry_run, rollback_on_error=request.rollback_on_error)

        def make(common: dict[str, Any], books: Bookkeeping) -> Execution:
            kernel_id = self.kernels.choose(request.kernel_id, request.language)
            return self._execution(kernel_id, request.code, books, **common, allow_input=request.allow_input)

        return await self._submit(Execution, make, request.timeout_s, key, asked or fingerprint(request))

    async def execute_for_jupyter(self, kernel_id: str, client: str, request: Message, cell: Cell) -> None:
        """Returns once it is queued, so that a whole notebook is there to abort if its first cell fails."""

        def make(common: dict[str, Any], books: Bookkeeping) -> Execution:
            books.origin = Origin(client=client, header=request.header, stop_on_error=cell.stop_on_error)
            books.launch = {"options": cell.options, "metadata": request.metadata}
            own = {"allow_input": cell.allow_stdin, "silent": cell.silent}
            return self._execution(self.kernels.named(kernel_id), cell.code, books, **common, **own)

        await self._submit(
            Execution, make, self._settings.max_execution_timeout_s, None, "", until_stored=False
        )

    def _execution(self, kernel_id: str, code: str, books: Bookkeeping, **fields: Any) -> Execution:
        self.kernels.require_room(kernel_id, code)
        language = self.kernels.language(kernel_id)
        model = models.Execution(kernel_id=kernel_id, language=language, code=code, **fields)
        return Execution(self._scope, model, books)

    async def run_command(self, request: CommandRequest, key: str | None = None) -> Command:
        def make(common: dict[str, Any], books: Bookkeeping) -> Command:
            if sum(isinstance(job, Command) for job in self._unfinished()) >= limits.MAX_RUNNING_COMMANDS:
                message = (
                    f"The session has {limits.MAX_RUNNING_COMMANDS} commands running. Wait, or end some."
                )
                raise TooMany("too_many_commands", message, retry_after_s=1)
            books.launch = request.model_dump(include={"stdin", "keep_stdin_open", "cwd", "env"})
            return Command(self._scope, models.Command(**common, argv=request.argv), books)

        return await self._submit(Command, make, request.timeout_s, key, fingerprint(request))

    async def _submit(
        self,
        kind: type[SomeJob],
        make: Callable[[dict[str, Any], Bookkeeping], SomeJob],
        timeout_s: float | None,
        key: str | None,
        asked: str,
        *,
        until_stored: bool = True,
    ) -> SomeJob:
        """The gate: whatever runs code gets its id, its limits and its place in the log here."""
        if key is not None and not 0 < len(key) <= limits.MAX_IDEMPOTENCY_KEY_CHARS:
            message = f"An Idempotency-Key has 1 to {limits.MAX_IDEMPOTENCY_KEY_CHARS} characters."
            raise Invalid("invalid_request", message)
        # Held for unkeyed requests too, so that they do not overtake one that is looking up its key.
        async with self._submission:
            if key is not None and (earlier := await self.history.by_key(kind, key, asked)):
                return earlier
            self._require_time_left()
            if self.log.failure:
                raise self.log.failure.with_traceback(None)
            timeout_s = timeout_for(timeout_s, self.record.limits, self._settings)
            common = {
                "id": str(uuid.uuid4()),
                "session_id": self.id,
                "timeout_s": timeout_s,
                "created_at": now(),
            }
            job = make(
                common, Bookkeeping(number=self.record.jobs_made + 1, idempotency_key=key, fingerprint=asked)
            )
            self.record.jobs_made += 1
            self._jobs[job.id] = job
            self.relays.follow(job)
            job.save()
            self._background.spawn(self._run(job))
        accepted = self._background.spawn(self._accept(job))
        if until_stored:
            await asyncio.shield(accepted)
        return job

    async def _accept(self, job: Job[Any]) -> None:
        try:
            await self.log.commit()
        except RequestError:
            # It cannot have been sent, as that too waits for the commit. A retry should run it.
            job.books.idempotency_key = None
            if not job.has_ended.is_set():
                job.end("cancelled", None, notes.NOT_STORED)
            raise

    async def _run(self, job: Job[Any]) -> None:
        await self._runner.run(job)
        if self.record.is_one_shot:
            self.close("finished")
        await self.log.commit(patiently=True)
        del self._jobs[job.id]

    async def _tell_job(self, job: Job[Any], name: str, arguments: dict[str, Any], data: bytes = b"") -> None:
        await job.delivery()
        supervisor = self._keeper.live
        if job.has_ended.is_set() or supervisor is None:
            raise Conflict("already_finished", f"The {job.kind} has ended, with status {job.model.status}.")
        async with self._sandbox_faults():
            try:
                await supervisor.call(name, {"job": job.id, **arguments}, Done, parts=[data])
            except Refused as refusal:
                known = refusal.code in ("stdin_closed", "not_waiting_for_input")
                code = refusal.code if known else "already_finished"
                raise Conflict(code, f"The {job.kind} cannot take this: {refusal.message}.") from None

    async def answer(self, execution: Execution, value: str) -> None:
        if execution.model.status != "waiting_for_input":
            message = f"The execution is not waiting for input: its status is {execution.model.status}."
            raise Conflict("not_waiting_for_input", message)
        prompt = execution.model.input_request
        await self._tell_job(execution, "answer", {"value": value})
        # The journal confirms it, a moment after the reply.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.unresponsive_s):
                while execution.model.input_request is prompt:
                    await self.log.next_progress.wait()

    async def feed(self, command: Command, data: bytes, *, close: bool) -> None:
        await self._tell_job(command, "feed", {"close": close}, data)

    async def signal(self, command: Command, name: str) -> None:
        await self._tell_job(command, "signal", {"signal": name})
