"""Reading of the audit log, limited to the records that a principal may see."""

from collections.abc import AsyncIterator
from dataclasses import replace

from interpreter.common.limits import MAX_PAGE_ITEMS
from interpreter.errors import NotFound
from interpreter.policy.roles import Principal
from interpreter.store.audit import AuditPages
from interpreter.store.audit_filter import AuditFilter as AuditFilter


class AuditReader:
    """One principal's filtered view of the audit log."""

    def __init__(
        self, table: AuditPages, principal: Principal, wanted: AuditFilter, *, reaches_session: bool = False
    ) -> None:
        """With `reaches_session`, the session that is `wanted` is known to be open to the principal."""
        self._table = table
        self._named = {column: value.lower() for column, value in wanted.equal.items()}
        own = {"project_id": principal.project_id, "session_id": principal.session_id}
        self._scope = (
            {} if principal.is_operator else {column: value for column, value in own.items() if value}
        )
        self._wanted = replace(
            wanted,
            equal=self._named | self._scope,
            of_sessions_only=not principal.may("administer"),
            reader=None if reaches_session else principal.reader,
        )
        self._is_known = reaches_session and "execution_id" not in self._named

    async def require_known(self) -> None:
        """Raise `NotFound` if a filter names something that the principal cannot see, or that has no records.

        The two cases look alike, so that others' ids cannot be probed.
        """
        is_out_of_scope = any(self._named.get(column, own) != own for column, own in self._scope.items())
        must_have_records = self._named.keys() - {"project_id"} and not self._is_known
        at_any_time = replace(self._wanted, types=frozenset(), since=None, until=None)
        if is_out_of_scope or (must_have_records and not (await self._table.page(at_any_time, 0, 1))[0]):
            noun = next(reversed(self._named)).removesuffix("_id")
            raise NotFound(f"{noun}_not_found", f"The audit log has no records of that {noun}. Check its id.")

    async def page(self, after: int, limit: int) -> tuple[list[str], int | None]:
        """Return a page of records as JSON, and the cursor of the next page if there is one."""
        rows, has_more = await self._table.page(self._wanted, after, limit)
        return [row.document for row in rows], rows[-1].seq if has_more else None

    async def lines(self, after: int | None) -> AsyncIterator[bytes]:
        """Yield all records after a cursor as JSON Lines, a page at a time."""
        while after is not None:
            records, after = await self.page(after, MAX_PAGE_ITEMS)
            yield "".join(f"{record}\n" for record in records).encode()
