"""The E2B-compatible API: a control plane, and each sandbox's code interpreter, files and processes.

An E2B sandbox is a session that has an E2B timeout. The control plane shows no other session.
"""

from interpreter.api.e2b import code_interpreter, control_plane, files, processes, watching
from interpreter.api.e2b.handlers import ANY_PATH_REGEX, ControlHandler, E2bNotFoundHandler, SandboxHandler
from interpreter.api.routing import Routes

CONTROL_ROUTES = control_plane.routes
SANDBOX_ROUTES = Routes([*code_interpreter.routes, *files.routes, *processes.routes, *watching.routes])

__all__ = [
    "ANY_PATH_REGEX",
    "CONTROL_ROUTES",
    "SANDBOX_ROUTES",
    "ControlHandler",
    "E2bNotFoundHandler",
    "SandboxHandler",
]
