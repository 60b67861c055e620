"""Shares the storage for saved sessions and snapshots between projects."""

import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from interpreter.common.limits import MIB
from interpreter.common.tasks import in_thread
from interpreter.errors import StorageFull
from interpreter.policy.projects import Projects
from interpreter.store.blobs import Blobs
from interpreter.store.shared_tables import SharedTables

# This part of the storage is kept for the projects in equal shares. The rest goes to whoever needs it first.
_PART_IN_SHARES = 0.5
_ADVICE = "Delete sessions, snapshots or files that it no longer needs."


def past_quota(quota_mb: int) -> StorageFull:
    message = f"That would take the project past its max_saved_mb of {quota_mb:,}. {_ADVICE}"
    return StorageFull("quota_exceeded", message)


@dataclass(eq=False)
class Allowance:
    """What one save may write. `charge` is called from the threads that write its blobs."""

    project_id: str
    under_way: list["Allowance"]
    """The allowances of all saves that are being written, this one included."""
    blobs: Blobs
    quota_mb: int | None
    share_bytes: int
    ceiling_bytes: int
    """How full this save may make the storage, if its project is past its share."""
    stored_bytes: int
    """What the project has stored, without the save that this one replaces."""
    charged_bytes: int = 0

    def keep(self, size: int) -> None:
        """Count bytes that the save takes over from the one that it replaces, or raise `StorageFull`."""
        self.charged_bytes += size
        self.charge(0)

    def charge(self, size: int) -> None:
        """Count bytes that the save is about to write, or raise `StorageFull`."""
        self.charged_bytes += size
        saves = [save for save in self.under_way.copy() if save.project_id == self.project_id]
        used = self.stored_bytes + sum(save.charged_bytes for save in saves)
        if self.quota_mb is not None and used > self.quota_mb * MIB:
            raise past_quota(self.quota_mb)
        if used > self.share_bytes and self.blobs.size + size > self.ceiling_bytes:
            message = (
                f"The project has {used / MIB:,.0f} MB saved, and the rest of the server's storage "
                f"(max_saved_mb) is in use or kept for other projects. {_ADVICE}"
            )
            raise StorageFull("saved_storage_full", message)


class StorageQuota:
    """Holds each project to its `max_saved_mb`, and keeps it out of the other projects' shares."""

    def __init__(self, tables: SharedTables, blobs: Blobs, projects: Projects) -> None:
        self._tables, self._blobs, self._projects = tables, blobs, projects
        self._under_way: list[Allowance] = []

    @asynccontextmanager
    async def allowance(
        self, project_id: str, replaced_bytes: int, *, is_exempt: bool = False
    ) -> AsyncIterator[Allowance]:
        """Yield the allowance of a save that replaces another. The block lasts until the save is recorded.

        One that `is_exempt` may pass its project's quota and share.
        """
        blobs = self._blobs
        free_bytes = (await in_thread(shutil.disk_usage, blobs.folder)).free
        stored = await self._tables.saved_bytes()
        capacity = min(blobs.limit_bytes, blobs.size + free_bytes)
        share = int(capacity * _PART_IN_SHARES / len(self._projects.by_id))
        others = self._projects.by_id.keys() - {project_id}
        kept_for_others = sum(max(share - stored.get(other, 0), 0) for other in others)
        allowance = Allowance(
            project_id,
            self._under_way,
            blobs,
            quota_mb=None if is_exempt else self._projects.get(project_id).policy.max_saved_mb,
            # With nothing kept for others, only the storage's own limit and the disk can refuse it.
            share_bytes=share if kept_for_others and not is_exempt else sys.maxsize,
            ceiling_bytes=capacity - kept_for_others,
            stored_bytes=max(stored.get(project_id, 0) - replaced_bytes, 0),
        )
        self._under_way.append(allowance)
        try:
            yield allowance
            for other in self._under_way:
                if other.project_id == project_id and other is not allowance:
                    other.stored_bytes += allowance.charged_bytes - replaced_bytes
        finally:
            self._under_way.remove(allowance)
            if project := self._projects.by_id.get(project_id):
                project.note_usage("max_saved_mb", (allowance.stored_bytes + allowance.charged_bytes) / MIB)
