"""Base classes of all handlers: origin checks, authentication, security headers and error replies."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from types import TracebackType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.web import HTTPError, RequestHandler
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from interpreter.api.connections import AnonymousConnections, client_of
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Forbidden, NotFound, RequestError, TooMany
from interpreter.models import ErrorBody, ErrorDetail
from interpreter.observability import telemetry
from interpreter.policy.access_control import AccessControl
from interpreter.policy.rate_limiter import ClientRateLimiter
from interpreter.policy.roles import PROJECT_SEPARATOR, Principal
from interpreter.policy.tokens import token_invalid_error
from interpreter.project_images.service import ProjectImages
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.run_queue import RunQueue
from interpreter.settings import Settings

if TYPE_CHECKING:
    from interpreter.api.forwarding import Forwarder
    from interpreter.sign_in.service import SignIn

logger = logging.getLogger(__name__)
_POLICY_VIOLATION, _INTERNAL_ERROR, SERVICE_RESTART = 1008, 1011, 1012
_WRONG_CREDENTIALS = ("token_invalid", "link_invalid")
_EXPOSED_HEADERS = (
    "Content-Disposition, Location, Mcp-Session-Id, Retry-After, WWW-Authenticate, X-Next-Token"
)
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"


@dataclass(frozen=True)
class Services:
    """The server-wide objects that handlers use."""

    settings: Settings
    access_control: AccessControl
    sessions: SessionManager
    images: ProjectImages
    script_queue: RunQueue
    forwarder: "Forwarder | None" = None
    """The way to the other nodes, in a cluster."""
    sign_in: "SignIn | None" = None
    mcp_calls: dict[tuple[str, str, str | int], asyncio.Task[dict[str, Any]]] = field(default_factory=dict)
    """The running MCP tool calls, by token id, MCP connection id and request id."""
    started_at: datetime = field(default_factory=now)
    anonymous_connections: AnonymousConnections = field(default_factory=AnonymousConnections)
    failed_authentications: ClientRateLimiter = field(
        default_factory=lambda: ClientRateLimiter(
            limits.FAILED_AUTHENTICATIONS_PER_MINUTE, limits.MAX_FAILING_CLIENTS
        )
    )
    sign_ins: ClientRateLimiter = field(
        default_factory=lambda: ClientRateLimiter(limits.SIGN_INS_PER_MINUTE, limits.MAX_FAILING_CLIENTS)
    )

    async def authenticate(self, token: str, project: str | None = None) -> Principal:
        """Return the principal of a token or a JWT. A user works in `project`, unless it names another."""
        tokens, (value, _, chosen) = self.access_control.tokens, token.partition(PROJECT_SEPARATOR)
        if self.sign_in and value.count(".") == 2 and not tokens.is_operators(token):
            return await self.sign_in.jwts.authenticate(value, chosen or project)
        return tokens.authenticate(token, project)

    def count_sign_in(self, client: str) -> None:
        """Refuse a client that would have the server send the issuer too many codes."""
        if wait_s := self.sign_ins.take(client):
            message = "Too many sign-ins have come from this address."
            raise TooMany("too_many_failures", message, retry_after_s=math.ceil(wait_s))


def base_url(settings: Settings, request: HTTPServerRequest) -> str:
    """Return the URL by which users reach the server."""
    return settings.public_url or f"{request.protocol}://{request.host}{settings.base_path}"


class InternalError(RequestError):
    """The 500 that a client gets for an unexpected exception, with no details."""

    status = 500

    def __init__(self) -> None:
        super().__init__("internal_error", "The server met a fault of its own. Its log has the details.")


def error_body(error: RequestError) -> ErrorBody:
    return ErrorBody(error=ErrorDetail(code=error.code, message=error.message))


class BaseHandler(RequestHandler):
    """A Tornado handler with CORS, token authentication and JSON errors."""

    route_name = "(no route)"
    """The route's label in logs and metrics. The URL itself may hold a token or a user's text."""
    _is_admitted = False

    @property
    def services(self) -> Services:
        services: Services = self.settings["services"]
        return services

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.clear_header("Content-Type")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "default-src 'none'; sandbox")
        self.set_header("Cache-Control", "no-store")
        self.set_header("Vary", "Origin")
        if (forwarder := self.services.forwarder) and forwarder.is_leaving:
            self.set_header("Connection", "close")
        if (origin := self.request.headers.get("Origin")) and self._is_cors_origin(origin):
            self.set_header("Access-Control-Allow-Origin", origin)
            self.set_header("Access-Control-Expose-Headers", _EXPOSED_HEADERS)

    def compute_etag(self) -> None:
        """Disable ETags. Nothing is cached, so hashing each reply would be wasted."""

    def _is_cors_origin(self, origin: str) -> bool:
        return bool({"*", origin.lower()} & {*self.services.settings.cors_origins})

    def require_known_origin(self) -> None:
        """Refuse a browser's request unless its origin is the server's own or is in `cors_origins`."""
        origin = self.request.headers.get("Origin")
        if origin is None or self._is_cors_origin(origin):
            return
        if origin.lower().partition("://")[2] != self.request.host.lower():
            message = f"Pages from {origin[:200]} may not call this server. Add it to cors_origins."
            raise Forbidden("origin_not_allowed", message)

    async def authenticate(self) -> Principal:
        """Check the origin, the token and the rate limit, and return the caller."""
        self.require_known_origin()
        project = self.path_kwargs.get("project") or self.get_query_argument("project_id", None)
        with self._checking_credentials():
            principal = await self.services.authenticate(self.token().strip(), project)
        return self._admit(principal)

    def verify_ticket(self, ticket: str, purpose: str, *claims: str) -> Principal:
        """Check a signed ticket and the rate limit, and return the principal that it was issued for."""
        with self._checking_credentials():
            principal = self.services.access_control.verify_ticket(ticket, purpose, *claims)
        return self._admit(principal)

    def _admit(self, principal: Principal) -> Principal:
        """Count the request against its project's rate limit: once, on the node where it arrived."""
        if not self._is_admitted:
            self._is_admitted, forwarder = True, self.services.forwarder
            if not (forwarder and forwarder.admit(self, principal)):
                self.services.access_control.count_request(principal)
        return principal

    def note_streaming(self) -> None:
        """Hear that a reply's headers are about to be sent, after which no error reply can be."""

    @contextmanager
    def _checking_credentials(self) -> Iterator[None]:
        """Count a wrong token or ticket against its client, or lift the limits on an anonymous connection.

        A right one is never refused for a client's failures: behind a reverse proxy, all have one address.
        """
        try:
            yield
        except RequestError as error:
            client = client_of(self.request.remote_ip or "")
            if error.code in _WRONG_CREDENTIALS and (
                wait_s := self.services.failed_authentications.take(client)
            ):
                message = f"{error.message} Too many such requests have come from this address."
                raise TooMany("too_many_failures", message, retry_after_s=math.ceil(wait_s)) from None
            raise
        self.mark_authenticated()

    def mark_authenticated(self) -> None:
        assert isinstance(self.request.connection, HTTP1Connection)
        self.services.anonymous_connections.mark_authenticated(self.request.connection.stream)

    def span(self) -> AbstractContextManager[object]:
        """Open the request's tracing span, as a child of the caller's if it sent a `traceparent`."""
        headers = self.request.headers
        return telemetry.request_span(
            str(self.request.method), self.route_name, headers.get("traceparent"), headers.get("tracestate")
        )

    def token(self) -> str:
        """Return the request's token: from the path, else the Authorization header, else the query."""
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        if self.path_kwargs.get("token"):
            token = self.path_kwargs["token"]
        elif scheme.lower() not in ("bearer", "token"):
            token = self.get_query_argument("token", "")
        return token

    def send_json(self, status: int, document: str | bytes) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.finish(document)

    def send_request_error(self, error: RequestError) -> None:
        if error.retry_after_s is not None:
            self.set_header("Retry-After", error.retry_after_s)
        if error.status == 401:
            self.set_header("WWW-Authenticate", self._challenge())
        self.send_json(error.status, self.format_error(error))

    def _challenge(self) -> str:
        """Return a 401's challenge. With sign-in, it tells an MCP host where to find the issuer."""
        if self.services.sign_in is None:
            return "Bearer"
        url = base_url(self.services.settings, self.request) + RESOURCE_METADATA_PATH
        if orgs := self.request.query_arguments.get("org"):
            url += "?" + urlencode({"org": orgs[-1][:512]})
        return f'Bearer resource_metadata="{url}"'

    def format_error(self, error: RequestError) -> str | bytes:
        """Return the body of an error reply. Each protocol overrides this with its own format."""
        body = error_body(error)
        if error.code == "invalid_request":
            body.error.message += " GET /openapi.json describes each request."
        return body.model_dump_json()

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", (None, None))[1]
        self.send_request_error(as_request_error(error, status_code))

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        if not isinstance(value, RequestError | HTTPError):
            logger.error("a request failed", exc_info=value, extra={"route": self.route_name})


