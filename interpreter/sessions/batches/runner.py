"""Takes one run of a batch from its claim to its stored result."""

import asyncio
import logging
import time
from dataclasses import dataclass

from interpreter.errors import (
    ClusterUnavailable,
    RequestError,
    StorageFull,
    TooMany,
    Unauthorized,
    Unavailable,
)
from interpreter.models import BatchResult, Cause, Execution, RunRequest, Status
from interpreter.policy.roles import Principal
from interpreter.policy.tokens import Tokens
from interpreter.sessions import notes
from interpreter.sessions.batches.catalog import BatchCatalog
from interpreter.sessions.batches.record import BatchRecord
from interpreter.sessions.batches.reuse import SandboxReuse
from interpreter.sessions.batches.stored_runs import CANCELLED, StoredRuns
from interpreter.sessions.creation import SessionCreator
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.executions import Execution as Cell
from interpreter.sessions.run_attempts import RESULT_GONE, RunAttempts
from interpreter.sessions.state.coordinator import Coordinator, Elsewhere, SessionMoving
from interpreter.store.batch_runs import BatchRuns, HeldRun, RunToDo

logger = logging.getLogger(__name__)
_PASSING_CODES = (
    "memory_exhausted",
    "memory_overcommitted",
    "server_busy",
    "shutting_down",
    "storage_failed",
)
_MOST_FAILED_STARTS = 3
_LONGEST_PAUSE_S = 2
_TOKEN_ENDED = "The token that submitted it has expired or was revoked."
_LOST = "It may have run, and its result was lost with its sandbox. It was not run again."


def _will_pass(error: RequestError) -> bool:
    """Whether an error is the server's or the project's state, and no fault of one run's."""
    is_of_state = isinstance(error, TooMany | StorageFull | ClusterUnavailable | SessionMoving)
    return is_of_state or error.code in _PASSING_CODES


@dataclass(eq=False)
class Claim:
    """A run that this node has taken on."""

    batch: BatchRecord
    """Its batch, as that was at the time. If it was being cancelled, the run is only to be stopped."""
    number: int
    is_waiting: bool = False
    """Whether it was refused for now, and is pausing before it tries again."""
    has_note: bool = False
    failed_starts: int = 0
    result_bytes: int = 0

    def key(self, request: RunRequest) -> IdempotencyKey:
        key = IdempotencyKey.of(f"batch/{self.batch.id}/{self.number}", request)
        assert key is not None
        return key


class BatchRunner:
    """Sees claimed runs through. It may be cancelled at any point, and started again on any node."""

    def __init__(
        self,
        catalog: BatchCatalog,
        runs: BatchRuns,
        stored: StoredRuns,
        creator: SessionCreator,
        attempts: RunAttempts,
        reuse: SandboxReuse,
        tokens: Tokens,
        coordinator: Coordinator,
        retention_s: float,
    ) -> None:
        self._catalog, self._runs, self._stored = catalog, runs, stored
        self._creator, self._attempts, self._reuse, self._tokens = creator, attempts, reuse, tokens
        self._coordinator, self._retention_s = coordinator, retention_s

    async def see_through(self, claim: Claim) -> None:
        """Store a run's result, or hand the run to the node that has its session."""
        self._coordinator.keep_new_sessions_here()
        while True:
            try:
                await self._try(claim)
                return
            except RequestError as error:
                claim.is_waiting = True
                await asyncio.sleep(min(error.retry_after_s or _LONGEST_PAUSE_S, _LONGEST_PAUSE_S))
                claim.is_waiting = False

    async def _try(self, claim: Claim) -> None:
        batch_id, number = claim.batch.id, claim.number
        if (row := await self._runs.to_do(batch_id, number)) is None:
            return
        try:
            result = await self._result(claim, row)
        except Elsewhere as elsewhere:
            await self._runs.hand_over(
                HeldRun(batch_id, number, self._coordinator.node_id), elsewhere.node_id
            )
            return
        except RequestError as error:
            await self._runs.set_note(batch_id, number, f"It is waiting. {error.message}")
            claim.has_note = True
            raise
        document = result.model_dump_json()
        await self._runs.finish(batch_id, number, result.status, document)
        claim.result_bytes = len(document)

    async def _result(self, claim: Claim, row: RunToDo) -> BatchResult:
        """Return a run's result, or raise if it should be tried again."""

        def without_execution(status: Status, note: str, cause: Cause | None = None) -> BatchResult:
            return self._stored.without_execution(claim.batch, claim.number, row.request, status, note, cause)

        try:
            request = self._stored.request(claim.batch.id, claim.number, row)
            # Past retention, its key may have been forgotten.
            may_be_forgotten = time.time() - row.claimed_at > self._retention_s
            principal = None if may_be_forgotten else await self._principal(claim)
            ended = await (self._run(claim, principal, request) if principal else self._find(claim, request))
        except RequestError as error:
            claim.failed_starts += not _will_pass(error)
            if _will_pass(error) or (
                isinstance(error, Unavailable) and claim.failed_starts < _MOST_FAILED_STARTS
            ):
                raise
            if error.code == RESULT_GONE:
                return without_execution("killed", _LOST, "sandbox_lost")
            status: Status = "cancelled" if isinstance(error, Unavailable) else "rejected"
            return without_execution(status, f"Nothing was run. {error.message}")
        except Elsewhere:
            raise
        except Exception:
            logger.exception("a batch's run failed unexpectedly", extra={"batch": claim.batch.id})
            return without_execution("killed", notes.SERVER_FAULT)
        if ended:
            return self._stored.with_execution(claim.number, request, ended)
        if may_be_forgotten:
            return without_execution("killed", _LOST, "sandbox_lost")
        return without_execution("cancelled", CANCELLED)

    async def _principal(self, claim: Claim) -> Principal | None:
        """Return whose rights the run has. None if it is not to start, as its batch is being cancelled."""
        if claim.batch.state != "running":
            return None
        try:
            return self._tokens.principal_for(claim.batch.token_id).in_project(claim.batch.project_id)
        except Unauthorized:
            await self._catalog.cancel(claim.batch, None, _TOKEN_ENDED)
            return None

    async def _run(self, claim: Claim, principal: Principal, request: RunRequest) -> Execution:
        """Start a run, or find the attempt that has, and wait for its end."""
        key, batch = claim.key(request), claim.batch
        if batch.reuse_sandboxes:
            async with self._reuse.run(principal, request, key, batch.id) as cell:
                return await self._wait(claim, cell)
        _, cell = await self._creator.run(principal, request, key.value, batch.id)
        return await self._wait(claim, cell)

    async def _wait(self, claim: Claim, cell: Cell) -> Execution:
        if claim.has_note:
            await self._runs.set_note(claim.batch.id, claim.number, None)
        return await cell.wait_for_result(until_end=True)

    async def _find(self, claim: Claim, request: RunRequest) -> Execution | None:
        """Wait for the end of an earlier attempt, if there is one. A cancelled batch's is stopped."""
        reader = Principal(
            claim.batch.project_id, "admin", claim.batch.token_id, owner_id=claim.batch.owner_id
        )
        if (earlier := await self._attempts.find(reader, claim.key(request))) is None:
            return None
        if claim.batch.state == "cancelling":
            earlier[1].stop("cancel")
        return await earlier[1].wait_for_result(until_end=True)
