"""Posts JSON to a URL that a project's policy names: its judge's, or a webhook's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Executor
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult


class ProjectResolver(AbstractResolver):
    """Looks up hosts in a project's own threads, so that a dead name server holds up no one else.

    aiohttp's own resolver would use the event loop's threads, which a timeout does not free.
    """

    def __init__(self, threads: Executor) -> None:
        self._threads = threads

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        found = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, host, port, family, socket.SOCK_STREAM
        )
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=str(address[0]), port=port, family=kind, proto=proto, flags=flags
            )
            for kind, _, proto, _, address in found
        ]

    async def close(self) -> None:
        """Do nothing: the threads are the project's."""


@asynccontextmanager
async def post_json(
    url: str, body: bytes, resolver: ProjectResolver, timeout_s: float, headers: Mapping[str, str] = {}
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Post a body, follow no redirect, and yield the response. The time limit covers reading it too."""
    async with (
        asyncio.timeout(timeout_s),
        aiohttp.TCPConnector(resolver=resolver, force_close=True) as connector,
        aiohttp.request(
            "POST",
            url,
            data=body,
            headers={"Content-Type": "application/json", **headers},
            allow_redirects=False,
            connector=connector,
        ) as response,
    ):
        yield response
