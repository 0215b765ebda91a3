"""A grid's figure: each model's power, the phase diagram, and the rates as the horizon grows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sdebf_jax.report.convergence_plot import THEORY, panels_of
from sdebf_jax.report.plots import caption, colour_of
from sdebf_jax.studies import grid
from sdebf_jax.studies.grid_result import GridSweep
from sdebf_jax.studies.horizons import HorizonRates, horizon_of
from sdebf_jax.studies.rates import finite_mean
from sdebf_jax.studies.result import Sweep

_MOST_POWERS, _MOST_SERIES, _MOST_TICKS = 5, 8, 12
_LOGARITHMIC = 10  # ratio of the largest setting to the least, from which an axis is


class Layout(NamedTuple):
    """The key along the horizontal axis, and a series for each n or each of the other settings."""

    key: str
    values: list[Any]
    title: str  # what the series differ in
    series: dict[str, list[tuple[int, Sweep, int]]]  # positions in `values`, cells, positions in n


def figure(result: GridSweep) -> Figure:
    """The panels that apply to this grid."""
    layout, names = _layout(result), [model.name for model in result[0].models]
    panels: list[Callable[[Axes], str]] = [functools.partial(_deltas, layout)]
    if result.horizons:
        panels = [functools.partial(_per_time, result)]
        for contains in sorted({not one.delta.any() for one in result.horizons[: len(names)]}):
            panels.append(functools.partial(_in_total, result, contains))
    if len(result[0].rivals) > 1:
        rivals = [model.name for model in result[0].rivals]
        winners = [m for m in rivals if any(np.any(c.power(m).value > 0) for c in result.cells)]
        panels += [
            functools.partial(_power, layout, m) for m in winners[:_MOST_POWERS] or rivals[:1]
        ]
        panels.append(functools.partial(_phases, layout))
    page = panels_of(panels)
    keys = [Patch(color=colour_of(i), label=caption(name)) for i, name in enumerate(names)]
    page.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return page


def _layout(result: GridSweep) -> Layout:
    axes = result.axes
    varying = [key for key, values in axes.items() if len(values) > 1] or list(axes)
    key = grid.HORIZON if result.horizons else varying[0]
    others = [other for other in varying if other != key]
    series: dict[str, list[tuple[int, Sweep, int]]] = {}
    for cell in result.cells:
        for j in [len(cell.n) - 1] if others else range(len(cell.n)):
            name = ", ".join(grid.text(cell.at[other]) for other in others) or f"{cell.n[j]:,}"
            name = "" if key == "n" else name
            series.setdefault(name, []).append((axes[key].index(cell.at[key]), cell, j))
    title = ", ".join(others) or ("" if key == "n" else "n")
    if others and "n" not in axes:
        title += f" (n = {result[0].n[-1]:,})"
    return Layout(key, axes[key], caption(title, 50), series)


def _ticks(axis: Any, names: list[str]) -> None:
    shown = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axis.set_ticks(shown, [caption(names[i], 16) for i in shown], fontsize=8)


def _abscissa(axes: Axes, layout: Layout) -> np.ndarray:
    """Where each value lies: at itself if all are numbers, and else in turn."""
    axes.set_xlabel(caption(layout.key))
    flat = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in layout.values]
    if not all(isinstance(value, int | float) for value in flat):
        _ticks(axes.xaxis, [grid.text(value) for value in layout.values])
        return np.arange(len(flat))
    if 0 < _LOGARITHMIC * min(flat) <= max(flat):
        axes.set_xscale("log")
    return np.array(flat, float)


def _deltas(layout: Layout, axes: Axes) -> str:
    x = _abscissa(axes, layout)
    for points in layout.series.values():
        points = sorted(points, key=lambda point: x[point[0]])
        deltas = np.array([[model.delta for model in cell.models] for _, cell, _ in points])
        for i, delta in enumerate(deltas.T):
            axes.plot(x[[point[0] for point in points]], delta, ".-", color=colour_of(i))
    axes.set_ylabel(r"$\delta$")
    return "Each model's distance"


def _power(layout: Layout, name: str, axes: Axes) -> str:
    x, count = _abscissa(axes, layout), len(layout.series)
    shown = list(layout.series.items())[:: -(-count // _MOST_SERIES)]
    for shade, (series, points) in zip(np.linspace(0.85, 0, len(shown)), shown, strict=True):
        points = sorted(points, key=lambda point: x[point[0]])
        chance, low, high = np.array([np.array(c.power(name))[:, j] for _, c, j in points]).T
        style: dict[str, Any] = {"color": colormaps["viridis"](shade), "label": caption(series, 20)}
        reach = np.abs([chance - low, high - chance])
        axes.errorbar(x[[p[0] for p in points]], chance, reach, fmt=".-", elinewidth=0.6, **style)
    if layout.title:
        axes.legend(title=layout.title, fontsize=7, title_fontsize=7, frameon=False)
    axes.set(
        ylim=(-0.03, 1.03), ylabel=f"chance of $B_n>{points[0][1].bayes_factor:g}$ against all"
    )
    return f"Power: {caption(name, 24)}"


def _phases(layout: Layout, axes: Axes) -> str:
    """The phase diagram: the commonest choice by its colour, paler as it gets less common."""
    picture = np.zeros((len(layout.series), len(layout.values), 4))
    for row, points in enumerate(layout.series.values()):
        for column, cell, j in points:
            chances = np.nan_to_num([np.array(one)[0, j] for one in cell.choices().values()])
            picture[row, column] = to_rgba(colour_of(int(chances.argmax())), chances.max() ** 2)
    axes.imshow(picture, origin="lower", aspect="auto", interpolation="nearest")
    _ticks(axes.xaxis, [grid.text(value) for value in layout.values])
    _ticks(axes.yaxis, list(layout.series))
    axes.set(xlabel=caption(layout.key), ylabel=layout.title)
    return "The commonest choice; pale if unsure"


def _family(result: GridSweep) -> list[tuple[HorizonRates, np.ndarray, np.ndarray]]:
    """At the first of the other settings: each model's rates, nT (n, T) and log I (..., n, T)."""
    first = result.horizons[: len(result[0].models)]
    cells = sorted((c for c in result.cells if first[0].at.items() <= c.at.items()), key=horizon_of)
    total = np.outer(cells[0].n, first[0].horizon)
    return [(one, total, np.stack([c[one.name].trusted for c in cells], axis=2)) for one in first]


