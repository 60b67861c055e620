"""Stores the alerts that were raised, and sends those that are due."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from interpreter.alerts.messages import Message, digest, rows_for
from interpreter.common import limits
from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.observability import telemetry
from interpreter.policy.access_control import AccessControl
from interpreter.store import audit_chain
from interpreter.store.alerts import AlertRow, AlertTable

logger = logging.getLogger(__name__)
_EVERY_S = 1
_CLAIM_S = 3 * limits.WEBHOOK_TIMEOUT_S
_LONGEST_PAUSE_S = 3600
# A webhook that hangs holds up only its own project's alerts.
_AT_ONCE, _AT_ONCE_FOR_A_PROJECT = 256, 4


class AlertDispatcher:
    """A server's sender of alerts. It asks the database nothing while no policy has any."""

    def __init__(self, table: AlertTable, access_control: AccessControl, background: Background) -> None:
        self._table, self._background = table, background
        self._projects, self._keys = access_control.projects, access_control.alert_keys
        self._registry, self._raised = access_control.store.registry, access_control.projects.raised_alerts
        self._sending: Counter[str] = Counter()
        self._lookups: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, _AT_ONCE_FOR_A_PROJECT, "webhook")
        )

    def start(self) -> asyncio.Task[None]:
        """Start the loop. Cancel the task to stop it."""
        return self._background.repeat("alerts", self._round, every_s=_EVERY_S, or_when=self._raised.has_more)

    async def _round(self) -> None:
        self._raised.has_more.clear()
        await self.store_raised()
        # A full disk is reported by others, and the alerts wait.
        with suppress(RequestError):
            while self._projects.have_alerts and self._sending.total() < _AT_ONCE:
                busy = [
                    project for project, count in self._sending.items() if count >= _AT_ONCE_FOR_A_PROJECT
                ]
                if (row := await self._table.claim(time.time(), time.time() + _CLAIM_S, busy)) is None:
                    return
                self._sending[row.project_id] += 1
                self._background.spawn(self._send(row))

    async def store_raised(self) -> None:
        """Store the alerts that have been raised. If that fails, they wait in memory."""
        if not (alerts := self._raised.waiting.copy()):
            return
        projects = self._projects.by_id
        rows = [
            row for a in alerts if a.project_id in projects for row in rows_for(a, projects[a.project_id])
        ]
        with suppress(RequestError):
            for row in await self._table.add(rows, time.time(), limits.MAX_WAITING_ALERTS):
                telemetry.ALERTS.labels(row.project_id, "dropped").inc()
            del self._raised.waiting[: len(alerts)]

    async def _send(self, row: AlertRow) -> None:
        try:
            await self._table.set_due(
                row, await self._attempt(row, Message.model_validate_json(row.document))
            )
        finally:
            self._sending -= Counter([row.project_id])
            self._raised.has_more.set()

    async def _attempt(self, row: AlertRow, message: Message) -> float | None:
        """Send an alert, if its policy still wants it. Return when to try again, or None for never."""
        # aiohttp takes a quarter of a second to import, and most servers have no webhook.
        from interpreter.alerts import webhook

        project = self._projects.by_id.get(row.project_id)
        urls = project.webhooks(message.type) if project else []
        if (url := next((url for url in urls if digest(url) == message.url_sha256), None)) is None:
            return None
        key, lookups = await self._keys.get(row.project_id), self._lookups[row.project_id]
        problem = await webhook.post(url, key, message.id, message.body.encode(), lookups)
        is_last = time.time() - message.raised_at >= limits.ALERT_RETRIED_FOR_S
        outcome = "delivered" if problem is None else "given_up" if is_last else "failed"
        telemetry.ALERTS.labels(row.project_id, outcome).inc()
        if problem is None:
            return None
        facts = {"alert_id": message.id, "attempts": row.attempts, "reason": problem}
        logger.warning("an alert was not delivered", extra={"project": row.project_id, **facts})
        if not is_last:
            return time.time() + min(2.0 ** min(row.attempts - 1, 20), _LONGEST_PAUSE_S)
        await self._registry.audit(
            [audit_chain.entry("alert_given_up", row.project_id, alert=message.type, **facts)]
        )
        return None
