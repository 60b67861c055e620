"""Takes a single server's data folder into a cluster. The folder is left as it is."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, select
from sqlalchemy.dialects.postgresql import insert

from interpreter.cluster import bundles, entries, identity
from interpreter.cluster.audit_sealing import AuditSealer
from interpreter.cluster.bundles import Bundle
from interpreter.cluster.commands import stores_for_command
from interpreter.cluster.images import ClusterImages
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.stores import ClusterStores
from interpreter.cluster.tables import SNAPSHOT_KIND, blobs_of_snapshot, usage_tables
from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.policy.projects import PROJECT_KIND
from interpreter.project_images.documents import IMAGE_KIND as PROJECT_IMAGE_KIND
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.provision import image_library
from interpreter.sessions.batches.record import BATCH_KIND
from interpreter.sessions.snapshots import Snapshot
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.store import batch_runs, database_copy, keys, lock, schema, usage
from interpreter.store.audit_archive import Archive
from interpreter.store.audit_filter import EVERYTHING
from interpreter.store.audit_retention import RetainedAudit
from interpreter.store.blobs import Blobs
from interpreter.store.cluster import catalog, directory, registry
from interpreter.store.cluster import schema as cluster_schema
from interpreter.store.cluster.database import Lock, take_lock
from interpreter.store.database import Database
from interpreter.store.keys import KeyMissing
from interpreter.store.queries import Store
from interpreter.store.registry import DocumentKey
from interpreter.store.rows import Alias, SnapshotRow
from interpreter.store.sealing import ENV_KEY_KIND
from interpreter.volumes.catalog import VOLUME_KIND
from interpreter.volumes.importing import copy_volume

_IMPORT_KIND = "import"
_BEGUN, _DONE = (json.dumps({"format": 1, "state": state}) for state in ("begun", "done"))
_PROGRESS_EVERY, _KEYS_PER_WRITE = 1000, 1000
_MOST_CONFLICTS_NAMED = 10


class Source(NamedTuple):
    """The folders of the server that is imported."""

    data_dir: Path
    keys_dir: Path
    assets_dir: Path
    volumes_dir: Path


async def import_folder(settings: Settings, source: Source, progress: Progress) -> str:
    """Import a stopped server's data, and say what came. An import that was cut short can be run again."""
    if not (database := source.data_dir / "cellblock.db").is_file():
        raise SetupError(f"There is no database at {database}. Name a single server's data folder.")
    with lock.exclusive(source.data_dir):
        async with stores_for_command(settings) as stores:
            _require_keys(source.keys_dir, stores)
            # Opening it migrates it.
            database_copy.make(database, copy := stores.scratch.folder / "cellblock.db")
            with closing(Database(copy, stores.keyring)) as local:
                await identity.require_single_server(local)
                return await _Import(settings, source, stores, local, progress).run()


def _require_keys(folder: Path, stores: ClusterStores) -> None:
    if not (own := keys.read_folder(folder)):
        raise SetupError(f"There is no key in {folder}. Name the server's with --keys-dir.")
    for path, key in own.items():
        try:
            stores.keyring.find(key.id)
        except KeyMissing:
            raise SetupError(
                f"The cluster lacks the key {path}, which the server's data is encrypted with. Copy it into "
                "keys_dir here and on every node, under a name that sorts before theirs, such as 0.key."
            ) from None


def _names(documents: Mapping[DocumentKey, str | None]) -> Iterator[tuple[str, str]]:
    """Yield each name that must be unique in the cluster, in words, with the id of what has it."""
    for (kind, key), text in documents.items():
        document = json.loads(text or "{}")
        if kind == PROJECT_KIND and document:
            yield f"the project {document['org']}/{document['name']}", key
        elif kind in (SNAPSHOT_KIND, VOLUME_KIND) and document.get("name"):
            owner = f"the user {document['owner']['id']} in " if document.get("owner") else ""
            yield f"the {kind} {document['name']} of {owner}the project {document['project_id']}", key


