"""Lets a sandbox be restored although files that it has open in its volumes have been removed."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from interpreter.common.tasks import in_thread
from interpreter.errors import Conflict
from interpreter.models.volumes import MOUNT_FOLDER
from interpreter.sandbox.contract import CannotRestore, Mount
from interpreter.volumes import stand_ins
from interpreter.volumes.mounter import MountPlan

_NAMED_IN_NOTES = 3


class _Missing(NamedTuple):
    """The paths that one mount lacks, from the top of its volume."""

    mount: Mount
    paths: list[str]

    def as_code_sees_them(self) -> list[str]:
        inside = (path.removeprefix(self.mount.subpath).strip("/") for path in self.paths)
        return [f"{MOUNT_FOLDER}/{self.mount.name}/{path}" for path in inside]


def _listed(paths: Sequence[str]) -> str:
    """Name a few paths, without the folders that went with them."""
    leaves = [
        path for path, later in zip(paths, [*paths[1:], ""], strict=True) if not later.startswith(f"{path}/")
    ]
    named = ", ".join(repr(path[:200]) for path in leaves[:_NAMED_IN_NOTES])
    return named + f" and {len(leaves) - _NAMED_IN_NOTES:,} more" * (len(leaves) > _NAMED_IN_NOTES)


def _find_missing(mounts: Sequence[Mount], in_use: Sequence[str]) -> list[_Missing]:
    def within(mount: Mount) -> list[str]:
        own = (path.removeprefix(f"{mount.name}/") for path in in_use if path.startswith(f"{mount.name}/"))
        return [f"{mount.subpath}/{path}".lstrip("/") for path in own if path]

    found = (_Missing(mount, stand_ins.find_missing(mount.root, within(mount))) for mount in mounts)
    return [missing for missing in found if missing.paths]


def _gone(paths: Sequence[str]) -> CannotRestore:
    return CannotRestore(f"it was using {_listed(paths)}, which has been removed since")


class RemovedFiles:
    """Puts stand-ins in a project's volumes for the length of a restore."""

    def __init__(self) -> None:
        # Else one restore could take away a stand-in that another has yet to open.
        self._turns: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def standing_in(self, plan: MountPlan, in_use: Sequence[str]) -> AsyncIterator[None]:
        """See that all paths in use exist during the block, or raise `CannotRestore` with those that cannot.

        The paths come from the sandbox, and start at /mnt/volumes. Once it is restored, `plan` has a note.
        """
        mounted = {mount.name for mount in plan.mounts}
        if unmounted := [path for path in in_use if path.partition("/")[0] not in mounted]:
            raise _gone([f"{MOUNT_FOLDER}/{path.rstrip('/')}" for path in unmounted])
        found = await in_thread(_find_missing, plan.mounts, in_use) if in_use else []
        shown = [path for missing in found for path in missing.as_code_sees_them()]
        if found and plan.purpose == "dry_run":
            message = (
                f"A dry run cannot copy the session while it is using {_listed(shown)}, which has been "
                "removed. Close that first, or restart the kernel."
            )
            raise Conflict("removed_file_in_use", message)
        async with AsyncExitStack() as stack:
            for missing in sorted(found, key=lambda missing: missing.mount.root):
                if missing.mount.name in plan.shared:
                    raise _gone(missing.as_code_sees_them())
                await stack.enter_async_context(self._turns[missing.mount.root])
                stack.push_async_callback(in_thread, stand_ins.remove, missing.mount.root, missing.paths)
                try:
                    await in_thread(stand_ins.create, missing.mount.root, missing.paths)
                except OSError:
                    raise _gone(missing.as_code_sees_them()) from None
            yield
        if shown:
            plan.notes.append(
                f"The session was using {_listed(shown)}, which has been removed from its volume. "
                "Variables are intact, but what had it open now finds it empty, and a memory map of it must "
                "not be read."
            )
