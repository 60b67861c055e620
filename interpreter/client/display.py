"""Rendering of a result as HTML for a notebook.

The notebook trusts this HTML, so no script from the sandbox may be in it.
"""

import re
from html import escape
from typing import Any

from interpreter.models import Execution

_ANSI_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
_RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_FRAME_HEAD = (
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; """
    """img-src data:"><style>body{font:13px sans-serif;margin:4px}table{border:0;border-collapse:collapse}"""
    """td,th{border:0;border-bottom:1px solid #ddd;padding:4px 8px}</style>"""
)
_ROW_PX, _FRAME_PX = 25, 400


def as_html(execution: Execution) -> str:
    """Render an execution's outputs and notes as HTML with no scripts."""
    parts = [*map(_output_html, execution.outputs), *(_text_html(f"[{note}]") for note in execution.notes)]
    if execution.background_outputs:
        parts += [_text_html("[From background work:]"), *map(_output_html, execution.background_outputs)]
    return "".join(parts)


def _text_html(text: str, style: str = "") -> str:
    return f'<pre style="{style}">{escape(_OVERWRITTEN.sub("", _ANSI_CODES.sub("", text)))}</pre>'


def _output_html(output: dict[str, Any]) -> str:
    if output["output_type"] == "stream":
        return _text_html(output["text"], "color:#b36b00" if output["name"] == "stderr" else "")
    if output["output_type"] == "error":
        return _text_html("\n".join(output["traceback"]), "color:#c0392b")
    data = output["data"]
    if kind := next((kind for kind in _RASTER_TYPES if _BASE64.fullmatch(data.get(kind, ""))), None):
        return f'<div><img src="data:{kind};base64,{data[kind]}"></div>'
    # Plotly's and the like need their scripts, and would show as an empty frame.
    if (markup := data.get("text/html") or data.get("image/svg+xml")) and "<script" not in markup:
        height = min(_FRAME_PX, (markup.count("<tr") + 2) * _ROW_PX) if "<tr" in markup else _FRAME_PX // 2
        style = f"width:100%;height:{height}px;border:0;resize:vertical;background:white"
        return f'<iframe sandbox="" style="{style}" srcdoc="{escape(_FRAME_HEAD + markup)}"></iframe>'
    return _text_html(data.get("text/plain") or f"[{', '.join(data)}]")
