"""What Lab's page may run and offer. Outputs and files come from the sandbox, and so are untrusted.

Lab trusts every output of a cell that its user ran. So the page's policy allows no script but Lab's own
files, and the plug-in in `labextensions/` shows HTML that has scripts in a frame with an origin of its own.
"""

import base64
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from tornado.web import authenticated

from interpreter.client.lab.base_handlers import JsonHandler
from interpreter.client.lab.remote import Json, LabError

LABEXTENSIONS = Path(__file__).with_name("labextensions")
_FRAME = Path(__file__).with_name("frame.html")
_INLINE_SCRIPT = re.compile(r"<script>(.*?)</script>", re.DOTALL)
_SAME_ORIGIN_FRAMES = "frame-ancestors 'self'"
_DISABLED_PLUGINS = (
    # It would run an output through eval, which the policy has to allow for Lab's own use.
    "@jupyterlab/javascript-extension",
    # These act on the local machine, or on nothing.
    "@jupyterlab/extensionmanager-extension",
    "@jupyterlab/pluginmanager-extension",
    "@jupyterlab/terminal-extension",
    "@jupyterlab/debugger-extension",
)
PageConfigHook = Callable[[JupyterHandler, Json], Json]


def security_policy(templates: list[Path], base_policy: str | None) -> str:
    """Build the Content-Security-Policy of Lab's pages. It allows the inline scripts of these templates."""
    scripts = (found for path in templates for found in _INLINE_SCRIPT.findall(path.read_text("utf-8")))
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    sources = " ".join(["'self'", "'unsafe-eval'", *(f"'sha256-{digest}'" for digest in digests)])
    # A comma separates two policies, both of which apply.
    return f"script-src {sources}; base-uri 'none', {base_policy or _SAME_ORIGIN_FRAMES}"


def page_config_hook(earlier_hook: PageConfigHook | None) -> PageConfigHook:
    """Return a hook that turns off the parts of Lab that do not belong to the session."""

    def hook(handler: JupyterHandler, config: Json) -> Json:
        config = earlier_hook(handler, config) if earlier_hook else config
        disabled = sorted({*config.get("disabledExtensions", ()), *_DISABLED_PLUGINS})
        return config | {"disabledExtensions": disabled, "buildAvailable": False, "buildCheck": False}

    return hook


class SandboxedHandler(JupyterHandler):
    """A handler whose pages may run scripts, but in an origin of their own, with none of Lab's authority."""

    @property
    def content_security_policy(self) -> str:
        return f"sandbox allow-scripts; {_SAME_ORIGIN_FRAMES}"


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
