"""The containers of one data folder, found by their labels."""

import asyncio
import hashlib
import logging
import secrets
from contextlib import suppress
from pathlib import Path

from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.docker.engine import Engine, Missing

logger = logging.getLogger(__name__)

OWNER, SANDBOX, FORMAT = "cellblock.owner", "cellblock.sandbox", "cellblock.format"
_RETRY_S = 2


def name_of(sandbox_id: str) -> str:
    return f"cellblock-{sandbox_id}"


def identity(folder: Path) -> str:
    """Not a path, which repeats between containers. The inode tells a restored backup from its original."""
    path = folder / "docker-owner"
    if not path.exists():
        scratch = path.with_suffix(f".{secrets.token_hex(4)}")
        scratch.write_text(secrets.token_hex(16))
        with suppress(FileExistsError):
            path.hardlink_to(scratch)
        scratch.unlink()
    return hashlib.sha256(b"%b %d" % (path.read_bytes(), path.stat().st_ino)).hexdigest()[:16]


class Containers:
    def __init__(self, engine: Engine, owner: str) -> None:
        """Blocks."""
        self._engine, self._owner = engine, owner
        self.ids = self._listed()
        """Add an id before its container is made, or a sweep will take that for an orphan."""
        self._retrying: asyncio.Task[None] | None = None

    def labels(self, sandbox_id: str) -> dict[str, str]:
        return {OWNER: self._owner, SANDBOX: sandbox_id, FORMAT: "1"}

    def _listed(self) -> set[str]:
        found = self._engine.api.containers(all=True, filters={"label": f"{OWNER}={self._owner}"})
        return {container["Labels"][SANDBOX] for container in found}

    async def _remove(self, sandbox_id: str) -> None:
        with suppress(Missing):
            await self._engine.call(self._engine.api.remove_container, name_of(sandbox_id), force=True)

    async def remove(self, sandbox_id: str) -> None:
        """What the engine will not remove now is removed as soon as it will."""
        try:
            await self._remove(sandbox_id)
        except SandboxError as error:
            logger.warning("a container is left for later", extra={"sandbox": sandbox_id, "why": str(error)})
            self.remove_later(sandbox_id)
        finally:
            self.ids.discard(sandbox_id)

    def remove_later(self, sandbox_id: str) -> None:
        self.ids.discard(sandbox_id)
        if self._retrying:
            self._retrying.cancel()
        self._retrying = asyncio.create_task(self._sweep_until_clean())

    async def _sweep_until_clean(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S)
            with suppress(SandboxError):
                return await self.sweep()

    async def sweep(self) -> None:
        for orphan in await self._engine.call(self._listed) - self.ids:
            await self._remove(orphan)
