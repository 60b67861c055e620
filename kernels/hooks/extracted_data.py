"""Adds the data of figures and DataFrames to their displays, in the cells that ask for it. E2B's do."""

import datetime
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.formatters import BaseFormatter

MAX_VALUES = 100_000
"""The cells of a DataFrame, or the points, bars and so on of a figure."""
MAX_JSON_CHARS = 4_000_000


class _Extractor(BaseFormatter):
    """A formatter that gives nothing for what is too large, or cannot be read. It never fails a cell."""

    def extract(self, shown: Any) -> dict[str, Any] | None:
        raise NotImplementedError

    def __call__(self, shown: object) -> dict[str, Any] | None:
        try:
            data = self.extract(shown)
            return data if data and _fits(data) else None
        except Exception:
            return None


def _fits(data: dict[str, Any]) -> bool:
    return len(json.dumps(data, allow_nan=False)) <= MAX_JSON_CHARS


def _is_instance(shown: object, module: str, name: str) -> bool:
    """Check an object's class without importing its library."""
    return module in sys.modules and isinstance(shown, getattr(sys.modules[module], name))


class _ChartExtractor(_Extractor):
    def extract(self, shown: Any) -> dict[str, Any] | None:
        if not _is_instance(shown, "matplotlib.figure", "Figure"):
            return None
        from . import charts

        return charts.describe(shown, MAX_VALUES)


class _ColumnsExtractor(_Extractor):
    def extract(self, shown: Any) -> dict[str, Any] | None:
        if not _is_instance(shown, "pandas", "DataFrame") or shown.size > MAX_VALUES:
            return None
        converter = _PlainValues()
        return {
            str(converter.convert(name)): converter.convert(column.tolist()) for name, column in shown.items()
        }


class _PlainValues:
    """Converts values to what JSON has. It gives up as soon as they cannot fit, however they are nested."""

    def __init__(self) -> None:
        self._chars_left = MAX_JSON_CHARS
        self._pandas, self._numpy = sys.modules["pandas"], sys.modules["numpy"]

    def _spend(self, chars: int) -> None:
        self._chars_left -= chars
        if self._chars_left < 0:
            raise OverflowError

    def convert(self, value: Any) -> Any:
        self._spend(len(", 0"))
        if value is None or value is self._pandas.NA or value is self._pandas.NaT:
            return None
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, int):
            return value
        if isinstance(value, self._numpy.number | self._numpy.bool_) and value.dtype.kind in "biuf":
            return self.convert(float(value) if value.dtype.kind == "f" else value.item())
        if isinstance(value, list | tuple | self._numpy.ndarray):
            return [self.convert(item) for item in value]
        if isinstance(value, dict):
            return {str(self.convert(key)): self.convert(item) for key, item in value.items()}
        text = value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
        self._spend(len(text))
        return text


_EXTRACTORS = {
    "application/vnd.cellblock.chart+json": _ChartExtractor,
    "application/vnd.cellblock.columns+json": _ColumnsExtractor,
}
_made: dict[str, _Extractor] = {}


@contextmanager
def added_if_asked(kernel: Any) -> Iterator[None]:
    """Add the formats for the duration of the block, if the kernel's current request asks for them."""
    if not kernel.get_parent("shell")["metadata"].get("cellblock_extract_data"):
        yield
        return
    display = kernel.shell.display_formatter
    if not _made:
        _made.update({kind: extractor(parent=display) for kind, extractor in _EXTRACTORS.items()})
    # New dicts, as another thread may be displaying something.
    try:
        display.formatters = {**display.formatters, **_made}
        yield
    finally:
        display.formatters = {kind: kept for kind, kept in display.formatters.items() if kind not in _made}
