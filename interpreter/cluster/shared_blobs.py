"""Copies blobs and assets between a node's disk and the object store, and collects the store's garbage."""

import asyncio
import errno
import logging
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from interpreter.cluster import assets
from interpreter.cluster.assets import Asset
from interpreter.cluster.stores import ClusterStores
from interpreter.common.tasks import in_thread
from interpreter.errors import ClusterUnavailable, SetupError, Unavailable
from interpreter.store.blobs import Blobs
from interpreter.store.cluster import catalog
from interpreter.store.database import disk_full
from interpreter.store.encryption import Damaged, NewerFormat
from interpreter.store.keys import KeyMissing

logger = logging.getLogger(__name__)
Commit = Callable[[Callable[[Connection], None]], Awaitable[None]]
"""Runs the transaction that records a save, and in it the function that adds the save's references."""

_AT_ONCE, _ATTEMPTS, _PER_COLLECTION_STEP = 8, 3, 200
# A blob that nothing refers to at first, such as a template, is kept this long for what soon will.
_OFFERED_FOR_S = 24 * 3600


class SharedBlobs:
    """The object store, as the home of all blobs. `local` holds those that this node needs now."""

    def __init__(self, stores: ClusterStores, local: Blobs, assets_dir: Path, writer: str) -> None:
        """`writer` is the node's `run_id`, whose lease keeps its uploads from being collected."""
        self._stores, self._database, self._local = stores, stores.database, local
        self._assets_dir, self._writer = assets_dir, writer
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._abandoned: list[str] = []

    def _path(self, name: str) -> Path | None:
        """Return where this node has a blob or an asset, if it has."""
        asset = Asset.of_blob(name)
        paths = (
            [asset.path(self._assets_dir)]
            if asset
            else [self._local.folder / name, self._stores.scratch.folder / name]
        )
        return next(filter(Path.exists, paths), None)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    # Up

    async def store(
        self, owner_id: str, project_id: str, blobs: Mapping[str, int], commit: Commit, account: str = ""
    ) -> None:
        """Upload those of an owner's blobs that the store lacks, and `commit` them as its references."""
        for _ in range(_ATTEMPTS):
            # Assets are large, and many saves wait for the same one, so each is uploaded by itself.
            await self.offer([name for name in blobs if Asset.of_blob(name)])
            async with self._uploading([name for name in blobs if not Asset.of_blob(name)]) as keys:

                def refer(connection: Connection, keys: Mapping[str, str] = keys) -> None:
                    catalog.finish_uploads(connection, keys)
                    # What neither the store nor this node has is lost, and a restore will say so.
                    gone = {name for name in blobs if self._path(name) is None}
                    gone -= catalog.keys_of(connection, gone).keys() if gone else set()
                    catalog.set_references(
                        connection,
                        owner_id,
                        project_id,
                        {n: size for n, size in blobs.items() if n not in gone},
                        account,
                    )

                with suppress(catalog.Collected):
                    await commit(refer)
                    keys.clear()
                    return
        raise ClusterUnavailable(
            "object_store_unavailable", "A save could not be stored. Try again.", retry_after_s=1
        )

    async def offer(self, names: Collection[str]) -> None:
        """Upload blobs that nothing refers to yet, unless the store has them."""
        if not names:
            return
        for name in sorted({*names} - (await self._keys_of(names)).keys()):
            async with self._lock(name), self._uploading([name]) as keys:
                await self._database.transact(
                    partial(catalog.finish_uploads, keys=keys, unreferenced_for_s=_OFFERED_FOR_S)
                )
                keys.clear()

    async def _keys_of(self, names: Collection[str]) -> dict[str, str]:
        return await self._database.read(lambda connection: catalog.keys_of(connection, names))

    @asynccontextmanager
    async def _uploading(self, names: Iterable[str]) -> AsyncIterator[dict[str, str]]:
        """Upload blobs, and yield their keys by name. Those that the block leaves in there are garbage."""
        here = [name for name in names if self._path(name)]
        keys = (
            await self._database.read(lambda c: catalog.begin_uploads(c, here, self._writer)) if here else {}
        )
        try:
            await _all(self._put(name, key) for name, key in keys.items())
            yield keys
        finally:
            self._abandoned += keys.values()

    async def _put(self, name: str, key: str) -> None:
        scratch = self._stores.scratch
        async with self._turns, AsyncExitStack() as cleanup:
            path = self._path(name) or self._local.folder / name
            async with _disk_errors():
                if asset := Asset.of_blob(name):
                    cleanup.callback(scratch.delete, name)
                    await in_thread(assets.pack, asset, self._assets_dir, scratch)
                    path = scratch.folder / name
                await self._stores.objects.put(key, path)

    # Down

    async def fetch(self, names: Iterable[str | None]) -> None:
        """Download those of these blobs and assets that this node lacks, if the store has them."""
        if wanted := [name for name in filter(None, names) if not self._path(name)]:
            await _all(self._get(name, key) for name, key in (await self._keys_of(wanted)).items())

    async def _get(self, name: str, key: str) -> None:
        async with self._lock(name), self._turns, _disk_errors():
            if self._path(name):
                return
            if asset := Asset.of_blob(name):
                logger.info("fetching an asset", extra={"kind": asset.kind, "digest": asset.digest})
                async with self._downloaded(name, key) as archive:
                    if archive:
                        await in_thread(assets.unpack, asset, self._assets_dir, archive)
                return
            with self._local.receiving(name) as file:
                if await self._stores.objects.get(key, file):
                    await in_thread(self._local.keep, file, name)

    @asynccontextmanager
    async def open(self, names: Collection[str]) -> AsyncIterator[list[BinaryIO | None]]:
        """Yield the plain contents of blobs, which are not kept. None stands for one that the store lacks."""
        keys = await self._keys_of(names) if names else {}
        async with AsyncExitStack() as files, _disk_errors():
            yield [await files.enter_async_context(self._downloaded(name, keys.get(name))) for name in names]

    @asynccontextmanager
    async def _downloaded(self, name: str, key: str | None) -> AsyncIterator[BinaryIO | None]:
        with tempfile.TemporaryFile(dir=self._stores.scratch.folder) as temporary:
            file = cast(BinaryIO, temporary)
            is_there = key and await self._stores.objects.get(key, file)
            file.seek(0)
            yield self._stores.scratch.decode(file, name) if is_there else None

    # Away

    async def collect(self, after_s: float) -> None:
        """Delete the objects that nothing has referred to for a while, and the uploads that were given up."""
        if abandoned := self._abandoned.copy():
            await self._database.transact(lambda connection: catalog.abandon_uploads(connection, abandoned))
            del self._abandoned[: len(abandoned)]
        while (
            await self._database.transact(lambda c: catalog.mark_garbage(c, after_s, _PER_COLLECTION_STEP))
            == _PER_COLLECTION_STEP
        ):
            pass
        while keys := await self._database.read(
            lambda connection: catalog.garbage(connection, _PER_COLLECTION_STEP)
        ):
            await self._stores.objects.delete(keys)
            await self._database.read(partial(catalog.forget, keys=keys))


async def _all(transfers: Iterable[Awaitable[None]]) -> None:
    """Wait for every transfer to end, and then raise the first failure."""
    for outcome in await asyncio.gather(*transfers, return_exceptions=True):
        if outcome:
            raise outcome


@asynccontextmanager
async def _disk_errors() -> AsyncIterator[None]:
    """Turn the failures of this node's disk, and of reading a blob, into errors for a client."""
    try:
        yield
    except (KeyMissing, NewerFormat, Damaged) as error:
        message = f"What was saved cannot be read: {error}. Tell the server's operator."
        raise Unavailable("saved_state_unreadable", message, retry_after_s=60) from None
    except (OSError, SetupError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full() from None
        logger.warning("a transfer failed on this node's disk", extra={"why": str(error)})
        raise Unavailable(
            "storage_failed", "The node's disk failed. Its log has the cause.", retry_after_s=5
        ) from error
