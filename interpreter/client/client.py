"""The way in: sessions, and code that needs none."""

import ssl
from typing import Self, Unpack
from urllib.parse import quote

from interpreter import models
from interpreter.client.admin import AsyncAdmin
from interpreter.client.jobs import AsyncCell, past_approval
from interpreter.client.locate import locate
from interpreter.client.opening import opening
from interpreter.client.options import RunOptions, SessionOptions
from interpreter.client.replies import parse
from interpreter.client.results import Execution
from interpreter.client.session import AsyncSession
from interpreter.models import Page

RETRY_S = 60.0


class AsyncClient:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_s: float = RETRY_S,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """The defaults are CELLBLOCK_URL and CELLBLOCK_TOKEN, or else the local server's.

        A request outlasts a server that is away or full for up to `retry_s`.
        """
        # aiohttp takes as long to import as all the rest.
        from interpreter.client.connection import Connection

        self._connection = Connection(*locate(url, token), retry_s, tls)
        self.admin = AsyncAdmin(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close its connections. Sessions live on."""
        await self._connection.close()

    @opening
    async def session(self, name: str | None = None, **options: Unpack[SessionOptions]) -> AsyncSession:
        """A new session, or the one that has this name."""
        made = await self._connection.send_once("/v1/sessions", {"name": name, **options})
        return AsyncSession(self._connection, parse(models.Session, made), is_ours=True)

    @opening
    async def get_session(self, id_or_name: str) -> AsyncSession:
        """One that exists, or `NotFound`."""
        found = await self._connection.get(
            models.Session, f"/v1/sessions/{quote(id_or_name or ' ', safe='')}"
        )
        return AsyncSession(self._connection, found, is_ours=False)

    async def sessions(self, *, closed: bool = False) -> list[models.Session]:
        state = "closed" if closed else "open"
        return await self._connection.pages(Page[models.Session], "/v1/sessions", state=state)

    async def run(self, code: str, **options: Unpack[RunOptions]) -> Execution:
        """Run code in a fresh sandbox, which is then destroyed."""
        answer = await self._connection.send_once("/v1/run", {"code": code, **options})
        return await past_approval(self._connection, parse(Execution, answer))

    async def start(self, code: str, **options: Unpack[RunOptions]) -> AsyncCell:
        """As `run`, but return once the sandbox has it."""
        accepted = await self._connection.send_once("/v1/run", {"code": code, "wait": False, **options})
        return AsyncCell(self._connection, parse(Execution, accepted))

    async def snapshots(self) -> list[models.Snapshot]:
        return await self._connection.pages(Page[models.Snapshot], "/v1/snapshots")

    async def delete_snapshot(self, id_or_name: str) -> None:
        await self._connection.send("DELETE", f"/v1/snapshots/{quote(id_or_name or ' ', safe='')}")
