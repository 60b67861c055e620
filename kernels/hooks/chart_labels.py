"""Reads what the places on a matplotlib axis stand for, and what a chart's series are called."""

import sys
from bisect import bisect_left
from typing import Any

from matplotlib import category, colors, dates, ticker
from matplotlib.lines import Line2D


class AxisReader:
    """Turns places on an axis back into the numbers, dates or categories that were plotted."""

    def __init__(self, axis: Any) -> None:
        low, high = sorted(axis.get_view_interval())
        slack, places = (high - low) * 1e-10, axis.get_majorticklocs()
        labels = zip(places, axis.get_major_formatter().format_ticks(places), strict=True)
        self.ticks = {
            float(place): str(text) for place, text in labels if low - slack <= place <= high + slack
        }
        """The label at each tick that is in view."""
        has_named_ticks = isinstance(
            axis.get_major_locator(), ticker.FixedLocator | category.StrCategoryLocator
        )
        self._named_places = sorted(place for place, text in self.ticks.items() if text and has_named_ticks)
        # matplotlib has no public way to read an axis's categories.
        self._categories = {place: name for name, place in getattr(axis.units, "_mapping", {}).items()}
        converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        # pandas plots evenly spaced times as the numbers of their periods.
        self._period = getattr(axis, "freq", None) if type(converter).__name__ == "PeriodConverter" else None
        self._has_dates = self._period is not None or "Date" in type(converter).__name__
        self._zone = axis.units
        self.scale = (
            "datetime" if self._has_dates else "categorical" if self._categories else axis.get_scale()
        )

    def value_at(self, place: float) -> float | str:
        """Return a number, a category, or a time in ISO 8601."""
        if self._period is not None:
            period = sys.modules["pandas"].Period(ordinal=round(place), freq=self._period)
            return str(period.start_time.isoformat())
        if self._has_dates:
            time = dates.num2date(place, self._zone)
            return str((time if self._zone else time.replace(tzinfo=None)).isoformat())
        return str(self._categories[place]) if place in self._categories else float(place)

    def name_at(self, place: float) -> str:
        """Name a bar or a box after its tick, if the ticks were chosen for them, or else after its place."""
        index = bisect_left(self._named_places, place)
        if neighbours := self._named_places[max(0, index - 1) : index + 1]:
            nearest = min(neighbours, key=lambda tick: abs(tick - place))
            if abs(nearest - place) <= 0.5:
                return self.ticks[nearest]
        value = self.value_at(round(place, 10))
        return value if isinstance(value, str) else f"{value:.10g}"


def _colour(artist: Any) -> str | None:
    """Return the colour of a line, a bar or a set of dots, if it has just one."""
    if not (isinstance(artist, Line2D) or hasattr(artist, "get_facecolor")):
        return None
    found = colors.to_rgba_array(artist.get_color() if isinstance(artist, Line2D) else artist.get_facecolor())
    return str(colors.to_hex(found[0])) if len(found) and (found == found[0]).all() else None


class SeriesNames:
    """Names the series of one pair of axes."""

    def __init__(self, axes: Any) -> None:
        legend = axes.get_legend()
        entries = zip(legend.legend_handles, legend.get_texts(), strict=False) if legend else ()
        self._by_colour: dict[str | None, str | None] = {}
        for handle, text in entries:
            colour = _colour(handle)
            self._by_colour[colour] = None if colour is None or colour in self._by_colour else text.get_text()

    def of(self, artist: Any, label: str | None = None) -> str | None:
        """Return the label of a series, or else what the legend calls its colour, as seaborn needs."""
        label = str(label or artist.get_label() or "")
        return label if label and not label.startswith("_") else self._by_colour.get(_colour(artist))