def as_request_error(error: object, status: int = 500) -> RequestError:
    """Convert an exception or an HTTP status to the error that the client is shown."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPError):
        status = error.status_code
    if status >= 500:
        return InternalError()
    if status == 405:
        request_error = RequestError("method_not_allowed", "No route has this method. See GET /openapi.json.")
    else:
        request_error = RequestError(
            "invalid_request", "The URL is malformed: it must be percent-encoded UTF-8."
        )
    request_error.status = status
    return request_error


class SocketHandler(BaseHandler, WebSocketHandler):
    """A WebSocket handler that closes its socket when the token expires or is revoked."""

    principal: Principal
    _has_token_ended = False

    async def prepare(self) -> None:
        self.principal = await self.authenticate()
        if forwarder := self.services.forwarder:
            await forwarder.serve(self, self.find_subject, None)
        else:
            await self.find_subject()

    async def find_subject(self) -> None:
        """Find the session or the kernel that the socket is for, before the handshake is answered."""
        raise NotImplementedError

    async def get(self, *args: str, **kwargs: str) -> None:
        """Serve the socket until it closes or the handshake fails, watching the token meanwhile."""
        with (
            self.services.access_control.tokens.watch(self.principal, self._close_for_ended_token),
            self.span(),
            forwarder.tracking(self) if (forwarder := self.services.forwarder) else nullcontext(),
        ):
            await super().get(*args, **kwargs)

    def _close_for_ended_token(self) -> None:
        self._has_token_ended = True
        self.close(_POLICY_VIOLATION, token_invalid_error().message)

    @contextmanager
    def closing_on_fault(self) -> Iterator[None]:
        """Log an exception from the block and close the socket with 1011, so the client stops waiting."""
        try:
            yield
        except WebSocketClosedError:
            pass
        except Exception:
            logger.exception("a WebSocket failed", extra={"route": self.route_name})
            self.close(_INTERNAL_ERROR)

    def require_valid_token(self) -> None:
        """Raise if the token has ended. A client may go on sending after its socket was closed."""
        if self._has_token_ended:
            raise token_invalid_error()

    def check_origin(self, origin: str) -> bool:
        """Skip Tornado's origin check: `authenticate` has applied the same rule as for plain requests."""
        return True


def no_such_route() -> NotFound:
    return NotFound("route_not_found", "There is no such route. See GET /openapi.json.")


class NotFoundHandler(BaseHandler):
    """The 404 for a path that matches no route."""

    def prepare(self) -> None:
        raise no_such_route()
