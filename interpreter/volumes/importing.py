"""Copies a single server's volumes into a cluster's `volumes_dir`. All of it blocks."""

from contextlib import ExitStack
from pathlib import Path

from interpreter.errors import RequestError, SetupError
from interpreter.sandbox import host_tools
from interpreter.settings import Settings
from interpreter.volumes.disks import Disks, StoredVolume


def copy_volume(document: str, source_dir: Path, settings: Settings) -> str:
    """Copy a volume, and return its document for the cluster, which caps it in its own way or not at all."""
    volume = StoredVolume.model_validate_json(document)
    source = Disks(settings.model_copy(update={"volumes_dir": source_dir, "cluster_database_url": None}))
    target = Disks(settings)
    if source.folder(volume).resolve() == target.folder(volume).resolve():
        raise SetupError("The cluster's volumes_dir must be another folder than the server's.")
    try:
        cap = target.choose_cap(
            has_size=volume.size_mb is not None and settings.volume_quota_path is not None
        )
        size_mb = None if cap == "none" else volume.size_mb or settings.default_volume_mb
        copy = volume.model_copy(update={"cap": cap, "size_mb": size_mb})
        with ExitStack() as cleanup:
            cleanup.callback(source.unmount_all)
            files = source.open(volume)
            # An import that was cut short may have left a part.
            target.erase(target.folder(copy))
            target.create(copy)
            action, folder = f"copy the volume {volume.name}", target.folder(copy)
            host_tools.run(action, ["cp", "-a", f"{files}/.", target.open(copy)])
            if (users := source.folder(volume) / "sessions").exists():
                host_tools.run(action, ["cp", "-a", users, folder])
            host_tools.run(action, ["sync", "--file-system", folder])
    except RequestError as error:
        raise SetupError(f"The volume {volume.name} cannot be imported. {error.message}") from None
    return copy.model_dump_json()
