"""Takes the local machine out of a Jupyter server, and puts a session in its place."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from jupyter_core.paths import jupyter_data_dir
from jupyter_server.serverapp import ServerApp
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from jupyter_server.services.sessions.sessionmanager import SessionManager
from jupyter_server.utils import url_path_join
from traitlets import List, Unicode
from traitlets.config import Config, Configurable

from interpreter.client.blocking import wait
from interpreter.client.lab import contents_handlers, downloads, kernel_handlers, page, terminal_handlers
from interpreter.client.lab.contents import SessionContents
from interpreter.client.lab.kernels import Kernels
from interpreter.client.lab.opening import open_session
from interpreter.client.lab.remote import LabError, RemoteSession
from interpreter.client.locate import locate
from interpreter.client.sync import Client
from interpreter.errors import RequestError, SetupError

_OWN_EXTENSIONS = (__package__, "jupyterlab", "notebook_shim")
_REPLACED_SERVICES = ("contents", "files", "kernels", "kernelspecs", "nbconvert", "sessions")
_ROUTES = [
    *contents_handlers.ROUTES,
    *kernel_handlers.ROUTES,
    *terminal_handlers.ROUTES,
    *downloads.ROUTES,
    *page.ROUTES,
]
_EXIT_STATUS = 2


class CellblockLab(Configurable):
    """The extension's settings. The server and its token are found as the SDK finds them."""

    session = Unicode(config=True, help="The id or name of the session, which is created if it is missing.")
    keep_extensions = List(
        Unicode(),
        config=True,
        help="Other server extensions to load. They act on the local machine, not on the session.",
    )


class NoLocalKernels(AsyncMappingKernelManager):
    """The kernel manager that other extensions find, which starts nothing."""

    async def start_kernel(self, **_: Any) -> NoReturn:  # type: ignore[override]
        raise LabError(403, "not_supported", "This server starts no kernels outside its Cellblock session.")


@contextmanager
def _exit_on_failure(server: ServerApp) -> Iterator[None]:
    """End the process if the block raises. Jupyter would log that, and serve the local machine instead."""
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, SetupError | RequestError | LabError)
        why = error.message if isinstance(error, LabError) else error
        server.log.critical("Cellblock: %s", why, exc_info=not is_expected)
        server.exit(_EXIT_STATUS)


def link(server: ServerApp) -> None:
    """Find the session, and configure the server, which has not made its managers and routes yet."""
    with _exit_on_failure(server):
        settings = CellblockLab(parent=server)
        remote = _connect(settings.session)
        _disable_other_extensions(server, settings.keep_extensions)
        services = tuple(name for name in server.default_services if name not in _REPLACED_SERVICES)
        server.default_services = services  # type: ignore[assignment]
        config = Config()
        config.ServerApp.contents_manager_class = type("Contents", (SessionContents,), {"remote": remote})
        config.ServerApp.kernel_manager_class = NoLocalKernels
        config.ServerApp.session_manager_class = SessionManager
        # These would be the local machine's. The session's have routes of their own.
        config.ServerApp.terminals_enabled = False
        config.LabApp.extension_manager = "readonly"
        config.LabApp.news_url = None
        config.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
        if "workspaces_dir" not in server.config.LabApp:
            config.LabApp.workspaces_dir = str(_layout_folder(remote))
        server.update_config(config)


def _connect(id_or_name: str) -> RemoteSession:
    url, token = locate(None, None)
    with Client(url, token) as client:
        remote = RemoteSession(url, token, open_session(client, id_or_name, {})[0].info())

    async def has_kernels() -> bool:
        try:
            return bool(await remote.jupyter("GET", "/api/kernels"))
        finally:
            await remote.close()

    # The operator can read any project's session, but Jupyter's routes serve only the token's own.
    if not wait(has_kernels()):
        raise SetupError(f"The session {remote.label!r} is another project's. Use a token of that project.")
    return remote


def _disable_other_extensions(server: ServerApp, kept: list[str]) -> None:
    """Keep language servers, Git and the like from loading, as they work on the local machine."""
    for name, extension in server.extension_manager.extensions.items():
        if extension.enabled and name not in (*_OWN_EXTENSIONS, *kept):
            extension.enabled = False
            server.log.info("%s | extension is off, as it would act outside the Cellblock session.", name)


def _layout_folder(remote: RemoteSession) -> Path:
    """Return where Lab keeps a session's open tabs and recent files, apart from those of a local Lab."""
    key = hashlib.sha256(f"{remote.url} {remote.label}".encode()).hexdigest()[:16]
    return Path(jupyter_data_dir(), "cellblock", key)


def load(server: ServerApp) -> None:
    """Check that the configuration has held, and add the session's routes and the page's policy."""
    with _exit_on_failure(server):
        contents = server.contents_manager
        if not (isinstance(contents, SessionContents) and isinstance(server.kernel_manager, NoLocalKernels)):
            raise SetupError(
                "The extension's settings came too late, or were overridden. Set CellblockLab.session on the "
                "command line or in jupyter_server_config.py, and no manager class in jupyter_lab_config.py."
            )
        if contents.remote.is_token(server.identity_provider.token):
            raise SetupError("Jupyter's token is Cellblock's, which the browser must not get. Use another.")
        settings = server.web_app.settings
        settings["cellblock_kernels"] = Kernels(contents.remote)
        settings["page_config_hook"] = page.page_config_hook(settings.get("page_config_hook"))
        if lab := server.extension_manager.extension_points.get("lab"):
            lab.app.extra_labextensions_path = [str(page.LABEXTENSIONS), *lab.app.extra_labextensions_path]
        # First, as any compression must come after it.
        server.web_app.transforms.insert(0, page.ScriptPolicy)
        routes = [(url_path_join(server.base_url, pattern), handler) for pattern, handler in _ROUTES]
        server.web_app.add_handlers(".*$", routes)
