"""Routes that list and export the audit log."""

import json

from pydantic import Field

from interpreter.api.routing import MAX_SEQ, GeneratedFileReply, JsonReply, Paging, Query, Routes
from interpreter.models import Identifier, Page
from interpreter.models.admin import AuditRecord
from interpreter.policy.audit import AuditReader
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()


class AuditFilter(Query):
    """The query that selects audit records."""

    project_id: Identifier | None = None
    session_id: Identifier | None = None
    """An id, or a name."""
    execution_id: Identifier | None = None
    """Or a command's id."""
    after: int = Field(0, ge=0, le=MAX_SEQ)


class AuditQuery(AuditFilter, Paging):
    """The query of one page of audit records."""


async def _reader(manager: SessionManager, principal: Principal, query: AuditFilter) -> AuditReader:
    session = await manager.directory.lookup(principal, query.session_id) if query.session_id else None
    filters = {
        "project_id": query.project_id,
        "session_id": session.id if session else query.session_id,
        "execution_id": query.execution_id,
    }
    reader = AuditReader(manager.access_control.audit, principal, filters)
    if session:
        await session.log.commit()
    await reader.require_known()
    return reader


@routes.add("GET", "/v1/audit", "read", {200: Page[AuditRecord]})
async def list_audit_records(manager: SessionManager, principal: Principal, query: AuditQuery) -> JsonReply:
    """List audit records, oldest first. They outlive their sessions."""
    records, cursor = await (await _reader(manager, principal, query)).page(query.after, query.limit)
    return JsonReply(
        f'{{"items":[{",".join(records)}],"next":{json.dumps(cursor and str(cursor))}}}'.encode()
    )


@routes.add("GET", "/v1/audit/export", "read", {200: "application/jsonl"})
async def export_audit_records(
    manager: SessionManager, principal: Principal, query: AuditFilter
) -> GeneratedFileReply:
    """Export audit records as JSON Lines, all at once."""
    reader = await _reader(manager, principal, query)
    return GeneratedFileReply("audit.jsonl", "application/jsonl", reader.lines(query.after))
