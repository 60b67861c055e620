"""The containers of one data folder in a Docker engine."""

from contextlib import suppress

from interpreter.sandbox.docker.engine import Engine, NotInEngine
from interpreter.sandbox.ownership import SANDBOX, OwnedSandboxes, container_name


class Containers(OwnedSandboxes):
    """The set of containers that a data folder owns."""

    def __init__(self, engine: Engine, owner: str) -> None:
        """List the containers that exist. Blocking."""
        super().__init__(owner)
        self._engine = engine
        self.ids = self._ask_for_ids()

    def _ask_for_ids(self) -> set[str]:
        found = self._engine.api.containers(all=True, filters={"label": self._selector})
        return {container["Labels"][SANDBOX] for container in found}

    async def _list_ids(self) -> set[str]:
        return await self._engine.call(self._ask_for_ids)

    async def _remove(self, sandbox_id: str) -> None:
        with suppress(NotInEngine):
            await self._engine.call(self._engine.api.remove_container, container_name(sandbox_id), force=True)
