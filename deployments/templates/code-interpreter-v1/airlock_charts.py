"""Reads the data back out of a matplotlib figure that has been drawn, as the `chart` of E2B's results."""

import math
import re
from typing import Any

# Axes with more points, bars and wedges than this are of the type "unknown".
MAX_POINTS = 100_000

Chart = dict[str, Any]
Point = tuple[float, float]


def chart_of(figure: Any) -> Chart | None:
    charts = [read_axes(axes) for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def read_axes(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    # Rules such as axhline have coordinates of their own.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    dots = [dots for dots in axes.collections if is_a(dots, "PathCollection")]
    size = len(axes.patches) + sum(len(line.get_xydata()) for line in lines) + sum(len(d.get_offsets()) for d in dots)
    if size > MAX_POINTS or axes.name != "rectilinear":
        return chart
    wedges = [patch for patch in axes.patches if is_a(patch, "Wedge")]
    groups = [group for group in axes.containers if is_a(group, "BarContainer")]
    curves = [line for line in lines if line.get_linestyle() != "None"]
    if wedges:
        return chart | read_pie(wedges)
    if groups:
        return chart if curves or dots else chart | read_bars(axes, groups)
    if boxes := read_boxes(axes, lines):
        return chart | boxes
    if lines and not dots:
        return chart | read_points(axes, "line", "Line", [(line, line.get_xydata()) for line in lines])
    if dots and not lines:
        return chart | read_points(axes, "scatter", "Group", [(d, d.get_offsets()) for d in dots])
    return chart


def is_a(artist: Any, name: str) -> bool:
    """Goes by the class's name, so that this module loads without matplotlib."""
    return any(kind.__name__ == name for kind in type(artist).__mro__)


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def name_of(artist: Any, fallback: str) -> str:
    """Matplotlib's own labels start with an underscore."""
    label = str(artist.get_label() or "_")
    return fallback if label.startswith("_") else label


def describe_axes(x: Any, y: Any) -> Chart:
    """Takes a unit from the end of a label, as in "Time (s)" or "Time [s]"."""
    described: Chart = {}
    for name, axis in ("x", x), ("y", y):
        label = axis.get_label_text()
        unit = re.search(r"\(([^()]+)\)\s*$|\[([^\[\]]+)\]\s*$", label)
        described |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return described


def converter_of(axis: Any) -> str:
    return type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__


def scale_of(axis: Any) -> str:
    converter = converter_of(axis)
    if "Date" in converter or "Period" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values_on(axis: Any, positions: list[float]) -> list[Any]:
    """Gives what positions on an axis stand for: numbers, categories, or times in ISO 8601."""
    scale = scale_of(axis)
    if scale == "categorical":
        return list(axis.get_major_formatter().format_ticks(positions))
    if scale != "datetime":
        return positions
    if "Period" in converter_of(axis):  # Pandas counts the periods of a regular series.
        import pandas

        return [pandas.Period(ordinal=round(at), freq=axis.axes.freq).to_timestamp().isoformat() for at in positions]
    from matplotlib.dates import num2date

    return [time.isoformat() for time in num2date(positions)]


def read_points(axes: Any, kind: str, word: str, series: list[tuple[Any, Any]]) -> Chart:
    chart: Chart = {"type": kind, "elements": [], **describe_axes(axes.xaxis, axes.yaxis)}
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        scale, ticks = scale_of(axis), [float(tick) for tick in axis.get_majorticklocs()]
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = values_on(axis, ticks) if scale == "datetime" else ticks
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_majorticklabels()]
    for index, (artist, data) in enumerate(series):
        # A point that is masked or not finite is not drawn either.
        drawn = [(x, y) for x, y in data.tolist() if x is not None and y is not None and math.isfinite(x) and math.isfinite(y)]
        xs, ys = values_on(axes.xaxis, [x for x, _ in drawn]), values_on(axes.yaxis, [y for _, y in drawn])
        if drawn:
            chart["elements"].append({"label": name_of(artist, f"{word} {index}"), "points": list(zip(xs, ys, strict=True))})
    return chart


def read_pie(wedges: list[Any]) -> Chart:
    elements = [
        {"label": name_of(wedge, ""), "angle": number(abs(wedge.theta2 - wedge.theta1)), "radius": number(wedge.r)}
        for wedge in wedges
    ]
    return {"type": "pie", "elements": elements}


def labels_on(axis: Any, positions: list[float]) -> list[str]:
    """Names bars and boxes by their nearest ticks if those name categories, and otherwise by where they stand."""
    import numpy

    ticks, labels = numpy.asarray(axis.get_majorticklocs()), [label.get_text() for label in axis.get_majorticklabels()]
    chosen = is_a(axis.get_major_locator(), "FixedLocator") or scale_of(axis) == "categorical"
    names = [value if isinstance(value, str) else f"{value:.12g}" for value in values_on(axis, positions)]
    for index, at in enumerate(positions if chosen and labels else []):
        nearest = abs(ticks - at).argmin()
        if abs(ticks[nearest] - at) <= 0.5:
            names[index] = labels[nearest]
    return names


def read_bars(axes: Any, groups: list[Any]) -> Chart:
    """Calls the axis of the categories x, also where the bars lie on their sides."""
    upright = groups[0].orientation != "horizontal"
    across, along = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    elements = []
    for index, group in enumerate(groups):
        middles = [float(bar.get_x() + bar.get_width() / 2 if upright else bar.get_y() + bar.get_height() / 2) for bar in group]
        # A histogram has its label on its first bar.
        name = name_of(group, name_of(group[0], f"Group {index}")) if group else ""
        for bar, label in zip(group, labels_on(across, middles), strict=True):
            elements.append({"label": label, "group": name, "value": number(bar.get_height() if upright else bar.get_width())})
    return {"type": "bar", "elements": elements, **describe_axes(across, along)}


def read_boxes(axes: Any, lines: list[Any]) -> Chart | None:
    """Matplotlib keeps no record of a box plot, so this looks for its strokes, upright and on their sides."""
    outlines = [patch.get_path().vertices for patch in axes.patches if is_a(patch, "PathPatch")]
    outlines += [line.get_xydata() for line in lines if is_closed(line.get_xydata())]
    if not outlines:
        return None
    for across, along, order in (axes.xaxis, axes.yaxis, [0, 1]), (axes.yaxis, axes.xaxis, [1, 0]):
        strokes: dict[float, list[list[Point]]] = {}
        marks: dict[float, list[float]] = {}
        for line in lines:
            points = line.get_xydata()[:, order].tolist()
            if points and line.get_linestyle() == "None":
                marks[middle_of(points)] = [y for _, y in points]
            elif len(points) == 2:
                strokes.setdefault(middle_of(points), []).append(points)
        # A patch's last vertex only closes it, and may be anywhere.
        middles = [middle_of(outline[:-1, order].tolist()) for outline in outlines]
        boxes = [read_box(strokes.get(middle, []), marks.get(middle, [])) for middle in middles]
        if all(boxes):
            elements = [{"label": label, **box} for label, box in zip(labels_on(across, middles), boxes, strict=True)]
            return {"type": "box_and_whisker", "elements": elements, **describe_axes(across, along)}
    return None


def is_closed(points: Any) -> bool:
    """A box has five points, or eleven with notches."""
    return len(points) in (5, 11) and points[0].tolist() == points[-1].tolist()


def middle_of(points: list[Point]) -> float:
    return round((min(x for x, _ in points) + max(x for x, _ in points)) / 2, 9)


def read_box(strokes: list[list[Point]], marks: list[float]) -> Chart:
    """Takes the strokes at one box's middle, in the order of their drawing: whiskers, any caps, and the median."""
    whiskers = [(start[1], end[1]) for start, end in strokes if start[0] == end[0]]
    levels = [start[1] for start, end in strokes if start[0] != end[0] and start[1] == end[1]]
    if len(whiskers) != 2 or not levels:
        return {}
    (first, low), (third, high) = whiskers
    median = levels[2] if len(levels) > 2 else levels[0]
    values = {"min": low, "first_quartile": first, "median": median, "third_quartile": third, "max": high}
    # The mark of the mean, if it is shown, is no outlier.
    outliers = [mark for mark in marks if math.isfinite(mark) and not low <= mark <= high]
    return {name: number(value) for name, value in values.items()} | {"outliers": outliers}
