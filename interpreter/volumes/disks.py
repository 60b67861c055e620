"""Makes, opens and removes volumes' folders on the host, and caps their size. All of it blocks.

A volume's folder is named by its id. Its files are in `files/`, or with a disk image in `disk/files/`, so
that nothing can be written to one whose image is not mounted.
"""

import os
import shutil
import threading
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from interpreter.common.limits import MIB
from interpreter.errors import SetupError, StorageFull, Unavailable, Unsupported
from interpreter.sandbox import bind_mounts, host_tools
from interpreter.settings import Settings
from interpreter.volumes import loop_devices

OWNER = (1000, 1000)
"""The user and group that code runs as."""
_KEPT_FREE = 1024 * MIB
_REMOVED = ".removed"
Cap = Literal["image", "quota", "none"]
"""What holds a volume to its size: a file system of its own, the operator's quota program, or nothing."""


class StoredVolume(BaseModel):
    """A volume as the database holds it."""

    format: Literal[1] = 1
    id: str
    project_id: str
    name: str
    size_mb: int | None
    cap: Cap
    created_at: datetime


def _cannot_cap(why: str) -> Unsupported:
    return Unsupported(
        "volume_cap_unavailable",
        f"This server cannot cap a volume's size: {why.rstrip('.')}. Its operator can set volume_quota_path, "
        "or allow_uncapped_volumes for volumes that have no size_mb.",
    )


class Disks:
    """The folders under `volumes_dir`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._root = settings, settings.volumes
        self._mounting = threading.Lock()

    def folder(self, volume: StoredVolume) -> Path:
        """Return the folder that holds a volume's files, and what the server keeps beside them."""
        return self._root / volume.id

    def _why_no_image(self) -> str | None:
        if self._settings.is_in_cluster:
            return "the nodes of a cluster cannot share a disk image"
        return loop_devices.why_unavailable()

    def choose_cap(self, *, has_size: bool) -> Cap:
        """Return how a new volume is to be capped, or refuse it with the reason."""
        settings = self._settings
        if os.geteuid() != 0:
            message = (
                "Volumes need a server that runs as root, to cap their size and to give their files to the "
                "sandbox's user. Without root, its operator can still set shared_folders."
            )
            raise Unsupported("volumes_unavailable", message)
        if settings.is_in_cluster and settings.volumes_dir is None:
            message = "A cluster has volumes once volumes_dir names a file system that all its nodes share."
            raise Unsupported("volumes_unavailable", message)
        if settings.allow_uncapped_volumes and not has_size:
            return "none"
        if settings.volume_quota_path:
            return "quota"
        if why := self._why_no_image():
            raise _cannot_cap(why)
        return "image"

    def create(self, volume: StoredVolume) -> None:
        """Make an empty volume. If that fails, nothing is left."""
        folder, size = self.folder(volume), (volume.size_mb or 0) * MIB
        try:
            with ExitStack() as undo:
                self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
                if volume.cap == "image":
                    self._require_room(size)
                folder.mkdir(mode=0o700)
                undo.callback(self.erase, folder)
                if volume.cap == "image":
                    loop_devices.make_image(folder / "disk.ext4", size)
                    self._mount(folder)
                (files := self._files(volume)).mkdir(mode=0o755)
                if volume.cap == "quota":
                    self._set_quota(files, size)
                os.chown(files, *OWNER)
                # The database must never name a volume that a power cut has taken back.
                host_tools.run("write the volume to disk", ["sync", files, files.parent, folder, self._root])
                undo.pop_all()
        except SetupError as error:
            raise _cannot_cap(str(error)) from None
        except OSError as error:
            message = f"The volume could not be made in volumes_dir: {error.strerror}."
            raise Unavailable("volume_unavailable", message) from None

    def _require_room(self, size: int) -> None:
        """Refuse an image that the disk could not hold once all are full. Writes would then be lost."""
        images = (path.stat() for path in self._root.glob("*/disk.ext4"))
        promised = sum(max(image.st_size - image.st_blocks * 512, 0) for image in images)
        if size > (room := shutil.disk_usage(self._root).free - promised - _KEPT_FREE):
            message = (
                f"The volume would take {size // MIB:,} MB, and the host's disk has {max(room, 0) // MIB:,} "
                "MB that no other volume may need. Ask for a smaller size_mb, or delete a volume."
            )
            raise StorageFull("volume_storage_full", message)

    def _set_quota(self, files: Path, size: int) -> None:
        assert self._settings.volume_quota_path is not None
        host_tools.run("run volume_quota_path", [self._settings.volume_quota_path, files, str(size)])
        if (total := shutil.disk_usage(files).total) > size:
            raise SetupError(f"after volume_quota_path has run, the folder still holds {total // MIB:,} MB")

    def _files(self, volume: StoredVolume) -> Path:
        return self.folder(volume) / ("disk/files" if volume.cap == "image" else "files")

    def _mount(self, folder: Path) -> None:
        with self._mounting:
            if not (folder / "disk").is_mount():
                loop_devices.mount(folder / "disk.ext4", folder / "disk")

    def open(self, volume: StoredVolume) -> Path:
        """Return the folder of a volume's files, having mounted its image if it has one."""
        why = (
            "its folder is not in volumes_dir" + ", which all nodes must share" * self._settings.is_in_cluster
        )
        try:
            if volume.cap == "image" and self.folder(volume).is_dir():
                if why_not := self._why_no_image():
                    raise SetupError(f"it is a disk image, and {why_not}")
                self._mount(self.folder(volume))
            if (files := self._files(volume)).is_dir():
                return files
        except (SetupError, OSError) as error:
            why = str(error.strerror if isinstance(error, OSError) else error).rstrip(".")
        message = f"The volume {volume.name!r} cannot be used: {why}. Tell the server's operator."
        raise Unavailable("volume_unavailable", message, retry_after_s=30)

    def is_known_full(self, volume: StoredVolume) -> bool:
        """Return whether a mounted image is full. Only that can be asked without blocking."""
        with suppress(OSError):
            return volume.cap == "image" and shutil.disk_usage(self._files(volume)).free < MIB // 2
        return False

    def set_aside(self, volume: StoredVolume, *, undo: bool = False) -> None:
        """Mark a volume's folder for `erase_removed`."""
        paths = [self.folder(volume), self.folder(volume).with_suffix(_REMOVED)]
        with suppress(FileNotFoundError):
            paths[undo].rename(paths[not undo])

    def erase_removed(self, kept_ids: set[str]) -> None:
        """Erase the folders that were set aside, but for those of volumes that the database still has."""
        for folder in self._root.glob(f"*{_REMOVED}"):
            if folder.stem not in kept_ids:
                self.erase(folder)

    def erase(self, folder: Path) -> None:
        for mount_point in ("disk", "files"):
            bind_mounts.unmount(str(folder / mount_point))
        # Python's own would recurse, and code can make a tree of any depth.
        host_tools.run("remove a volume", ["rm", "-rf", "--one-file-system", "--", folder])

    def unmount_all(self) -> None:
        """Unmount the images. A sandbox that is left running keeps its own mounts of them."""
        for mount_point in self._root.glob("*/disk"):
            bind_mounts.unmount(str(mount_point))
