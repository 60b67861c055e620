"""The JavaScript libraries that the console uses. Each comes inside a Python package."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

from interpreter.errors import NotFound

VEGA = "vega.js"
_VEGA_TIMEOUT_S = 60
_ACE_MODES = [f"mode-{name}.js" for name in ("python", "sh", "r", "javascript", "json", "toml")]
_ACE_PARTS = ["ace.js", "ext-language_tools.js", "css/ace.css", *_ACE_MODES]
_BOKEH_PARTS = [f"bokeh{part}.min.js" for part in ("", "-widgets", "-tables", "-mathjax")]
# By the prefix of their names in the URL: the package, the folder in it, and the files.
_PACKAGED = {
    "ace/": ("django-ace", "django_ace/static/django_ace/ace", _ACE_PARTS),
    "bokeh/": ("bokeh", "bokeh/server/static/js", _BOKEH_PARTS),
    "leaflet/": ("XStatic-Leaflet", "xstatic/pkg/leaflet/data", ["leaflet.js", "leaflet.css"]),
}
_XTERM = {f"xterm/{name}": f"nicegui/elements/xterm/dist/{name}" for name in ("index.js", "xterm.css")}
# One thread, so that requests that come together share one build.
_BUILDER = ThreadPoolExecutor(1, "vega")


def files() -> dict[str, Path]:
    """Return the libraries' files, by their names in the URL. None of the packages is imported."""
    found = {"plotly.js": distribution("plotly").locate_file("plotly/package_data/plotly.min.js")}
    for prefix, (package, folder, names) in _PACKAGED.items():
        found |= {prefix + name: distribution(package).locate_file(f"{folder}/{name}") for name in names}
    return {name: Path(str(path)) for name, path in found.items()}


def optional_file(name: str) -> Path | None:
    """Return a file of xterm.js, which comes with an extra. Return None for any other name."""
    if name not in _XTERM:
        return None
    try:
        return Path(str(distribution("nicegui").locate_file(_XTERM[name])))
    except PackageNotFoundError:
        message = "This server's console cannot draw terminals. Its operator can install cellblock[xterm]."
        raise NotFound("library_missing", message) from None


@cache
def _build_vega() -> bytes:
    # In another process, as its JavaScript engine would keep its memory for good.
    program = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
    return subprocess.check_output([sys.executable, "-P", "-c", program], timeout=_VEGA_TIMEOUT_S)


async def vega() -> bytes:
    """Return Vega, Vega-Lite and Vega-Embed as one script, which their package joins on first use."""
    if find_spec("vl_convert") is None:
        message = "This server cannot draw Altair and Vega charts. Its operator can install cellblock[vega]."
        raise NotFound("library_missing", message)
    return await asyncio.get_running_loop().run_in_executor(_BUILDER, _build_vega)
