"""Puts a sandbox's trace into the audit log: without repeats, within a rate, and with the rest counted."""

import time
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.models.policy import Policy
from interpreter.observability import telemetry
from interpreter.policy import masks
from interpreter.policy.rate_limiter import RateLimiter
from interpreter.sandbox.trace import TraceBatch, TraceEvent
from interpreter.sessions.enforcement.trace_attribution import Attribution
from interpreter.sessions.state.context import SessionContext

_REMEMBERED = 10_000
_COUNT_EVERY_S = 10
_NAMES = {"path", "argv"}


class TraceAudit:
    """Records the trace of one session, whichever sandbox it has."""

    def __init__(self, context: SessionContext) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._rates: defaultdict[str, RateLimiter] = defaultdict(RateLimiter)
        self._recorded: dict[int, None] = {}
        self._dropped: Counter[str] = Counter()
        self._counted_at = time.monotonic()
        self._recent_starts: deque[float] = deque(maxlen=limits.PROCESS_BURST)

    def record(self, batch: TraceBatch, attribution: Attribution, policy: Policy, **more: object) -> None:
        """Record a batch's events, if the policy asks for that, and raise an alert for a burst."""
        if policy.trace:
            self._dropped.update(batch.dropped)
        for event in batch.events:
            owner = attribution.fields(event)
            if event.type == "process_started":
                self._note_start(event, owner.get("execution_id"))
            if policy.trace:
                self._record_event(event, owner | more, policy)

    def _note_start(self, event: TraceEvent, execution_id: object) -> None:
        starts = self._recent_starts
        starts.append(event.time)
        if len(starts) == starts.maxlen and event.time - starts[0] <= limits.PROCESS_BURST_S:
            facts = {"processes": limits.PROCESS_BURST, "within_s": limits.PROCESS_BURST_S}
            self._context.alert("process_burst", "", execution_id=execution_id, **facts)

    def _record_event(self, event: TraceEvent, owner: dict[str, object], policy: Policy) -> None:
        key = hash(
            (
                owner.get("execution_id"),
                event.type,
                event.path,
                event.access,
                event.address,
                event.port,
                event.caveat,
            )
        )
        if key in self._recorded:
            return
        if self._rates[event.type].take(limits.TRACE_RECORDS_PER_MINUTE):
            self._dropped[event.type] += 1
            return
        if event.type != "process_started":
            self._recorded[key] = None
            if len(self._recorded) > _REMEMBERED:
                del self._recorded[next(iter(self._recorded))]
        if policy.mask and event.argv:
            event.argv = [masks.mask(argument, policy.mask) for argument in event.argv]
        left_out = {"type", "time", *(_NAMES if self._record.is_ephemeral else ())}
        fields = event.model_dump(exclude=left_out, exclude_none=True)
        occurred_at = min(datetime.fromtimestamp(event.time, UTC), now())
        self._log.audit(event.type, occurred_at=occurred_at, **fields, **owner)
        telemetry.TRACE_EVENTS.labels(self._record.project_id, "recorded").inc()

    def record_dropped(self, *, at_once: bool, execution_id: str | None = None) -> None:
        """Record how many events were left out: now, or else if the last such record is old enough."""
        if self._dropped and (at_once or time.monotonic() - self._counted_at >= _COUNT_EVERY_S):
            self._log.audit("trace_dropped", execution_id=execution_id, counts=dict(self._dropped))
            telemetry.TRACE_EVENTS.labels(self._record.project_id, "dropped").inc(self._dropped.total())
            self._dropped, self._counted_at = Counter(), time.monotonic()
