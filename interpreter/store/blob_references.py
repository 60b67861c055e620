"""Which blobs each session and snapshot needs, and how many bytes that comes to for each project."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Connection, Table, bindparam, delete, func, insert, select, update

from interpreter.store.database import Database
from interpreter.store.schema import blob_references, saved_bytes, saved_bytes_by_account

_columns = blob_references.c
_OF_OWNER = select(_columns.blob, _columns.size).where(_columns.owner_id == bindparam("owner"))
_SIZE_IN_PROJECT = select(func.min(_columns.account), func.max(_columns.size)).where(
    _columns.blob == bindparam("name"), _columns.project_id == bindparam("project")
)
_REMOVE = delete(blob_references).where(
    _columns.owner_id == bindparam("owner"), _columns.blob == bindparam("name")
)
_NAMES_PER_READ = 2000
_NAMES_AFTER = (
    select(_columns.blob)
    .distinct()
    .where(_columns.blob > bindparam("after"))
    .order_by(_columns.blob)
    .limit(_NAMES_PER_READ)
)


def replace(
    connection: Connection, owner_id: str, project_id: str, blobs: Mapping[str, int], account: str = ""
) -> set[str]:
    """Set a session's or a snapshot's blobs in the caller's transaction, and adjust its project's totals.

    Return the blobs that it no longer refers to.
    """
    old = dict(connection.execute(_OF_OWNER, {"owner": owner_id}).all())
    growth: Counter[str] = Counter()
    for name in {name for name, _ in old.items() ^ blobs.items()}:
        # A blob that is the server's, such as a template, counts for nothing, and very many may refer to it.
        if is_counted := bool(old.get(name) or blobs.get(name)):
            growth.subtract(_counted_size(connection, project_id, name))
        if name in old:
            connection.execute(_REMOVE, {"owner": owner_id, "name": name})
        if name in blobs:
            row = {"owner_id": owner_id, "blob": name, "project_id": project_id, "size": blobs[name]}
            connection.execute(insert(blob_references), row | {"account": account})
        if is_counted:
            growth.update(_counted_size(connection, project_id, name))
    _add_to_total(connection, saved_bytes, growth.total(), project_id=project_id)
    for whose in filter(None, growth):
        _add_to_total(connection, saved_bytes_by_account, growth[whose], project_id=project_id, account=whose)
    return old.keys() - blobs.keys()


def _add_to_total(connection: Connection, table: Table, growth: int, **key: str) -> None:
    add = update(table).filter_by(**key).values(size=table.c.size + growth)
    if growth and not connection.execute(add).rowcount:
        connection.execute(insert(table), {**key, "size": growth})
    if growth < 0:
        connection.execute(delete(table).filter_by(**key, size=0))


def totals(connection: Connection) -> dict[str, int]:
    """Return the bytes that each project has saved, by its id. A shared blob counts once."""
    return dict(connection.execute(select(saved_bytes.c.project_id, saved_bytes.c.size)).all())


def totals_by_account(connection: Connection) -> dict[tuple[str, str], int]:
    """Return the same bytes by project and account."""
    found = Counter({(project_id, ""): size for project_id, size in totals(connection).items()})
    for project_id, account, size in connection.execute(select(saved_bytes_by_account)):
        found[project_id, account] = size
        found[project_id, ""] -= size
    return +found


def _counted_size(connection: Connection, project_id: str, name: str) -> dict[str, int]:
    """Return a blob's size, by the one account that it counts for among those that share it."""
    account, size = connection.execute(_SIZE_IN_PROJECT, {"name": name, "project": project_id}).one()
    return {account: size} if size else {}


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
