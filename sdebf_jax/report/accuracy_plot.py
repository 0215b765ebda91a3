"""The panels of a sweep's figure that compare estimators: error and cost, against n and draws."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from sdebf_jax.report.plots import caption
from sdebf_jax.studies.result import Accuracy, Sweep

_FLOOR = 1e-9  # nats; an exact method's error is drawn here
_MOST_N = 6  # lines against draws


def panels(result: Sweep, styles: dict[str, dict[str, Any]]) -> list[Callable[[Axes], str]]:
    """What draws each panel. There are none unless a model names its method or its draws."""
    found = result.estimators()
    series: dict[tuple[str, str], list[Accuracy]] = {}
    for one in sorted((one for one in found.values() if one.draws), key=lambda one: one.draws or 0):
        series.setdefault((one.reference, one.method), []).append(one)
    longest = max(series.values(), key=len, default=[])
    drawn = [functools.partial(_by_n, result.n, found, styles, cost) for cost in (False, True)]
    if len(longest) > 1:
        drawn += [functools.partial(_by_draws, result.n, longest, cost) for cost in (False, True)]
    return list(drawn) if found else []


def _line(axes: Axes, x: Any, y: Any, share: Any, **style: Any) -> None:
    """Draw y against x, with a cross wherever the `share` of reliable values is under half."""
    axes.plot(x, y, **style)
    collapsed = np.asarray(share) < 0.5
    axes.plot(np.asarray(x)[collapsed], np.asarray(y)[collapsed], "x", color=style["color"])


def _height(one: Accuracy, cost: bool) -> np.ndarray:
    if cost:
        return one.seconds
    return np.maximum(
        np.where(np.isnan(one.actual_error), one.stated_error, one.actual_error), _FLOOR
    )


def _finish(axes: Axes, cost: bool, against: str) -> str:
    label = "seconds for one evidence" if cost else "nats, root mean square"
    axes.set(xscale="log", yscale="log", ylabel=label)
    return f"{'Cost' if cost else 'Error'} against {against}"


def _by_n(
    n: np.ndarray, found: dict[str, Accuracy], styles: dict[str, Any], cost: bool, axes: Axes
) -> str:
    for name, one in found.items():
        _line(axes, n, _height(one, cost), one.reliable_share, **styles[name])
        if not cost:
            axes.plot(n, np.maximum(one.stated_error, _FLOOR), ":", color=styles[name]["color"])
    return _finish(axes, cost, "$n$" if cost else "$n$; dotted, as stated")


def _by_draws(n: np.ndarray, series: list[Accuracy], cost: bool, axes: Axes) -> str:
    shown = range(len(n) - 1, -1, -math.ceil(len(n) / _MOST_N))[::-1]
    for j, shade in zip(shown, np.linspace(0.85, 0, len(shown)), strict=True):
        points = ((one.draws, _height(one, cost)[j], one.reliable_share[j]) for one in series)
        style = {"color": colormaps["viridis"](shade), "marker": ".", "label": f"{n[j]:,}"}
        _line(axes, *zip(*points, strict=True), **style)
    axes.legend(title="n", fontsize=7, title_fontsize=7, frameon=False)
    axes.set_xlabel(f"draws, for the method {caption(series[0].method)}")
    return _finish(axes, cost, "draws")
