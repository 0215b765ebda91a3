"""A ranking's plots, as matplotlib figures that pyplot knows nothing of."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.report import plot_data
from sdebf_jax.wording import figures, printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MOST_BARS = 20
MOST_POINTS = 1000  # in a cloud of them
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
    names = [name] if name else ["ranking", second, "drift", "fitted"]
    side = 1 if name else 2
    page = NotebookFigure(figsize=(SIZE[0] * side, SIZE[1] * side), layout="constrained")
    for place, one in enumerate(names, 1):
        axes = page.add_subplot(side, side, place)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(PLOTS[one](axes, ranking), loc="left", fontsize=10)
    if name is None:
        page.suptitle(str(ranking.verdict), fontsize=11)
    return page


def colour_of(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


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
    terms = dict(ranking.term_inclusion)
    for name, chance in ranking.inclusion.items():
        if name in terms and f"shift:{name}" in terms:  # neither role alone says whether it acts
            terms |= {f"{name}, any role": chance, f"{name}, multiplier": terms[name]}
            terms[f"{name}, shift"] = terms.pop(f"shift:{name}")
            del terms[name]
    likeliest = sorted(terms.items(), key=lambda item: -item[1])[:MOST_BARS]
    _bars(axes, dict(likeliest), "inclusion probability")
    axes.axvline(0.5, color="0.5", linewidth=0.8, linestyle=":")
    return "Which covariates act" if terms else "There are no candidate covariates"


def _drift(axes: Axes, ranking: Ranking) -> str:
    band = ranking.follow_ups.posterior.drift_curve()
    x, drift, error = plot_data.binned_drift(ranking, band)
    panel = ranking.prepared.increments.panel
    axes.axhline(0, color="0.8", linewidth=0.8)
    axes.fill_between(band.x, band.low, band.high, color=COLOURS[0], alpha=0.25, linewidth=0)
    axes.plot(band.x, band.median, color=COLOURS[0], label="posterior median and 95% band")
    label = "binned data, 2 standard errors"
    axes.errorbar(x, drift, 2 * error, fmt="o", color="0.25", ms=3, elinewidth=0.7, label=label)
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


def _shown(axes: Axes, ranking: Ranking, most: int) -> list[tuple[int, str]]:
    """About `most` of the panel's individuals, with their groups' colours or else their own."""
    increments, groups = ranking.prepared.increments, plot_data.groups(ranking)
    active = np.flatnonzero(increments.active)
    if groups is None:
        shown = active[plot_data.chosen(np.zeros(len(active), int), min(most, plot_data.PATHS))]
        labels, codes = increments.panel.ids[shown], np.arange(len(shown))
    else:
        picked = plot_data.chosen(groups.codes, most)
        shown, labels, codes = active[picked], groups.labels, groups.codes[picked]
    _legend(axes, labels)
    axes.set(xlabel=_time(ranking), ylabel=caption(increments.panel.state_name))
    return [(i, COLOURS[code]) for i, code in zip(shown, codes, strict=True)]


def _legend(axes: Axes, labels: Sequence[object]) -> None:
    if len(labels) > 1:
        keys = [Line2D([], [], color=colour) for colour in COLOURS[: len(labels)]]
        texts = [" " + caption(label, 18) for label in labels]  # a leading "_" would hide one
        axes.legend(keys, texts, frameon=False, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))


def _time(ranking: Ranking) -> str:
    unit = ranking.prepared.increments.panel.time_unit
    return caption(f"time in {unit}" if unit else "time")


def _paths(axes: Axes, ranking: Ranking) -> str:
    increments, shown = ranking.prepared.increments, _shown(axes, ranking, plot_data.GROUPED_PATHS)
    for individual, colour in shown:
        time, state = plot_data.observed(increments, individual)
        axes.plot(time, state, color=colour, linewidth=0.7, marker="." if len(time) < 30 else "")
    if len(shown) == 1:
        return "The observed path"
    return f"Observed paths, {len(shown)} of {increments.individuals:,}"


def _fitted(axes: Axes, ranking: Ranking) -> str:
    for individual, colour in _shown(axes, ranking, plot_data.FITTED_PATHS):
        readings, predictions = plot_data.predicted(ranking, individual)
        axes.plot(*readings, ".", color=colour, markersize=4)
        axes.plot(*predictions, color=colour, linewidth=0.9)
        axes.vlines(*readings, predictions.state, color=colour, linewidth=0.5, alpha=0.5)
    return "Readings (dots), and predictions one step ahead"


def _individuals(axes: Axes, ranking: Ranking) -> str:
    own = {name: values for name, values in ranking.own_effects.items() if values.any()}
    if not own:
        raise ValueError("This model gives no individual an effect of its own. See `random`.")
    groups, count = plot_data.groups(ranking), ranking.prepared.increments.individuals
    labels, codes = groups or ([], np.zeros(count, int))
    shown, ticks = plot_data.chosen(codes, MOST_POINTS), []
    offsets = np.random.default_rng(0).uniform(-0.25, 0.25, len(shown))
    for row, (name, values) in enumerate(own.items()):
        spread = ranking.quantities.get(f"sd:{name}")
        sd = spread.value if spread and spread.value else values.std()
        colours = np.array(COLOURS)[codes[shown]]
        axes.scatter(values[shown] / sd, row + offsets, s=9, c=colours, linewidths=0)
        ticks.append(f"{caption(name, 20)}\n(sd {figures(sd)})")
    axes.axvline(0, color="0.8", linewidth=0.8)
    axes.set_yticks(range(len(own)), ticks, fontsize=8)
    axes.set(ylim=(len(own) - 0.5, -0.5), xlabel="departure from the population, in sd")
    _legend(axes, labels)
    return "Each individual's own effects"


def _residuals_in_time(axes: Axes, ranking: Ranking) -> str:
    time, z = plot_data.residuals(ranking)
    shown = np.random.default_rng(0).permutation(len(z))[:MOST_POINTS]
    shown = np.union1d(shown, [z.argmin(), z.argmax()])
    middle, mean, error = plot_data.binned(time, z, np.ones(len(z)))
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.plot(time[shown], z[shown], ".", color=COLOURS[0], markersize=2, alpha=0.5)
    axes.errorbar(middle, mean, 2 * error, fmt=".-", color=COLOURS[1], linewidth=1)
    axes.set(xlabel=_time(ranking), ylabel="standardised residual")
    return "Residuals in time, whose means should stay at zero"


def _residuals(axes: Axes, ranking: Ranking) -> str:
    z = np.sort(plot_data.residuals(ranking)[1])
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
    "fitted": _fitted,
    "individuals": _individuals,
    "residuals": _residuals,
    "residuals_in_time": _residuals_in_time,
    "stability": _stability,
    "sensitivity": _sensitivity,
}
