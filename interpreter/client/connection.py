"""Requests to the native API."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from interpreter.errors import RequestError, Unavailable

_CONNECT_TIMEOUT_S = 10
# An event can be as large as the largest output.
_LINE_BUFFER = 32 << 20


class Connection:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url.rstrip("/")

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, self._url + path, **options) as response:
                if not response.ok:
                    raise _refusal(await response.text(errors="replace"), response.status)
                yield response
        except aiohttp.ClientError as error:
            message = f"No answer from {self._url} ({error}). Start `cellblock serve`, or set CELLBLOCK_URL."
            raise Unavailable("no_connection", message) from None

    async def call(
        self, method: str, path: str, body: Mapping[str, object] | None = None, **query: str
    ) -> Any:
        async with self._request(method, path, json=body, params=query) as response:
            return await response.json() if response.status != 204 else None

    @asynccontextmanager
    async def stream(
        self, path: str, body: Mapping[str, object]
    ) -> AsyncIterator[tuple[str, AsyncIterator[Any]]]:
        """Starts a job. Gives its path and its events."""
        async with self._request(
            "POST", path, json=body, headers={"Accept": "text/event-stream"}
        ) as response:
            # Our URL has the server's base path already.
            yield "/v1/" + response.headers["Location"].rpartition("/v1/")[2], _events(response)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
    async for line in response.content:
        if line.startswith(b"data: "):
            event = json.loads(line.removeprefix(b"data: "))
            if "seq" not in event:
                raise _refusal(json.dumps(event), 503)
            yield event


def _refusal(body: str, status: int) -> RequestError:
    try:
        refusal = RequestError(**json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        refusal = RequestError(
            "unexpected_reply", f"HTTP {status}, and not from Cellblock. Check CELLBLOCK_URL."
        )
    refusal.status = status
    return refusal


@asynccontextmanager
async def connect(url: str, token: str) -> AsyncIterator[Connection]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {token}"},
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
        read_bufsize=_LINE_BUFFER,
    ) as http:
        yield Connection(http, url)
