"""Handlers for Open Terminal's routes: its credentials, its query strings, its errors and its files."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.open_terminal.caller import Caller, acting_for
from interpreter.api.request_body import ClientStalled, parse_query
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import ZIP, DownloadReply, GeneratedFileReply, LenientModel, Reply
from interpreter.common import limits
from interpreter.errors import NotFound, RequestError

PAGE_POLICY = "sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts"
"""Open WebUI serves a sandbox's pages on its own origin. With this, they cannot read a user's login there."""
_STATUSES = {
    "invalid_request": 422,
    "malformed_json": 422,
    "not_comparable": 422,
    "not_readable": 415,
}


class Arguments(LenientModel):
    """A query string or a body. Its fields' docstrings are what a model reads of a tool's arguments."""

    model_config = ConfigDict(use_attribute_docstrings=True)


@dataclass(frozen=True)
class TypedFileReply(DownloadReply):
    """A file that is sent as its own type, for a browser or a model to show."""

    content_type: str


@dataclass(frozen=True)
class ZipReply(GeneratedFileReply):
    """A zip that is made as it is sent, by a generator that must be closed."""

    chunks: AsyncGenerator[bytes, None]


class DetailErrorMixin(BaseHandler):
    """A handler mixin that sends errors in FastAPI's format, with Open Terminal's statuses."""

    def send_request_error(self, error: RequestError) -> None:
        for name in ("Content-Disposition", "Content-Length"):
            self.clear_header(name)
        translated = RequestError(error.code, error.message, retry_after_s=error.retry_after_s)
        translated.status = _STATUSES.get(error.code, error.status) if error.status == 400 else error.status
        super().send_request_error(translated)

    def format_error(self, error: RequestError) -> bytes:
        return to_json({"detail": error.message})


class OpenTerminalNotFoundHandler(DetailErrorMixin):
    """The 404 for any other path. By that, Open WebUI knows that this is not its own orchestrator."""

    def prepare(self) -> None:
        message = "There is no such route. The API's URL ends in /open-terminal/user or /open-terminal/chat."
        raise NotFound("route_not_found", message)


class OpenTerminalHandler(DetailErrorMixin, RouteHandler):
    """The handler that also gives endpoints a `caller`, and their query string as `options`."""

    default_query_model = LenientModel

    def token(self) -> str:
        """Return the bearer token. Open WebUI's users choose the query, so one there does not count."""
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else ""

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        needs = self._routes[self.request.method or ""].needs
        if "options" in needs:
            arguments["options"] = self._options(needs["options"])
        if "caller" in needs:
            principal = acting_for(arguments["principal"], self.request.headers, arguments["scope"])
            caller = arguments["caller"] = Caller(self.services.sessions, principal, arguments["scope"])
            await caller.look_up()

    def _options(self, model: type[BaseModel]) -> Any:
        """Parse the query string. A list's name is repeated, and models send `null` to leave a value out."""
        given: dict[str, Any] = {}
        for name, field in model.model_fields.items():
            values = [self.decode_argument(value) for value in self.request.query_arguments.get(name, ())]
            if values := [value for value in values if field.is_required() or value.lower() != "null"]:
                given[name] = values if get_origin(field.annotation) is list else values[-1]
        return parse_query(model, given)

    async def _send(self, reply: Reply) -> None:
        if isinstance(reply, TypedFileReply):
            async with reply.open_file as (entry, chunks):
                self.set_header("Content-Length", max(entry.size, 0))
                self.set_header("Content-Security-Policy", PAGE_POLICY)
                await self._send_content(reply.content_type, chunks)
        elif isinstance(reply, ZipReply):
            # Open WebUI reads only the plain form of a name.
            name = re.sub(r"[^A-Za-z0-9 ._-]", "_", reply.name)
            self.set_header("Content-Disposition", f'attachment; filename="{name}"')
            self.set_header("X-Accel-Buffering", "no")
            async with aclosing(reply.chunks) as chunks:
                await self._send_content(ZIP, chunks)
        else:
            await super()._send(reply)

    async def _send_content(self, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        """Send a body in chunks. An error before the first still gets an ordinary error reply."""
        self.set_header("Content-Type", content_type)
        async for chunk in chunks:
            self.note_streaming()
            self.write(chunk)
            try:
                await asyncio.wait_for(self.flush(), limits.CLIENT_IDLE_TIMEOUT_S)
            except TimeoutError:
                raise ClientStalled from None
        self.finish()
