"""Chooses the batch whose run starts next on this node."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count

from interpreter.models.policy import Policy
from interpreter.sessions.batches.record import BatchRecord
from interpreter.sessions.batches.runner import Claim


def project_limit(policy: Policy, memory_mb: int, nodes: int) -> int | None:
    """Return how many runs a project may have on one node, so that half its quotas are left for sessions."""
    by_memory = None if policy.total_memory_mb is None else policy.total_memory_mb // memory_mb
    quotas = [
        quota for quota in (policy.max_sessions, policy.max_awake_sessions, by_memory) if quota is not None
    ]
    return max(1, min(quotas) // 2 // nodes) if quotas else None


class Slots:
    """Shares a node's slots evenly between projects, and a project's between its batches.

    A project that has no run need not wait for a slot, which a long run may hold for minutes. Whatever the
    number of projects, half of the host's places are left for sessions.
    """

    def __init__(self, concurrency: int, max_sessions: int) -> None:
        self._ceiling = min(2 * concurrency, max(1, max_sessions // 2))
        self._slots = min(concurrency, self._ceiling)
        self._turns = count(1)
        self._last_turns: dict[str, int] = {}
        """When each project and each batch was last chosen, by id."""

    def choose(
        self, wanting: Iterable[tuple[BatchRecord, int | None]], claims: Collection[Claim]
    ) -> BatchRecord | None:
        """Return the batch that may start a run now, if any. Each comes with its project's limit."""
        busy = sum(not claim.is_waiting for claim in claims)
        held = Counter(owner for claim in claims for owner in (claim.batch.project_id, claim.batch.id))
        refused = {claim.batch.project_id for claim in claims if claim.is_waiting}

        def may_start(batch: BatchRecord, limit: int | None) -> bool:
            own = held[batch.project_id]
            has_room = busy < (self._slots if own else self._ceiling) and (limit is None or own < limit)
            return has_room and batch.project_id not in refused

        def rank(batch: BatchRecord) -> list[tuple[int, int]]:
            return [(held[owner], self._last_turns.get(owner, 0)) for owner in (batch.project_id, batch.id)]

        chosen = min((batch for batch, limit in wanting if may_start(batch, limit)), key=rank, default=None)
        if chosen:
            self._last_turns[chosen.project_id] = self._last_turns[chosen.id] = next(self._turns)
        return chosen

    def forget_all_but(self, batches: Iterable[BatchRecord]) -> None:
        owners = {owner for batch in batches for owner in (batch.project_id, batch.id)}
        self._last_turns = {owner: turn for owner, turn in self._last_turns.items() if owner in owners}
