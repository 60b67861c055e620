"""Which blobs each session and snapshot needs, and how many bytes that comes to for each project."""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from interpreter.store.database import Database
from interpreter.store.schema import blob_references, saved_bytes

_columns = blob_references.c
_OF_OWNER = select(_columns.blob, _columns.size).where(_columns.owner_id == bindparam("owner"))
_SIZE_IN_PROJECT = select(func.max(_columns.size)).where(
    _columns.blob == bindparam("name"), _columns.project_id == bindparam("project")
)
_REMOVE = delete(blob_references).where(
    _columns.owner_id == bindparam("owner"), _columns.blob == bindparam("name")
)
_ADD_TO_TOTAL = (
    update(saved_bytes)
    .where(saved_bytes.c.project_id == bindparam("project"))
    .values(size=saved_bytes.c.size + bindparam("growth"))
)
_NAMES_PER_READ = 2000
_NAMES_AFTER = (
    select(_columns.blob)
    .distinct()
    .where(_columns.blob > bindparam("after"))
    .order_by(_columns.blob)
    .limit(_NAMES_PER_READ)
)


def replace(connection: Connection, owner_id: str, project_id: str, blobs: Mapping[str, int]) -> set[str]:
    """Set a session's or a snapshot's blobs in the caller's transaction, and adjust its project's total.

    Return the blobs that it no longer refers to.
    """
    old = dict(connection.execute(_OF_OWNER, {"owner": owner_id}).all())
    growth = 0
    for name in {name for name, _ in old.items() ^ blobs.items()}:
        # A blob that is the server's, such as a template, counts for nothing, and very many may refer to it.
        is_counted = bool(old.get(name) or blobs.get(name))
        growth -= is_counted and _counted_size(connection, project_id, name)
        if name in old:
            connection.execute(_REMOVE, {"owner": owner_id, "name": name})
        if name in blobs:
            row = {"owner_id": owner_id, "blob": name, "project_id": project_id, "size": blobs[name]}
            connection.execute(insert(blob_references), row)
        growth += is_counted and _counted_size(connection, project_id, name)
    if growth and not connection.execute(_ADD_TO_TOTAL, {"project": project_id, "growth": growth}).rowcount:
        connection.execute(insert(saved_bytes), {"project_id": project_id, "size": growth})
    if growth < 0:
        connection.execute(delete(saved_bytes).filter_by(project_id=project_id, size=0))
    return old.keys() - blobs.keys()


def totals(connection: Connection) -> dict[str, int]:
    """Return the bytes that each project has saved, by its id. A shared blob counts once."""
    return dict(connection.execute(select(saved_bytes.c.project_id, saved_bytes.c.size)).all())


def _counted_size(connection: Connection, project_id: str, name: str) -> int:
    return connection.scalar(_SIZE_IN_PROJECT, {"name": name, "project": project_id}) or 0


class BlobReferences:
    """The questions that the storage quota and the blob collector ask."""

    def __init__(self, database: Database) -> None:
        self._transact = database.transact
        self._unreferenced: set[str] = set()

    async def saved_bytes(self) -> dict[str, int]:
        return await self._transact(totals)

    def note_new(self, names: Iterable[str]) -> None:
        """Note that a write is about to refer to these blobs."""
        self._unreferenced.difference_update(names)

    async def unreferenced(self, names: Collection[str]) -> set[str]:
        """Return those of `names` that no row refers to, reading in steps that let others write in between.

        Until the next call, a blob leaves the returned set as soon as any write refers to it.
        """
        left = self._unreferenced = set(names)
        after = ""
        while left and (page := await self._names_after(after)):
            left.difference_update(page)
            after = page[-1]
        # A set keeps the room that it once needed.
        self._unreferenced = set(iter(left))
        return self._unreferenced

    async def _names_after(self, after: str) -> list[str]:
        return await self._transact(lambda connection: [*connection.scalars(_NAMES_AFTER, {"after": after})])
