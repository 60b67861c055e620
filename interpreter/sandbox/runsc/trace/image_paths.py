"""Tells whether a path leads into a sandbox's image. That is read-only, so the host can follow its links."""

import os
import stat
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

_MAX_LINKS = 40
_REMEMBERED = 10_000


class Place(NamedTuple):
    """Where a path leads."""

    kind: Literal["image", "missing", "outside"]
    """`missing` is a place in the image at which it has nothing."""
    path: str
    """The path with the image's links resolved. The host cannot follow those outside it."""


class ImagePaths:
    """Resolves paths as a sandbox would, up to where they leave its image."""

    def __init__(self, root: str, mounts: Collection[str], own_mount: str) -> None:
        """`own_mount` has Cellblock's code, with no links. It counts as part of the image."""
        self._root, self._mounts, self._own_mount = root, frozenset(mounts), own_mount
        self._entry = lru_cache(_REMEMBERED)(self._read_entry)

    def _read_entry(self, path: str) -> str | bool:
        """Return a link's target, or else whether the image has anything there. Its folders are no links."""
        try:
            is_link = stat.S_ISLNK(os.lstat(self._root + path).st_mode)
            return os.readlink(self._root + path) if is_link else True
        except (OSError, ValueError):
            # The folders above a mount point need not be in the image.
            return any(mount.startswith(f"{path}/") for mount in self._mounts)

    def locate(self, path: str) -> Place:
        """Resolve an absolute path."""
        folder, links = "", 0
        rest = [name for name in reversed(path.split("/")) if name not in ("", ".")]
        while rest:
            if (name := rest.pop()) == "..":
                folder = folder.rpartition("/")[0]
                continue
            step = f"{folder}/{name}"
            if step in self._mounts or not (entry := self._entry(step)) or links > _MAX_LINKS:
                whole = "/".join([step, *reversed(rest)])
                if step == self._own_mount and ".." not in rest:
                    return Place("image", whole)
                return Place("outside" if step in self._mounts else "missing", whole)
            if isinstance(entry, str):
                folder, links = "" if entry.startswith("/") else folder, links + 1
                rest += [name for name in reversed(entry.split("/")) if name not in ("", ".")]
            else:
                folder = step
        return Place("image", folder or "/")
