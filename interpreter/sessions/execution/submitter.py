"""Takes in a session's cells and commands. All code, from every front door, passes through here."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from interpreter import models
from interpreter.common.clock import now
from interpreter.errors import Conflict, RequestError
from interpreter.models import CommandRequest, ExecutionRequest, FunctionResultRequest
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.argument_schemas import require_usable_schemas
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.enforcement.screening import Screener, Submission, assignments
from interpreter.sessions.execution.kernels import Kernels
from interpreter.sessions.execution.run_files import RunFiles
from interpreter.sessions.execution.runner import ending_on_fault
from interpreter.sessions.execution.scheduler import JobScheduler
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.function_calls import not_pending
from interpreter.sessions.jobs.history import JobHistory
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jobs.metadata import Fetch, Functions, JobMetadata, JupyterRequest
from interpreter.sessions.jupyter.requests import Cell
from interpreter.sessions.messages import Json, Message
from interpreter.sessions.request_checks import resolve_timeout, resolve_user
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State

SomeJob = TypeVar("SomeJob", bound=Job[Any])


class JobSubmitter:
    """Turns each request into a job with an id, a time limit, a verdict and an audit record."""

    def __init__(
        self,
        context: SessionContext,
        history: JobHistory,
        kernels: Kernels,
        screener: Screener,
        scheduler: JobScheduler,
        controller: SandboxController,
    ) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._history, self._kernels, self._screener = history, kernels, screener
        self._scheduler, self._controller = scheduler, controller
        self._one_at_a_time = asyncio.Lock()

    @property
    def has_work(self) -> bool:
        """Whether a job is being submitted, is queued or is running."""
        return self._one_at_a_time.locked() or self._scheduler.has_work

    async def execute(
        self,
        principal: Principal,
        request: ExecutionRequest,
        key: IdempotencyKey | str | None = None,
        *,
        script: str | None = None,
        extract_data: bool = False,
        run_files: RunFiles | None = None,
        as_script: bool = False,
    ) -> Execution:
        """Queue a cell, and return it once it is stored.

        `key` is the client's Idempotency-Key. It comes ready made where the cell is part of a larger request.
        `script` is source that the cell holds in quotes, which would hide it from the guards.
        With `extract_data`, the Python kernel adds the data of its figures and DataFrames to their displays.
        `run_files` are uploaded unless the guards reject the cell, and only by a key's first attempt.
        With `as_script`, the Python kernel runs the cell in a process of its own, and keeps nothing of it.
        """
        if request.dry_run or request.rollback_on_error:
            self._context.require_checkpoints("make a dry run" if request.dry_run else "roll a cell back")
        if request.functions:
            await require_usable_schemas(self._record.project_id, request.functions)

        def build(fields: Json, metadata: JobMetadata) -> Execution:
            kernel_id = self._kernels.choose(request.kernel_id, request.language)
            if request.env:
                self._kernels.require_built_in(kernel_id, "take env for one cell")
                metadata.launch_arguments = {"metadata": {"cellblock_env": request.env}}
            if request.functions:
                self._kernels.require_python(kernel_id, "call functions")
                metadata.functions = Functions(
                    declarations=request.functions, timeout_s=request.function_timeout_s
                )
                fields["functions"] = [function.name for function in request.functions]
            if run_files and run_files.stdin is not None:
                metadata.launch_arguments.setdefault("metadata", {})["cellblock_stdin"] = run_files.stdin_path
            if run_files and run_files.to_fetch:
                metadata.fetch = Fetch(paths=run_files.to_fetch)
            if as_script:
                metadata.launch_arguments.setdefault("metadata", {})["cellblock_script"] = True
            if extract_data:
                metadata.launch_arguments.setdefault("metadata", {})["cellblock_extract_data"] = True
            fields |= request.model_dump(include={"code", "allow_input", "dry_run", "rollback_on_error"})
            return self._execution(kernel_id, fields, metadata)

        async def prepare() -> None:
            if request.functions:
                await self._require_support_for_functions()
            if run_files:
                await run_files.upload(principal)

        language = self._kernels.language_for(request.kernel_id, request.language)
        inputs = [*assignments(request.env), *filter(None, [script, run_files.stdin if run_files else None])]
        submission = Submission(principal, language, request.code, inputs)
        key = key if isinstance(key, IdempotencyKey) else IdempotencyKey.of(key, request)
        return await self._submit(Execution, build, submission, request.timeout_s, key, prepare=prepare)

    async def answer_function(
        self, principal: Principal, cell: Execution, answer: FunctionResultRequest
    ) -> None:
        """Answer one of a cell's function calls, and wait until the code has the answer."""
        principal.require("run")
        if (calls := cell.function_calls) is None:
            raise not_pending(cell, answer.id)
        number = calls.number_of(answer.id)
        # Not `require_usable`: work that was accepted may outlast the session's lifetime.
        self._log.require_serving()
        self._log.require_writable()
        if self._context.state.is_in(State.HIBERNATED, State.WAKING):
            # If it cannot wake now, the caller must hear of that, and try again.
            await self._controller.acquire()
        is_first = calls.take_answer(answer, principal.actor)
        while calls.is_open(number):
            if blocker := self._log.blocked_by:
                raise blocker.with_traceback(None)
            await self._log.next_write.wait()
        if not is_first:
            raise not_pending(cell, answer.id)

    async def execute_for_jupyter(
        self, principal: Principal, kernel_id: str, client: str, request: Message, cell: Cell
    ) -> None:
        """Queue a notebook's cell, without waiting for it to be stored.

        A whole notebook is then in the queue, to be aborted if its first cell fails.
        """

        def build(fields: Json, metadata: JobMetadata) -> Execution:
            metadata.jupyter_request = JupyterRequest(
                client=client, header=request.header, stop_on_error=cell.stop_on_error
            )
            metadata.launch_arguments = {"options": cell.options, "metadata": request.metadata}
            fields |= {"code": cell.code, "allow_input": cell.allow_stdin, "silent": cell.silent}
            return self._execution(self._kernels.resolve(kernel_id), fields, metadata)

        code = "\n".join([cell.code, *(cell.user_expressions or {}).values()])
        env = request.metadata.get("cellblock_env")
        inputs = assignments(env) if isinstance(env, dict) else []
        submission = Submission(principal, self._kernels.language_for(kernel_id, None), code, inputs)
        timeout_s = self._context.settings.max_execution_timeout_s
        await self._submit(Execution, build, submission, timeout_s, None, until_stored=False)

    def _execution(self, kernel_id: str, fields: Json, metadata: JobMetadata) -> Execution:
        model = models.Execution(kernel_id=kernel_id, language=self._kernels.language(kernel_id), **fields)
        return Execution(self._context, model, metadata)

    async def run_command(
        self,
        principal: Principal,
        request: CommandRequest,
        key: str | None = None,
        script: str | None = None,
        stdin_in_file: str | None = None,
    ) -> Command:
        """Start a command, and return it once it is stored.

        `script` is the source of a file that it runs, for the guards and the audit log. `stdin_in_file` is
        what it will read from a file in place of `stdin`, which the guards must see all the same.
        """

        def build(fields: Json, metadata: JobMetadata) -> Command:
            metadata.launch_arguments = request.model_dump(include={"stdin", "keep_stdin_open", "cwd", "env"})
            if user := resolve_user(request.user, self._context.record.image):
                metadata.launch_arguments["user"] = user
            return Command(self._context, models.Command(**fields, argv=request.argv), metadata)

        submission = Submission.of_command(principal, request, script)
        submission.inputs.extend(filter(None, [stdin_in_file]))
        return await self._submit(
            Command, build, submission, request.timeout_s, IdempotencyKey.of(key, request)
        )

    async def _submit(
        self,
        kind: type[SomeJob],
        build: Callable[[Json, JobMetadata], SomeJob],
        submission: Submission,
        timeout_s: float | None,
        key: IdempotencyKey | None,
        *,
        until_stored: bool = True,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> SomeJob:
        """Screen a submission, `build` its job from the fields that all jobs have, and start that job.

        `prepare` readies the sandbox for a job that is not rejected.
        """
        context, record = self._context, self._record
        # Held for unkeyed requests too, so that they do not overtake one that is looking up its key.
        async with self._one_at_a_time:
            if key and (earlier := await self._history.find_by_key(kind, key)):
                return earlier
            context.require_usable()
            self._log.require_writable()
            if key and not record.is_one_shot:
                await context.coordinator.claim_job_key(record, key)
            timeout_s = resolve_timeout(timeout_s, record.limits, context.settings)
            job_id = str(uuid.uuid4())
            verdict = await self._screener.screen(submission, kind.kind, job_id)
            if context.state.is_in(State.HIBERNATED, State.WAKING) and verdict.action != "deny":
                # If it cannot wake now, a refusal can be retried, as a stored result could not.
                await self._controller.acquire()
            if prepare and verdict.action != "deny":
                await prepare()
            context.require_usable()
            metadata = JobMetadata(number=record.jobs_made + 1)
            if key:
                metadata.idempotency_key, metadata.fingerprint = key.value, key.fingerprint
            job = build(
                {"id": job_id, "session_id": record.id, "timeout_s": timeout_s, "created_at": now()}, metadata
            )
            self._scheduler.add(job)
            record.jobs_made += 1
            with ending_on_fault(job):
                job.span = telemetry.tracer.start_span(job.kind)
                job.save()
                self._screener.apply_verdict(job, submission, verdict)
            self._scheduler.start(job)
        storing = context.background.spawn(self._store(job))
        if until_stored:
            await asyncio.shield(storing)
        return job

    async def _require_support_for_functions(self) -> None:
        if not (await self._controller.acquire()).supervisor.has_functions:
            message = (
                "The session was started by an earlier release, and cannot call functions. Start a new one."
            )
            raise Conflict("session_too_old", message)

    async def _store(self, job: Job[Any]) -> None:
        """Wait until a new job is stored. If it cannot be, cancel it and free its key."""
        try:
            await self._log.commit()
        except RequestError:
            # It cannot have been sent, as that too waits for the commit. A retry should run it.
            job.metadata.idempotency_key = None
            if not job.has_ended.is_set():
                job.end("cancelled", None, notes.NOT_STORED)
            raise
