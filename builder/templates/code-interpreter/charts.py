"""Describes a matplotlib figure as the `chart` of a result.

matplotlib is imported inside the functions, so that a kernel that draws nothing never loads it.
"""

import functools
from contextlib import suppress
from typing import Any

from chart_axis import ChartAxis

Chart = dict[str, Any]

MAX_POINTS = 250_000

# matplotlib computes a pie's angles in single precision.
ANGLE_DIGITS = 4


def record_box_statistics(module: Any) -> None:
    """A box plot is drawn as loose lines, so this notes each box's numbers on its median line."""
    original = module.Axes.bxp

    @functools.wraps(original)
    def bxp(axes: Any, bxpstats: Any, *arguments: Any, **options: Any) -> Any:
        artists = original(axes, bxpstats, *arguments, **options)
        with suppress(Exception):
            for line, statistics in zip(artists["medians"], bxpstats):
                line._box_statistics = statistics
        return artists

    module.Axes.bxp = bxp


def extract(figure: Any) -> Chart:
    plots = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(plots) == 1:
        chart = describe(plots[0])
        return {**chart, "title": chart["title"] or title}
    elements = [describe(axes) for axes in plots]
    return {"type": "superchart" if elements else "unknown", "title": title, "elements": elements}


def describe(axes: Any) -> Chart:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    chart = None
    with suppress(Exception):
        chart = pie(axes) or boxes(axes) or bars(axes) or points(axes)
    return {"title": title, **(chart or {"type": "unknown", "elements": []})}


def series_label(artist: Any, default: str) -> str:
    """matplotlib's own labels begin with an underscore."""
    label = artist.get_label()
    return str(label) if label and not label.startswith("_") else default


def pie(axes: Any) -> Chart | None:
    from matplotlib.patches import Wedge

    elements = [
        {
            "label": wedge.get_label(),
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), ANGLE_DIGITS),
            "radius": wedge.r,
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def category_axis(axes: Any, is_horizontal: bool) -> tuple[ChartAxis, Chart]:
    """Returns it with both captions. In those, x is the category and y the value, however they are drawn."""
    categories = ChartAxis(axes.yaxis if is_horizontal else axes.xaxis)
    values = ChartAxis(axes.xaxis if is_horizontal else axes.yaxis)
    return categories, {**categories.caption("x"), **values.caption("y")}


def boxes(axes: Any) -> Chart | None:
    medians = [line for line in axes.lines if hasattr(line, "_box_statistics")]
    if not medians:
        return None
    is_horizontal = any(line.get_xdata()[0] == line.get_xdata()[-1] for line in medians)
    categories, captions = category_axis(axes, is_horizontal)
    elements = []
    for line in medians:
        statistics = line._box_statistics
        elements.append({
            "label": categories.name_at(line.get_xydata()[:, int(is_horizontal)].mean()),
            "min": statistics["whislo"],
            "first_quartile": statistics["q1"],
            "median": statistics["med"],
            "third_quartile": statistics["q3"],
            "max": statistics["whishi"],
            "outliers": list(statistics.get("fliers", [])),
        })
    return {"type": "box_and_whisker", **captions, "elements": elements}


def bars(axes: Any) -> Chart | None:
    from matplotlib.container import BarContainer

    groups = [each for each in axes.containers if isinstance(each, BarContainer) and len(each)]
    if not groups:
        return None
    is_horizontal = groups[0].orientation == "horizontal"
    categories, captions = category_axis(axes, is_horizontal)
    elements = [
        {
            "label": categories.name_at(bar.get_center()[int(is_horizontal)]),
            # A histogram has its label on its first bar.
            "group": series_label(group, series_label(group[0], f"Group {index}")),
            "value": bar.get_width() if is_horizontal else bar.get_height(),
        }
        for index, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", **captions, "elements": elements}


def points(axes: Any) -> Chart | None:
    from matplotlib.collections import PathCollection

    # Guides, such as that of `axhline`, are not in data coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    series = [(line, line.get_xydata()) for line in lines]
    series += [(each, each.get_offsets()) for each in axes.collections if isinstance(each, PathCollection)]
    if axes.name == "3d" or not 0 < sum(len(pairs) for _, pairs in series) <= MAX_POINTS:
        return None
    is_line = any(line.get_linestyle() != "None" for line in lines)
    x_axis = ChartAxis(axes.xaxis)
    y_axis = ChartAxis(axes.yaxis)
    elements = [
        {
            "label": series_label(artist, f"{'Line' if is_line else 'Group'} {index}"),
            # A masked coordinate is None.
            "points": [[x_axis.value(x), y_axis.value(y)] for x, y in pairs.tolist() if None not in (x, y)],
        }
        for index, (artist, pairs) in enumerate(series)
    ]
    return {
        "type": "line" if is_line else "scatter",
        **x_axis.caption("x"),
        **y_axis.caption("y"),
        **x_axis.graduation("x"),
        **y_axis.graduation("y"),
        "elements": elements,
    }
