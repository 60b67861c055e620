"""What commands do with a cluster's stores: prepare a node's start, push images, read the audit log."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from interpreter.cluster import audit_reading
from interpreter.cluster.images import ClusterImages
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.stores import ClusterStores, open_stores
from interpreter.sandbox.host_tools import Progress
from interpreter.settings import Settings
from interpreter.store.audit_chain import Head
from interpreter.store.cluster.catalog import COMMAND_LINE


@asynccontextmanager
async def stores_for_command(settings: Settings) -> AsyncIterator[ClusterStores]:
    """Open the stores, with room for an image's archive in the assets folder."""
    settings.assets.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with open_stores(settings, settings.assets) as stores:
        yield stores


def _images(settings: Settings, stores: ClusterStores) -> ClusterImages:
    return ClusterImages(settings, stores, SharedBlobs(stores, stores.scratch, settings.assets, COMMAND_LINE))


async def prepare_node(settings: Settings, progress: Progress) -> None:
    """Check that the stores can be used, and obtain the default image, before a node sets its backend up."""
    async with stores_for_command(settings) as stores:
        if settings.backend != "kubernetes":
            await _images(settings, stores).obtain(settings.default_image, progress)


async def push_image(settings: Settings, name: str, progress: Progress) -> None:
    async with stores_for_command(settings) as stores:
        await _images(settings, stores).push(name, progress)


async def delete_image(settings: Settings, name: str, progress: Progress) -> bool:
    async with stores_for_command(settings) as stores:
        return await _images(settings, stores).delete(name, progress)


async def verify_audit(settings: Settings, earlier: Head | None) -> tuple[Head, dict[str, Head]]:
    async with open_stores(settings) as stores:
        return await audit_reading.verify(stores, earlier)


async def export_audit(settings: Settings, write: Callable[[str], None]) -> None:
    async with open_stores(settings) as stores:
        async for segment, records in audit_reading.segments(stores):
            for _, document in audit_reading.with_positions(segment, records):
                write(document)
