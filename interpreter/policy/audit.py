"""Who sees which audit records."""

from collections.abc import AsyncIterator

from interpreter.common.limits import MAX_PAGE_ITEMS
from interpreter.errors import NotFound
from interpreter.policy.roles import Principal
from interpreter.store.audit import AuditTable


class AuditReader:
    def __init__(self, table: AuditTable, principal: Principal, wanted: dict[str, str | None]) -> None:
        """`wanted` has any of `project_id`, `session_id` and `execution_id`."""
        self._table, self._of_sessions_only = table, not principal.may("administer")
        self._asked = {column: value.lower() for column, value in wanted.items() if value}
        own = {"project_id": principal.project_id, "session_id": principal.session_id}
        self._own = {} if principal.is_operator else {column: value for column, value in own.items() if value}

    async def require_known(self) -> None:
        """What belongs to another is as unknown as what never was."""
        named = {column: value for column, value in self._asked.items() if column != "project_id"}
        is_foreign = any(self._asked.get(column, own) != own for column, own in self._own.items())
        if is_foreign or (named and not (await self.page(0, 1))[0]):
            noun = next(reversed(self._asked)).removesuffix("_id")
            raise NotFound(f"{noun}_not_found", f"The audit log has no records of that {noun}. Check its id.")

    async def page(self, after: int, limit: int) -> tuple[list[str], int | None]:
        """Records as JSON, and the cursor for more."""
        rows, has_more = await self._table.page(
            self._asked | self._own, after, limit, of_sessions_only=self._of_sessions_only
        )
        return [row.document for row in rows], rows[-1].seq if has_more else None

    async def lines(self, after: int | None) -> AsyncIterator[bytes]:
        while after is not None:
            records, after = await self.page(after, MAX_PAGE_ITEMS)
            yield "".join(f"{record}\n" for record in records).encode()
