"""Routes that report usage."""

from collections.abc import AsyncIterator
from typing import Annotated

from interpreter.api.routing import GeneratedFileReply, JsonReply, PeriodQuery, Routes
from interpreter.common.spreadsheets import to_csv
from interpreter.common.tasks import in_thread
from interpreter.models import Identifier
from interpreter.models.base import ANY_CASE, looks_like_id
from interpreter.models.usage import Grouping, Interval, UsageItem, UsageReport
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.usage.reports import Period

routes = Routes()


class UsageQuery(PeriodQuery):
    """The query of a report on usage."""

    group_by: Annotated[Grouping, ANY_CASE] = "project"
    interval: Annotated[Interval, ANY_CASE] | None = None
    """Give an item for each hour or day, counted from `since`."""
    project_id: Identifier | None = None


async def _report(manager: SessionManager, principal: Principal, query: UsageQuery) -> UsageReport:
    project_id = query.project_id and query.project_id.lower()
    # A deleted project's usage stays, and is found by its id.
    if query.project_id and not (principal.is_operator and looks_like_id(query.project_id)):
        project_id = manager.access_control.projects.find(principal, query.project_id).id
    period = Period(query.since, query.until, query.interval)
    return await manager.usage_reports.report(principal, period, query.group_by, project_id)


@routes.add("GET", "/v1/usage", "read", {200: UsageReport})
async def get_usage(manager: SessionManager, principal: Principal, query: UsageQuery) -> JsonReply:
    """Get what each project or user has used in a period. Whoever is no admin gets only their own."""
    return JsonReply(await _report(manager, principal, query))


@routes.add("GET", "/v1/usage/export", "read", {200: "text/csv"})
async def export_usage(
    manager: SessionManager, principal: Principal, query: UsageQuery
) -> GeneratedFileReply:
    """Export the same as CSV, for a spreadsheet."""
    items = (await _report(manager, principal, query)).items
    unused = {"start"} if query.interval is None else set()
    unused |= {"user_id", "user"} if query.group_by == "project" else set()
    headings = [name for name in UsageItem.model_fields if name not in unused]

    async def chunks() -> AsyncIterator[bytes]:
        rows = (item.model_dump(mode="json", exclude=unused).values() for item in items)
        yield await in_thread(to_csv, headings, rows)

    return GeneratedFileReply("usage.csv", "text/csv; charset=utf-8", chunks())
