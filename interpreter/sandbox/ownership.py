"""The containers or pods of one data folder, found by their labels."""

import asyncio
import hashlib
import logging
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from interpreter.sandbox.contract import SandboxError

logger = logging.getLogger(__name__)

OWNER, SANDBOX, FORMAT = "cellblock.owner", "cellblock.sandbox", "cellblock.format"
FORMAT_VERSION = "1"
_RETRY_S = 2


def container_name(sandbox_id: str) -> str:
    return f"cellblock-{sandbox_id}"


def owner_id(folder: Path) -> str:
    """Return an id for a folder, to label what it owns in Docker or Kubernetes.

    It is not the path, which repeats between containers. The inode tells a restored backup from its original.
    """
    path = folder / "docker-owner"
    if not path.exists():
        scratch = path.with_suffix(f".{secrets.token_hex(4)}")
        scratch.write_text(secrets.token_hex(16))
        with suppress(FileExistsError):
            path.hardlink_to(scratch)
        scratch.unlink()
    return hashlib.sha256(b"%b %d" % (path.read_bytes(), path.stat().st_ino)).hexdigest()[:16]


class OwnedSandboxes(ABC):
    """The set of sandboxes that a data folder owns in a runtime that others use too, and their removal."""

    def __init__(self, owner: str) -> None:
        self._selector = f"{OWNER}={owner}"
        self._owner = owner
        self.ids: set[str] = set()
        """The live sandboxes. Add an id before its container is made, or a sweep will remove it."""
        self._sweep_task: asyncio.Task[None] | None = None

    def labels(self, sandbox_id: str) -> dict[str, str]:
        return {OWNER: self._owner, SANDBOX: sandbox_id, FORMAT: FORMAT_VERSION}

    @abstractmethod
    async def _list_ids(self) -> set[str]:
        """Ask the runtime for the ids of the sandboxes with this owner."""

    @abstractmethod
    async def _remove(self, sandbox_id: str) -> None:
        """Have the runtime remove a sandbox, unless it is gone."""

    async def remove(self, sandbox_id: str) -> None:
        """Remove a container. If the runtime will not do it now, it is removed as soon as it will."""
        try:
            await self._remove(sandbox_id)
        except SandboxError as error:
            logger.warning("a container is left for later", extra={"sandbox": sandbox_id, "why": str(error)})
            self.remove_later(sandbox_id)
        except Exception:
            logger.exception("removing a container failed", extra={"sandbox": sandbox_id})
            self.remove_later(sandbox_id)
        finally:
            self.ids.discard(sandbox_id)

    def remove_later(self, sandbox_id: str) -> None:
        """Forget a container, and sweep in the background until the runtime has removed it."""
        self.ids.discard(sandbox_id)
        if self._sweep_task:
            self._sweep_task.cancel()
        self._sweep_task = asyncio.create_task(self._sweep_until_clean())

    async def _sweep_until_clean(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S)
            try:
                return await self.sweep()
            except SandboxError:
                continue
            except Exception:
                logger.exception("sweeping containers failed")

    async def sweep(self) -> None:
        """Remove this data folder's containers that are not in `ids`."""
        for orphan in await self._list_ids() - self.ids:
            await self._remove(orphan)
