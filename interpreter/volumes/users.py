"""Which sessions have a volume. Each has an empty file beside it, which all nodes of a cluster see."""

import os
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path

from interpreter.common.tasks import in_thread
from interpreter.volumes.disks import Disks, StoredVolume

OpenSessions = Callable[[Collection[str]], Awaitable[set[str]]]
"""Returns those of these ids whose sessions are open."""
# A session that is starting may not be known to be open yet.
_KEPT_FOR_S = 600


class VolumeUsers:
    """Notes each session that mounts a volume. A note counts for as long as its session is open."""

    def __init__(self, disks: Disks, open_sessions: OpenSessions) -> None:
        self._disks, self._open_sessions = disks, open_sessions

    def _folder(self, volume: StoredVolume) -> Path:
        return self._disks.folder(volume) / "sessions"

    async def add(self, volume: StoredVolume, session_id: str) -> None:
        def write() -> None:
            self._folder(volume).mkdir(exist_ok=True)
            (self._folder(volume) / session_id).touch()

        await in_thread(write)

    async def _noted(self, volume: StoredVolume) -> list[str]:
        with suppress(FileNotFoundError):
            return await in_thread(os.listdir, self._folder(volume))
        return []

    async def of(self, volume: StoredVolume) -> set[str]:
        """Return the ids of the open sessions that have a volume."""
        return await self._open_sessions(await self._noted(volume))

    async def forget_closed(self, volumes: list[StoredVolume]) -> None:
        def remove(notes: list[Path]) -> None:
            for note in notes:
                with suppress(FileNotFoundError):
                    if note.stat().st_mtime < time.time() - _KEPT_FOR_S:
                        note.unlink()

        notes = [self._folder(volume) / name for volume in volumes for name in await self._noted(volume)]
        still_open = await self._open_sessions({note.name for note in notes})
        await in_thread(remove, [note for note in notes if note.name not in still_open])
