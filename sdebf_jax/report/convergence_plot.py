"""A sweep's figure: trajectories and bands against n, with the theory dashed beside them."""

import dataclasses
import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sdebf_jax.report import accuracy_plot
from sdebf_jax.report.plots import NotebookFigure, colour_of
from sdebf_jax.studies.rates import finite_mean
from sdebf_jax.studies.result import Sweep, Trajectories
from sdebf_jax.wording import printable

_MARKERS = "os^Dv"
_TRAJECTORIES = 8  # replicates that are drawn singly
THEORY: dict[str, Any] = {"linestyle": (0, (5, 3)), "linewidth": 1.1}
_UNRELIABLE: dict[str, Any] = {"linestyle": "", "marker": "x", "markersize": 4, "alpha": 0.6}

Styles = dict[str, dict[str, Any]]


def figure(result: Sweep) -> Figure:
    """The panels that apply to this sweep."""
    styles: Styles = {
        model.name: {"color": colour_of(i), "marker": _MARKERS[i % 5], "markersize": 3}
        for i, model in enumerate(result.models)
    }
    estimators = accuracy_plot.panels(result, styles)
    doubtful = any(model.doubtful.any() for model in result.models)
    result = dataclasses.replace(result, models=tuple(result.rivals))
    panels = [_limit]
    if any(abs(model.delta) > 0 for model in result.models):
        panels.append(_distance)
    if any(model.delta == 0 for model in result.models):
        panels.append(_log_n)
    if len(result.models) > 1:
        panels += [_bayes_factors, _choices]
    page = panels_of(
        [functools.partial(draw, result=result, styles=styles) for draw in panels] + estimators,
        xscale="log",
        xlabel="individuals, $n$",
    )

    keys: dict[str, Any] = {printable(name): Line2D([], [], **styles[name]) for name in styles}
    handles = [*keys.values(), Line2D([], [], color="0.3", **THEORY), Patch(color="0.85")]
    place: dict[str, Any] = {"loc": "outside lower center", "ncols": 3}
    if len(page.axes) == 5:
        place = {"loc": "center", "bbox_to_anchor": (0.85, 0.27)}
    labels = [*keys, "theory", "middle 90% of replicates"]
    if doubtful:
        handles.append(Line2D([], [], color="0.3", **_UNRELIABLE))
        labels.append("unreliable, and in no rate")
    legend = page.legend(handles, labels, frameon=False, fontsize=9, **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return page


def panels_of(panels: Sequence[Callable[[Axes], str]], **settings: Any) -> Figure:
    """A page with axes of these settings for each function, which draws and gives its title."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    page = NotebookFigure(figsize=(3.7 * max(columns, 2), 3 * rows + 0.6), layout="constrained")
    for i, draw in enumerate(panels):
        axes = page.add_subplot(rows, columns, i + 1, **settings)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"({string.ascii_lowercase[i]}) {draw(axes)}", loc="left", fontsize=10)
    return page


def _limit(axes: Axes, result: Sweep, styles: Styles) -> str:
    for model in result.models:
        _bundle(axes, result.n, model.trusted / result.n, styles[model.name])
        _crosses(axes, model, model.log_in / result.n, styles[model.name])
        axes.axhline(-model.delta, color=styles[model.name]["color"], **THEORY)
    _frame(axes, [m.log_in / result.n for m in result.models], [-m.delta for m in result.models])
    axes.set_ylabel(r"$n^{-1}\log I_n$")
    return r"The limit $-\delta$"


def _distance(axes: Axes, result: Sweep, styles: Styles) -> str:
    n = result.n
    for model in (model for model in result.models if abs(model.delta) > 0):
        distance, style = np.abs(model.trusted / n + model.delta), styles[model.name]
        typical = np.sqrt(finite_mean(distance**2))
        axes.fill_between(n, *_band(distance), color=style["color"], alpha=0.13, linewidth=0)
        axes.plot(n, typical, **style)
        used = n >= model.rates.fitted_from
        level = finite_mean((typical * np.sqrt(n))[used, None])
        axes.plot(n, level / np.sqrt(n), color=style["color"], **THEORY)
    if any(np.isfinite(model.trusted).any() for model in result.models if abs(model.delta) > 0):
        axes.set_yscale("log")
    axes.set(ylabel=r"$|n^{-1}\log I_n+\delta|$, root mean square")
    return r"$\delta>0$: the rate $n^{-1/2}$"


def _log_n(axes: Axes, result: Sweep, styles: Styles) -> str:
    for model in (model for model in result.models if model.delta == 0):
        _bundle(axes, result.n, model.trusted, styles[model.name])
        _crosses(axes, model, model.log_in, styles[model.name])
        fall = -model.limit.dimension / 2 * np.log(result.n)
        level = finite_mean(
            (model.trusted - fall)[:, result.n >= model.rates.fitted_from].reshape(-1, 1)
        )
        axes.plot(result.n, level + fall, color=styles[model.name]["color"], **THEORY)
    axes.set_ylabel(r"$\log I_n$")
    return r"$\delta=0$: the fall $-(d/2)\log n$"


def _bayes_factors(axes: Axes, result: Sweep, styles: Styles) -> str:
    pairs = result.comparisons()
    ratios = [(result[p.first].trusted - result[p.second].trusted) / result.n for p in pairs]
    for pair, ratio in zip(pairs, ratios, strict=True):
        _bundle(axes, result.n, ratio, styles[pair.second])
        axes.axhline(pair.delta_difference, color=styles[pair.second]["color"], **THEORY)
    _frame(axes, ratios, [0, *(pair.delta_difference for pair in pairs)])
    axes.set_ylabel(r"$n^{-1}\log B_n$")
    return "The best model against the rest"


def _choices(axes: Axes, result: Sweep, styles: Styles) -> str:
    for name, (chance, low, high) in result.choices().items():
        reach = np.abs([chance - low, high - chance])
        axes.errorbar(result.n, chance, reach, elinewidth=0.6, **styles[name])
    axes.set(ylim=(-0.03, 1.03), ylabel="chance, with 95% interval")
    return "Which model is chosen"


def _bundle(axes: Axes, n: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> None:
    axes.fill_between(n, *_band(values), color=style["color"], alpha=0.13, linewidth=0)
    axes.plot(n, values[:_TRAJECTORIES].T, color=style["color"], alpha=0.3, linewidth=0.5)
    axes.plot(n, finite_mean(values), **style)


def _crosses(axes: Axes, model: Trajectories, values: np.ndarray, style: dict[str, Any]) -> None:
    replicate, point = np.nonzero(model.doubtful)
    axes.plot(model.n[point], values[replicate, point], color=style["color"], **_UNRELIABLE)


def _frame(axes: Axes, bundles: list[np.ndarray], limits: list[float]) -> None:
    """Keep the limits apart on the page, however wide the bands are at the smallest n."""
    late = [_band(values)[:, (values.shape[1] - 1) // 3 :].ravel() for values in bundles]
    shown = np.concatenate([limits, *late])
    shown = shown[np.isfinite(shown)]
    if len(shown) and (width := np.ptp(shown)) > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, shown.min() - width / 2), min(high, shown.max() + width / 2))


def _band(values: np.ndarray) -> np.ndarray:
    columns = (column[np.isfinite(column)] for column in values.T)
    return np.array([np.quantile(c, [0.05, 0.95]) if len(c) else [np.nan] * 2 for c in columns]).T
