"""Turns HTML from a sandbox into Markdown, at a bounded cost.

A first pass lays out the tables, and reduces the rest to few, shallow and well-nested elements, which
markdownify then converts. Both are pure Python, since the server is outside gVisor.
"""

import re
from contextlib import suppress
from html import escape
from html.parser import HTMLParser

from interpreter.sessions.results.tables import Cell, Table

_BULK = re.compile(r"<(script|style|svg)\b|<(!--)|(?<=;base64),[A-Za-z0-9+/=]{64,}", re.IGNORECASE)
_DATA_URI = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80});base64,[A-Za-z0-9+/=]{64,}")
_END_OF_URI = re.compile(r"""(?=["'\s)<>])""")
_ROW = re.compile(r"<tr\b", re.IGNORECASE)
_SPAN = re.compile(r"\s*(\d{1,6})")
_SKIPPED_ROWS = "data-skipped-rows"
_MAX_DEPTH = 24
_MAX_ELEMENTS = 500
_MAX_URL_CHARS = 500
_MAX_BULKY_PARTS = 1000
_COST_OF_MARK, _COST_OF_ELEMENT = 6, 60

_HEADINGS = {f"h{level}" for level in range(1, 7)}
_BLOCKS = {"p", "div", "li", "ul", "ol", "dl", "dt", "dd", "pre", "blockquote", "br", "hr", *_HEADINGS}
_LIKE_DIV = {"section", "article", "header", "footer", "main", "nav", "details", "summary", "figcaption"}
_INLINE = {"a", "b", "strong", "i", "em", "code", "del", "sub", "sup", "img"}
_VOID = {"br", "hr", "img"}
_NOT_SHOWN = {"script", "style", "title", "template", "noscript", "audio", "video", "iframe", "canvas"}


def without_base64(text: str) -> str:
    return _DATA_URI.sub(r"[\1 data]", text)


def cost_of(markup: str) -> int:
    """Estimate the work of reading markup, as the characters of plain text that would be as much."""
    return len(markup) + _COST_OF_MARK * sum(map(markup.count, "<&\n"))


def visible_markup(markup: str, budget: int) -> str:
    """Remove scripts, styles, drawings, comments and embedded files, from the start that may be read."""
    kept: list[str] = []
    position = 0
    while len(kept) < _MAX_BULKY_PARTS and (bulk := _BULK.search(markup, position, position + budget)):
        kept.append(markup[position : bulk.start()])
        budget -= len(kept[-1])
        if bulk[1] or bulk[2]:
            ending = re.compile(f"</{bulk[1]}[^>]{{0,20}}>" if bulk[1] else "-->", re.IGNORECASE)
        else:
            ending = _END_OF_URI
        end = ending.search(markup, bulk.end())
        position = end.end() if end else len(markup)
    return "".join([*kept, markup[position:]])


