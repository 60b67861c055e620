"""Lab's checkpoints of files, for "Revert to Checkpoint"."""

from collections import OrderedDict
from datetime import UTC, datetime
from typing import Any, NamedTuple

from jupyter_server.services.contents.checkpoints import AsyncCheckpoints

from interpreter.client.lab.remote import Json, LabError
from interpreter.common.limits import MIB

MAX_BYTES = 128 * MIB
MAX_FILES = 1000
_ID = "checkpoint"


class _Checkpoint(NamedTuple):
    base64: str
    made_at: datetime

    @property
    def model(self) -> Json:
        return {"id": _ID, "last_modified": self.made_at}


class MemoryCheckpoints(AsyncCheckpoints):
    """One checkpoint for each file, in this process's memory. The oldest go when there are too many.

    Lab makes one of every file that it opens. In the sandbox they would take the session's small disk, and
    be written into volumes.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._kept: OrderedDict[str, _Checkpoint] = OrderedDict()

    async def create_checkpoint(self, contents_mgr: Any, path: str) -> Json:
        file = await contents_mgr.get(path, type="file", format="base64")
        self._kept[key := path.strip("/")] = made = _Checkpoint(file["content"], datetime.now(UTC))
        self._kept.move_to_end(key)
        while len(self._kept) > MAX_FILES or sum(len(one.base64) for one in self._kept.values()) > MAX_BYTES:
            self._kept.popitem(last=False)
        return made.model

    async def restore_checkpoint(self, contents_mgr: Any, checkpoint_id: str, path: str) -> None:
        if checkpoint_id != _ID or (kept := self._kept.get(path.strip("/"))) is None:
            raise LabError(404, "checkpoint_not_found", f"{path[:200]!r} has no such checkpoint.")
        await contents_mgr.save({"type": "file", "format": "base64", "content": kept.base64}, path)

    async def list_checkpoints(self, path: str) -> list[Json]:
        return [kept.model] if (kept := self._kept.get(path.strip("/"))) else []

    async def delete_checkpoint(self, checkpoint_id: str, path: str) -> None:
        self._kept.pop(path.strip("/"), None)

    def _at_or_below(self, path: str) -> list[str]:
        return [key for key in self._kept if f"{key}/".startswith(f"{path.strip('/')}/")]

    async def delete_all_checkpoints(self, path: str) -> None:
        for key in self._at_or_below(path):
            del self._kept[key]

    async def rename_all_checkpoints(self, old_path: str, new_path: str) -> None:
        for key in self._at_or_below(old_path):
            self._kept[new_path.strip("/") + key.removeprefix(old_path.strip("/"))] = self._kept.pop(key)
