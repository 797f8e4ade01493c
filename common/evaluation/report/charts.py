"""Computes the SVG coordinates of line charts and sparklines. `charts.html` has their markup."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

COLOR_COUNT = 8  # The number of `.seriesN` rules in the style sheet.
_MAX_POINTS = 400  # Per line.

Points = Float[np.ndarray, "points 2"]


class Series(NamedTuple):
    """A line in data coordinates. Points that are not finite are omitted from the chart."""

    name: str
    x: ArrayLike
    y: ArrayLike


class Layout(NamedTuple):
    """The size of a chart, and the edges of its plot area, in SVG coordinates."""

    width: int = 520
    height: int = 290
    left: int = 44
    right: int = 500
    top: int = 20
    bottom: int = 248


class LineChart(NamedTuple):
    """A chart in SVG coordinates."""

    layout: Layout
    x_ticks: list[tuple[float, str]]  # (x, label)
    y_ticks: list[tuple[float, str]]  # (y, label)
    lines: list[tuple[str, int, Points]]  # (name, color index, points)
    marker_x: float | None


def make_line_chart(series: Sequence[Series], *, min_y_limit: float = 0, marker_x: float | None = None) -> LineChart:
    """Returns a chart whose axes include 0 and all points.

    The y axis extends to at least `min_y_limit`. `marker_x` is the data coordinate of a vertical marker line.
    """
    layout = Layout()
    series_points = [_downsample_series(line) for line in series]
    all_x, all_y = np.concatenate([np.zeros((1, 2)), *series_points]).T
    x_ticks = _choose_ticks(0, max(all_x.max(), 1))
    y_ticks = _choose_ticks(all_y.min(), max(all_y.max(), min_y_limit))

    def scale_x(x: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(x), x_ticks[[0, -1]], (layout.left, layout.right)).round(1)

    def scale_y(y: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(y), y_ticks[[0, -1]], (layout.bottom, layout.top)).round(1)

    return LineChart(
        layout,
        x_ticks=[(float(scale_x(tick)), _format_tick(tick)) for tick in x_ticks],
        y_ticks=[(float(scale_y(tick)), _format_tick(tick)) for tick in y_ticks],
        lines=[
            (line.name, index % COLOR_COUNT, np.column_stack([scale_x(points[:, 0]), scale_y(points[:, 1])]))
            for index, (line, points) in enumerate(zip(series, series_points, strict=True))
        ],
        marker_x=None if marker_x is None else float(scale_x(marker_x)),
    )


def make_sparkline(values: Float[np.ndarray, " points"]) -> Points:
    """Returns evenly spaced points in a 100 x 24 view box, for `values` in [0, 1]."""
    return np.column_stack([np.linspace(1, 99, len(values)), 23 - 22 * values]).round()


def _downsample_series(series: Series) -> Points:
    """Returns the finite points. If there are more than `_MAX_POINTS`, consecutive points are averaged."""
    points = np.array([series.x, series.y], float).T
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) > _MAX_POINTS:
        return np.array([group.mean(axis=0) for group in np.array_split(points, _MAX_POINTS)])
    return points


def _choose_ticks(low: float, high: float) -> Float[np.ndarray, " ticks"]:
    """Returns about five ticks that cover [`low`, `high`], at a step of 1, 2 or 5 times a power of ten."""
    high = high if high > low else low + 1
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 6 >= high - low)
    return np.arange(math.floor(low / step), math.ceil(round(high / step, 6)) + 1) * step


def _format_tick(value: float) -> str:
    return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:g}"
