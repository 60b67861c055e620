"""What E2B's SDKs speak: a control plane, and each sandbox's interpreter, files and processes."""

from interpreter.api.e2b import code, control, files, processes
from interpreter.api.e2b.handlers import ANY_PATH, ControlHandler, NoE2bRoute, SandboxHandler
from interpreter.api.routing import Routes

CONTROL_ROUTES = control.routes
SANDBOX_ROUTES = Routes([*code.routes, *files.routes, *processes.routes])

__all__ = ["ANY_PATH", "CONTROL_ROUTES", "SANDBOX_ROUTES", "ControlHandler", "NoE2bRoute", "SandboxHandler"]
