"""Writes CSV that a spreadsheet opens as it is meant: in UTF-8, and with no text taken for a formula."""

import csv
import io
from collections.abc import Iterable

# Spreadsheets take the full-width forms too.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def _cell(value: object) -> object:
    """Keep text from being read as a formula, or as a number that would lose its zeros or its digits."""
    if not isinstance(value, str) or not value:
        return value
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value[0] in "\t\r\n"
    return f"'{value}" if is_formula or value.strip().isdigit() else value


def to_csv(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Return a table as CSV. All text is quoted, so that no other separator can start a cell within it."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in (headings, *rows))
    # Without the mark, Excel reads it in the system's own encoding.
    return text.getvalue().encode("utf-8-sig")
