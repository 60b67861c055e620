"""Lets the runs of a batch with `reuse_sandboxes` follow each other in one sandbox.

Each runs as a script in a new process, and the supervisor then removes its files. A sandbox is given up at
any doubt, so a run that misbehaves costs only the time to start another.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from interpreter.errors import Gone, RequestError
from interpreter.models import RunRequest
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import EmptyReply, Refused
from interpreter.sessions.creation import SessionCreator, submit_run
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.run_attempts import RunAttempts
from interpreter.sessions.session import Session

# It bounds what builds up unseen, such as System V shared memory.
_MOST_RUNS = 100
_LONGEST_UNUSED_S = 1
# Runs that agree in these can have the same sandbox.
_SANDBOX_FIELDS = {"image", "limits", "env", "egress", "volumes"}


@dataclass(eq=False)
class _Sandbox:
    """A one-shot session that is kept open between runs."""

    session: Session
    kind: tuple[str, str]
    """Its batch's id, and the fields of the runs that it can take."""
    kept_open: ExitStack
    """Closing this closes the session, as soon as it has no job."""
    can_be_reset: bool = False
    timer: asyncio.TimerHandle | None = None

    @property
    def is_fit(self) -> bool:
        """Whether it is as it started, as far as the server knows."""
        record = self.session.record
        is_here = record.state == "running" and self.session.log.move is None
        has_leftovers = record.last_loss or record.background_output or record.held_output
        # A run must have its whole lifetime, if the operator has set one.
        has_more_to_give = record.jobs_made < _MOST_RUNS and record.limits.ttl_s is None
        return self.can_be_reset and is_here and has_more_to_give and not has_leftovers


class SandboxReuse:
    """Runs a batch's runs in the sandboxes that its earlier ones on this node have left."""

    def __init__(self, creator: SessionCreator, attempts: RunAttempts) -> None:
        self._creator, self._attempts = creator, attempts
        self._unused: list[_Sandbox] = []

    @asynccontextmanager
    async def run(
        self, principal: Principal, request: RunRequest, key: IdempotencyKey, batch_id: str
    ) -> AsyncIterator[Execution]:
        """Yield a run's cell, or that of an earlier attempt with its key. The block waits for its end."""
        while (earlier := await self._attempts.find(principal, key)) is None:
            kind = batch_id, request.model_dump_json(include=_SANDBOX_FIELDS)
            sandbox = self._take(kind) or await self._start(principal, request, kind)
            with ExitStack() as stack:
                stack.callback(sandbox.kept_open.close)
                if cell := await self._submit(principal, sandbox.session, request, key):
                    yield cell
                    has_ended_well = cell.model.status in ("ok", "error") and cell.model.cause is None
                    if has_ended_well and sandbox.is_fit and await _ask(sandbox.session, "reset"):
                        stack.pop_all()
                        self._keep(sandbox)
                    return
        yield earlier[1]

    async def _submit(
        self, principal: Principal, session: Session, request: RunRequest, key: IdempotencyKey
    ) -> Execution | None:
        """Queue a run's cell. Return None if another attempt has its key, or the session has just closed."""
        jobs_made = session.record.jobs_made
        try:
            with suppress(Gone):
                if await self._attempts.claim(session, key):
                    return await submit_run(principal, session, request, key, as_script=True)
            return None
        finally:
            if session.record.jobs_made == jobs_made:
                await asyncio.shield(self._attempts.give_up(session, key))

    async def _start(self, principal: Principal, request: RunRequest, kind: tuple[str, str]) -> _Sandbox:
        # The slot that this run has was the last run's, whose sandbox is of another kind.
        if self._unused:
            self._discard(self._unused[0])
        without_metadata = request.model_copy(update={"metadata": {}})
        session = await self._creator.create_for_runs(principal, without_metadata, kind[0])
        with ExitStack() as stack:
            stack.enter_context(session.scheduler.kept_open())
            can_be_reset = await _ask(session, "note_baseline")
            return _Sandbox(session, kind, stack.pop_all(), can_be_reset)

    def _keep(self, sandbox: _Sandbox) -> None:
        sandbox.timer = asyncio.get_running_loop().call_later(_LONGEST_UNUSED_S, self._discard, sandbox)
        self._unused.append(sandbox)

    def _take(self, kind: tuple[str, str]) -> _Sandbox | None:
        found = next((sandbox for sandbox in self._unused if sandbox.kind == kind and sandbox.is_fit), None)
        if found:
            self._remove(found)
        return found

    def _remove(self, sandbox: _Sandbox) -> None:
        assert sandbox.timer is not None
        sandbox.timer.cancel()
        self._unused.remove(sandbox)

    def _discard(self, sandbox: _Sandbox) -> None:
        self._remove(sandbox)
        sandbox.kept_open.close()

    def discard_unused(self, batch_id: str | None = None) -> None:
        """Close the sandboxes that wait for a batch's next run, or for any batch's."""
        for sandbox in [sandbox for sandbox in self._unused if batch_id in (None, sandbox.kind[0])]:
            self._discard(sandbox)


async def _ask(session: Session, call: str) -> bool:
    """Make one of the supervisor's calls for reuse, and return whether it succeeded."""
    record = session.record
    with suppress(Refused, RequestError):
        async with session.access.borrow(changes="files") as supervisor:
            arguments = {**record.kernel_arguments(record.id), "position": record.journal_position}
            await supervisor.call(call, arguments, EmptyReply)
            return True
    return False
