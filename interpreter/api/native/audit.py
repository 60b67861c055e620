"""Routes that list and export the audit log."""

import json
from typing import Annotated

from pydantic import Field

from interpreter.api.routing import MAX_SEQ, GeneratedFileReply, JsonReply, Paging, PeriodQuery, Routes
from interpreter.models import Identifier, Page
from interpreter.models.admin import AuditRecord
from interpreter.models.base import ANY_CASE
from interpreter.policy.audit import AuditFilter, AuditReader
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()


class ExportQuery(PeriodQuery):
    """The query that selects audit records."""

    project_id: Identifier | None = None
    session_id: Identifier | None = None
    """An id, or a name."""
    execution_id: Identifier | None = None
    """Or a command's id."""
    type: Annotated[str, ANY_CASE, Field(pattern=r"^[a-z_]+( *, *[a-z_]+)*$", max_length=2000)] | None = None
    """A type of record, or several with commas between."""
    after: int = Field(0, ge=0, le=MAX_SEQ)


class AuditQuery(ExportQuery, Paging):
    """The query of one page of audit records."""


async def _reader(
    manager: SessionManager, principal: Principal, query: ExportQuery, *, with_archive: bool
) -> AuditReader:
    session = await manager.directory.lookup(principal, query.session_id) if query.session_id else None
    ids = {
        "project_id": query.project_id,
        "session_id": session.id if session else query.session_id,
        "execution_id": query.execution_id,
    }
    wanted = AuditFilter(
        {name: value for name, value in ids.items() if value},
        frozenset(query.type.replace(",", " ").split() if query.type else ()),
        query.since,
        query.until,
        with_archive=with_archive,
    )
    reader = AuditReader(manager.access_control.audit, principal, wanted, reaches_session=session is not None)
    if session:
        await session.trace.catch_up()
        await session.log.commit()
    await reader.require_known()
    return reader


@routes.add("GET", "/v1/audit", "read", {200: Page[AuditRecord]})
async def list_audit_records(manager: SessionManager, principal: Principal, query: AuditQuery) -> JsonReply:
    """List audit records, oldest first. They outlive their sessions.

    Those that retention has archived are listed only with `since` or `until`.
    """
    reader = await _reader(manager, principal, query, with_archive=bool(query.since or query.until))
    records, cursor = await reader.page(query.after, query.limit)
    return JsonReply(
        f'{{"items":[{",".join(records)}],"next":{json.dumps(cursor and str(cursor))}}}'.encode()
    )


@routes.add("GET", "/v1/audit/export", "read", {200: "application/jsonl"})
async def export_audit_records(
    manager: SessionManager, principal: Principal, query: ExportQuery
) -> GeneratedFileReply:
    """Export audit records as JSON Lines, all at once, the archived ones too."""
    reader = await _reader(manager, principal, query, with_archive=True)
    return GeneratedFileReply("audit.jsonl", "application/jsonl", reader.lines(query.after))
