"""The host's folders in a container's configuration."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from interpreter.models.volumes import MOUNT_FOLDER
from interpreter.sandbox import bind_mounts
from interpreter.sandbox.contract import Mount, SandboxError


class StagedMounts:
    """Mounts subpaths at paths of the server's own, from a container's creation until it has started.

    The engine takes a path, and follows its links. Code could swap a subpath for a link meanwhile.
    """

    def __init__(self, folder: Path) -> None:
        """Take over a folder, and clear what an earlier server left in it. Blocking, as are the methods."""
        self._folder = folder
        for left in folder.glob("*"):
            self.release(left.name)

    def stage(self, sandbox_id: str, mounts: Sequence[Mount]) -> list[dict[str, Any]]:
        """Return the engine's `Mounts` for a sandbox. Call `release` afterwards, even if this fails."""
        return [
            {
                "Type": "bind",
                "Source": str(self._pin(sandbox_id, mount) if mount.subpath else mount.root),
                "Target": f"{MOUNT_FOLDER}/{mount.name}",
                "ReadOnly": mount.access != "write",
                # A file system below a read-only mount would be writable.
                "BindOptions": {"NonRecursive": True},
            }
            for mount in mounts
        ]

    def _pin(self, sandbox_id: str, mount: Mount) -> Path:
        staged = self._folder / sandbox_id
        try:
            if not staged.exists():
                staged.mkdir(mode=0o700, parents=True)
                # An engine that does not see the server's mounts then finds no source, and not an empty one.
                bind_mounts.mount_tmpfs(str(staged), "mode=700")
            (target := staged / mount.name).mkdir()
            bind_mounts.bind(str(mount.root), mount.subpath, str(target), read_only=mount.access != "write")
        except OSError as error:
            raise SandboxError(f"the volume {mount.name} could not be mounted: {error.strerror}") from error
        return target

    def release(self, sandbox_id: str) -> None:
        """Remove a sandbox's staged mounts. A container that has started keeps its own."""
        bind_mounts.unmount(str(self._folder / sandbox_id))
        with suppress(FileNotFoundError):
            (self._folder / sandbox_id).rmdir()
