"""Describes a matplotlib figure as data, in the shape of E2B's charts."""

import math
import re
from collections.abc import Callable
from typing import Any

from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.patches import Wedge

from . import box_plots
from .chart_labels import AxisReader, SeriesNames

Json = dict[str, Any]
_UNIT = re.compile(r"\s\(([^()]+)\)\s*$|\[([^\[\]]+)\]\s*$")


def describe(figure: Any, max_values: int) -> Json | None:
    """Return a figure's chart, or None if it has no axes, or more values than `max_values`."""
    shown = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    if not shown or sum(map(_count_values, shown)) > max_values:
        return None
    charts, title = list(map(_describe_axes, shown)), figure.get_suptitle() or None
    if len(charts) == 1:
        return charts[0] | {"title": charts[0]["title"] or title}
    return {"type": "superchart", "title": title, "elements": charts}


def _count_values(axes: Any) -> int:
    points = sum(len(line.get_xydata()) for line in axes.lines)
    return points + len(axes.patches) + sum(len(dots.get_offsets()) for dots in _scatters(axes))


def _scatters(axes: Any) -> list[Any]:
    return [found for found in axes.collections if isinstance(found, PathCollection) and found.get_visible()]


def _describe_axes(axes: Any) -> Json:
    title = next(filter(None, (axes.get_title(place) for place in ("center", "left", "right"))), None)
    readers: list[Callable[[Any], Json | None]] = [_pie, _bars, _boxes, _points]
    for read in readers if axes.name == "rectilinear" else ():
        if chart := read(axes):
            return {"title": title, **chart}
    return {"title": title, "type": "unknown", "elements": []}


def _axis_labels(x_axis: Any, y_axis: Any) -> Json:
    """Return the labels of two axes, and the units at their ends, as in "Time (s)"."""
    fields: Json = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        label = fields[f"{name}_label"] = axis.get_label_text() or None
        unit = _UNIT.search(label or "")
        fields[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return fields


def _place_and_value_axes(axes: Any, *, is_horizontal: bool) -> tuple[Any, Any]:
    """Return the axis along which bars or boxes stand, and the other. To E2B, the first is always x."""
    return (axes.yaxis, axes.xaxis) if is_horizontal else (axes.xaxis, axes.yaxis)


def _pie(axes: Any) -> Json | None:
    slices = [
        {
            "label": str(wedge.get_label()),
            # matplotlib's shares have single precision.
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4),
            "radius": float(wedge.r),
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": slices} if slices else None


def _bars(axes: Any) -> Json | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer) and len(group)]
    if not groups:
        return None
    is_horizontal = groups[0].orientation == "horizontal"
    place_axis, value_axis = _place_and_value_axes(axes, is_horizontal=is_horizontal)
    places, names, bars = AxisReader(place_axis), SeriesNames(axes), []
    for number, group in enumerate(groups):
        name = names.of(group[0], group.get_label()) or f"Group {number}"
        for bar in group:
            x, y, width, height = map(float, (*bar.get_xy(), bar.get_width(), bar.get_height()))
            place, value = (y + height / 2, width) if is_horizontal else (x + width / 2, height)
            if math.isfinite(place + value):
                bars.append({"label": places.name_at(place), "group": name, "value": value})
    return {"type": "bar", **_axis_labels(place_axis, value_axis), "elements": bars}


def _boxes(axes: Any) -> Json | None:
    for is_horizontal in (False, True):
        if boxes := box_plots.find(_data_lines(axes), is_horizontal=is_horizontal):
            place_axis, value_axis = _place_and_value_axes(axes, is_horizontal=is_horizontal)
            places = AxisReader(place_axis)
            elements = [{"label": places.name_at(place), **figures} for place, figures in boxes]
            return {"type": "box_and_whisker", **_axis_labels(place_axis, value_axis), "elements": elements}
    return None


def _data_lines(axes: Any) -> list[Any]:
    """Return the lines that show data: not a legend's samples, error bars' caps or rules across the axes."""
    caps = {id(cap) for bars in _error_bars(axes) for cap in bars.lines[1]}
    return [
        line
        for line in axes.lines
        if line.get_visible()
        and len(line.get_xydata())
        and id(line) not in caps
        and line.get_transform() == axes.transData
    ]


def _error_bars(axes: Any) -> list[Any]:
    return [found for found in axes.containers if isinstance(found, ErrorbarContainer)]


def _points(axes: Any) -> Json | None:
    """Describe lines and dots. Axes with both, such as dots and their fit, are a scatter chart."""
    lines, scatters = _data_lines(axes), [dots for dots in _scatters(axes) if len(dots.get_offsets())]
    if not (lines or scatters):
        return None
    is_line = not scatters and all(line.get_linestyle() != "None" for line in lines)
    x, y, names = AxisReader(axes.xaxis), AxisReader(axes.yaxis), SeriesNames(axes)
    labels = {id(bars.lines[0]): bars.get_label() for bars in _error_bars(axes)}
    series = [(dots, dots.get_offsets()) for dots in scatters] + [(line, line.get_xydata()) for line in lines]
    elements = [
        {
            "label": names.of(artist, labels.get(id(artist)))
            or f"{'Line' if is_line else 'Dataset'} {number}",
            "points": [[x.value_at(a), y.value_at(b)] for a, b in points.tolist() if _are_finite(a, b)],
        }
        for number, (artist, points) in enumerate(series)
    ]
    chart = {"type": "line" if is_line else "scatter", **_axis_labels(axes.xaxis, axes.yaxis)}
    for name, axis in (("x", x), ("y", y)):
        chart[f"{name}_scale"] = axis.scale
        chart[f"{name}_ticks"] = [axis.value_at(place) for place in axis.ticks]
        chart[f"{name}_tick_labels"] = list(axis.ticks.values())
    return chart | {"elements": elements}


def _are_finite(*values: float | None) -> bool:
    """Return whether a point is drawn. A masked value comes as None."""
    return all(value is not None and math.isfinite(value) for value in values)