class _Import:
    """One run of an import. All is checked before anything is written."""

    def __init__(
        self, settings: Settings, source: Source, stores: ClusterStores, local: Database, progress: Progress
    ) -> None:
        self._settings, self._stores, self._local, self._progress = settings, stores, local, progress
        self._volumes_dir = source.volumes_dir
        self._audit = RetainedAudit(local, Archive(settings.audit_archive_url, source.data_dir))
        self._database, self._store = stores.database, Store(local)
        saved = Blobs(source.data_dir / "saved", stores.keyring, 0)
        self._blobs = SharedBlobs(stores, saved, source.assets_dir, catalog.COMMAND_LINE)
        of_source = settings.model_copy(update={"assets_dir": source.assets_dir})
        self._images, self._library = ClusterImages(of_source, stores, self._blobs), image_library(of_source)

    async def run(self) -> str:
        first, _ = await self._audit.page(EVERYTHING, 0, 1)
        chain = str(uuid.uuid5(uuid.NAMESPACE_URL, f"cellblock:import:{first[0].hash if first else ''}"))
        present = await self._database.read(lambda connection: registry.since(connection, None))
        theirs = {(change.kind, change.id): change.document for change in present.changes if change.document}
        if (state := theirs.get((_IMPORT_KIND, chain))) == _DONE:
            return "The cluster has this data folder already. Nothing was changed."
        rows = await self._local.transact(
            lambda connection: connection.execute(select(schema.registry)).all()
        )
        own: dict[DocumentKey, str | None] = {(kind, key): document for kind, key, document in rows}
        snapshots, session_ids = await self._store.snapshots(), await self._store.transfers.session_ids()
        await self._images.refresh()
        await self._require_no_conflict(session_ids, {} if state else own, snapshots, theirs)

        # The keys of environments are new at each run, and tokens may have been revoked since the first.
        new = {
            key: text
            for key, text in own.items()
            if key not in theirs and key[0] != BATCH_KIND and (not state or key[0] == ENV_KEY_KIND)
        }
        for key, text in new.items():
            if key[0] == VOLUME_KIND and text:
                self._progress(f"Copying the volume {json.loads(text)['name']}")
                new[key] = await in_thread(copy_volume, text, self._volumes_dir, self._settings)
            elif key[0] == PROJECT_IMAGE_KIND and text:
                self._progress(f"Uploading the image {key[1]}")
                await self._images.push_of_project(text)
        await self._write({**new, (_IMPORT_KIND, chain): _BEGUN})
        for name in self._library.names():
            await self._images.push(name, self._progress, only_if_new=True)
        for snapshot in snapshots:
            await self._add_snapshot(snapshot)
        sessions = 0
        for done, session_id in enumerate(session_ids, 1):
            sessions += await self._add_session(session_id)
            if done % _PROGRESS_EVERY == 0:
                self._progress(f"{done:,} of {len(session_ids):,} sessions")
        await self._add_run_keys()
        await self._add_usage(chain)
        await AuditSealer(self._stores, self._local, chain, self._audit).seal()
        # Last, as nodes go on with a batch at once, and must find its rows, sessions and keys.
        batches = {key: text for key, text in own.items() if key[0] == BATCH_KIND and key not in theirs}
        for _, batch_id in batches:
            await self._add_batch_runs(batch_id)
        await self._write({**batches, (_IMPORT_KIND, chain): _DONE})
        counts = f"{sessions:,} open sessions and {len(snapshots):,} snapshots"
        return f"Imported {counts}, with the projects, tokens, secrets, usage and audit log."

    async def _require_no_conflict(
        self,
        session_ids: list[str],
        own: Mapping[DocumentKey, str | None],
        snapshots: list[SnapshotRow],
        theirs: Mapping[DocumentKey, str | None],
    ) -> None:
        conflicts = [
            f"the {kind} {key}"
            for (kind, key), text in own.items()
            if kind != ENV_KEY_KIND and theirs.get((kind, key), text) != text
        ]
        taken = dict(_names(theirs))
        wanted = _names({**own, **{(SNAPSHOT_KIND, row.id): row.document for row in snapshots}})
        conflicts += [name for name, key in wanted if taken.get(name, key) != key]
        for session_id in session_ids:
            if (record := await self._record(session_id)) is None or record.state == "closed":
                continue
            if self._library.root(record.image.digest).exists():
                self._images.require_same_build(record.image.digest)
            if record.name and await self._holder_of_name(record) not in (None, record.id):
                conflicts.append(f"the session {record.name} of the project {record.project_id}")
        if conflicts:
            raise SetupError(
                f"The cluster has its own of these: {', '.join(conflicts[:_MOST_CONFLICTS_NAMED])}"
                f"{', and more' * (len(conflicts) > _MOST_CONFLICTS_NAMED)}. Nothing was imported. "
                "Delete one of each, or import into a new cluster."
            )

    async def _holder_of_name(self, record: SessionRecord) -> str | None:
        aliases = [Alias("name", name) for name in record.names]
        found = await self._database.read(
            lambda c: directory.locate(c, record.project_id, aliases, or_closed=False)
        )
        return found.id if found else None

    async def _record(self, session_id: str) -> SessionRecord | None:
        """Return a session's record as it is to be in the cluster, or None if it is of no more use."""
        row, _ = await self._store.transfers.current(session_id)
        assert row is not None
        record = SessionRecord.from_row(row)
        if record.state == "running":
            if record.sandbox_id and not (record.saved and record.saved.is_backup):
                raise SetupError(
                    f"The session {record.id} was awake when the server died. Start the server once and "
                    "stop it, so that it saves its sessions."
                )
            record.state, record.sandbox_id = "hibernated", None
        return (
            None
            if record.state == "starting" or record.close_reason in ("deleted", "start_failed")
            else record
        )

    async def _write(
        self,
        documents: Mapping[DocumentKey, str | None],
        first: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        def write(connection: Connection) -> None:
            take_lock(connection, Lock.REGISTRY)
            first(connection)
            registry.write(connection, documents)

        await self._database.transact(write)

    async def _add_snapshot(self, row: SnapshotRow) -> None:
        commit = partial(self._write, {(SNAPSHOT_KIND, row.id): row.document})
        account = Snapshot.model_validate_json(row.document).account
        await self._blobs.store(row.id, row.project_id, blobs_of_snapshot(row), commit, account)

    async def _add_session(self, session_id: str) -> bool:
        """Add a session that no node holds. Return whether it is open."""
        if (record := await self._record(session_id)) is None:
            return False
        is_open, wanted = record.state != "closed", [Alias("id", session_id)]
        if await self._database.read(
            lambda connection: directory.locate(connection, None, wanted, or_closed=True)
        ):
            return is_open
        row, unfinished = await self._store.transfers.current(session_id)
        assert row is not None
        bundle = Bundle(
            saved=record.saved,
            history=await bundles.write_history(self._store, self._stores.scratch, [], row, unfinished, ()),
        )
        own = {"node_id": None, "epoch": 0, "is_awake": False, "has_jobs": is_open and bool(unfinished)}
        fields = (
            entries.fields(record, row.last_seq, self._settings) | own | {"bundle": bundle.model_dump_json()}
        )

        async def commit(refer: Callable[[Connection], None]) -> None:
            def add(connection: Connection) -> None:
                directory.add_usage(
                    connection, record.project_id, int(is_open), is_open * record.limits.memory_mb
                )
                refer(connection)
                directory.add(connection, fields, entries.aliases(record))

            await self._database.transact(add)

        try:
            await self._blobs.store(
                record.id, record.project_id, entries.blobs_of_bundle(record, bundle), commit, record.account
            )
        except directory.NameTaken:
            raise SetupError(
                f"A session named {record.name} was made meanwhile. Delete it, and import again."
            ) from None
        for segment in bundle.history:
            self._stores.scratch.delete(segment.blob)
        return is_open

    async def _add_run_keys(self) -> None:
        rows = await self._local.transact(
            lambda c: [row._asdict() for row in c.execute(select(schema.run_keys))]
        )
        for start in range(0, len(rows), _KEYS_PER_WRITE):
            statement = insert(cluster_schema.run_keys).values(rows[start : start + _KEYS_PER_WRITE])
            await self._database.transact(methodcaller("execute", statement.on_conflict_do_nothing()))

    async def _add_batch_runs(self, batch_id: str) -> None:
        start = 0
        while rows := await self._local.transact(partial(batch_runs.whole_rows, batch_id, start)):
            await self._database.transact(partial(batch_runs.insert_missing, rows))
            start = rows[-1]["number"] + 1

    async def _add_usage(self, chain: str) -> None:
        """Add the usage so far. A run that was cut short goes on after its last write."""
        tables, writer = usage_tables(self._database), chain
        done = int(await tables.progress(writer) or 0)
        while found := await self._local.transact(partial(usage.entries_from, done)):
            await tables.add(writer, str(done := found[-1].second + 1), found)
