"""The tables of usage. They hold running totals, so a period of any length costs two rows for each user."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, and_, bindparam, delete, func, insert, select, update

from interpreter.store import blob_references
from interpreter.store.database import Transact
from interpreter.store.rows import UsageTotals
from interpreter.store.schema import usage_history, usage_progress, usage_totals

Account = tuple[str, str]
"""A project's id, and whom the usage counts for within it."""
THINNED_TO_S = 900
_THINNING = "thinning"
_ACCOUNTS_PER_READ = 400
_totals, _history, _other = usage_totals.c, usage_history.c, usage_history.alias("other").c
_IS_ROW = (_history.project_id == bindparam("project")) & (_history.account == bindparam("whose"))
_DROP_ROW = delete(usage_history).where(_IS_ROW, _history.second == bindparam("at"))
_SET_TOTALS = update(usage_totals).filter_by(project_id=bindparam("project"), account=bindparam("whose"))


class Entry(NamedTuple):
    """What one account used in one second."""

    account: Account
    second: int
    used: UsageTotals


class _Latest(NamedTuple):
    second: int = 0
    totals: UsageTotals = UsageTotals()


def _last_second(account: Any, before: Any) -> Any:
    """Return the subquery for an account's last second before a time."""
    is_own = and_(_other.project_id == account.project_id, _other.account == account.account)
    query = select(func.max(_other.second)).where(is_own, _other.second < before)
    return query.correlate(account.account.table).scalar_subquery()


def _rows_before(second: int) -> Select[Any]:
    """Return the query for each account's last row of history before a second."""
    is_own = (_history.project_id == _totals.project_id) & (_history.account == _totals.account)
    is_last = _history.second == _last_second(_totals, second)
    return select(usage_history).join_from(usage_totals, usage_history, is_own & is_last)


def _latest(connection: Connection, query: Select[Any]) -> dict[Account, _Latest]:
    rows: Iterable[Any] = connection.execute(query)
    return {(project, account): _Latest(at, UsageTotals(*used)) for project, account, at, *used in rows}


def add(connection: Connection, entries: Iterable[Entry]) -> None:
    """Add to the totals. What comes late from a node counts at its account's latest second."""
    in_order = sorted(entries, key=lambda entry: entry.second)
    accounts, stored = sorted({entry.account for entry in in_order}), dict[Account, _Latest]()
    for start in range(0, len(accounts), _ACCOUNTS_PER_READ):
        wanted = accounts[start : start + _ACCOUNTS_PER_READ]
        is_near = _totals.project_id.in_({a[0] for a in wanted}) & _totals.account.in_({a[1] for a in wanted})
        found = _latest(connection, select(usage_totals).where(is_near))
        stored |= {account: found[account] for account in wanted if account in found}
    latest, history = dict(stored), {}
    for account, second, used in in_order:
        before = latest.get(account, _Latest())
        latest[account] = after = _Latest(max(second, before.second), before.totals.plus(used))
        history[account, after.second] = after

    def row(
        account: Account, values: _Latest, keys: tuple[str, str] = ("project_id", "account")
    ) -> dict[str, Any]:
        return {**dict(zip(keys, account, strict=True)), "second": values.second, **values.totals._asdict()}

    replaced = [(account, old.second) for account, old in stored.items() if (account, old.second) in history]
    for statement, rows in (
        (_DROP_ROW, [{"project": project, "whose": whose, "at": at} for (project, whose), at in replaced]),
        (insert(usage_history), [row(account, values) for (account, _), values in history.items()]),
        (insert(usage_totals), [row(account, latest[account]) for account in latest.keys() - stored.keys()]),
        (_SET_TOTALS, [row(account, latest[account], ("project", "whose")) for account in stored]),
    ):
        if rows:
            connection.execute(statement, rows)


def entries_from(second: int, connection: Connection) -> list[Entry]:
    """Return the entries that gave the next day of history, from a second on, for another database."""
    if (
        first := connection.scalar(select(func.min(_history.second)).where(_history.second >= second))
    ) is None:
        return []
    earlier, entries = _latest(connection, _rows_before(first)), []
    query = select(usage_history).where(_history.second.between(first, first + 24 * 3600))
    for project_id, account, at, *values in connection.execute(query.order_by(_history.second)):
        before, totals = earlier.get((project_id, account), _Latest()).totals, UsageTotals(*values)
        used = totals.since(before)._replace(saved_bytes=totals.saved_bytes - before.saved_bytes)
        entries.append(Entry((project_id, account), at, used))
        earlier[project_id, account] = _Latest(at, totals)
    return entries


def _progress(connection: Connection, key: str) -> str | None:
    document: str | None = connection.scalar(select(usage_progress.c.document).filter_by(id=key))
    return document


def _set_progress(connection: Connection, key: str, document: str) -> None:
    if not connection.execute(update(usage_progress).filter_by(id=key).values(document=document)).rowcount:
        connection.execute(insert(usage_progress).values(id=key, document=document))


class UsageTables:
    """The queries on usage, in a single server's database or a cluster's."""

    def __init__(self, transact: Transact, lock: Callable[[Connection], None] = lambda _: None) -> None:
        """`lock` keeps other nodes from writing until the transaction ends."""
        self._transact, self._lock = transact, lock

    async def progress(self, writer: str) -> str | None:
        return await self._transact(lambda connection: _progress(connection, writer))

    async def add(self, writer: str, progress: str, entries: list[Entry]) -> None:
        """Store entries with their writer's progress. A repeat of the last call does nothing."""

        def write(connection: Connection) -> None:
            self._lock(connection)
            if _progress(connection, writer) != progress:
                add(connection, entries)
                _set_progress(connection, writer, progress)

        await self._transact(write)

    async def measure_saved_bytes(self, second: int) -> Mapping[Account, int]:
        """Record what each account has stored now, and return that."""

        def write(connection: Connection) -> Mapping[Account, int]:
            self._lock(connection)
            present = blob_references.totals_by_account(connection)
            recorded = _latest(connection, select(usage_totals).where(_totals.saved_bytes != 0))
            growth = {
                account: present.get(account, 0) - recorded.get(account, _Latest()).totals.saved_bytes
                for account in {*present, *recorded}
            }
            add(connection, [Entry(a, second, UsageTotals(saved_bytes=n)) for a, n in growth.items() if n])
            return present

        return await self._transact(write)

    async def before(
        self, second: int, active_since: int, project_id: str | None, account: str | None
    ) -> dict[Account, UsageTotals]:
        """Return totals as they were before a second, for the accounts that matter from `active_since` on."""
        query = _rows_before(second).where((_totals.second >= active_since) | (_totals.saved_bytes != 0))
        query = query if project_id is None else query.where(_totals.project_id == project_id)
        query = query if account is None else query.where(_totals.account == account)
        found = await self._transact(lambda connection: _latest(connection, query))
        return {key: latest.totals for key, latest in found.items()}

    async def thin(self, before: int) -> None:
        """Keep only each account's last row in each quarter of an hour before a second."""
        while await self._transact(partial(self._thin_some, before)):
            pass

    def _thin_some(self, before: int, connection: Connection) -> bool:
        self._lock(connection)
        done = int(_progress(connection, _THINNING) or 0)
        first = connection.scalar(select(func.min(_history.second)).where(_history.second >= done))
        if first is None or (end := (first // THINNED_TO_S + 1) * THINNED_TO_S) > before:
            return False
        is_not_last = _history.second < _last_second(_history, end)
        connection.execute(delete(usage_history).where(_history.second.between(first, end - 1), is_not_last))
        _set_progress(connection, _THINNING, str(end))
        return True
