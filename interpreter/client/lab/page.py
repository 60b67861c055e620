"""What Lab's page may run and offer. Outputs and files come from the sandbox, and so are untrusted.

Lab trusts every output of a cell that its user ran. So the page's policy allows no script but Lab's own
files, and the plug-in in `labextensions/` shows HTML that has scripts in a frame with an origin of its own.
"""

import secrets
from collections.abc import Callable
from pathlib import Path

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from tornado.httputil import HTTPHeaders
from tornado.web import OutputTransform, authenticated

from interpreter.client.lab.base_handlers import JsonHandler
from interpreter.client.lab.remote import Json, LabError

LABEXTENSIONS = Path(__file__).with_name("labextensions")
_FRAME = Path(__file__).with_name("frame.html")
_POLICY_HEADER = "Content-Security-Policy"
_SANDBOX_POLICY = "sandbox allow-scripts; frame-ancestors 'self'"
_DISABLED_PLUGINS = (
    # It would run an output through eval, which the policy has to allow for Lab's own use.
    "@jupyterlab/javascript-extension",
    # These act on the local machine, or on nothing.
    "@jupyterlab/extensionmanager-extension",
    "@jupyterlab/pluginmanager-extension",
    "@jupyterlab/debugger-extension",
    "@jupyterlab/lsp-extension:settings",
    "@jupyterlab/apputils-extension:announcements",
)
PageConfigHook = Callable[[JupyterHandler, Json], Json]


class ScriptPolicy(OutputTransform):
    """Has each page in Lab's origin run only its template's scripts, and the local files that those load."""

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        is_page = headers.get("Content-Type", "").startswith("text/html")
        if not is_page or headers.get(_POLICY_HEADER) == _SANDBOX_POLICY:
            return status_code, headers, chunk
        nonce = secrets.token_urlsafe(16)
        # A script must pass both. The first stops inline ones that Lab inserts for an output. The second
        # stops markup from loading Lab's own files, as a second Lab with settings of the output's choosing.
        for source in ("'self'", "'strict-dynamic'"):
            scripts = f"script-src 'nonce-{nonce}' {source} 'unsafe-eval'"
            headers.add(_POLICY_HEADER, f"{scripts}; worker-src 'self' blob:; base-uri 'none'")
        if finishing and chunk:
            chunk = chunk.replace(b"<script", f'<script nonce="{nonce}"'.encode())
            headers["Content-Length"], headers["Cache-Control"] = str(len(chunk)), "no-store"
            headers.pop("Etag", None)
        return status_code, headers, chunk


def page_config_hook(earlier_hook: PageConfigHook | None) -> PageConfigHook:
    """Return a hook that turns off the parts of Lab that do not belong to the session."""

    def hook(handler: JupyterHandler, config: Json) -> Json:
        config = earlier_hook(handler, config) if earlier_hook else config
        disabled = sorted({*config.get("disabledExtensions", ()), *_DISABLED_PLUGINS})
        offered = {"terminalsAvailable": True, "buildAvailable": False, "buildCheck": False}
        return config | offered | {"disabledExtensions": disabled}

    return hook


class SandboxedHandler(JupyterHandler):
    """A handler whose pages may run scripts, but in an origin of their own, with none of Lab's authority."""

    @property
    def content_security_policy(self) -> str:
        return _SANDBOX_POLICY


class FrameHandler(SandboxedHandler):
    """The empty page that the plug-in sends an output's HTML to."""

    @authenticated
    def get(self) -> None:
        self.finish(_FRAME.read_bytes())


class StatusHandler(JsonHandler):
    """The session's name and state, for the status bar."""

    auth_resource = "api"
    _track_activity = False

    @authenticated
    @authorized
    async def get(self) -> None:
        session = await self.remote.info()
        self.reply({"name": self.remote.label, "state": session.state, "server": self.remote.url})


class LocalOnlyHandler(JsonHandler):
    """The refusal of Lab's routes that would install or build on the local machine."""

    @authenticated
    def get(self) -> None:
        raise LabError(403, "not_supported", "This Lab works in a Cellblock session, and installs nothing.")

    post = delete = get


ROUTES = [
    ("/cellblock/frame", FrameHandler),
    ("/cellblock/status", StatusHandler),
    ("/lab/api/(?:build|extensions|plugins)", LocalOnlyHandler),
]
