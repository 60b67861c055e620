"""Holds a project's sessions to its quotas across all nodes, as they start and wake."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sqlalchemy import Connection

from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import Peers
from interpreter.errors import NotFound, RequestError
from interpreter.policy.projects import Projects
from interpreter.sessions.provisioning.admission import awake_quota_error
from interpreter.sessions.starter import require_room_to_open
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.store.cluster import directory

_POLL_S = 0.25


class _TooManyAwake(Exception):
    def __init__(self, quota: int, node_ids: list[str]) -> None:
        self.quota, self.node_ids = quota, node_ids


class Quotas:
    """The checks that run in a transaction, and the wait for a place among a project's awake sessions."""

    def __init__(self, settings: Settings, projects: Projects, membership: Membership, peers: Peers) -> None:
        self._settings, self._projects, self._membership, self._peers = settings, projects, membership, peers

    def count_new(self, connection: Connection, record: SessionRecord) -> None:
        """Add a new session to its project's totals, or raise if that passes a quota."""
        require_room_to_open(self._membership.open_sessions, self._settings.max_open_sessions)
        if (usage := directory.add_usage(connection, record.project_id, 1, record.limits.memory_mb)) is None:
            raise NotFound("project_not_found", "The project was deleted.")
        project = self._projects.get(record.project_id)
        project.require_quota("max_sessions", lambda: usage.sessions)
        project.require_quota("total_memory_mb", lambda: usage.memory_mb)
        self.check_awake(connection, record)

    def count_memory(self, connection: Connection, record: SessionRecord, memory_mb: int) -> None:
        """Change a session's part of its project's totals, or raise if more memory passes the quota."""
        extra_mb = memory_mb - directory.counted_memory_mb(connection, record.id, record.project_id)
        usage = directory.add_usage(connection, record.project_id, 0, extra_mb)
        if usage and extra_mb > 0:
            self._projects.get(record.project_id).require_quota("total_memory_mb", lambda: usage.memory_mb)

    def check_awake(self, connection: Connection, record: SessionRecord) -> None:
        project = self._projects.get(record.project_id)
        if (quota := project.policy.max_awake_sessions) is not None:
            directory.add_usage(connection, record.project_id)
            owners = directory.awake_owners(connection, record.project_id, record.id)
            project.note_usage("max_awake_sessions", len(owners) + 1)
            if len(owners) >= quota:
                raise _TooManyAwake(quota, owners)

    async def with_room(self, project_id: str, attempt: Callable[[], Awaitable[None]]) -> None:
        """Repeat an attempt that calls `check_awake`, while the project's idle sessions hibernate for it."""
        wait_s = self._settings.admission_wait_s
        deadline = time.monotonic() + wait_s
        while True:
            try:
                return await attempt()
            except _TooManyAwake as crowd:
                if time.monotonic() >= deadline:
                    raise awake_quota_error(crowd.quota, wait_s) from None
                if not await self._make_room(project_id, crowd.node_ids, deadline):
                    await asyncio.sleep(_POLL_S)

    async def _make_room(self, project_id: str, node_ids: list[str], deadline: float) -> bool:
        for node in filter(None, map(self._membership.nodes.get, dict.fromkeys(node_ids))):
            with suppress(RequestError):
                within_s = max(deadline - time.monotonic(), _POLL_S)
                if await self._peers.call(node, "hibernate_one", {"project_id": project_id}, within_s):
                    return True
        return False
