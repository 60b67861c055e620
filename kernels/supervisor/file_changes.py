"""Detection of the files that a job created, modified or deleted in the workspace."""

import heapq
from typing import Self

from .workspace import Status
from .workspace_index import WorkspaceIndex

MAX_REPORTED = 1000
_INSTALLED_PACKAGES = ".local/"


def _is_reported(path: str) -> bool:
    return not path.startswith(_INSTALLED_PACKAGES) and "/__pycache__/" not in f"/{path}"


def _file_version(packed: bytes | None) -> tuple[int, ...] | None:
    """Return a file's size, and the other fields that show a change to it. A folder counts as no file."""
    if packed is None or (status := Status.unpack(packed)).is_folder:
        return None
    return status.size, status.modified_s, status.modified_ns, status.inode


class ChangeRecorder:
    """A listener to the index for the length of one job."""

    def __init__(self, index: WorkspaceIndex) -> None:
        self._index = index
        self._before: dict[str, bytes | None] = {}
        self._is_complete = index.is_complete

    @classmethod
    async def start(cls, index: WorkspaceIndex) -> Self:
        await index.refresh()
        recorder = cls(index)
        index.listeners.append(recorder)
        return recorder

    def on_change(self, path: str, old: bytes | None, new: bytes | None) -> None:
        if self._is_complete and _is_reported(path) and self._before.setdefault(path, old) == new:
            del self._before[path]

    def on_overflow(self) -> None:
        self._is_complete = False
        self._before.clear()

    async def finish(self) -> tuple[list[dict[str, object]], bool]:
        """Stop listening. Return the changes, and whether that list is complete."""
        await self._index.refresh()
        self._index.listeners.remove(self)
        paths, changes = list(self._before), list[dict[str, object]]()
        heapq.heapify(paths)
        while paths and len(changes) <= MAX_REPORTED:
            path = heapq.heappop(paths)
            old, new = _file_version(self._before[path]), _file_version(self._index.get(path))
            if old != new:
                change = "created" if old is None else "deleted" if new is None else "modified"
                changes.append({"path": path, "size": new[0] if new else 0, "change": change})
        return changes[:MAX_REPORTED], self._is_complete and len(changes) <= MAX_REPORTED
