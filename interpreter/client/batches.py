"""The SDK's calls on one batch."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from interpreter import models
from interpreter.client.responses import parse
from interpreter.client.results import BatchResult
from interpreter.common.limits import MAX_PAGE_ITEMS
from interpreter.errors import NotFound
from interpreter.models import Page

if TYPE_CHECKING:
    from interpreter.client.connection import Connection


def batch_path(batch_id: str) -> str:
    return f"/v1/batches/{quote(batch_id or ' ', safe='')}"


class AsyncBatch:
    """A handle to a batch of runs. The batch goes on whether or not anyone holds one."""

    def __init__(self, connection: "Connection", found: models.Batch) -> None:
        self._connection, self._path, self.id = connection, batch_path(found.id), found.id

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"

    async def info(self, *, wait: bool = False) -> models.Batch:
        """Return the batch's state and counts as they stand, or with `wait=True` once it has ended."""
        return await self._connection.get(models.Batch, self._path, wait=str(wait).lower(), limit=0)

    async def results(self, *, wait: bool = True) -> AsyncGenerator[BatchResult, None]:
        """Yield the results in the order of the runs: once it has ended, or else as they stand."""
        query: dict[str, str | int] = {"wait": str(wait).lower(), "limit": MAX_PAGE_ITEMS}
        after: str | None = "0"
        while after:
            page = await self._connection.get(Page[BatchResult], self._path, after=after, **query)
            for result in page.items:
                yield result
            after = page.next

    async def cancel(self) -> models.Batch:
        """Stop the batch's runs, and return it once it has ended. Its results so far are kept."""
        reply = await self._connection.send("POST", f"{self._path}/cancel", is_repeatable=True)
        return parse(models.Batch, reply)

    async def delete(self) -> None:
        """Delete the batch with its results, cancelling it first. It is no error if it is gone."""
        with suppress(NotFound):
            await self._connection.send("DELETE", self._path, is_repeatable=True)