def _per_time(result: GridSweep, axes: Axes) -> str:
    for i, (one, total, log_in) in enumerate(_family(result)):
        for ratio in finite_mean(log_in / total):
            axes.plot(one.horizon, ratio, ".-", color=colour_of(i), linewidth=0.8)
        axes.axhline(-one.delta_per_time, color=colour_of(i), **THEORY)
    axes.set(xscale="log", xlabel="horizon, $T$", ylabel=r"mean of $(nT)^{-1}\log I$, for each $n$")
    return r"The limit, $-\delta$ per unit of time"


def _in_total(result: GridSweep, contains_truth: bool, axes: Axes) -> str:
    for i, (one, total, log_in) in enumerate(_family(result)):
        if contains_truth == one.delta.any():
            continue
        if contains_truth:
            height = finite_mean(log_in)
            theory = height[-1, -1] - result[0][i].limit.dimension / 2 * np.log(total / total.max())
        else:
            height = np.sqrt(finite_mean((log_in / total + one.delta / one.horizon) ** 2))
            theory = height[-1, -1] * np.sqrt(total.max() / total)
            axes.set_yscale("log" if np.isfinite(height).any() else "linear")
        axes.plot(total.T, height.T, ".-", color=colour_of(i), linewidth=0.8)
        axes.plot(total.flat[[0, -1]], theory.flat[[0, -1]], color=colour_of(i), **THEORY)
    distance = r"$|\log I+n\delta(T)|\,/\,nT$, r.m.s."
    axes.set(
        xscale="log", xlabel="$nT$", ylabel=r"mean of $\log I$" if contains_truth else distance
    )
    return r"$\delta=0$: $-(d/2)\log nT$" if contains_truth else r"$\delta>0$: $(nT)^{-1/2}$"
