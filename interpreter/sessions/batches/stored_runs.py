"""Turns a batch's requests and results into rows, and back."""

from pydantic_core import from_json, to_json

from interpreter.common.clock import now
from interpreter.models import UNFINISHED, BatchResult, Cause, Execution, RunRequest, Status
from interpreter.sessions.batches.record import BatchRecord
from interpreter.store.batch_runs import NewRun, RunRow, RunToDo
from interpreter.store.sealing import EnvSealer

CANCELLED = "Nothing was run, as its batch was cancelled."
# What a session would keep encrypted, or not at all.
_SEALED_FIELDS = {"env", "stdin", "files"}


class StoredRuns:
    """Encodes and decodes the rows of runs."""

    def __init__(self, sealer: EnvSealer, default_timeout_s: float) -> None:
        self._sealer, self._default_timeout_s = sealer, default_timeout_s

    def to_row(self, batch_id: str, number: int, request: RunRequest) -> NewRun:
        plain = request.model_dump_json(exclude={*_SEALED_FIELDS, "wait"}, exclude_defaults=True)
        inputs = request.model_dump(include=_SEALED_FIELDS, exclude_defaults=True)
        encoded = {name: to_json(value).decode() for name, value in inputs.items()}
        sealed = self._sealer.seal(f"{batch_id}/{number}", encoded)
        return NewRun(batch_id, number, plain, sealed, len(plain) + len(sealed or ""))

    def request(self, batch_id: str, number: int, row: RunToDo) -> RunRequest:
        inputs = self._sealer.open(f"{batch_id}/{number}", row.sealed_inputs)
        fields = from_json(row.request) | {name: from_json(value) for name, value in inputs.items()}
        return RunRequest.model_validate(fields)

    def result(self, batch: BatchRecord, row: RunRow) -> BatchResult:
        """Return a run's result, or what stands for that if it has none."""
        if row.result:
            return BatchResult.model_validate_json(row.result)
        assert row.request is not None
        if row.status == "cancelled":
            result = self.without_execution(batch, row.number, row.request, "cancelled", CANCELLED)
            return result.model_copy(update={"finished_at": batch.finished_at or result.finished_at})
        status: Status = "running" if row.status == "running" else "queued"
        return self.without_execution(batch, row.number, row.request, status, row.note)

    def with_execution(self, number: int, request: RunRequest, execution: Execution) -> BatchResult:
        return BatchResult(**dict(execution), index=number, metadata=request.metadata)

    def without_execution(
        self,
        batch: BatchRecord,
        number: int,
        stored_request: str,
        status: Status,
        note: str | None,
        cause: Cause | None = None,
    ) -> BatchResult:
        """Make the result of a run that has not ended, was never started, or was lost."""
        request = RunRequest.model_validate_json(stored_request)
        return BatchResult(
            id="",
            session_id="",
            kernel_id="",
            index=number,
            metadata=request.metadata,
            status=status,
            cause=cause,
            notes=[note] if note else [],
            text=f"[{note}]" if note else "",
            language=request.language or "python",
            code=request.code,
            timeout_s=request.timeout_s or request.limits.execution_timeout_s or self._default_timeout_s,
            created_at=batch.created_at,
            finished_at=None if status in UNFINISHED else now(),
        )
