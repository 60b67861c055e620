"""A session: a workspace, its kernels, and the one gate that all code passes."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

from interpreter import limits, models
from interpreter.errors import Conflict, Gone, Invalid, RequestError, TooMany, Unavailable
from interpreter.models import CloseReason, CommandRequest, ExecutionRequest
from interpreter.sandbox.supervisor import Done, LinkLost, Refused, Supervisor
from interpreter.sessions import notes
from interpreter.sessions.admission import Room
from interpreter.sessions.commands import Command
from interpreter.sessions.dispatch import Dispatcher
from interpreter.sessions.executions import Execution
from interpreter.sessions.facilities import Facilities, shutting_down
from interpreter.sessions.files import Files
from interpreter.sessions.gate import Gate
from interpreter.sessions.history import History
from interpreter.sessions.idleness import Idleness
from interpreter.sessions.jobs import Bookkeeping, Job, Origin, Scope, fingerprint
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.jupyter.requests import Cell
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.kernels import Kernels
from interpreter.sessions.log import SessionLog
from interpreter.sessions.messages import Message
from interpreter.sessions.record import SessionRecord, now
from interpreter.sessions.requests import timeout_for
from interpreter.sessions.revival import Heritage
from interpreter.sessions.runner import Runner
from interpreter.sessions.saver import Saver
from interpreter.sessions.trials import Trials
from interpreter.tasks import first_of

logger = logging.getLogger(__name__)
SomeJob = TypeVar("SomeJob", bound=Job[Any])


class Session:
    def __init__(self, record: SessionRecord, last_seq: int, facilities: Facilities) -> None:
        self.record, self.id = record, record.id
        settings, background = facilities.settings, facilities.background
        self._facilities, self._settings, self._background = facilities, settings, background
        store, quota_mb = facilities.store, settings.log_quota_mb
        if record.is_ephemeral:
            store, quota_mb = facilities.ephemeral_store, min(quota_mb, settings.ephemeral_log_quota_mb)
        self.log = SessionLog(record, last_seq, store, quota_mb * limits.MIB, background)
        scope = self._scope = Scope(record, self.log, settings)
        self._jobs: dict[str, Job[Any]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._visitors = 0
        self._submission = asyncio.Lock()
        self._gate = Gate()
        self.relays = Relays(self._jobs, background)
        dispatcher = Dispatcher(scope, self._jobs, self.relays)
        keeper = self._keeper = SandboxKeeper(scope, facilities, dispatcher)
        self.saver = Saver(scope, facilities, keeper, self._gate, self._unfinished)
        self.idleness = Idleness(scope, keeper, self.saver, background, self._is_working)
        trials = Trials(scope, facilities, keeper, self.saver, self._gate, dispatcher)
        self._runner = Runner(scope, keeper, self._gate, trials)
        self.history = History(scope, store, self._jobs)
        self.kernels = Kernels(scope, self._jobs, self._runner, self.relays, self._visit, background)
        self.files = Files(self._visit, settings.max_upload_mb)
        self.has_started = asyncio.Event()
        self.on_close: Callable[[], None] = lambda: None

    def view(self) -> models.Session:
        record = self.record
        return models.Session(
            id=self.id,
            name=None if record.is_one_shot else record.name,
            state=record.state,
            close_reason=record.close_reason,
            busy=bool(self._unfinished()),
            frozen=self.is_frozen,
            ephemeral=record.is_ephemeral,
            image=record.image.name,
            limits=record.limits,
            metadata=record.metadata,
            created_at=record.created_at,
            last_activity=record.last_activity,
        )

    @property
    def is_frozen(self) -> bool:
        return self._keeper.current is not None and self._keeper.current.is_frozen

    def _unfinished(self) -> list[Job[Any]]:
        return [job for job in self._jobs.values() if not job.has_ended.is_set()]

    def _is_working(self) -> bool:
        return bool(self._visitors or self._jobs or self._submission.locked() or not self._gate.is_empty)

    def start(self, room: Room, heritage: Heritage | None) -> asyncio.Task[None]:
        """It holds on to its heritage, since whoever asked for it may leave."""

        async def begin() -> None:
            await self._keeper.attachment(heritage)
            self.record.require_open()
            self.record.state = "running"
            self.log.append("session", state="running", change="started")
            await self.log.commit()
            self.has_started.set()
            logger.info("session started", extra={"session": self.id, "image": self.record.image.name})

        def on_done(task: asyncio.Task[None]) -> None:
            held.close()
            if task.cancelled() or task.exception():
                self.close("start_failed")

        self._keeper.room, held = room, ExitStack()
        if heritage:
            heritage.hold(held, self._facilities.vault)
        starting = self._background.spawn(begin())
        starting.add_done_callback(on_done)
        return starting

    async def reload(self) -> None:
        """Read what an earlier server had stored."""
        await self.log.measure()
        for job in await self.history.reload_unfinished():
            self._jobs[job.id] = job
            self.relays.follow(job)
            self.relays.expect_return(job)

    def checkpoints(self) -> list[str]:
        """Those that its cells may yet be rolled back to."""
        return [
            job.books.undo.checkpoint for job in self._unfinished() if job.books.undo and job.model.started_at
        ]

    async def carry_on(self) -> None:
        record, jobs = self.record, list(self._jobs.values())
        if record.state == "running":
            record.last_activity = now()
            self._keeper.room = self._facilities.admission.occupy(record.limits.memory_mb)
        if record.sandbox_id:
            await self._keeper.adopt(record.sandbox_id)
        # Those that had started get their places at the gate back first.
        for job in sorted(jobs, key=lambda job: job.model.started_at is None):
            self._begin(job)
        self.has_started.set()
        if record.is_one_shot and not jobs:
            self.close("finished")

    def turn_away(self) -> None:
        record = self.record
        if record.is_ephemeral or record.state == "starting" or (record.is_one_shot and not self._jobs):
            self.close("shutdown")
            return
        for trial in reversed(self._trials()):
            trial.note(notes.TRIAL_AT_SHUTDOWN)
            trial.stop("cancel")
        self.log.dismiss_waiters(shutting_down())

    def _trials(self) -> list[Execution]:
        cells = (job for job in self._unfinished() if isinstance(job, Execution))
        return [cell for cell in cells if cell.model.dry_run or cell.model.rollback_on_error]

    async def put_away(self) -> None:
        """Hibernate, in mid-cell if need be. Failing that, the sandbox is left for the next server."""
        for trial in self._trials():
            await first_of(trial.has_ended, within_s=self._settings.start_timeout_s)
        if running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)
        try:
            await self._keeper.settle()
            if self.record.state == "running" and not self.checkpoints():
                await self.saver.hibernate("shutdown")
        except RequestError as error:
            if self.record.state != "closed":
                logger.warning("a sandbox is left running", extra={"session": self.id, "why": error.message})
        await self._keeper.let_go()

    async def hibernate(self) -> None:
        self.require_usable()
        await asyncio.shield(self._background.spawn(self.saver.hibernate("request")))
        await self.log.commit()

    async def wake(self) -> None:
        async with self._visit():
            pass

    def close(self, reason: CloseReason) -> None:
        record = self.record
        if record.state == "closed":
            return
        self._keeper.vacate()
        # The newest first, or a notebook's queued cells would be aborted with no reason given.
        for job in reversed(self._unfinished()):
            job.model.state_lost = True
            job.end("killed" if job.model.started_at else "cancelled", None, notes.session_closed(reason))
        if record.saved:
            self._facilities.vault.may_hold_garbage.set()
        record.state, record.close_reason, record.closed_at = "closed", reason, now()
        record.sandbox_id, record.saved, record.template, record.env = None, None, None, {}
        self.log.append("session", state="closed", change="closed", close_reason=reason)
        for kernel_id in record.kernels:
            self.relays.close(kernel_id)
        self.has_started.set()
        self.on_close()

    def require_usable(self) -> None:
        self.record.require_open()
        self._facilities.require_serving()
        if self.record.state != "starting" and self.record.is_past_lifetime():
            raise Gone("session_expired", "The session has expired: its ttl_s is over. Create a new one.")

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Supervisor]:
        """For all that needs the sandbox but runs no code. It counts as work."""
        self.require_usable()
        if self._visitors >= limits.MAX_SANDBOX_REQUESTS:
            message = (
                f"The session has {limits.MAX_SANDBOX_REQUESTS} requests under way. Wait for one to end."
            )
            raise TooMany("too_many_requests", message, retry_after_s=1)
        self._visitors += 1
        try:
            async with self._gate.enter("visit"), self._sandbox_faults():
                yield (await self._keeper.attachment()).supervisor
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

        def make(common: dict[str, Any], books: Bookkeeping) -> Execution:
            kernel_id = self.kernels.choose(request.kernel_id, request.language)
            own = {
                "allow_input": request.allow_input,
                "dry_run": request.dry_run,
                "rollback_on_error": request.rollback_on_error,
            }
            return self._execution(kernel_id, request.code, books, **common, **own)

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
            self.require_usable()
            if self.log.failure:
                raise self.log.failure.with_traceback(None)
            timeout_s = timeout_for(timeout_s, self.record.limits, self._settings)
            if self.record.state == "hibernated":
                # If it cannot wake now, a refusal can be retried, as a stored result could not.
                await self._keeper.attachment()
                self.require_usable()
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
            self._begin(job)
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

    def _begin(self, job: Job[Any]) -> None:
        running = self._background.spawn(self._run(job))
        self._running.add(running)
        running.add_done_callback(self._running.discard)

    async def _run(self, job: Job[Any]) -> None:
        await self._runner.run(job)
        if self.record.is_one_shot:
            self.close("finished")
        await self.log.commit(patiently=True)
        del self._jobs[job.id]

    async def _tell_job(self, job: Job[Any], name: str, arguments: dict[str, Any], data: bytes = b"") -> None:
        await job.delivery()
        supervisor = job.supervisor
        if job.has_stopped.is_set() or supervisor is None:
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
