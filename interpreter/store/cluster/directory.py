"""The queries that find sessions in the directory, and that say who owns each."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, bindparam, delete, func, select, text, update
from sqlalchemy.dialects.postgresql import insert

from interpreter.store.cluster import nodes
from interpreter.store.cluster.database import NOW
from interpreter.store.cluster.nodes import NodeRow
from interpreter.store.cluster.schema import aliases, project_usage, saved_bytes, sessions
from interpreter.store.cluster.schema import nodes as nodes_table
from interpreter.store.rows import Alias, ProjectUsage

_SESSION_ID = re.compile(r"[0-9a-f-]{36}")
_SEQS_PER_TAKEOVER = 10**9
_columns = sessions.c
IS_OPEN = _columns.closed_at.is_(None)
_IS_UNOWNED = _columns.node_id.is_(None)
# As text, since PostgreSQL may pass a partial index over when its bound is a parameter.
_IS_RESERVING = text("reserved_bytes > 0")
_WITH_OWNER = sessions.outerjoin(nodes_table, nodes_table.c.id == _columns.node_id)
_WITH_LIVE_OWNER = sessions.join(nodes_table, (nodes_table.c.id == _columns.node_id) & nodes.IS_LIVE)

_LOCATION = select(
    _columns.id, _columns.project_id, _columns.closed_at.is_not(None), *nodes.NODE_COLUMNS
).select_from(_WITH_OWNER)
_BY_ID = _LOCATION.where(_columns.id == bindparam("value"))
_BY_ANY_ALIAS = (
    _LOCATION.join(aliases, aliases.c.session_id == _columns.id)
    .where(aliases.c.value == bindparam("value"), aliases.c.kind == bindparam("kind"))
    .limit(1)
)
_BY_ALIAS = _BY_ANY_ALIAS.where(aliases.c.project_id == bindparam("project"))
_CLOSED_BY_NAME = (
    _LOCATION.where(_columns.project_id == bindparam("project"), _columns.name == bindparam("value"))
    .where(_columns.closed_at.is_not(None))
    .order_by(_columns.created_at.desc())
    .limit(1)
)
_ADD_USAGE = text(
    "INSERT INTO project_usage AS own (project_id, sessions, memory_mb) "
    "VALUES (:project, :sessions, :memory_mb) "
    "ON CONFLICT (project_id) DO UPDATE SET sessions = own.sessions + excluded.sessions, "
    "memory_mb = own.memory_mb + excluded.memory_mb RETURNING sessions, memory_mb, is_deleted"
)
_INSERT = insert(sessions)
_INSERT_ALIAS = text(
    "INSERT INTO aliases (session_id, kind, value, project_id) "
    "VALUES (:session_id, :kind, :value, :project_id) ON CONFLICT DO NOTHING"
)
_UPDATE = update(sessions).where(
    _columns.id == bindparam("held_id"),
    _columns.node_id == bindparam("held_by"),
    _columns.epoch == bindparam("held_at"),
)


class NameTaken(Exception):
    """A failure to add a session, as an open one of its project has one of its names."""


class NotOwner(Exception):
    """A failure to change a session, as it has been released, or claimed at a later epoch."""


class Location(NamedTuple):
    """Where a session is. Its node may be dead."""

    id: str
    project_id: str
    is_closed: bool
    node: NodeRow | None


class Claim(NamedTuple):
    """One node's ownership of a session."""

    session_id: str
    node_id: str
    epoch: int


class Claimed(NamedTuple):
    """A session as it was found when it was claimed."""

    epoch: int
    document: str
    bundle: str | None
    last_seq: int
    is_awake: bool
    dead_owner: NodeRow | None


def hashed(value: str) -> str:
    return hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()


def lock_of(project_id: str, alias: Alias) -> int:
    """Return the number of an alias's advisory lock. It is negative, so it is never a `Lock`."""
    return ~int(hashed(f"{project_id} {alias.kind} {alias.value}")[:15], 16)


def _location(connection: Connection, query: Select[Any], **parameters: str | None) -> Location | None:
    if (row := connection.execute(query, parameters).first()) is None:
        return None
    session_id, project_id, is_closed, *node = tuple[Any, ...](row)
    return Location(session_id, project_id, is_closed, NodeRow._make(node) if node[0] else None)


