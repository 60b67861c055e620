"""Answers what projects and users used in a period, limited to what a principal may see."""

import math
import time
from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models.usage import Grouping, Interval, UsageItem, UsageReport
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.usage.meter import UsageMeter
from interpreter.store.rows import UsageTotals
from interpreter.store.usage import Account, UsageTables

_INTERVAL_S: dict[Interval, int] = {"hour": 3600, "day": 24 * 3600}


class Period(NamedTuple):
    """The time that a report covers, and the intervals that it is cut into."""

    since: datetime | None
    until: datetime | None
    interval: Interval | None = None

    def boundaries(self) -> list[int]:
        """Return the second at which each interval begins, and the one at which the last ends."""
        start = math.floor(self.since.timestamp()) if self.since else 0
        end = math.ceil(self.until.timestamp()) if self.until else max(int(time.time()) + 1, start)
        if self.interval is None:
            return [start, end]
        if self.since is None:
            raise Invalid("invalid_request", "interval: it counts from since, so give that too.")
        if len(starts := range(start, end, _INTERVAL_S[self.interval])) > limits.MAX_USAGE_INTERVALS:
            message = f"A report may have {limits.MAX_USAGE_INTERVALS:,} intervals. Ask for a shorter period."
            raise Invalid("limit_exceeded", message)
        return [*starts, end]


class UsageReports:
    """Reads the usage that the meters of all nodes have stored."""

    def __init__(
        self, tables: UsageTables, meter: UsageMeter, access_control: AccessControl, notes: list[str]
    ) -> None:
        self._tables, self._meter, self._notes = tables, meter, notes
        self._projects, self._users = access_control.projects, access_control.users

    async def report(
        self, principal: Principal, period: Period, group_by: Grouping, project_id: str | None
    ) -> UsageReport:
        """Report on one project, or on all in reach. Whoever is no admin gets only their own usage."""
        principal.require_unbound("read its project's usage")
        project_id = project_id if principal.is_operator else principal.project_id
        account = None if principal.may("administer") else principal.account
        boundaries = period.boundaries()
        await self._meter.store()
        await self._meter.measure_storage()
        items: list[UsageItem] = []
        earlier = await self._tables.before(boundaries[0], boundaries[0], project_id, account)
        for start, end in pairwise(boundaries):
            later = await self._tables.before(end, boundaries[0], project_id, account)
            grouped: dict[Account, UsageTotals] = defaultdict(UsageTotals)
            for key, totals in later.items():
                group = key if group_by == "user" else (key[0], "")
                grouped[group] = grouped[group].plus(totals.since(earlier.get(key, UsageTotals())))
            began = datetime.fromtimestamp(start, UTC) if period.interval else None
            found = [self._item(group, used, began) for group, used in grouped.items() if any(used)]
            items += sorted(
                found, key=lambda item: (item.org or "", item.project_name or "", item.user or "")
            )
            if len(items) > limits.MAX_USAGE_ITEMS:
                message = (
                    f"A report may have {limits.MAX_USAGE_ITEMS:,} items. Ask for one project, or less time."
                )
                raise Invalid("limit_exceeded", message)
            earlier = later
        return UsageReport(items=items, notes=self._notes)

    def _item(self, group: Account, used: UsageTotals, start: datetime | None) -> UsageItem:
        project, user = self._projects.by_id.get(group[0]), self._users.by_id.get(group[1])
        return UsageItem(
            project_id=group[0],
            project_name=project.stored.name if project else None,
            org=project.stored.org if project else None,
            user_id=group[1] or None,
            user=user.name if user else group[1].partition(":")[2] or None,
            start=start,
            cpu_seconds=used.cpu_ms / 1000,
            memory_mb_seconds=used.memory_mb_ms / 1000,
            executions=used.executions,
            saved_bytes=used.saved_bytes,
            egress_bytes=used.egress_bytes,
        )
