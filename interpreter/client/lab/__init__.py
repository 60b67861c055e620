"""A Jupyter server extension that gives JupyterLab a session's files, kernels and terminals.

It does nothing, and imports nothing, unless `CellblockLab.session` is set. Once it is, these hold:

- Jupyter serves that session or does not start. It never falls back on the local machine.
- Cellblock's token stays in this process, and the browser can reach no other session through it.
- Nothing that comes from the sandbox runs in Lab's origin, or in a local program.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _is_wanted(server: "ServerApp") -> bool:
    return "CellblockLab" in server.config and "session" in server.config["CellblockLab"]


def _link_jupyter_server_extension(server: "ServerApp") -> None:
    if _is_wanted(server):
        from interpreter.client.lab import extension

        extension.link(server)


def _load_jupyter_server_extension(server: "ServerApp") -> None:
    if _is_wanted(server):
        from interpreter.client.lab import extension

        extension.load(server)
