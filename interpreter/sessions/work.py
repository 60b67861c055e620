"""Takes in a session's cells and commands, through the one door that all code passes."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from interpreter import models
from interpreter.common import limits
from interpreter.errors import Conflict, RequestError, TooMany, Unavailable
from interpreter.models import CloseReason, CommandRequest, ExecutionRequest
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import Done, LinkLost, Refused
from interpreter.sessions import notes
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs.books import Bookkeeping, Origin
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.history import History
from interpreter.sessions.jobs.job import Job, Scope, unfinished
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.jupyter.requests import Cell
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.kernels import Kernels
from interpreter.sessions.messages import Message
from interpreter.sessions.oversight.screening import Oversight, Submission, assignments
from interpreter.sessions.record import SessionRecord, now
from interpreter.sessions.requests import check_idempotency_key, fingerprint, timeout_for
from interpreter.sessions.runner import Runner

SomeJob = TypeVar("SomeJob", bound=Job[Any])


@asynccontextmanager
async def sandbox_faults(record: SessionRecord) -> AsyncIterator[None]:
    try:
        yield
    except LinkLost as error:
        record.require_open()
        raise Unavailable("sandbox_lost", notes.sandbox_lost(str(error)), retry_after_s=1) from None
    except TimeoutError:
        message = "The sandbox did not answer in time. Try again; running a cell replaces a stuck sandbox."
        raise Unavailable("sandbox_unresponsive", message, retry_after_s=5) from None


class Work:
    def __init__(
        self,
        scope: Scope,
        jobs: dict[str, Job[Any]],
        history: History,
        kernels: Kernels,
        relays: Relays,
        keeper: SandboxKeeper,
        runner: Runner,
        oversight: Oversight,
        facilities: Facilities,
        require_usable: Callable[[], None],
        close: Callable[[CloseReason], None],
    ) -> None:
        self._scope, self._record, self._log, self._settings = scope, scope.record, scope.log, scope.settings
        self._jobs, self._history, self._kernels, self._relays = jobs, history, kernels, relays
        self._keeper, self._runner, self._background = keeper, runner, facilities.background
        self._oversight, self._require_checkpoints = oversight, facilities.require_checkpoints
        self._require_usable, self._close = require_usable, close
        self._submission = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()

    @property
    def is_under_way(self) -> bool:
        return self._submission.locked() or any(not job.stands_aside for job in self._jobs.values())

    async def suspend(self) -> None:
        """Stop following the jobs. They stay as they are, for the next server."""
        await self._oversight.suspend()
        if running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    async def execute(
        self,
        principal: Principal,
        request: ExecutionRequest,
        key: str | None = None,
        asked: str | None = None,
    ) -> Execution:
        """`asked` is the request's fingerprint, where a front door's own request held more than this one."""
        if request.dry_run or request.rollback_on_error:
            self._require_checkpoints("make a dry run" if request.dry_run else "roll a cell back")

        def make(common: dict[str, Any], books: Bookkeeping) -> Execution:
            kernel_id = self._kernels.choose(request.kernel_id, request.language)
            if request.env:
                self._kernels.require_built_in(kernel_id, "take env for one cell")
                books.launch = {"metadata": {"cellblock_env": request.env}}
            own = {
                "allow_input": request.allow_input,
                "dry_run": request.dry_run,
                "rollback_on_error": request.rollback_on_error,
            }
            return self._execution(kernel_id, request.code, books, **common, **own)

        language = self._kernels.language_for(request.kernel_id, request.language)
        submission = Submission(principal, language, request.code, assignments(request.env))
        return await self._submit(
            Execution, make, submission, request.timeout_s, key, asked or fingerprint(request)
        )

    async def execute_for_jupyter(
        self, principal: Principal, kernel_id: str, client: str, request: Message, cell: Cell
    ) -> None:
        """Returns once it is queued, so that a whole notebook is there to abort if its first cell fails."""

        def make(common: dict[str, Any], books: Bookkeeping) -> Execution:
            books.origin = Origin(client=client, header=request.header, stop_on_error=cell.stop_on_error)
            books.launch = {"options": cell.options, "metadata": request.metadata}
            own = {"allow_input": cell.allow_stdin, "silent": cell.silent}
            return self._execution(self._kernels.named(kernel_id), cell.code, books, **common, **own)

        code = "\n".join([cell.code, *(cell.user_expressions or {}).values()])
        env = request.metadata.get("cellblock_env")
        inputs = assignments(env) if isinstance(env, dict) else []
        submission = Submission(principal, self._kernels.language_for(kernel_id, None), code, inputs)
        await self._submit(
            Execution, make, submission, self._settings.max_execution_timeout_s, None, "", until_stored=False
        )

    def _execution(self, kernel_id: str, code: str, books: Bookkeeping, **fields: Any) -> Execution:
        self._kernels.require_room(kernel_id, code)
        language = self._kernels.language(kernel_id)
        model = models.Execution(kernel_id=kernel_id, language=language, code=code, **fields)
        return Execution(self._scope, model, books)

    async def run_command(
        self, principal: Principal, request: CommandRequest, key: str | None = None, script: str | None = None
    ) -> Command:
        """`script` is the source of a file that it runs, for the guards and the audit log."""

        def make(common: dict[str, Any], books: Bookkeeping) -> Command:
            if sum(isinstance(job, Command) for job in unfinished(self._jobs)) >= limits.MAX_RUNNING_COMMANDS:
                message = (
                    f"The session has {limits.MAX_RUNNING_COMMANDS} commands running. Wait, or end some."
                )
                raise TooMany("too_many_commands", message, retry_after_s=1)
            books.launch = request.model_dump(include={"stdin", "keep_stdin_open", "cwd", "env"})
            return Command(self._scope, models.Command(**common, argv=request.argv), books)

        submission = Submission.of_command(principal, request, script)
        return await self._submit(Command, make, submission, request.timeout_s, key, fingerprint(request))

    async def _submit(
        self,
        kind: type[SomeJob],
        make: Callable[[dict[str, Any], Bookkeeping], SomeJob],
        submission: Submission,
        timeout_s: float | None,
        key: str | None,
        asked: str,
        *,
        until_stored: bool = True,
    ) -> SomeJob:
        """Whatever runs code gets its id, its limits, its verdict and its place in the logs here."""
        if key is not None:
            check_idempotency_key(key)
        # Held for unkeyed requests too, so that they do not overtake one that is looking up its key.
        async with self._submission:
            if key is not None and (earlier := await self._history.by_key(kind, key, asked)):
                return earlier
            self._require_usable()
            if self._log.failure:
                raise self._log.failure.with_traceback(None)
            timeout_s = timeout_for(timeout_s, self._record.limits, self._settings)
            job_id = str(uuid.uuid4())
            verdict = await self._oversight.screen(submission, kind.kind, job_id)
            if self._record.state == "hibernated" and verdict.action != "deny":
                # If it cannot wake now, a refusal can be retried, as a stored result could not.
                await self._keeper.attachment()
            self._require_usable()
            common = {
                "id": job_id,
                "session_id": self._record.id,
                "timeout_s": timeout_s,
                "created_at": now(),
            }
            job = make(
                common, Bookkeeping(number=self._record.jobs_made + 1, idempotency_key=key, fingerprint=asked)
            )
            self._record.jobs_made += 1
            self._jobs[job.id] = job
            self._relays.follow(job)
            job.span = telemetry.tracer.start_span(job.kind)
            job.save()
            self._oversight.admit(job, submission, verdict)
            self.begin(job)
        accepted = self._background.spawn(self._accept(job))
        if until_stored:
            await asyncio.shield(accepted)
        return job

    async def _accept(self, job: Job[Any]) -> None:
        try:
            await self._log.commit()
        except RequestError:
            # It cannot have been sent, as that too waits for the commit. A retry should run it.
            job.books.idempotency_key = None
            if not job.has_ended.is_set():
                job.end("cancelled", None, notes.NOT_STORED)
            raise

    def begin(self, job: Job[Any]) -> None:
        running = self._background.spawn(self._run(job, self._oversight.line_up(job)))
        self._running.add(running)
        running.add_done_callback(self._running.discard)

    async def _run(self, job: Job[Any], ahead: Job[Any] | None) -> None:
        if job.stands_aside:
            await self._oversight.wait_aside(job, ahead)
        await self._runner.run(job)
        if self._record.is_one_shot:
            self._close("finished")
        await self._log.commit(patiently=True)
        del self._jobs[job.id]
        self._oversight.report(job)

    async def _tell_job(self, job: Job[Any], name: str, arguments: dict[str, Any], data: bytes = b"") -> None:
        if job.stands_aside:
            raise Conflict("awaiting_approval", f"The {job.kind} has not started: it waits for an approver.")
        await job.delivery()
        supervisor = job.supervisor
        if job.has_stopped.is_set() or supervisor is None:
            raise Conflict("already_finished", f"The {job.kind} has ended, with status {job.model.status}.")
        async with sandbox_faults(self._record):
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
                    await self._log.next_progress.wait()

    async def feed(self, command: Command, data: bytes, *, close: bool) -> None:
        await self._tell_job(command, "feed", {"close": close}, data)

    async def signal(self, command: Command, name: str) -> None:
        await self._tell_job(command, "signal", {"signal": name})
