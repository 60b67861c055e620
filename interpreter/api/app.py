"""The Tornado application: every route, and the access log."""

import logging
import re
from functools import cache
from typing import Any

from pydantic_core import to_json
from tornado.httputil import HTTPServerRequest
from tornado.routing import HostMatches, PathMatches, Rule
from tornado.web import Application, RequestHandler

from interpreter.api import console, e2b, librechat, mcp, metrics, open_terminal, port_proxy, sandbox_fusion
from interpreter.api.base_handlers import NotFoundHandler, Services
from interpreter.api.jupyter import channels, contents, kernels, kernelspecs, notebook_sessions
from interpreter.api.jupyter import terminals as jupyter_terminals
from interpreter.api.jupyter.handler import JupyterNotFoundHandler, JupyterRouteHandler
from interpreter.api.native import (
    approvals,
    audit,
    batches,
    events,
    files,
    images,
    jobs,
    nodes,
    openapi,
    policies,
    sessions,
    sign_in,
    snapshots,
    tenants,
    terminals,
    tools,
    usage,
    users,
    volumes,
)
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import JsonReply, Route, Routes, path_regex
from interpreter.common import limits
from interpreter.models import Health, Readiness
from interpreter.observability import telemetry

logger = logging.getLogger(__name__)
_PING_INTERVAL_S = 30
_TOKEN_PREFIX = "(?:/t/(?P<token>[^/]+))?"
_NATIVE_TEMPLATE = _TOKEN_PREFIX + "{}"
_PINNED_TEMPLATE = _TOKEN_PREFIX + "(?:/s/(?P<pinned>[^/]+))?{}/?"

ROUTES = Routes(
    route
    for module in (
        sessions,
        snapshots,
        images,
        jobs,
        batches,
        events,
        files,
        terminals,
        volumes,
        tools,
        tenants,
        policies,
        users,
        sign_in,
        approvals,
        audit,
        usage,
        nodes,
        metrics,
    )
    for route in module.routes
)
JUPYTER_ROUTES = Routes(
    [
        *kernels.routes,
        *kernelspecs.routes,
        *notebook_sessions.routes,
        *contents.routes,
        *jupyter_terminals.routes,
    ]
)


@ROUTES.add("GET", "/healthz", "public", {200: Health})
async def get_health() -> JsonReply:
    """Say that the server is up. It answers once sessions can be served."""
    return JsonReply(Health())


@ROUTES.add("GET", "/readyz", "public", {200: Readiness, 503: Readiness})
async def get_readiness(services: Services) -> JsonReply:
    """Say whether the server is fit for work. A 503 names the background parts that are failing."""
    failing = services.sessions.failing_parts()
    if services.forwarder:
        failing += services.forwarder.node.failing_parts()
    return JsonReply(
        Readiness(status="failing" if failing else "ready", failing=failing), 503 if failing else 200
    )


@ROUTES.add("GET", "/openapi.json", "read", {200: dict})
async def get_openapi(base_path: str) -> JsonReply:
    """Get this OpenAPI document."""
    return JsonReply(_openapi_json(base_path))


@cache
def _openapi_json(base_path: str) -> bytes:
    return to_json(openapi.document(ROUTES) | {"servers": [{"url": base_path or "/"}]})


class _WebSocketPathMatches(PathMatches):
    """A path matcher that accepts only WebSocket upgrades."""

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        return super().match(request) if request.headers.get("Upgrade", "").lower() == "websocket" else None


def _log_request(handler: RequestHandler) -> None:
    """Record a finished request in the metrics and the access log."""
    status, route, duration_s = (
        handler.get_status(),
        getattr(handler, "route_name", None),
        handler.request.request_time(),
    )
    telemetry.REQUESTS.labels(route, status).inc()
    telemetry.REQUEST_TIME.labels(route).observe(duration_s)
    level = logging.DEBUG if status < 400 else logging.INFO if status < 500 else logging.WARNING
    if logger.isEnabledFor(level):
        fields = {"method": handler.request.method, "route": route, "status": status}
        logger.log(level, "request", extra={**fields, "ms": round(duration_s * 1000, 1)})


def _rules(routes: Routes, handler: type[RouteHandler], template: str) -> list[Rule]:
    """Build one Tornado rule for each path. `template` wraps the path's regex in its optional prefixes."""
    by_path: dict[str, dict[str, Route]] = {}
    for route in routes:
        by_path.setdefault(route.path, {})[route.method] = route
    return [
        Rule(PathMatches(template.format(path_regex(path))), handler, {"routes": by_method})
        for path, by_method in by_path.items()
    ]


def _peer_rules() -> list[Rule]:
    # Only a cluster needs what these import.
    from interpreter.api.peer_handler import PeerHandler
    from interpreter.cluster.peers import CALL_PATH

    return [Rule(PathMatches(path_regex(CALL_PATH)), PeerHandler)]


def make_application(services: Services) -> Application:
    """Build the Tornado application. The first rule that matches a request serves it."""
    # A proxy may pass the base path on or strip it.
    base = f"(?:{re.escape(services.settings.base_path)})?"
    native, pinned = base + _NATIVE_TEMPLATE, base + _PINNED_TEMPLATE
    return Application(
        [
            Rule(
                HostMatches(port_proxy.host_pattern(services.settings.ports_domain)), port_proxy.PortHandler
            ),
            Rule(_WebSocketPathMatches(native.format(path_regex(events.PATH))), events.EventSocket),
            Rule(
                _WebSocketPathMatches(native.format(path_regex(terminals.PATH))),
                terminals.NativeTerminalSocket,
            ),
            Rule(_WebSocketPathMatches(pinned.format(path_regex(channels.PATH))), channels.ChannelsSocket),
            Rule(
                _WebSocketPathMatches(pinned.format(path_regex(jupyter_terminals.SOCKET_PATH))),
                jupyter_terminals.TerminadoSocket,
            ),
            Rule(_WebSocketPathMatches(base + open_terminal.SOCKET_PATH_REGEX), open_terminal.ShellSocket),
            *_rules(ROUTES, RouteHandler, native),
            *_rules(sign_in.browser_routes, RouteHandler, base + "{}"),
            *(_peer_rules() if services.forwarder else ()),
            *_rules(mcp.routes, mcp.McpHandler, pinned),
            *_rules(e2b.CONTROL_ROUTES, e2b.ControlHandler, native),
            *_rules(e2b.SANDBOX_ROUTES, e2b.SandboxHandler, native),
            *_rules(librechat.ROUTES, librechat.LibreChatHandler, native),
            *_rules(open_terminal.ROUTES, open_terminal.OpenTerminalHandler, base + open_terminal.TEMPLATE),
            *open_terminal.other_rules(base),
            *_rules(sandbox_fusion.routes, RouteHandler, native),
            *_rules(JUPYTER_ROUTES, JupyterRouteHandler, pinned),
            *_rules(console.routes, RouteHandler, native),
            Rule(PathMatches(base + console.STATIC_PATH_REGEX), console.ConsoleFileHandler),
            Rule(PathMatches(pinned.format("/(?:api|kernelspecs)/.*")), JupyterNotFoundHandler),
            Rule(PathMatches(native.format(e2b.ANY_PATH_REGEX)), e2b.E2bNotFoundHandler),
        ],
        services=services,
        default_handler_class=NotFoundHandler,
        log_function=_log_request,
        websocket_max_message_size=limits.MAX_JSON_BYTES,
        # Pings keep proxies open and find dead peers. A slow reader is not dropped for answering late.
        websocket_ping_interval=_PING_INTERVAL_S,
        websocket_ping_timeout=0,
    )
