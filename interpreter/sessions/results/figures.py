"""Recognises figures that only a browser can draw, and says what a model can do instead."""

import re

from interpreter.sessions.messages import Json

PLOTLY = "application/vnd.plotly.v1+json"
_VEGA = "application/vnd.vega"
_BOKEH, _BOKEH_LOADER = "application/vnd.bokehjs_exec.v0+json", "application/vnd.bokehjs_load.v0+json"
_ACTIVE_ELEMENT = re.compile(r"<(?:script|iframe|canvas|svg|video|audio)\b", re.IGNORECASE)
_SCANNED_CHARS = 100_000
# By what its HTML holds: the kind of figure, and the call that writes it to a file.
_LIBRARIES = {
    "plotly-graph-div": ("Plotly figure", "fig.write_html('figure.html')"),
    "vegaEmbed": ("Vega chart", "chart.save('chart.html')"),
    "Bokeh.embed": ("Bokeh figure", "bokeh.io.save(figure, 'figure.html')"),
    "leaflet": ("Map", "m.save('map.html')"),
}


def _library(data: Json) -> tuple[str, str] | None:
    if PLOTLY in data:
        return _LIBRARIES["plotly-graph-div"]
    if any(kind.startswith(_VEGA) for kind in data):
        return _LIBRARIES["vegaEmbed"]
    if _BOKEH in data:
        return _LIBRARIES["Bokeh.embed"]
    markup = data.get("text/html", "")
    if not runs_in_browser(markup):
        return None
    return next((library for mark, library in _LIBRARIES.items() if mark in markup), None)


def runs_in_browser(markup: str) -> bool:
    return bool(_ACTIVE_ELEMENT.search(markup, 0, _SCANNED_CHARS))


def has_page(data: Json) -> bool:
    """Whether an output is a figure that holds all that a web page of it needs."""
    return PLOTLY in data or (_BOKEH not in data and "text/html" in data and _library(data) is not None)


def is_loader(data: Json) -> bool:
    """Whether an output only prepares the page for a figure."""
    return _BOKEH_LOADER in data or "data-root-id" in data.get("text/html", "")[:300]


def describe(data: Json) -> str | None:
    """Say which figure an output is. Return None if it is not one that needs a browser."""
    if PLOTLY in data:
        return _describe_plotly(data[PLOTLY])
    return library[0] if (library := _library(data)) else None


def advice(data: Json) -> str:
    how = f"with {library[1]}" if (library := _library(data)) else "as an .html file"
    return f"To see it yourself, draw it with matplotlib. To give the user a download, save it {how}"


def _describe_plotly(figure: object) -> str:
    def field(value: object, name: str) -> object:
        return value.get(name) if isinstance(value, dict) else None

    traces = found if isinstance(found := field(figure, "data"), list) else []
    kinds = sorted({str(field(trace, "type") or "scatter")[:30] for trace in traces[:100]})[:5]
    title = field(field(field(figure, "layout"), "title"), "text")
    titled = f" {title[:200]!r}" if isinstance(title, str) else ""
    return f"Plotly figure{titled} with {len(traces)} trace{'s' * (len(traces) != 1)}: {', '.join(kinds)}"
