"""The runs of batches: their requests, who is working on each, and their results.

A cluster has the same table. A run goes from `queued` to `running` to the status that it ends with, and never
back. It has a `holder` only while it is `running`.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from interpreter.store.database import Transact, take_page
from interpreter.store.schema import HAS_HOLDER, batch_runs

_RUN = batch_runs.c
_ROWS_PER_STEP = 200


class NewRun(NamedTuple):
    """What is stored of a run when its batch is submitted."""

    batch_id: str
    number: int
    request: str
    sealed_inputs: str | None
    size: int


class RunRow(NamedTuple):
    """A stored run. Once it has a `result`, it has no `request`."""

    number: int
    status: str
    request: str | None
    note: str | None
    result: str | None


class HeldRun(NamedTuple):
    """A run that a node has taken on."""

    batch_id: str
    number: int
    holder: str


class RunToDo(NamedTuple):
    """All that is needed to see a held run through."""

    request: str
    sealed_inputs: str | None
    claimed_at: float


class Totals(NamedTuple):
    """How many of a batch's runs have each status, and the bytes that all of them take."""

    counts: dict[str, int]
    size: int


def _is_running(batch_id: str, number: int) -> ColumnElement[bool]:
    return (_RUN.batch_id == batch_id) & (_RUN.number == number) & (_RUN.status == "running")


def whole_rows(batch_id: str, start: int, connection: Connection) -> list[dict[str, Any]]:
    """Return a page of a batch's rows from the number `start` on, to be copied to another database."""
    query = select(batch_runs).where(_RUN.batch_id == batch_id, _RUN.number >= start).order_by(_RUN.number)
    with connection.execute(query) as rows:
        return [row._asdict() for row in take_page(rows, lambda row: row.size)]


def insert_missing(rows: Sequence[dict[str, Any]], connection: Connection) -> None:
    """Insert whole rows, but for those that are there already."""
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    connection.execute(insert(batch_runs).on_conflict_do_nothing(), rows)


class BatchRuns:
    """Queries on the runs of batches. Each transaction is short, however large its batch."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact

    async def add(self, runs: Sequence[NewRun]) -> None:
        """Queue runs. One that is there already is left as it is, so a submission can be repeated."""
        await self._transact(partial(insert_missing, [{**run._asdict(), "status": "queued"} for run in runs]))

    async def claim_next(self, batch_id: str, node_id: str) -> int | None:
        """Give a batch's first queued run to a node, and return its number. None if there is none."""
        queued = select(_RUN.number).filter_by(batch_id=batch_id, status="queued")
        first = queued.order_by(_RUN.number).limit(1).with_for_update(skip_locked=True)

        def claim(connection: Connection) -> int | None:
            number: int | None = connection.scalar(first)
            if number is not None:
                change = update(batch_runs).filter_by(batch_id=batch_id, number=number)
                connection.execute(change.values(status="running", holder=node_id, claimed_at=time.time()))
            return number

        return await self._transact(claim)

    async def held(self) -> list[HeldRun]:
        """List the runs that any node has taken on, of all batches."""
        query = select(_RUN.batch_id, _RUN.number, _RUN.holder).where(HAS_HOLDER)
        return await self._transact(lambda connection: list(map(HeldRun._make, connection.execute(query))))

    async def hand_over(self, run: HeldRun, node_id: str) -> bool:
        """Give a run to another node. Return False if it has ended or changed hands meanwhile."""
        is_unchanged = _is_running(run.batch_id, run.number) & (_RUN.holder == run.holder)
        return await self._change(is_unchanged, holder=node_id)

    async def to_do(self, batch_id: str, number: int) -> RunToDo | None:
        """Return a held run's request, or None if it has ended."""
        query = select(*(_RUN[name] for name in RunToDo._fields)).where(_is_running(batch_id, number))
        row = await self._transact(lambda connection: connection.execute(query).first())
        return RunToDo._make(row) if row else None

    async def set_note(self, batch_id: str, number: int, note: str | None) -> None:
        """Say what a held run is waiting for."""
        await self._change(_is_running(batch_id, number), note=note)

    async def finish(self, batch_id: str, number: int, status: str, result: str) -> None:
        """Store a run's result in place of its request. If it has one already, that stands."""
        dropped = dict.fromkeys(("holder", "request", "sealed_inputs", "note"))
        await self._change(
            _is_running(batch_id, number), status=status, result=result, size=len(result), **dropped
        )

    async def cancel_queued(self, batch_id: str) -> None:
        """End all of a batch's runs that no node has taken on."""
        is_queued = (_RUN.batch_id == batch_id) & (_RUN.status == "queued")
        is_next = _RUN.number.in_(select(_RUN.number).where(is_queued).limit(_ROWS_PER_STEP))
        values = {"status": "cancelled", "sealed_inputs": None, "size": func.length(_RUN.request)}
        while await self._change(is_queued & is_next, **values):
            pass

    async def _change(self, condition: ColumnElement[bool], **values: object) -> bool:
        statement = update(batch_runs).where(condition).values(values)
        return await self._transact(lambda connection: connection.execute(statement).rowcount > 0)

    async def has_unfinished(self, batch_id: str) -> bool:
        query = select(_RUN.number).where(_RUN.batch_id == batch_id, _RUN.status.in_(("queued", "running")))
        return await self._transact(lambda connection: connection.scalar(query.limit(1)) is not None)

    async def totals(self, batch_id: str) -> Totals:
        columns = _RUN.status, func.count(), func.sum(_RUN.size)
        query = select(*columns).where(_RUN.batch_id == batch_id).group_by(_RUN.status)
        rows = await self._transact(lambda connection: connection.execute(query).all())
        return Totals({status: count for status, count, _ in rows}, sum(int(size) for *_, size in rows))

    async def page(self, batch_id: str, start: int, limit: int) -> list[RunRow]:
        """Return runs from the number `start` on, as many as a page takes."""
        wanted = (_RUN.batch_id == batch_id) & (_RUN.number >= start) & (_RUN.number < start + limit)

        def read(connection: Connection) -> list[RunRow]:
            sizes = connection.scalars(select(_RUN.size).where(wanted).order_by(_RUN.number)).all()
            fits = _RUN.number < start + len(take_page(sizes, int))
            query = select(*(_RUN[name] for name in RunRow._fields)).where(wanted, fits)
            return list(map(RunRow._make, connection.execute(query.order_by(_RUN.number))))

        return await self._transact(read)

    async def delete(self, batch_id: str) -> None:
        """Delete all of a batch's runs."""
        is_own = _RUN.batch_id == batch_id
        first = select(_RUN.number, _RUN.size).where(is_own).order_by(_RUN.number).limit(_ROWS_PER_STEP)

        def delete_some(connection: Connection) -> bool:
            if rows := take_page(connection.execute(first).all(), lambda row: row.size):
                connection.execute(delete(batch_runs).where(is_own, _RUN.number <= rows[-1].number))
            return bool(rows)

        while await self._transact(delete_some):
            pass
