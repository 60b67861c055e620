"""The hints for failures that a session's volumes caused."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from interpreter.models import VolumeMount
from interpreter.models.volumes import MOUNT_FOLDER

_NAME_IN_PATH = re.compile(rf"{MOUNT_FOLDER}/([\w.-]{{1,63}})")


class VolumeHints(NamedTuple):
    """A session's volumes. Each method takes a line of an error."""

    mounts: Sequence[VolumeMount] = ()
    find_full: Callable[[], Collection[str]] = tuple
    """Returns the names of those that are known to be full."""

    @property
    def writable(self) -> list[VolumeMount]:
        return [mount for mount in self.mounts if not mount.read_only]

    def for_path(self, line: str) -> str | None:
        """Explain a failure at a path in a volume that is not mounted, or is read-only."""
        if not (names := _NAME_IN_PATH.findall(line)):
            return None
        if names[-1] not in (mount.name for mount in self.mounts):
            own = ", ".join(mount.path for mount in self.mounts) or "none"
            return f"The session has no volume {names[-1]}. It was created with these: {own}."
        if "Read-only" in line:
            return f"The volume {names[-1]} is read-only in this session. Write to /workspace."
        return None

    def for_full_disk(self, line: str) -> str | None:
        """Name the volume that has no room left, if it is known to be one."""
        is_elsewhere = re.search(r"['\" ]/(workspace|tmp|dev/shm|run)/", line)
        full = _NAME_IN_PATH.findall(line)[-1:] or ([] if is_elsewhere else self.find_full())
        if mount := next((mount for mount in self.writable if mount.name in full), None):
            return (
                f"The volume {mount.name} is full: `df -h {mount.path}` shows its size. Delete files there, "
                "the one that was cut short too, or use a larger volume."
            )
        return None