def cut_markup(markup: str, allowance: int) -> str:
    """Shorten markup to a cost of about `allowance`. A long table loses rows from its middle."""
    if len(markup) <= allowance and cost_of(markup) <= allowance:
        return markup
    ends = markup[:allowance], markup[-allowance:]
    budget = min(allowance * len(end) // cost_of(end) for end in ends)
    first = _ROW.search(markup, budget // 2, budget * 2 // 3)
    last = _ROW.search(markup, len(markup) - budget // 3)
    if first and last and first.start() < last.start():
        rows = markup.count(first[0], first.start(), last.start())
        gap = f"<tr {_SKIPPED_ROWS}={rows}><td>[{rows:,} rows left out]</td></tr>"
        return markup[: first.start()] + gap + markup[last.start() :]
    end = start if (start := markup.rfind("<", 0, budget)) > markup.rfind(">", 0, budget) else budget
    return f"{markup[:end]}</table><p>[{len(markup) - end:,} more characters of HTML left out]</p>"


def to_markdown(markup: str) -> tuple[str, int]:
    """Convert markup that has been through `visible_markup` and `cut_markup`.

    Return the text, and the cost of making it, in the unit of `cost_of`.
    """
    # Imported late: it brings Beautiful Soup, which would slow the server's start.
    from markdownify import MarkdownConverter

    reducer = _Reducer()
    # Older Pythons reject some declarations in this way. Their `close` can take quadratic time, so a last
    # tag flushes the text instead.
    with suppress(AssertionError, ValueError):
        reducer.feed(f"{markup}<wbr>")
    reducer.end_table()
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        sub_symbol="<sub>",
        sup_symbol="<sup>",
    )
    texts = [converter.convert("".join(part)) if isinstance(part, list) else part for part in reducer.parts]
    text = "\n\n".join(filter(None, map(str.strip, texts)))
    return text, cost_of(markup) + _COST_OF_ELEMENT * (reducer.elements + 2) + text.count("|")


def _span(value: str | None) -> int:
    return max(1, int(digits[1])) if (digits := _SPAN.match(value or "")) else 1


class _Reducer(HTMLParser):
    """Splits a page into tables and the simplified markup between them."""

    def __init__(self) -> None:
        super().__init__()
        self._markup: list[str] = []
        self.parts: list[list[str] | str] = [self._markup]
        """Pieces of markup, and tables as Markdown."""
        self._open: list[str] = []
        self.elements = 0
        self._hidden_by: str | None = None
        self._table: Table | None = None
        self._inner_tables = 0
        self._is_in_head = False
        self._cell: Cell | None = None
        self._link = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._hidden_by:
            return
        if tag in _NOT_SHOWN:
            self._hidden_by = tag
        elif self._table:
            self._start_in_table(self._table, tag, dict(attrs))
        elif tag == "table" and self.elements < _MAX_ELEMENTS:
            self._table = Table()
            self.elements += 5
        elif tag in _BLOCKS or tag in _INLINE or tag in _LIKE_DIV:
            self._start_element("div" if tag in _LIKE_DIV else tag, dict(attrs))
        elif tag in ("tr", "td", "th"):
            self._markup.append("\n" if tag == "tr" else " ")

    def handle_endtag(self, tag: str) -> None:
        if self._hidden_by:
            self._hidden_by = None if tag == self._hidden_by else self._hidden_by
        elif self._table:
            self._end_in_table(tag)
        else:
            self._close("div" if tag in _LIKE_DIV else tag)

    def handle_data(self, data: str) -> None:
        if self._hidden_by:
            return
        if self._cell:
            self._cell.lines[-1].append(data)
        elif not self._table:
            self._markup.append(escape(data, quote=False))

    def _start_element(self, tag: str, attributes: dict[str, str | None]) -> None:
        if tag in ("p", "li", "dt", "dd") and self._open[-1:] == [tag]:
            self._close(tag)
        if self.elements >= _MAX_ELEMENTS or len(self._open) >= _MAX_DEPTH:
            self._markup.append("\n" * (tag in _BLOCKS))
            return
        self.elements += 1
        kept = (
            f' {name}="{escape(value[:_MAX_URL_CHARS])}"'
            for name in ("href", "src", "alt")
            if (value := attributes.get(name))
        )
        start = f" start={_span(attributes.get('start'))}" * (tag == "ol")
        self._markup.append(f"<{tag}{''.join(kept)}{start}>")
        self._open += [tag] * (tag not in _VOID)

    def _close(self, tag: str) -> None:
        if tag in self._open:
            while (innermost := self._open.pop()) != tag:
                self._markup.append(f"</{innermost}>")
            self._markup.append(f"</{tag}>")

    def _start_in_table(self, table: Table, tag: str, attributes: dict[str, str | None]) -> None:
        self._inner_tables += tag == "table"
        if self._inner_tables or tag not in ("thead", "tbody", "tr", "td", "th", "caption"):
            if self._cell:
                self._start_in_cell(self._cell, tag, attributes)
        elif tag == "caption":
            self._cell = table.caption
        elif tag in ("thead", "tbody"):
            self._is_in_head, self._cell = tag == "thead", None
        else:
            if tag == "tr" or not table.rows:
                table.head_rows += self._is_in_head and table.head_rows == len(table.rows)
                table.skipped_rows += _span(attributes[_SKIPPED_ROWS]) if _SKIPPED_ROWS in attributes else 0
                table.rows.append([])
            self._cell = None
            if tag != "tr":
                rows, columns = _span(attributes.get("rowspan")), _span(attributes.get("colspan"))
                self._cell = Cell(tag == "th", rows, columns)
                table.rows[-1].append(self._cell)

    def _start_in_cell(self, cell: Cell, tag: str, attributes: dict[str, str | None]) -> None:
        if tag in _BLOCKS or tag == "tr":
            cell.lines.append([])
        elif tag in ("td", "th", "img"):
            cell.lines[-1].append(
                f" [Image {attributes.get('alt') or ''}".rstrip() + "] " if tag == "img" else " "
            )
        elif tag in ("sub", "sup"):
            cell.lines[-1].append("_" if tag == "sub" else "^")
        elif tag == "a" and (target := attributes.get("href")):
            self._link = target[:_MAX_URL_CHARS]
            cell.lines[-1].append("[")

    def _end_in_table(self, tag: str) -> None:
        if tag == "a" and self._link:
            self.handle_data(f"]({self._link})")
            self._link = ""
        elif self._inner_tables:
            self._inner_tables -= tag == "table"
        elif tag == "table":
            self.end_table()
        elif tag in ("td", "th", "caption", "thead"):
            self._cell, self._is_in_head = None, self._is_in_head and tag != "thead"
        elif tag in _BLOCKS and self._cell:
            self._cell.lines.append([])

    def end_table(self) -> None:
        if self._table:
            self._markup, self._open = [], []
            self.parts += [self._table.markdown(), self._markup]
        self._table, self._cell, self._is_in_head, self._link = None, None, False, ""
