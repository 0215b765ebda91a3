"""A ranking's plots, as matplotlib figures that pyplot knows nothing of."""

import io
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.report import plot_data
from sdebf_jax.wording import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MOST_BARS = 20
SIZE = (5.3, 3.5)  # of one plot, in inches


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def figure(ranking: Ranking, name: str | None = None) -> Figure:
    """The plot with this name, or the main ones together under the verdict."""
    if name is not None and name not in PLOTS:
        raise ValueError(f"There is no plot named {name!r}. Choose from {', '.join(PLOTS)}.")
    second = "inclusion" if ranking.term_inclusion else "residuals"
    names = [name] if name else ["ranking", second, "drift", "paths"]
    side = 1 if name else 2
    page = NotebookFigure(figsize=(SIZE[0] * side, SIZE[1] * side), layout="constrained")
    for place, one in enumerate(names, 1):
        axes = page.add_subplot(side, side, place)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(PLOTS[one](axes, ranking), loc="left", fontsize=10)
    if name is None:
        page.suptitle(str(ranking.verdict), fontsize=11)
    return page


def caption(text: object, limit: int = 36) -> str:
    """Users' text, shortened, and never read as mathematics."""
    text = printable(text)
    return (text if len(text) <= limit else text[: limit - 3] + "...").replace("$", r"\$")


def _bars(axes: Axes, values: dict[str, float], label: str) -> None:
    bars = axes.barh(range(len(values)), list(values.values()), height=0.65, color=COLOURS[0])
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(values)), [caption(name) for name in values], fontsize=8)
    axes.set(xlim=(0, 1.1), ylim=(max(len(values), 4) - 0.5, -0.5), xlabel=label)


def _ranking(axes: Axes, ranking: Ranking) -> str:
    several = len(ranking.drift_probability) > 1
    names = [
        row.model.name if several or not row.model.terms else ", ".join(row.model.terms)
        for row in ranking.models[:10]
    ]
    chances = {f"{i + 1}. {name}": ranking.models[i].probability for i, name in enumerate(names)}
    _bars(axes, chances, "posterior probability")
    return "The best models"


def _inclusion(axes: Axes, ranking: Ranking) -> str:
    terms = sorted(ranking.term_inclusion.items(), key=lambda item: -item[1])
    _bars(axes, dict(terms[:MOST_BARS]), "inclusion probability")
    axes.axvline(0.5, color="0.5", linewidth=0.8, linestyle=":")
    return "Which covariates act" if terms else "There are no candidate covariates"


def _drift(axes: Axes, ranking: Ranking) -> str:
    band = ranking.follow_ups.posterior.drift_curve()
    x, drift, error = plot_data.binned(ranking.follow_ups.sample)
    panel = ranking.prepared.increments.panel
    axes.axhline(0, color="0.8", linewidth=0.8)
    axes.fill_between(band.x, band.low, band.high, color=COLOURS[0], alpha=0.25, linewidth=0)
    axes.plot(band.x, band.median, color=COLOURS[0], label="posterior median and 95% band")
    style = {"fmt": "o", "color": "0.25", "markersize": 3, "elinewidth": 0.7}
    axes.errorbar(x, drift, 2 * error, label="binned data, 2 standard errors", **style)  # type: ignore[arg-type]
    axes.set(xlabel=caption(panel.state_name), ylabel="drift")
    axes.legend(frameon=False, fontsize=8)
    return "The drift at the covariates' means" if ranking.inclusion else "The drift"


def _accumulation(axes: Axes, ranking: Ranking) -> str:
    unit, sizes, models, values = ranking.follow_ups.accumulation
    axes.axhline(0, color="0.8", linewidth=0.8)
    if len(models) == 1:
        axes.plot(sizes, values[:, 0], ".-", color=COLOURS[0])
        axes.set(xlabel=unit, ylabel="log evidence against zero drift")
    else:
        for j in range(1, len(models)):
            label = f"against {caption(models[j].name, 48)}"
            axes.plot(sizes, values[:, 0] - values[:, j], ".-", color=COLOURS[j - 1], label=label)
        axes.set(xlabel=unit, ylabel="log Bayes factor of the best model")
        axes.legend(frameon=False, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return f"The evidence as {unit} accumulate"


def _paths(axes: Axes, ranking: Ranking) -> str:
    increments = ranking.prepared.increments
    traces = plot_data.traces(increments)
    for (name, time, state), colour in zip(traces, COLOURS, strict=False):
        marker = "." if len(time) < 30 else ""
        label = " " + caption(name, 14)  # matplotlib hides a label that starts with "_"
        axes.plot(time, state, color=colour, linewidth=0.7, marker=marker, label=label)
    unit = increments.panel.time_unit
    axes.set(xlabel=caption(f"time in {unit}" if unit else "time"))
    axes.set(ylabel=caption(increments.panel.state_name))
    if len(traces) == 1:
        return "The observed path"
    axes.legend(frameon=False, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    return f"Observed paths, {len(traces)} of {increments.individuals:,}"


def _residuals(axes: Axes, ranking: Ranking) -> str:
    z = np.sort(ranking.follow_ups.sample.z)
    ends = np.geomspace(1, max(len(z) / 2, 1), 120).astype(int) - 1
    ranks = np.union1d(ends, len(z) - 1 - ends)
    normal = ndtri((ranks + 0.5) / len(z))
    axes.plot(normal, normal, color="0.6", linewidth=0.8)
    axes.plot(normal, z[ranks], ".", color=COLOURS[0], markersize=3)
    axes.set(xlabel="normal quantile", ylabel="standardised residual")
    return "Residuals, which should follow the line"


def _stability(axes: Axes, ranking: Ranking) -> str:
    stability = ranking.follow_ups.stability
    rows = [row for row in stability.rows if row.kind != "model"] or list(stability.rows)
    rows = sorted(rows, key=lambda row: -row.chosen)[:MOST_BARS]
    _bars(axes, {row.name: row.chosen for row in rows}, "share of resamples that choose it")
    return f"Resampling the {stability.unit}"


def _sensitivity(axes: Axes, ranking: Ranking) -> str:
    sensitivity = ranking.follow_ups.sensitivity
    rows = [row for row in sensitivity.rows() if row.kind != "model"] or sensitivity.rows()
    rows.sort(key=lambda row: -np.ptp(row.values))
    for (_, name, values), colour in zip(rows, COLOURS, strict=False):
        axes.plot(sensitivity.factors, values, ".-", color=colour, label=" " + caption(name, 20))
    axes.set(xscale="log", ylim=(-0.03, 1.03), xlabel="factor on the prior's scale")
    axes.set_xticks(sensitivity.factors, [f"{factor:g}" for factor in sensitivity.factors])
    axes.set_xticks([], minor=True)
    axes.set_ylabel("posterior probability")
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return "Changing the prior's scale"


PLOTS: dict[str, Callable[[Axes, Ranking], str]] = {
    "ranking": _ranking,
    "inclusion": _inclusion,
    "drift": _drift,
    "accumulation": _accumulation,
    "paths": _paths,
    "residuals": _residuals,
    "stability": _stability,
    "sensitivity": _sensitivity,
}
