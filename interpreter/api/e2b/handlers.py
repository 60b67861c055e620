"""Handlers for E2B's routes: its credentials, and the statuses from which its SDKs choose an exception."""

import base64
from contextlib import suppress
from typing import Any, ClassVar

from pydantic_core import to_json

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.e2b import connect_framing
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import LenientModel
from interpreter.errors import Forbidden, Gone, NotFound, RequestError, Unauthorized, Unsupported
from interpreter.policy.roles import Principal

API_PREFIX, SANDBOX_PREFIX = "/e2b/api", "/e2b/sandbox"
# The SDK's download_url and upload_url drop the /e2b prefix, so /files is matched too.
ANY_PATH_REGEX = "(?:/e2b/.*|/files)"
ACCESS_TOKEN_PURPOSE = "e2b sandbox"
DEFAULT_TIMEOUT_S = 300
_E2B_KEY_PREFIX, _TOKEN_PREFIX = "e2b_", "cb_"
_CONNECT_SERVICES = ("/filesystem.Filesystem/", "/process.Process/")
_CONNECT_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    405: "unimplemented",
    409: "already_exists",
    413: "resource_exhausted",
    429: "resource_exhausted",
    500: "internal",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    507: "failed_precondition",
}
# The SDK takes a 409 from `make_dir` for "it exists already".
_SANDBOX_STATUSES: dict[str | int, int] = {
    "folder_exists": 409,
    "disk_full": 507,
    "session_not_found": 502,
    "terminal_ended": 404,
    409: 400,
    410: 502,
}
_DEFAULT_USER_AUTHORIZATION = f"Basic {base64.b64encode(b'user:').decode()}"


def not_found(sandbox_id: str, why: str = "It was killed, or reached its timeout.") -> NotFound:
    """Build the error for a missing sandbox. The SDK looks for the words "was not found"."""
    return NotFound("session_not_found", f"The sandbox {sandbox_id[:64]} was not found. {why}")


def unsupported(what: str) -> Unsupported:
    """Build the error for an E2B feature that Cellblock lacks."""
    return Unsupported("not_supported", f"Cellblock does not support {what}. See its docs/e2b.md.")


def _status_for(error: RequestError, overrides: dict[str | int, int]) -> int:
    return overrides.get(error.code) or overrides.get(error.status, error.status)


def encode_stream_error(error: RequestError) -> bytes:
    """Encode an error as the last envelope of a Connect stream."""
    code = _CONNECT_CODES.get(_status_for(error, _SANDBOX_STATUSES), "unknown")
    return connect_framing.encode_end_of_stream(code, error.message)


class E2bErrorMixin(BaseHandler):
    """A handler mixin that sends errors in E2B's formats, with the statuses that its SDKs expect."""

    status_overrides: ClassVar[dict[str | int, int]] = {}
    """The status to send instead of ours, by error code, or else by our status."""

    def send_request_error(self, error: RequestError) -> None:
        if self.request.headers.get("Content-Type", "").startswith(connect_framing.CONTENT_TYPE):
            # A streaming call always has the status 200. With any other, its client reads no message.
            self.set_status(200)
            self.set_header("Content-Type", connect_framing.CONTENT_TYPE)
            self.finish(encode_stream_error(error))
            return
        translated = RequestError(error.code, error.message, retry_after_s=error.retry_after_s)
        translated.status = _status_for(error, self.status_overrides)
        super().send_request_error(translated)

    def format_error(self, error: RequestError) -> bytes:
        is_connect = any(service in self.request.path for service in _CONNECT_SERVICES)
        code = _CONNECT_CODES.get(error.status, "unknown") if is_connect else error.status
        return to_json({"code": code, "message": error.message})


class E2bNotFoundHandler(E2bErrorMixin):
    """The error reply for any part of E2B's API that is not served."""

    def prepare(self) -> None:
        raise unsupported(f"this part of E2B's API, or this version of its SDK: {self._requested_feature()}")

    def _requested_feature(self) -> str:
        if self.request.path.endswith("/files"):
            return "signed file URLs"
        return f"{self.request.method} /e2b/{self.request.path.partition('/e2b/')[2][:200]}"


class ControlHandler(E2bErrorMixin, RouteHandler):
    """The handler of the control plane, which takes a token as E2B's API key."""

    default_query_model = LenientModel
    # The SDK takes a 409 from `pause` for success.
    status_overrides: ClassVar = {"already_paused": 409, 409: 400, 410: 404}

    def token(self) -> str:
        """Return the API key. Older SDKs send only keys that start `e2b_`, so that stands for `cb_`."""
        key = self.request.headers.get("X-API-Key") or super().token()
        if not key.startswith(_E2B_KEY_PREFIX):
            return key
        # An operator's own token may start like that.
        with suppress(Unauthorized):
            self.services.access_control.tokens.authenticate(key)
            return key
        return _TOKEN_PREFIX + key.removeprefix(_E2B_KEY_PREFIX)

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        """Resolve the sandbox's id to its session.

        Sessions that were made through another API are not sandboxes, and must not get a timeout.
        """
        if (sandbox_id := arguments.get("session")) is not None:
            session = arguments["session"] = await self.services.sessions.directory.lookup(
                arguments["principal"], sandbox_id
            )
            if session is None or session.record.e2b_timeout is None or session.record.state == "closed":
                raise not_found(sandbox_id)


class SandboxHandler(E2bErrorMixin, RouteHandler):
    """The handler of the routes inside one sandbox, which takes that sandbox's access token."""

    default_query_model = LenientModel
    status_overrides: ClassVar = _SANDBOX_STATUSES

    async def authenticate(self) -> Principal:
        self.require_known_origin()
        headers = self.request.headers
        sandbox_id = headers.get("E2b-Sandbox-Id", "")
        ticket = headers.get("X-Access-Token") or headers.get("E2B-Traffic-Access-Token", "")
        try:
            principal = self.verify_ticket(ticket, ACCESS_TOKEN_PURPOSE, sandbox_id)
        except (Forbidden, Gone):
            message = (
                "The sandbox's access token is wrong, or its API key has ended. Get one with Sandbox.connect."
            )
            raise Unauthorized("token_invalid", message) from None
        return principal

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        """Add the sandbox's session, resuming it if it is paused and has auto-resume."""
        sandbox_id = self.request.headers.get("E2b-Sandbox-Id", "")
        session = await self.services.sessions.directory.find_open(arguments["principal"], sandbox_id)
        if session is None:
            raise not_found(sandbox_id)
        authorization = self.request.headers.get("Authorization", "")
        is_another_user = authorization.startswith("Basic ") and authorization != _DEFAULT_USER_AUTHORIZATION
        if is_another_user or self.get_query_argument("username", "user") != "user":
            raise unsupported("any user but 'user': there is no root in its sandboxes")
        if any(name.lower().startswith("x-metadata-") for name in self.request.headers):
            raise unsupported("metadata on files")
        arguments["session"] = session
        if (e2b_timer := session.e2b_timer).is_paused:
            if not e2b_timer.timeout.resumes_on_use:
                raise not_found(session.id, "It is paused: resume it with connect().")
            await e2b_timer.renew(max(e2b_timer.timeout.length_s, DEFAULT_TIMEOUT_S))
