"""Cellblock: a self-hosted, stateful code interpreter.

The routes, the command, the settings and the names in ``__all__`` are public. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from interpreter.client.admin import AsyncAdmin
    from interpreter.client.batches import AsyncBatch
    from interpreter.client.client import AsyncClient
    from interpreter.client.files import AsyncFiles
    from interpreter.client.functions import Function
    from interpreter.client.inspect_config import InspectConfig
    from interpreter.client.jobs import AsyncCell, AsyncProcess
    from interpreter.client.mcp_functions import mcp_functions
    from interpreter.client.results import BatchResult, Command, Event, Execution, RunFailed
    from interpreter.client.session import AsyncSession
    from interpreter.client.sync import Admin, Batch, Cell, Client, Files, Process, Session, Volume
    from interpreter.client.terminals import AsyncTerminal, Terminal
    from interpreter.client.volumes import AsyncVolume
    from interpreter.errors import (
        Conflict,
        Forbidden,
        Gone,
        Invalid,
        NoConnection,
        NotFound,
        RequestError,
        SetupError,
        StorageFull,
        TooLarge,
        TooMany,
        Unauthorized,
        Unavailable,
        Unsupported,
    )

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncBatch",
    "AsyncCell",
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSession",
    "AsyncTerminal",
    "AsyncVolume",
    "Batch",
    "BatchResult",
    "Cell",
    "Client",
    "Command",
    "Conflict",
    "Event",
    "Execution",
    "Files",
    "Forbidden",
    "Function",
    "Gone",
    "InspectConfig",
    "Invalid",
    "NoConnection",
    "NotFound",
    "Process",
    "RequestError",
    "RunFailed",
    "Session",
    "SetupError",
    "StorageFull",
    "Terminal",
    "TooLarge",
    "TooMany",
    "Unauthorized",
    "Unavailable",
    "Unsupported",
    "Volume",
    "__version__",
    "mcp_functions",
]

__version__ = "0.2.0"

# A name is taken from the first of these that defines or imports it.
_EXPORTING_MODULES = (
    "errors",
    "client.results",
    "client.inspect_config",
    "client.mcp_functions",
    "client.sync",
    "client.terminals",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on first use.

        The server and the image builder import this package too, and need none of the client.
        """
        for module_name in _EXPORTING_MODULES if name in __all__ else ():
            if hasattr(module := import_module(f"interpreter.{module_name}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'interpreter' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
