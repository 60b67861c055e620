"""Reading of the audit log, limited to the records that a principal may see."""

from collections.abc import AsyncIterator

from interpreter.common.limits import MAX_PAGE_ITEMS
from interpreter.errors import NotFound
from interpreter.policy.roles import Principal
from interpreter.store.audit import AuditPages


class AuditReader:
    """One principal's filtered view of the audit log."""

    def __init__(self, table: AuditPages, principal: Principal, filters: dict[str, str | None]) -> None:
        """Take `filters` on any of `project_id`, `session_id` and `execution_id`."""
        self._table, self._of_sessions_only = table, not principal.may("administer")
        self._filters = {column: value.lower() for column, value in filters.items() if value}
        own = {"project_id": principal.project_id, "session_id": principal.session_id}
        self._scope = (
            {} if principal.is_operator else {column: value for column, value in own.items() if value}
        )

    async def require_known(self) -> None:
        """Raise `NotFound` if a filter names something that the principal cannot see, or that has no records.

        The two cases look alike, so that others' ids cannot be probed.
        """
        named = {column: value for column, value in self._filters.items() if column != "project_id"}
        is_out_of_scope = any(self._filters.get(column, own) != own for column, own in self._scope.items())
        if is_out_of_scope or (named and not (await self.page(0, 1))[0]):
            noun = next(reversed(self._filters)).removesuffix("_id")
            raise NotFound(f"{noun}_not_found", f"The audit log has no records of that {noun}. Check its id.")

    async def page(self, after: int, limit: int) -> tuple[list[str], int | None]:
        """Return a page of records as JSON, and the cursor of the next page if there is one."""
        rows, has_more = await self._table.page(
            self._filters | self._scope, after, limit, of_sessions_only=self._of_sessions_only
        )
        return [row.document for row in rows], rows[-1].seq if has_more else None

    async def lines(self, after: int | None) -> AsyncIterator[bytes]:
        """Yield all records after a cursor as JSON Lines, a page at a time."""
        while after is not None:
            records, after = await self.page(after, MAX_PAGE_ITEMS)
            yield "".join(f"{record}\n" for record in records).encode()
