"""The base of the handlers that pass a WebSocket between the browser and the server, frame for frame."""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp
from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import ws_authenticated
from jupyter_server.base.websocket import WebSocketMixin
from tornado.web import HTTPError
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from interpreter.client.lab.base_handlers import SessionHandler

_NORMAL_CLOSURE, _SERVICE_RESTART = 1000, 1012


class RelayedSocket(WebSocketMixin, WebSocketHandler, SessionHandler):
    """A browser's connection to a kernel or terminal. Each side is read no faster than the other takes."""

    auth_resource: str

    async def open_upstream(self, subject: str) -> "aiohttp.ClientWebSocketResponse[bool]":
        """Open the server's socket for the id or name in the request's path."""
        raise NotImplementedError

    def set_default_headers(self) -> None:
        """Send none of a page's headers."""

    @ws_authenticated
    async def get(self, subject: str) -> None:
        may_run = self.authorizer.is_authorized(self, self.current_user, "execute", self.auth_resource)
        # The origin is checked here already, as connecting displaces an earlier socket of the same client.
        if not await ensure_async(may_run) or not self.check_origin():
            raise HTTPError(403)
        self._upstream = await self.open_upstream(subject)
        self._sender: asyncio.Task[None] | None = None
        try:
            await super().get(subject)
        finally:
            if self._sender:
                self._sender.cancel()
            await self._upstream.close()

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return self._upstream.protocol

    def open(self, *_: Any, **__: Any) -> None:
        super().open()
        self.set_nodelay(True)
        self._sender = asyncio.create_task(self._send_to_browser())

    async def _send_to_browser(self) -> None:
        with suppress(WebSocketClosedError):
            async for frame in self._upstream:
                if frame.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                    await self.write_message(frame.data, binary=frame.type is aiohttp.WSMsgType.BINARY)
        # Lab connects again after any but a normal closure.
        self.close(_NORMAL_CLOSURE if self._upstream.close_code == _NORMAL_CLOSURE else _SERVICE_RESTART)

    async def on_message(self, message: str | bytes) -> None:
        # The sender notices a lost server too, and closes the browser's socket.
        with suppress(aiohttp.ClientError, ConnectionError):
            if isinstance(message, str):
                await self._upstream.send_str(message)
            else:
                await self._upstream.send_bytes(message)