def locate(
    connection: Connection, project_id: str | None, wanted: Collection[Alias], *, or_closed: bool
) -> Location | None:
    """Find the session that has the first of these aliases. An open one comes before a closed one."""
    closed = None
    for kind, value in wanted:
        if kind == "id":
            found = _location(connection, _BY_ID, value=value) if _SESSION_ID.fullmatch(value) else None
        else:
            query = _BY_ALIAS if project_id else _BY_ANY_ALIAS
            found = _location(connection, query, project=project_id, kind=kind, value=hashed(value))
        if found and not found.is_closed:
            return found
        closed = closed or found
    for kind, value in wanted if or_closed else ():
        if kind == "name":
            closed = closed or _location(connection, _CLOSED_BY_NAME, project=project_id, value=hashed(value))
    return closed if or_closed else None


def add_usage(
    connection: Connection, project_id: str, sessions: int = 0, memory_mb: int = 0
) -> ProjectUsage | None:
    """Lock a project's totals and add to them. Return them, or None if the project was deleted.

    A transaction takes this lock before any on a session or an object.
    """
    row = connection.execute(
        _ADD_USAGE, {"project": project_id, "sessions": sessions, "memory_mb": memory_mb}
    ).one()
    return None if row.is_deleted else ProjectUsage(row.sessions, row.memory_mb)


def close_project(connection: Connection, project_id: str) -> bool:
    """Let no session be added to a project. Return False, and change nothing, if it has any."""
    if (usage := add_usage(connection, project_id)) and usage.sessions:
        return False
    connection.execute(update(project_usage).filter_by(project_id=project_id).values(is_deleted=True))
    return True


def count_open(connection: Connection) -> int:
    return int(connection.scalar(select(func.sum(project_usage.c.sessions))) or 0)


def add(connection: Connection, fields: Mapping[str, Any], found_by: Collection[Alias]) -> None:
    connection.execute(_INSERT, fields)
    _add_aliases(connection, fields["id"], fields["project_id"], found_by)


def _add_aliases(
    connection: Connection, session_id: str, project_id: str, found_by: Collection[Alias]
) -> None:
    owner = {"session_id": session_id, "project_id": project_id}
    for kind, value in found_by:
        if not connection.execute(_INSERT_ALIAS, {**owner, "kind": kind, "value": hashed(value)}).rowcount:
            raise NameTaken


def change(connection: Connection, claim: Claim, fields: Mapping[str, Any]) -> None:
    """Change a session's row, or raise `NotOwner`."""
    held = {"held_id": claim.session_id, "held_by": claim.node_id, "held_at": claim.epoch}
    if not connection.execute(_UPDATE, {**fields, **held}).rowcount:
        raise NotOwner


def set_aliases(
    connection: Connection, session_id: str, project_id: str, found_by: Collection[Alias]
) -> None:
    connection.execute(delete(aliases).filter_by(session_id=session_id))
    _add_aliases(connection, session_id, project_id, found_by)


def saved_and_reserved_bytes(connection: Connection, project_id: str, but_for: str) -> int:
    """Lock a project's totals. Return what it has saved, and what its sessions but one are about to add."""
    add_usage(connection, project_id)
    saved = select(saved_bytes.c.size).filter_by(project_id=project_id)
    reserved = select(func.sum(_columns.reserved_bytes)).where(
        _columns.project_id == project_id, _IS_RESERVING, IS_OPEN, _columns.id != but_for
    )
    return int(connection.scalar(saved) or 0) + int(connection.scalar(reserved) or 0)


def counted_memory_mb(connection: Connection, session_id: str, project_id: str) -> int:
    """Lock a project's totals, and return a session's part of them. A closed one has none."""
    add_usage(connection, project_id)
    return connection.scalar(select(_columns.memory_mb).where(_columns.id == session_id, IS_OPEN)) or 0


def count_closing(connection: Connection, session_id: str, project_id: str) -> None:
    """Take a session off its project's totals, if the directory still has it as open."""
    if memory_mb := counted_memory_mb(connection, session_id, project_id):
        add_usage(connection, project_id, -1, -memory_mb)


