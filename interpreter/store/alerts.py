"""The table of alerts that wait for delivery. Any node may claim one, and a claim runs out."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from interpreter.store.database import Transact
from interpreter.store.schema import alerts

_columns = alerts.c


class AlertRow(NamedTuple):
    """A row of `alerts`: one alert for one webhook."""

    key: str
    """The same for an alert and its repeats."""
    project_id: str
    quiet_until: float
    """Until when its repeats are dropped, even once it has been delivered."""
    attempts: int
    due_at: float | None
    document: str


class AlertTable:
    """The queries on alerts, in a single server's database or a cluster's."""

    def __init__(self, transact: Transact, lock: Callable[[Connection], None] = lambda _: None) -> None:
        """`lock` keeps other nodes from adding alerts until the transaction ends."""
        self._transact, self._lock = transact, lock

    async def add(self, rows: Sequence[AlertRow], now: float, most_waiting: int) -> list[AlertRow]:
        """Store the alerts that are no repeats. Return those whose project has too many waiting already."""

        def write(connection: Connection) -> list[AlertRow]:
            self._lock(connection)
            connection.execute(delete(alerts).where(_columns.due_at.is_(None), _columns.quiet_until <= now))
            refused = []
            for row in rows:
                waiting = select(func.count(_columns.due_at)).filter_by(project_id=row.project_id)
                if connection.scalar(select(_columns.key).filter_by(key=row.key)):
                    continue
                if (connection.scalar(waiting) or 0) >= most_waiting:
                    refused.append(row)
                else:
                    connection.execute(insert(alerts), row._asdict())
            return refused

        return await self._transact(write)

    async def claim(self, now: float, until: float, not_of_projects: Collection[str]) -> AlertRow | None:
        """Take the alert that has been due the longest. It is due again at `until`, should this node die."""
        due = select(alerts).where(_columns.due_at <= now, _columns.project_id.not_in(not_of_projects))

        def write(connection: Connection) -> AlertRow | None:
            query = due.order_by(_columns.due_at).limit(1).with_for_update(skip_locked=True)
            if (found := connection.execute(query).first()) is None:
                return None
            row = AlertRow(*found)
            connection.execute(
                update(alerts).filter_by(key=row.key).values(due_at=until, attempts=row.attempts + 1)
            )
            return row._replace(due_at=until, attempts=row.attempts + 1)

        return await self._transact(write)

    async def set_due(self, row: AlertRow, due_at: float | None) -> None:
        """Say when to try a claimed alert again. None ends it."""
        statement = update(alerts).filter_by(key=row.key, document=row.document).values(due_at=due_at)
        await self._transact(lambda connection: connection.execute(statement))
