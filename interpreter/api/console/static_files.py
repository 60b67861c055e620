"""The console's static files. They hold no data, and so need no token."""

from functools import cache
from pathlib import Path

from interpreter.api.base_handlers import BaseHandler, no_such_route
from interpreter.api.console import libraries

STATIC_PATH_REGEX = r"(?:/|/console/(?P<name>[\w./-]+))?"
_STATIC = Path(__file__).parent / "static"
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_DENY_BY_DEFAULT = "default-src 'none'; base-uri 'none'; form-action 'none'"
_CONTENT_SECURITY_POLICIES = {
    "index.html": (
        f"{_DENY_BY_DEFAULT}; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "frame-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    # No output's script can run in the frame. Libraries load as blobs, and Plotly needs eval for WebGL plots.
    "frame/index.html": (
        f"{_DENY_BY_DEFAULT}; script-src 'self' blob: 'unsafe-eval'; style-src 'unsafe-inline'; "
        "img-src data: blob:; media-src data:; font-src data:; sandbox allow-scripts"
    ),
    # xterm.js writes its own styles, which the console's page does not allow.
    "terminal/index.html": (
        f"{_DENY_BY_DEFAULT}; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'self'; sandbox allow-scripts"
    ),
}


@cache
def _files() -> dict[str, Path]:
    """Return the only files that may be served, by their name in the URL."""
    bundled = {
        str(path.relative_to(_STATIC)): path for path in _STATIC.rglob("*") if path.suffix in _CONTENT_TYPES
    }
    return bundled | libraries.files()


class ConsoleFileHandler(BaseHandler):
    """The handler of the console's static files, which gives each page its Content-Security-Policy."""

    route_name = "/console"

    async def get(self, name: str | None) -> None:
        if name is None and self.request.path == self.services.settings.base_path:
            # The page's links are relative, so its URL must end with a slash.
            self.redirect(f"{self.request.path}/")
            return
        # For pages that embed the transcript, and for the frames, which have no origin.
        self.set_header("Access-Control-Allow-Origin", "*")
        if name == libraries.VEGA:
            script = await libraries.vega()
            self._set_headers(libraries.VEGA)
            self.write(script)
            return
        path = _files().get(name or "index.html") or libraries.optional_file(name or "")
        if name == "index.html" or path is None:
            raise no_such_route()
        self._set_headers(name or "index.html")
        stat = path.stat()
        self.set_header("Etag", f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"')
        if self.check_etag_header():
            self.set_status(304)
        else:
            self.write(path.read_bytes())

    head = get

    def _set_headers(self, name: str) -> None:
        self.set_header("Content-Type", f"{_CONTENT_TYPES[Path(name).suffix]}; charset=utf-8")
        self.set_header("Cache-Control", "no-cache")
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("X-DNS-Prefetch-Control", "off")
        if name in _CONTENT_SECURITY_POLICIES:
            self.set_header("Content-Security-Policy", _CONTENT_SECURITY_POLICIES[name])
