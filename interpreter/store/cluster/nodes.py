"""The queries on the cluster itself, its nodes and their leases."""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, exists, insert, select, update
from sqlalchemy.dialects import postgresql

from interpreter.store.cluster.database import NOW
from interpreter.store.cluster.schema import cluster, nodes, sessions

_LISTED_FOR_S = 3600


class ClusterRow(NamedTuple):
    """The one row of `cluster`."""

    id: str
    key_id: str
    registry_revision: int
    purged_revision: int


class NodeRow(NamedTuple):
    """A row of `nodes`, with the time that its lease has left in place of its end."""

    id: str
    run_id: str
    name: str
    url: str
    version: str
    agreement: str
    started_at: float
    state: str
    sessions: int
    awake_sessions: int
    load: float
    lease_left_s: float

    @property
    def is_live(self) -> bool:
        return self.lease_left_s > 0

    @property
    def is_serving(self) -> bool:
        return self.is_live and self.state == "serving"


IS_LIVE = nodes.c.lease_until > NOW
NODE_COLUMNS = (*(nodes.c[name] for name in NodeRow._fields[:-1]), nodes.c.lease_until - NOW)
_ALL = select(*NODE_COLUMNS).order_by(nodes.c.started_at)


def describe_cluster(connection: Connection) -> ClusterRow:
    return ClusterRow(*connection.execute(select(cluster)).one())


def found_cluster(connection: Connection, key_id: str) -> ClusterRow:
    """Return the cluster's row, making it if there is none. The caller holds the set-up lock."""
    if connection.scalar(select(cluster.c.id)) is None:
        connection.execute(insert(cluster).values(ClusterRow(str(uuid.uuid4()), key_id, 0, 0)._asdict()))
    return describe_cluster(connection)


def set_key(connection: Connection, key_id: str) -> None:
    connection.execute(update(cluster).values(key_id=key_id))


def list_all(connection: Connection) -> list[NodeRow]:
    return [NodeRow(*row) for row in connection.execute(_ALL)]


def hold_still(connection: Connection, node_id: str) -> NodeRow | None:
    """Return a node, and keep it from renewing its lease until the transaction ends."""
    row = connection.execute(
        select(*NODE_COLUMNS).where(nodes.c.id == node_id).with_for_update(read=True)
    ).first()
    return NodeRow(*row) if row else None


def enter(connection: Connection, fields: Mapping[str, Any], lease_s: float) -> None:
    """Add a node, or replace the row of its earlier run."""
    values = {**fields, "started_at": NOW, "lease_until": NOW + lease_s}
    connection.execute(
        postgresql.insert(nodes).values(values).on_conflict_do_update(index_elements=["id"], set_=values)
    )


def renew(connection: Connection, run_id: str, fields: Mapping[str, Any], lease_s: float) -> int | None:
    """Extend a lease. Return the registry's revision, or None if this run of the node has no row."""
    statement = update(nodes).where(nodes.c.id == fields["id"], nodes.c.run_id == run_id)
    revision = select(cluster.c.registry_revision).scalar_subquery()
    found: int | None = connection.scalar(
        statement.values({**fields, "lease_until": NOW + lease_s}).returning(revision)
    )
    return found


def forget_gone(connection: Connection) -> None:
    """Remove the nodes that stopped or died a while ago, and hold nothing."""
    holds_any = exists().where(sessions.c.node_id == nodes.c.id)
    connection.execute(delete(nodes).where(nodes.c.lease_until < NOW - _LISTED_FOR_S, ~holds_any))
