"""Opens a cluster's database and object store, for a node or a command, and checks that they fit its keys."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, select

from interpreter.errors import SetupError
from interpreter.settings import Settings
from interpreter.store import keys
from interpreter.store.blobs import Blobs
from interpreter.store.cluster import nodes, schema
from interpreter.store.cluster.database import ClusterDatabase, Lock, take_lock
from interpreter.store.cluster.objects import ObjectStore
from interpreter.store.keys import KeyMissing, Keyring

_NO_LIMIT_MB = 2**40
_ADVICE = "All nodes need the same keys in keys_dir."


@dataclass(frozen=True)
class ClusterStores:
    """The two stores, the keys to what they hold, and a folder for blobs on their way."""

    cluster_id: str
    database: ClusterDatabase
    objects: ObjectStore
    keyring: Keyring
    scratch: Blobs


def database_url(settings: Settings) -> str:
    if settings.cluster_database_url is None:
        raise SetupError("This needs a cluster's settings: cluster_database_url and object_store_url.")
    return settings.cluster_database_url.get_secret_value()


def _load_keys(settings: Settings) -> Keyring:
    folder = settings.keys_dir or settings.data_dir / "keys"
    try:
        has_keys = bool(keys.read_folder(folder))
    except OSError as error:
        raise SetupError(f"Cannot use the keys in {folder}: {error.strerror}.") from None
    if not has_keys:
        raise SetupError(
            f"There is no key in {folder}, and a node makes none of its own. {_ADVICE} "
            "Make the first with `openssl rand -hex 32 > 1.key`."
        )
    return Keyring(folder)


@asynccontextmanager
async def open_stores(settings: Settings, scratch_in: Path | None = None) -> AsyncIterator[ClusterStores]:
    """Yield the stores, with the tables made or migrated. Raise `SetupError` with the cause if that fails."""
    database, keyring = ClusterDatabase(database_url(settings)), _load_keys(settings)
    objects = ObjectStore(str(settings.object_store_url))

    def found(connection: Connection) -> tuple[nodes.ClusterRow, bool]:
        take_lock(connection, Lock.SET_UP)
        used = (select(table).exists() for table in (schema.nodes, schema.objects, schema.audit_segments))
        return nodes.found_cluster(connection, keyring.current.id.hex()), not any(
            connection.execute(select(*used)).one()
        )

    try:
        await database.migrate()
        cluster, is_new = await database.transact(found)
        try:
            keyring.find(bytes.fromhex(cluster.key_id))
        except KeyMissing:
            raise SetupError(
                f"The cluster's key has the id {cluster.key_id}, and is not among this node's keys, whose "
                f"newest is {keyring.current.id.hex()}. {_ADVICE}"
            ) from None
        await objects.require_cluster(cluster.id, is_new=is_new)
        with tempfile.TemporaryDirectory(prefix="cellblock-transfers-", dir=scratch_in) as scratch:
            yield ClusterStores(
                cluster.id, database, objects, keyring, Blobs(Path(scratch), keyring, _NO_LIMIT_MB)
            )
    finally:
        await database.close()
