"""Takes in a batch: checks every run, and then stores them all."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncIterator

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.errors import Forbidden, Invalid, RequestError
from interpreter.models import BatchRequest, RunRequest
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.sessions.batches.catalog import BatchCatalog
from interpreter.sessions.batches.record import BatchRecord
from interpreter.sessions.batches.stored_runs import StoredRuns
from interpreter.sessions.creation import SessionCreator
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.state.record import DEFAULT_KERNELSPEC, SessionRecord
from interpreter.store.batch_runs import BatchRuns, NewRun

_RUNS_PER_TURN, _ROWS_PER_WRITE, _BYTES_PER_WRITE = 50, 500, 2 * MIB
# Runs that agree in these pass or fail the checks of their sandbox alike.
_CHECKED_FIELDS = {"image", "root", "limits", "volumes", "language", "timeout_s"}


async def _numbered(runs: list[RunRequest]) -> AsyncIterator[tuple[int, RunRequest]]:
    """Yield runs with their numbers, letting other requests be served in between."""
    for number, run in enumerate(runs):
        if number % _RUNS_PER_TURN == 0:
            await asyncio.sleep(0)
        yield number, run


def _require_fit_for_batch(run: RunRequest) -> None:
    if run.ephemeral:
        message = "A batch keeps its code and results on the disk, so it cannot be ephemeral. Use /v1/run."
        raise Invalid("invalid_request", message)
    if run.functions:
        raise Invalid("invalid_request", "No caller waits on a batch to answer its functions. Use /v1/run.")


def _require_fit_for_reuse(record: SessionRecord) -> None:
    reasons = {
        "is not Python": record.kernels[record.id] != DEFAULT_KERNELSPEC,
        "has root, whose changes could not be undone": record.image.has_root,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise Invalid("invalid_request", f"It {reason}. Put it in a batch without reuse_sandboxes.")


class BatchSubmitter:
    """Accepts all of a batch's runs, or none."""

    def __init__(
        self,
        catalog: BatchCatalog,
        runs: BatchRuns,
        stored: StoredRuns,
        creator: SessionCreator,
        projects: Projects,
        background: Background,
    ) -> None:
        self._catalog, self._runs, self._stored = catalog, runs, stored
        self._creator, self._projects, self._background = creator, projects, background

    async def submit(self, principal: Principal, request: BatchRequest, sent_key: str | None) -> BatchRecord:
        """Store a batch and let it start, or return the one that an earlier attempt with this key made."""
        principal.require("run")
        principal.require_unbound("make another sandbox")
        key = await self._key(request, sent_key)
        name = principal.own_name(key.name_for_run()) if key else None
        if (batch := self._catalog.with_key(principal.project_id, name)) is None:
            self._catalog.require_room(principal.project_id, 0)
            memory_mb, size = await self._check(principal, request)
            batch = await self._catalog.reserve(
                BatchRecord(
                    id=str(uuid.uuid4()),
                    project_id=principal.project_id,
                    token_id=principal.reference,
                    owner_id=principal.owner_id,
                    idempotency_name=name,
                    fingerprint=key.fingerprint if key else "",
                    total=len(request.runs),
                    memory_mb=memory_mb,
                    metadata=request.metadata,
                    reuse_sandboxes=request.reuse_sandboxes,
                    size=size,
                )
            )
        if key:
            key.require_same_request(batch.fingerprint, f"batch {batch.id}")
        if batch.state != "submitting":
            return batch
        return await asyncio.shield(self._background.spawn(self._store(principal, batch, request)))

    async def _key(self, request: BatchRequest, sent_key: str | None) -> IdempotencyKey | None:
        """Pair a key with its request's fingerprint, which is taken a run at a time as it may be large."""
        if (key := IdempotencyKey.of(sent_key, request.model_copy(update={"runs": []}))) is None:
            return None
        digest = hashlib.sha256(key.fingerprint.encode())
        async for _, run in _numbered(request.runs):
            of_run = IdempotencyKey.of(key.value, run)
            assert of_run is not None
            digest.update(of_run.fingerprint.encode())
        return IdempotencyKey(key.value, digest.hexdigest())

    async def _check(self, principal: Principal, request: BatchRequest) -> tuple[int, int]:
        """Refuse the first run that could never start. Return the most memory of any, and their bytes."""
        memory_by_kind: dict[tuple[str, bool], int] = {}
        size = 0
        async for number, run in _numbered(request.runs):
            kind = run.model_dump_json(include=_CHECKED_FIELDS), run.stdin is None
            try:
                _require_fit_for_batch(run)
                if kind not in memory_by_kind:
                    memory_by_kind[kind] = self._check_sandbox(principal, run, request.reuse_sandboxes)
                    await asyncio.sleep(0)
            except RequestError as error:
                message = f"runs.{number}: {error.message}"
                raise type(error)(error.code, message, retry_after_s=error.retry_after_s) from None
            size += len(run.model_dump_json(exclude_defaults=True))
        return max(memory_by_kind.values()), size

    def _check_sandbox(self, principal: Principal, run: RunRequest, is_reused: bool) -> int:
        """Refuse a run that /v1/run would, or that no wait would fit under the quotas. Return its memory."""
        record = self._creator.record_for_run(principal, run)
        if is_reused:
            _require_fit_for_reuse(record)
        memory_mb = record.limits.memory_mb
        policy = self._projects.get(principal.project_id).policy
        for quota, needed in (("max_sessions", 1), ("max_awake_sessions", 1), ("total_memory_mb", memory_mb)):
            if (limit := getattr(policy, quota)) is not None and needed > limit:
                message = f"This run alone would take the project past its {quota} of {limit:,}."
                raise Forbidden("quota_exceeded", message)
        return memory_mb

    async def _store(self, principal: Principal, batch: BatchRecord, request: BatchRequest) -> BatchRecord:
        rows: list[NewRun] = []
        size = 0
        async for number, run in _numbered(request.runs):
            rows.append(self._stored.to_row(batch.id, number, run))
            size += rows[-1].size
            if size >= _BYTES_PER_WRITE or len(rows) == _ROWS_PER_WRITE or number == batch.total - 1:
                await self._runs.add(rows)
                rows, size = [], 0
        return await self._catalog.start(batch, principal)
