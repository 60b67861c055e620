"""Jupyter's routes for terminals. They are the session's, and never the local machine's."""

from urllib.parse import quote

import aiohttp
from jupyter_server.auth.decorator import authorized
from pydantic import BaseModel
from tornado.web import authenticated

from interpreter.client.lab.base_handlers import JsonHandler
from interpreter.client.lab.relayed_socket import RelayedSocket
from interpreter.client.lab.remote import LabError


class _CreateRequest(BaseModel):
    name: str | None = None
    cwd: str | None = None


def _path_segment(name: str) -> str:
    """Quote a terminal's name for the server's URL, in which dots alone would lead to another route."""
    if name in (".", ".."):
        raise LabError(404, "terminal_not_found", f"Terminal not found: {name}")
    return quote(name, safe="")


class TerminalListHandler(JsonHandler):
    auth_resource = "terminals"

    @authenticated
    @authorized
    async def get(self) -> None:
        self.reply(await self.remote.jupyter("GET", "/api/terminals"))

    @authenticated
    @authorized
    async def post(self) -> None:
        self.reply(await self.remote.jupyter("POST", "/api/terminals", self.body_as(_CreateRequest)))


class TerminalHandler(JsonHandler):
    auth_resource = "terminals"

    @authenticated
    @authorized
    async def get(self, name: str) -> None:
        self.reply(await self.remote.jupyter("GET", f"/api/terminals/{_path_segment(name)}"))

    @authenticated
    @authorized
    async def delete(self, name: str) -> None:
        await self.remote.jupyter("DELETE", f"/api/terminals/{_path_segment(name)}")
        self.reply(None, 204)


class TerminalSocket(RelayedSocket):
    """One browser's connection to one terminal."""

    auth_resource = "terminals"

    async def open_upstream(self, subject: str) -> "aiohttp.ClientWebSocketResponse[bool]":
        return await self.remote.open_socket(f"/terminals/websocket/{_path_segment(subject)}", [])


ROUTES = [
    ("/api/terminals", TerminalListHandler),
    ("/api/terminals/([^/]+)", TerminalHandler),
    ("/terminals/websocket/([^/]+)", TerminalSocket),
]
