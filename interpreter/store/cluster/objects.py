"""The object store. It is given only what is encrypted already, but for the cluster's id."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

import obstore
from obstore.exceptions import BaseError
from pydantic import BaseModel, ValidationError

from interpreter.common.limits import MIB
from interpreter.common.tasks import in_thread
from interpreter.errors import ClusterUnavailable, SetupError
from interpreter.observability import telemetry
from interpreter.store.cluster.database import describe

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

logger = logging.getLogger(__name__)
_MARKER = "cluster.json"
_TIMEOUT_S, _PROBE_TIMEOUT_S = 20, 5
_SLOWEST_UPLOAD_PER_S = 2 * MIB
_PART_BYTES, _PARTS_AT_ONCE = 16 * MIB, 3
_CLIENT: "ClientConfig" = {
    # The limit on a whole request would cut off a large download. Each call has its own.
    "timeout": timedelta(days=1),
    "connect_timeout": timedelta(seconds=5),
    # This matters only if the operator has named an endpoint with http://.
    "allow_http": True,
}
_RETRIES: "RetryConfig" = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}


class _Marker(BaseModel):
    """The object that says which cluster a store belongs to."""

    format: Literal[1] = 1
    cluster_id: str


class ObjectStore:
    """A bucket, or a shared folder. Every call ends in time, with its result or with a 503."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.is_up = True
        try:
            if url.startswith("file:"):
                self._store = obstore.store.from_url(url)
            else:
                self._store = obstore.store.from_url(url, client_options=_CLIENT, retry_config=_RETRIES)
        except (BaseError, OSError, ValueError) as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> SetupError:
        return SetupError(f"Cannot use object_store_url ({self._url}): {describe(error)}")

    @asynccontextmanager
    async def _call(self, within_s: float = _TIMEOUT_S) -> AsyncIterator[None]:
        try:
            with telemetry.CLUSTER_CALL_TIME.labels("objects").time():
                async with asyncio.timeout(within_s):
                    yield
        except (BaseError, OSError) as error:
            if self.is_up:
                logger.warning("the object store cannot be reached", extra={"why": describe(error)})
            self.is_up = False
            message = "The cluster's object store cannot be reached. Nothing is lost; try again."
            raise ClusterUnavailable("object_store_unavailable", message, retry_after_s=2) from error
        self.is_up = True

    async def put(self, key: str, path: Path) -> None:
        async with self._call(_TIMEOUT_S + path.stat().st_size / _SLOWEST_UPLOAD_PER_S):
            await obstore.put_async(
                self._store, key, path, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

    async def get(self, key: str, file: BinaryIO) -> bool:
        """Write an object to a file. Return False if the store says that there is none."""
        async with self._call():
            try:
                chunks = (await obstore.get_async(self._store, key)).stream(min_chunk_size=4 * MIB)
            except FileNotFoundError:
                # A bucket that is gone, or a folder that is not mounted, must not pass for a lost blob.
                await self._require_marker()
                return False
        while True:
            async with self._call():
                chunk = await anext(chunks, None)
            if chunk is None:
                return True
            await in_thread(file.write, chunk)

    async def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            async with self._call():
                with suppress(FileNotFoundError):
                    await obstore.delete_async(self._store, key)

    async def _require_marker(self) -> None:
        try:
            await obstore.head_async(self._store, _MARKER)
        except FileNotFoundError:
            raise ConnectionError(f"{_MARKER} is missing") from None

    async def probe(self) -> None:
        """Bring `is_up` up to date."""
        with suppress(ClusterUnavailable):
            async with self._call(_PROBE_TIMEOUT_S):
                await self._require_marker()

    async def require_cluster(self, cluster_id: str, *, is_new: bool) -> None:
        """Check that this is a cluster's own store, or make it so for one that has stored nothing yet."""
        try:
            async with self._call():
                try:
                    found = await (await obstore.get_async(self._store, _MARKER)).bytes_async()
                except FileNotFoundError:
                    if not is_new:
                        raise SetupError(
                            f"object_store_url ({self._url}) is not this cluster's store: it has no "
                            f"{_MARKER}. All nodes need the same one."
                        ) from None
                    await obstore.put_async(
                        self._store, _MARKER, _Marker(cluster_id=cluster_id).model_dump_json().encode()
                    )
                    return
            owner = _Marker.model_validate_json(bytes(found)).cluster_id
        except (ClusterUnavailable, OSError, ValidationError) as error:
            raise self._unusable(error) from None
        if owner != cluster_id:
            raise SetupError(
                f"object_store_url ({self._url}) belongs to the cluster {owner}, and the database to "
                f"{cluster_id}. Give each cluster a bucket or a prefix of its own."
            )
