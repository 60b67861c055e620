"""The queries on the index of sealed audit segments."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, insert, select

from interpreter.store.audit_chain import START, Head
from interpreter.store.audit_filter import AuditFilter
from interpreter.store.cluster.database import Lock, take_lock
from interpreter.store.cluster.schema import audit_segments

_columns = audit_segments.c


class Segment(NamedTuple):
    """A run of one node's audit records, which is one object in the store."""

    chain: str
    first_seq: int
    last_seq: int
    last_hash: str
    number: int = 0
    hash: str = ""

    @property
    def name(self) -> str:
        return f"audit-{self.chain}-{self.first_seq:012}-{self.last_seq:012}"

    @property
    def key(self) -> str:
        return f"audit/{self.name}"

    def following(self, head: Head) -> "Segment":
        """Return the segment with its place after the one whose number and hash are `head`."""
        digest = hashlib.sha256(f"{head} {self.name} {self.last_hash}".encode()).hexdigest()
        return self._replace(number=head.seq + 1, hash=digest)


_ALL = select(*(_columns[name] for name in Segment._fields))


def sealed_through(connection: Connection, chain: str) -> int:
    """Return the seq of a chain's last sealed record."""
    last = select(_columns.last_seq).filter_by(chain=chain).order_by(_columns.first_seq.desc()).limit(1)
    return connection.scalar(last) or 0


def append(
    connection: Connection, segment: Segment, subjects: Collection[str], span: tuple[float, float]
) -> None:
    take_lock(connection, Lock.AUDIT)
    newest = select(func.max(_columns.number)).correlate(None).scalar_subquery()
    head = Head(
        *connection.execute(select(_columns.number, _columns.hash).filter_by(number=newest)).first() or START
    )
    index = {"subjects": [*subjects], "earliest": span[0], "latest": span[1]}
    connection.execute(insert(audit_segments), segment.following(head)._asdict() | index)


def page(connection: Connection, first_number: int, wanted: AuditFilter, limit: int) -> list[Segment]:
    """Return segments in order, from one on, that may have records which a filter takes."""
    query = _ALL.where(_columns.number >= first_number).order_by(_columns.number).limit(limit)
    if wanted.equal:
        query = query.where(_columns.subjects.contains([*wanted.equal.values()]))
    if wanted.since:
        query = query.where(_columns.latest.is_(None) | (_columns.latest >= wanted.since.timestamp()))
    if wanted.until:
        query = query.where(_columns.earliest.is_(None) | (_columns.earliest < wanted.until.timestamp()))
    return list(map(Segment._make, connection.execute(query).all()))
