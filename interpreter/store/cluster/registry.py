"""The queries on the cluster's registry. Each change has a revision, by which nodes catch up."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from interpreter.store.cluster import nodes
from interpreter.store.cluster.database import NOW
from interpreter.store.cluster.schema import cluster, registry
from interpreter.store.registry import DocumentKey

_REMOVALS_KEPT_S = 24 * 3600


class Change(NamedTuple):
    """A document as one revision left it. None stands for a removed one."""

    kind: str
    id: str
    document: str | None
    revision: int


class Changes(NamedTuple):
    """What has changed, up to a revision."""

    revision: int
    changes: list[Change]
    is_everything: bool = False
    """Whether these are all documents that there are, so that any other has been removed."""


def since(connection: Connection, revision: int | None) -> Changes:
    """Return the changes after a revision. If those are no longer known, return all documents."""
    # Read first, so that no change up to it can be missed.
    state = nodes.describe_cluster(connection)
    query = select(*(registry.c[name] for name in Change._fields))
    if not (is_everything := revision is None or revision < state.purged_revision):
        query = query.where(registry.c.revision > revision)
    return Changes(
        state.registry_revision, list(map(Change._make, connection.execute(query).all())), is_everything
    )


def of_kind(connection: Connection, kind: str) -> dict[str, str | None]:
    return dict(connection.execute(select(registry.c.id, registry.c.document).filter_by(kind=kind)).all())


def write(connection: Connection, documents: Mapping[DocumentKey, str | None]) -> Changes:
    """Store documents at a new revision. The counter's lock has revisions commit in order."""
    counter = cluster.c.registry_revision
    revision = connection.execute(
        update(cluster).values(registry_revision=counter + 1).returning(counter)
    ).scalar_one()
    for (kind, key), document in documents.items():
        values = {"document": document, "revision": revision, "removed_at": None if document else NOW}
        statement = insert(registry).values(kind=kind, id=key, **values)
        connection.execute(statement.on_conflict_do_update(index_elements=["kind", "id"], set_=values))
    return Changes(
        revision, [Change(kind, key, document, revision) for (kind, key), document in documents.items()]
    )


def purge_removals(connection: Connection) -> None:
    is_old = registry.c.removed_at < NOW - _REMOVALS_KEPT_S
    if latest := connection.scalar(select(func.max(registry.c.revision)).where(is_old)):
        connection.execute(
            update(cluster).values(purged_revision=func.greatest(cluster.c.purged_revision, latest))
        )
        connection.execute(
            delete(registry).where(registry.c.removed_at.is_not(None), registry.c.revision <= latest)
        )