def claim(
    connection: Connection, session_id: str, node_id: str, *, may_take_over: bool
) -> Claimed | NodeRow | None:
    """Give a session to a node, at a new epoch. If another node keeps it, return that one instead."""
    if (
        row := connection.execute(select(sessions).filter_by(id=session_id).with_for_update()).first()
    ) is None:
        return None
    owner = nodes.hold_still(connection, row.node_id) if row.node_id else None
    if owner and owner.id != node_id and (owner.is_live or not (may_take_over or owner.state == "stopped")):
        return owner
    # Clients may have seen later events of one that was awake. Their numbers must not be used again.
    last_seq = (row.last_seq // _SEQS_PER_TAKEOVER + 1) * _SEQS_PER_TAKEOVER if row.is_awake else row.last_seq
    changes = {"node_id": node_id, "epoch": row.epoch + 1, "last_seq": last_seq, "reserved_bytes": 0}
    connection.execute(update(sessions).filter_by(id=session_id).values(changes))
    return Claimed(row.epoch + 1, row.document, row.bundle, last_seq, row.is_awake, owner)


def epochs_of(connection: Connection, node_id: str) -> dict[str, int]:
    """Return the epoch of each session that a node owns, by the session's id."""
    return dict(connection.execute(select(_columns.id, _columns.epoch).filter_by(node_id=node_id)).all())


def bundles_of(connection: Connection, node_id: str) -> dict[str, str | None]:
    return dict(connection.execute(select(_columns.id, _columns.bundle).filter_by(node_id=node_id)).all())


def awake_owners(connection: Connection, project_id: str, but_for: str) -> list[str]:
    """Return the node of each of a project's awake sessions, but for one, the longest unused first."""
    query = select(_columns.node_id).select_from(_WITH_LIVE_OWNER).order_by(_columns.last_activity)
    return list(
        connection.scalars(
            query.where(_columns.project_id == project_id, _columns.is_awake, _columns.id != but_for)
        )
    )


def live_owners(
    connection: Connection, project_id: str | None, *, only_with_approvals: bool
) -> list[NodeRow]:
    """Return the live nodes that hold sessions of a project, or of any."""
    held = select(_columns.id).where(_columns.node_id == nodes_table.c.id)
    if project_id:
        held = held.where(_columns.project_id == project_id)
    if only_with_approvals:
        held = held.where(_columns.has_approvals)
    return [
        NodeRow(*row)
        for row in connection.execute(select(*nodes.NODE_COLUMNS).where(nodes.IS_LIVE, held.exists()))
    ]


def in_need_of_a_node(
    connection: Connection, now: float, idle_timeout_s: float, dead_for_s: float, limit: int
) -> list[str]:
    """Return sessions that no request may ever ask for: with jobs left, expired, or a dead node's."""
    long_dead = select(nodes_table.c.id).where(
        nodes_table.c.lease_until < NOW - dead_for_s,
        select(_columns.id).where(_columns.node_id == nodes_table.c.id).exists(),
    )
    unowned = select(_columns.id).where(_IS_UNOWNED)
    # The orders have PostgreSQL use the indexes, whatever it guesses of the counts.
    queries = [
        unowned.where(_columns.has_jobs).order_by(_columns.id),
        unowned.where(IS_OPEN, _columns.ends_at <= now).order_by(_columns.ends_at),
        unowned.where(IS_OPEN, _columns.unused_since <= now - idle_timeout_s).order_by(_columns.unused_since),
        *(
            select(_columns.id).filter_by(node_id=node_id)
            for node_id in connection.scalars(long_dead.limit(1))
        ),
    ]
    return [found for query in queries for found in connection.scalars(query.limit(limit))]


def forgettable(connection: Connection, now: float, limit: int) -> list[tuple[str, str]]:
    """Return the ids and projects of closed sessions that retention no longer keeps."""
    query = select(_columns.id, _columns.project_id).where(_is_forgettable(now)).order_by(_columns.ends_at)
    return [(row.id, row.project_id) for row in connection.execute(query.limit(limit))]


def forget(connection: Connection, session_id: str, now: float) -> bool:
    """Remove such a session's row, unless it has been claimed since. Return whether it went."""
    return (
        connection.execute(delete(sessions).where(_columns.id == session_id, _is_forgettable(now))).rowcount
        > 0
    )


def _is_forgettable(now: float) -> ColumnElement[bool]:
    return _IS_UNOWNED & _columns.closed_at.is_not(None) & (_columns.ends_at <= now)
