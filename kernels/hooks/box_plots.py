"""Finds box plots among matplotlib's lines. It keeps no record of them, so they are known by their shape."""

import math
from itertools import pairwise
from typing import Any, NamedTuple


class _Line(NamedTuple):
    """A line's points, as places along the row of boxes and as values."""

    places: list[float]
    values: list[float]
    is_dots: bool

    @property
    def is_segment(self) -> bool:
        return len(self.places) == 2 and not self.is_dots

    def is_centred_on(self, place: float) -> bool:
        return math.isclose(sum(self.places) / len(self.places), place, abs_tol=1e-9)


def _are_whiskers(low: _Line, high: _Line) -> bool:
    """Return whether two lines run outwards from the ends of one box."""
    if not (low.is_segment and high.is_segment and len({*low.places, *high.places}) == 1):
        return False
    return low.values[1] <= low.values[0] <= high.values[0] <= high.values[1]


def find(artists: list[Any], *, is_horizontal: bool) -> list[tuple[float, dict[str, Any]]]:
    """Return each box's place and figures.

    matplotlib draws a box's whiskers, then its caps if it has any, its median, its mean and its outliers.
    """
    lines = []
    for artist in artists:
        xs, ys = artist.get_xydata().T.tolist()
        places, values = (ys, xs) if is_horizontal else (xs, ys)
        lines.append(_Line(places, values, artist.get_linestyle() == "None"))
    starts = [index for index, pair in enumerate(pairwise(lines)) if _are_whiskers(*pair)]
    boxes = (
        _read_box(*lines[start:end]) for start, end in pairwise([*starts, len(lines)]) if end - start > 2
    )
    return [box for box in boxes if box]


def _read_box(low: _Line, high: _Line, *rest: _Line) -> tuple[float, dict[str, Any]] | None:
    place, (first_quartile, least), (third_quartile, most) = low.places[0], low.values, high.values
    own = [line for line in rest if line.is_centred_on(place)]
    crossbars = [line.values[0] for line in own if line.is_segment and line.values[0] == line.values[1]]
    if len(crossbars) > 2 and crossbars[:2] == [least, most]:
        del crossbars[:2]
    if not crossbars or not first_quartile <= crossbars[0] <= third_quartile:
        return None
    dots = [line.values for line in own if line.is_dots]
    return place, {
        "min": least,
        "first_quartile": first_quartile,
        "median": crossbars[0],
        "third_quartile": third_quartile,
        "max": most,
        "outliers": [value for value in (dots[-1] if dots else ()) if not least <= value <= most],
    }
