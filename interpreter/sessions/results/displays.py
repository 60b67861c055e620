"""Picks the form of a rich output that a model reads best, and puts what it cannot see in words."""

import re

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.sessions.messages import Json
from interpreter.sessions.results import figures, html_text
from interpreter.sessions.results.clipping import clip, join_lines, shorten

_WIDGET = "application/vnd.jupyter.widget-view+json"
_PLACEHOLDER = re.compile(r"<[\w.<>]{1,300}( object| at 0x\w+| object at 0x\w+)>")
_TABLE = re.compile(
    r'\s*(?:<div[^<>]{0,200}>\s*){0,3}<table\b|.{0,300}?<table[^<>]{0,200}"dataframe', re.DOTALL
)
_PROGRESS_BAR = re.compile(r"%\||it/s\]")
_LEAST_ALLOWANCE = 1000
_MEDIA = re.compile(r"\s*<(audio|video)\b|\s*<iframe\b[^<>]{0,300}?\ssrc=\"([^\"]{1,300})\"")


def image_type(data: Json) -> str | None:
    """Return the MIME type of an output's picture, if it has one that says more than its text."""
    # SymPy and the like add a picture of their formula.
    return None if "text/latex" in data else next((kind for kind in data if kind.startswith("image/")), None)


class Describer:
    """Describes one job's rich outputs in order. They share an allowance of markup, which bounds the work."""

    def __init__(self) -> None:
        # The cell's value has its own, so that no number of displays before it can use that up.
        self._allowances = dict.fromkeys(("display_data", "execute_result"), limits.TEXT_HTML_CHARS)
        self._advised: set[str] = set()

    def describe(self, output: Json) -> str:
        data = output["data"]
        plain: str = data.get("text/plain", "")
        if plain and len(data) == 1:
            return plain
        if _PLACEHOLDER.fullmatch(plain):
            plain = ""
        figure = figures.describe(data)
        if image := image_type(data):
            caption = figure or shorten(plain, 200)
            return f"[Image ({image[:60]}){f': {caption}' if caption else ''}]"
        if figure:
            # A report may have text around its figure. A framed map has only a notice about trust.
            around = "" if "<iframe" in data.get("text/html", "")[:1000] else self._html(output, "")
            return join_lines(around, self._needs_browser(figure, figures.advice(data)))
        if _WIDGET in data:
            if _PROGRESS_BAR.search(plain[:500]):
                return "[Progress bar, shown only in a notebook]"
            what = f"[Interactive widget, shown only in a notebook{f': {shorten(plain, 200)}' * bool(plain)}]"
            return what + self._once(" [To see what it would show, print or plot that directly]")
        if figures.is_loader(data):
            return ""
        return self._words(output, plain) or self._last_resort(data)

    def _words(self, output: Json, plain: str) -> str:
        data = output["data"]
        markdown: str = data.get("text/markdown", "")
        latex: str = data.get("text/latex", "")
        # R gives every value in all forms, of which the plain one is what its users know.
        if markdown and not (plain and latex):
            return markdown
        if text := self._html(output, plain):
            return text
        if latex and (not plain or ("text/html" not in data and not _is_expression(plain, latex))):
            return latex
        if "application/json" in data and not plain:
            return to_json(data["application/json"]).decode()
        return plain

    def _html(self, output: Json, plain: str) -> str:
        """Convert an output's HTML, if that is a table or there is no plain text. Else return nothing."""
        data, kind = output["data"], output["output_type"]
        markup, allowance = data.get("text/html"), self._allowances[kind]
        if not markup or allowance < _LEAST_ALLOWANCE:
            return ""
        if plain and ("<td" not in markup or ("text/latex" in data and "dataframe" not in markup)):
            return ""
        visible = html_text.visible_markup(markup, allowance)
        self._allowances[kind] -= min(len(markup), allowance) // 10
        # The plain form of a table too large to convert has all its rows.
        if plain and not (_TABLE.match(visible) and html_text.cost_of(visible[:allowance]) <= allowance):
            return ""
        text, cost = html_text.to_markdown(html_text.cut_markup(visible, allowance))
        self._allowances[kind] -= cost
        # Without an empty line, what comes next would be read as one more row.
        return f"{text}\n" if text.endswith("|") else text

    def _last_resort(self, data: Json) -> str:
        if "text/html" in data:
            if media := _MEDIA.match(data["text/html"][:1000]):
                what = media[1].title() if media[1] else f"The page {media[2]}"
                return f"[{what}, shown only in a notebook]"
            if figures.runs_in_browser(data["text/html"]):
                return self._needs_browser("Interactive HTML", figures.advice(data))
            return f"[HTML of {len(data['text/html']):,} characters, not shown as text]"
        kinds = [kind[:60] for kind in data if kind != "text/plain"]
        return f"[Output of type {', '.join(kinds[:5])}]" if kinds else clip(data.get("text/plain", ""), 500)

    def _needs_browser(self, what: str, advice: str) -> str:
        return f"[{what}. It needs a browser, so there is no picture of it{self._once(f'. {advice}')}]"

    def _once(self, advice: str) -> str:
        is_new = advice not in self._advised
        self._advised.add(advice)
        return advice * is_new


def _is_expression(plain: str, latex: str) -> bool:
    """Whether this is SymPy's output as code, which can be pasted into the next cell, and no drawing."""
    return latex.startswith(r"$\displaystyle") and ("\n" not in plain or plain.startswith("Matrix("))
