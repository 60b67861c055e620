"""The handler of LibreChat's routes: its credentials, and the form of errors that its client reads."""

import uuid
from typing import Any

from pydantic_core import to_json

from interpreter.api.librechat import users
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import AGE_HEADER, LenientModel
from interpreter.errors import RequestError


class LibreChatHandler(RouteHandler):
    """The handler of the routes under /librechat. Its endpoints may also ask for `stored`."""

    default_query_model = LenientModel

    def _own_token(self) -> str | None:
        """Return the token if it is in the path, or in the header that older releases of LibreChat use."""
        return self.path_kwargs.get("token") or self.request.headers.get("X-API-Key")

    def token(self) -> str:
        return self._own_token() or super().token()

    async def authenticate(self) -> users.ChatPrincipal:
        principal, headers = await super().authenticate(), self.request.headers
        bearer = headers.get("Authorization", "").partition(" ")[2].strip()
        if bearer and bearer != self.token().strip():
            return users.from_jwt(principal, bearer)
        in_query = self.get_query_argument("id", "") if self.get_query_argument("kind", "") == "user" else ""
        return users.from_id(principal, headers.get("User-Id") or in_query)

    async def respond(self) -> None:
        headers = self.request.headers
        # LibreChat never retries. With a key, the cluster does so for it when a session moves under its code.
        if self.services.forwarder and "/exec" in self.route_name and "Idempotency-Key" not in headers:
            headers.update({"Idempotency-Key": str(uuid.uuid4()), AGE_HEADER: "0"})
        await super().respond()

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        arguments["stored"] = StoredFiles(self.services, arguments["principal"], self.request, self.token())

    def format_error(self, error: RequestError) -> bytes:
        wait = {} if error.retry_after_s is None else {"retry_after_seconds": error.retry_after_s}
        return to_json({"error": error.code, "message": error.message, **wait})
