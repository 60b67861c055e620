"""The queries on the list of the object store's blobs, and on who refers to each.

A blob gets its name in the transaction that first refers to it. So collection, which takes only named blobs
with no reference and the uploads of dead nodes, cannot take one that is being written.
"""

import secrets
from collections.abc import Collection, Mapping

from sqlalchemy import Connection, delete, exists, insert, select, update
from sqlalchemy.exc import IntegrityError

from interpreter.store import blob_references
from interpreter.store.cluster import directory, schema
from interpreter.store.cluster.database import NOW
from interpreter.store.cluster.nodes import IS_LIVE
from interpreter.store.cluster.schema import nodes, objects

COMMAND_LINE = "command"
"""The writer of uploads that no node makes. Only their age shows that they were given up."""
_LONGEST_UPLOAD_S = 24 * 3600
_columns = objects.c
_IS_REFERRED_TO = exists().where(schema.blob_references.c.blob == _columns.name)


class Collected(Exception):
    """A failure to refer to a blob, which was collected a moment ago and must be uploaded again."""


def keys_of(connection: Connection, names: Collection[str]) -> dict[str, str]:
    """Return the object key of each of these blobs that the store has, by its name."""
    return dict(connection.execute(select(_columns.name, _columns.key).where(_columns.name.in_(names))).all())


def oldest_with_prefix(connection: Connection, prefix: str) -> str | None:
    query = select(_columns.name).where(_columns.name >= prefix, _columns.name < f"{prefix}~")
    found: str | None = connection.scalar(query.order_by(_columns.created_at).limit(1))
    return found


def begin_uploads(connection: Connection, names: Collection[str], writer: str) -> dict[str, str]:
    """Give a new key to each of these blobs that the store lacks, and return those keys by name."""
    keys = {
        name: f"blobs/{name}.{secrets.token_hex(6)}" for name in {*names} - keys_of(connection, names).keys()
    }
    if keys:
        connection.execute(
            insert(objects).values(
                [{"key": key, "writer": writer, "created_at": NOW} for key in keys.values()]
            )
        )
    return keys


def abandon_uploads(connection: Connection, keys: Collection[str]) -> None:
    connection.execute(
        update(objects).where(_columns.key.in_(keys), _columns.name.is_(None)).values(writer=None)
    )


def finish_uploads(connection: Connection, keys: Mapping[str, str], unreferenced_for_s: float = 0) -> None:
    """Name uploaded blobs. One that another node has uploaded meanwhile stays garbage."""
    for name, key in sorted(keys.items()):
        own = update(objects).where(_columns.key == key, _columns.writer.is_not(None))
        try:
            with connection.begin_nested():
                connection.execute(
                    own.values(name=name, writer=None, created_at=NOW, released_at=NOW + unreferenced_for_s)
                )
        except IntegrityError:
            connection.execute(own.values(writer=None))


def set_references(
    connection: Connection, owner_id: str, project_id: str, blobs: Mapping[str, int], account: str = ""
) -> None:
    """Set the blobs that a session, a snapshot or an image's name needs. Raise `Collected` if one is gone."""
    directory.add_usage(connection, project_id)
    present = select(_columns.name).where(_columns.name.in_(blobs)).with_for_update(read=True, key_share=True)
    if blobs and len(connection.scalars(present).all()) < len(blobs):
        raise Collected
    if dropped := blob_references.replace(connection, owner_id, project_id, blobs, account):
        # In order, as sessions of other projects share some of them.
        locked = (
            select(_columns.key)
            .where(_columns.name.in_(dropped))
            .order_by(_columns.name)
            .with_for_update(key_share=True)
        )
        connection.execute(update(objects).where(_columns.key.in_(locked)).values(released_at=NOW))


def mark_garbage(connection: Connection, after_s: float, limit: int) -> int:
    """Unname the blobs that lost their last reference a while ago. Return how many were looked at."""
    due = (
        select(_columns.key)
        .where(_columns.released_at < NOW - after_s)
        .order_by(_columns.released_at)
        .limit(limit)
    )
    keys = connection.scalars(due.with_for_update(skip_locked=True)).all()
    # A later statement, so that it sees every reference that was made before the locks were taken.
    connection.execute(update(objects).where(_columns.key.in_(keys), ~_IS_REFERRED_TO).values(name=None))
    connection.execute(update(objects).where(_columns.key.in_(keys)).values(released_at=None))
    is_writing = (_columns.writer == COMMAND_LINE) | _columns.writer.in_(
        select(nodes.c.run_id).where(IS_LIVE)
    )
    is_given_up = ~is_writing | (_columns.created_at < NOW - _LONGEST_UPLOAD_S)
    unnamed = update(objects).where(_columns.name.is_(None), _columns.writer.is_not(None))
    connection.execute(unnamed.where(is_given_up).values(writer=None))
    return len(keys)


def garbage(connection: Connection, limit: int) -> list[str]:
    query = select(_columns.key).where(_columns.name.is_(None), _columns.writer.is_(None))
    return list(connection.scalars(query.order_by(_columns.created_at).limit(limit)))


def forget(connection: Connection, keys: Collection[str]) -> None:
    connection.execute(delete(objects).where(_columns.key.in_(keys)))
