"""Detection of the files that a job created, modified or deleted in the workspace."""

import re
from collections import Counter
from typing import Self

from ..files.names import escape
from .content_digests import ContentDigests
from .workspace import Status, inode_of
from .workspace_index import WorkspaceIndex

MAX_REPORTED = 1000
_INSTALLED_PACKAGES = ".local/"
_TOOL_FOLDER = re.compile(r"(?:^|/)(?:\.[^/]*|node_modules|site-packages)/")


def _is_reported(path: str) -> bool:
    return not path.startswith(_INSTALLED_PACKAGES) and "/__pycache__/" not in f"/{path}"


def _suffix(path: str) -> str:
    return path.rpartition(".")[2] if "." in path else ""


def _in_order_of_report(paths: set[str]) -> list[str]:
    """Sort paths by name. If not all can be reported, put tools' folders and common kinds of file last."""
    ordered = sorted(paths)
    if len(ordered) > MAX_REPORTED:
        kinds = Counter(map(_suffix, ordered))
        ordered.sort(key=lambda path: (bool(_TOOL_FOLDER.search(path)), kinds[_suffix(path)]))
    return ordered


def _file_version(packed: bytes | None) -> tuple[int, ...] | None:
    """Return a file's `Status.version`. A folder counts as no file."""
    if packed is None or (status := Status.unpack(packed)).is_folder:
        return None
    return status.version


class ChangeRecorder:
    """A listener to the index for the length of one job."""

    def __init__(self, index: WorkspaceIndex, digests: ContentDigests) -> None:
        self._index, self._digests = index, digests
        self._before: dict[str, bytes | None] = {}
        self._written: dict[str, int] = {}
        """The inodes of the files that were there before and have been written, by path."""
        self._is_complete = index.is_complete

    @classmethod
    async def start(cls, index: WorkspaceIndex, digests: ContentDigests) -> Self:
        await index.refresh()
        await digests.read_changed()
        recorder = cls(index, digests)
        index.listeners.append(recorder)
        index.write_listeners.append(recorder._on_write)
        return recorder

    def on_change(self, path: str, old: bytes | None, new: bytes | None) -> None:
        if self._is_complete and _is_reported(path) and self._before.setdefault(path, old) == new:
            del self._before[path]

    def _on_write(self, path: str) -> None:
        if (
            self._is_complete
            and _is_reported(path)
            and (old := self._before.get(path, self._index.get(path)))
        ):
            self._written[path] = inode_of(old)

    def on_overflow(self) -> None:
        self._is_complete = False
        self._before.clear()
        self._written.clear()

    async def finish(self) -> tuple[list[dict[str, object]], bool]:
        """Stop listening. Return the changes, and whether that list is complete."""
        await self._index.refresh()
        await self._digests.read_changed()
        self._index.listeners.remove(self)
        self._index.write_listeners.remove(self._on_write)
        changes: list[dict[str, object]] = []
        written = set(self._written.values())
        for path in _in_order_of_report(self._before.keys() | self._written.keys()):
            if len(changes) > MAX_REPORTED:
                break
            now = self._index.get(path)
            old, new = _file_version(self._before.get(path, now)), _file_version(now)
            if old != new or (now and new and inode_of(now) in written):
                change = "created" if old is None else "deleted" if new is None else "modified"
                changes.append({"path": escape(path), "size": new[0] if new else 0, "change": change})
        reported = sorted(changes[:MAX_REPORTED], key=lambda change: str(change["path"]))
        return reported, self._is_complete and len(changes) <= MAX_REPORTED
