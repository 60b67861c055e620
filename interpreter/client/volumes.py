"""The SDK's calls on one volume."""

from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from interpreter import models
from interpreter.client.files import AsyncFileTree
from interpreter.errors import NotFound

if TYPE_CHECKING:
    from interpreter.client.connection import Connection


def volume_path(id_or_name: str) -> str:
    return f"/v1/volumes/{quote(id_or_name or ' ', safe='')}"


class AsyncVolume:
    """A handle to a volume: files on the server's disk, which sessions mount at /mnt/volumes/NAME."""

    def __init__(self, connection: "Connection", found: models.Volume) -> None:
        self._connection, self._path = connection, volume_path(found.id)
        self.id, self.name = found.id, found.name
        self.files = AsyncFileTree(connection, self._path)

    def __repr__(self) -> str:
        return f"<Volume {self.name}>"

    async def info(self) -> models.Volume:
        """Return the volume's size, and how much of it is used."""
        return await self._connection.get(models.Volume, self._path)

    async def delete(self) -> None:
        """Delete the volume with its files. No open session may have it. It is no error if it is gone."""
        with suppress(NotFound):
            await self._connection.send("DELETE", self._path, is_repeatable=True)
