"""The Open Terminal API, through which Open WebUI gives each user, or each chat, a session of its own.

Open WebUI holds one token, and says in headers whom each request is for. The session is found by a name that
is made of those headers, so this door stores nothing of its own.
"""

from tornado.routing import PathMatches, Rule

from interpreter.api.open_terminal import (
    archives,
    commands,
    discovery,
    files,
    notebooks,
    ports,
    searches,
    terminals,
)
from interpreter.api.open_terminal.handlers import OpenTerminalHandler, OpenTerminalNotFoundHandler
from interpreter.api.open_terminal.terminals import ShellSocket
from interpreter.api.routing import Routes, path_regex

# No token may be in the path, as Open WebUI shows this URL to its users.
TEMPLATE = "/open-terminal/(?P<scope>user|chat){}"
SOCKET_PATH_REGEX = TEMPLATE.format(path_regex(terminals.PATH))
ROUTES = Routes(
    route
    for module in (discovery, commands, files, archives, searches, ports, notebooks, terminals)
    for route in module.routes
)

__all__ = ["ROUTES", "SOCKET_PATH_REGEX", "TEMPLATE", "OpenTerminalHandler", "ShellSocket", "other_rules"]


def other_rules(base: str) -> list[Rule]:
    """Return the rules of the proxy and of unknown paths. They go after those of `ROUTES`."""
    return [
        Rule(PathMatches(base + TEMPLATE.format(ports.PROXY_PATH_REGEX)), ports.ProxyHandler),
        Rule(PathMatches(f"{base}/open-terminal(?:/.*)?"), OpenTerminalNotFoundHandler),
    ]
