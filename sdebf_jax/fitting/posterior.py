"""The posterior of the quantities that the data identify, for one model or averaged over many."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.data.panel import Panel
from sdebf_jax.display import Displayed
from sdebf_jax.fitting.bands import Band, columns_at, finite_points, tails
from sdebf_jax.fitting.draws import Draws
from sdebf_jax.fitting.prediction import Prediction, predict
from sdebf_jax.inference.estimators.methods import Method
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.probabilities import Probabilities
from sdebf_jax.inference.reduction import PILOT
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64
from sdebf_jax.wording import some

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.fitting.population import Population
    from sdebf_jax.mixed.filtered import Filtered

MAX_DRAWS = 10**6
CURVE_POINTS = 101
COVERAGE = 0.99  # of the posterior probability, at which averaging stops adding models
LOW_COVERAGE = 0.9


class Interval(NamedTuple):
    """One quantity's posterior. A ratio may have no mean, so the centre is the median."""

    name: str
    median: float
    low: float
    high: float
    error: float  # Monte Carlo standard error of the median
    positive: float  # the probability that it is above zero
    zero: float  # the probability of the models that lack it


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(Displayed):
    """Equally weighted draws of the drift, and of what it identifies, in the data's own units.

    Attributes:
        draws: The draws of each quantity. `effect:NAME` is the change for one unit of a multiplier
            as a share of the drift at the covariates' means, and `xi:NAME` is xi_l / xi_0.
            `shift:NAME` is the drift added by one unit, and `shift:intercept` the shifts'
            constant under the default prior. `b0`, `b1`, ... are beta with xi_0 = 1,
            if all draws are of one drift that is linear in beta. `drift(X)` is the drift at the
            covariates' means, at three quantiles of the states. With allowances there are also
            those of `Fit.quantities`. A rate, a level and their spreads are the likeliest drift's,
            and are NaN in the draws of any other.
        models: The models drawn from, each with its share of the draws.
        coverage: The posterior probability that those models hold in their ranking, or 1.
        ess: The effective number of draws, or NaN if SMC made some of them.
        reliable: False if a sampler could not cover its posterior.
        warnings: What to know before relying on the result.
        prepared: The reduced data.
    """

    draws: dict[str, np.ndarray]
    models: tuple[tuple[Model, float], ...]
    coverage: float
    ess: float
    reliable: bool
    warnings: tuple[Notice, ...]
    prepared: "Prepared | Filtered"
    _drifts: "tuple[Draws | Population, ...]"  # one for each drift

    def __len__(self) -> int:
        return sum(part.size for part in self._drifts)

    def intervals(self, level: float = 0.95) -> list[Interval]:
        """The median and an equal-tailed interval of each quantity, where it is defined."""
        worth, found = len(self) if math.isnan(self.ess) else self.ess, []
        for name, values in self.draws.items():
            defined = ~np.isnan(values)
            step = 0.5 / math.sqrt(max(worth * defined.mean(), 1))
            low, median, high, below, above = np.nanquantile(
                values, [*tails(level), 0.5 - step, 0.5 + step]
            ).tolist()
            shares = float(np.mean(values > 0)), float(np.mean((values == 0) | ~defined))
            found.append(Interval(name, median, low, high, (above - below) / 2, *shares))
        return found

    @float64()
    def drift_curve(
        self,
        x: Any = None,
        covariates: Mapping[str, Any] | None = None,
        level: float = 0.95,
        *,
        time: float | None = None,
    ) -> Band:
        """The drift as a function of the state, with a pointwise band.

        With random effects it is the drift of an individual whose own effects are zero.

        Args:
            x: The states. By default they span the central 99% of the data's.
            covariates: Values by name, before any transform. The others are at their means.
            level: The probability inside the band at each state.
            time: For a drift with t in it. By default the median of the data's times.
        """
        if x is None:
            low, high = _state_quantiles(self.prepared, [0.005, 0.995])
            x = np.linspace(low, high, CURVE_POINTS)
        states = finite_points(x, "x")
        columns = columns_at(self.prepared, covariates, len(states))
        when = _median_time(self.prepared) if time is None else finite_points(time, "time")
        if np.size(when) != 1:
            raise ValueError(f"time must be one number, not {time!r}.")
        return Band.of(states, _curves(self._drifts, states, columns, when), level)

    def predict(
        self,
        time: Any,
        x0: float,
        covariates: Mapping[str, Any] | None = None,
        *,
        paths: int = 1000,
        sigma: float | None = None,
        measurement_error: bool = True,
        seed: int = 0,
    ) -> Prediction:
        """Simulate new paths, each with its own draw of the drift.

        With random effects each path is a new individual's, whose level is drawn given `x0`.

        Args:
            time: Increasing times, the first of which has the state `x0`. Long steps are divided.
            x0: The starting state.
            covariates: By name, one value, or one for each time that holds until the next. Of the
                others, one that is the panel's time advances with it, and the rest are at their
                means.
            paths: How many paths.
            sigma: The diffusion's scale. By default the data's; where that varies, each path
                takes that of a random increment, or a new individual's.
            measurement_error: Whether to add the model's, if it has any, after the first time.
            seed: Fixes the noise.
        """
        check_count(paths, "paths", 1, MAX_DRAWS)
        asked = time, x0, covariates, paths, sigma, bool(measurement_error), seed
        return predict(self.prepared, self._drifts, *asked)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """`intervals` as a table. For the draws themselves, use `pandas.DataFrame(self.draws)`."""
        import pandas as pd

        return pd.DataFrame(self.intervals(level)).set_index("name")

    def to_arviz(self) -> Any:
        """The draws as one chain, in the container of the ArviZ that is installed.

        That of ArviZ 1 takes a slash for a path, so there each "/" in a name becomes "_".
        """
        import arviz

        chain = {name: values[None] for name, values in self.draws.items()}
        if int(arviz.__version__.partition(".")[0]) >= 1:
            renamed: dict[str, np.ndarray] = {}
            for name, values in chain.items():
                label = name.replace("/", "_")
                while label != name and (label in chain or label in renamed):
                    label += "_"
                renamed[label] = values
            return arviz.from_dict({"posterior": renamed})
        return arviz.from_dict(posterior=chain)

    def to_dict(self, level: float = 0.95) -> dict[str, Any]:
        return {
            "quantities": [interval._asdict() for interval in self.intervals(level)],
            "level": level,
            "models": [{"model": model.name, "share": share} for model, share in self.models],
            "coverage": self.coverage,
            "draws": len(self),
            "ess": self.ess,
            "reliable": self.reliable,
            "warnings": [notice._asdict() for notice in self.warnings],
        }


@float64()
def posterior(
    data: Panel | Comparable, model: Model | None = None, *, draws: int = 4000, seed: int = 0
) -> Posterior:
    """Draw from one model's posterior.

    Args:
        data: A panel, or the result of `prepare`.
        model: By default the linear drift with no covariates.
        draws: How many draws to keep.
        seed: Fixes the draws.

    >>> from sdebf_jax import example_panel
    >>> model = Model("linear", ["night"], plain=True)
    >>> night = posterior(example_panel(), model).intervals()[0]
    >>> night.name, night.high < 0
    ('effect:night', True)
    """
    check_count(draws, "draws", 1, MAX_DRAWS)
    model = model or Model()
    prepared = prepared_for(data, model)
    return _mixture(prepared, [(model, int(draws))], 1.0, seed, prepared.notices(), (None, seed))


@float64()
def averaged(
    ranking: Probabilities, *, draws: int = 4000, models: int = 16, seed: int = 0
) -> Posterior:
    """The posterior averaged over a ranking's best models, by their probabilities.

    Args:
        ranking: The result of `select`.
        draws: How many draws to keep in all.
        models: The most models to draw from. Fewer are used once they hold 99% of the probability.
        seed: Fixes the draws.
    """
    check_count(draws, "draws", 1, MAX_DRAWS)
    check_count(models, "models", 1, MAX_DRAWS)
    rows = ranking.models[:models]
    cumulative = np.cumsum([row.probability for row in rows])
    rows = rows[: np.searchsorted(cumulative, COVERAGE) + 1]
    shares = np.cumsum([math.exp(row.log_probability - rows[0].log_probability) for row in rows])
    counts = np.diff(np.round(draws * shares / shares[-1]), prepend=0).astype(int)
    used = [(row, int(count)) for row, count in zip(rows, counts, strict=True) if count]
    coverage, notices = min(sum(row.probability for row, _ in used), 1.0), list(ranking.notices)
    if coverage < LOW_COVERAGE:
        message = (
            f"The {len(used)} averaged models hold only {coverage:.0%} of the probability, so "
            "intervals may be too narrow. Average more models, and raise top to keep more."
        )
        notices.append(Notice("low_coverage", message))
    parts = [(row.model, count) for row, count in used]
    scoring = ranking.settings.method, ranking.settings.seed
    prepared = cast("Prepared | Filtered", ranking.prepared)
    found = _mixture(prepared, parts, coverage, seed, notices, scoring)
    sound = found.reliable and all(row.reliable for row, _ in used)
    return dataclasses.replace(found, reliable=sound)


def _mixture(
    prepared: "Prepared | Filtered",
    counts: Sequence[tuple[Model, int]],
    coverage: float,
    seed: int,
    notices: list[Notice],
    scoring: tuple[Method | None, int],
) -> Posterior:
    """`scoring` is the method and the seed whose weighted draws a model with allowances reuses."""
    total = sum(count for _, count in counts)
    # Laid out together, models of different sizes share their compiled kernels.
    subsets = Subsets.stack([prepared.subset(model) for model, _ in counts])
    parts: Sequence[Any]
    if isinstance(prepared, Prepared):
        parts = [Draws.of(prepared, m, subsets, j, n, seed) for j, (m, n) in enumerate(counts)]
    else:
        from sdebf_jax.fitting.population import Population  # which plain models do not need

        rng = np.random.default_rng(seed)
        parts = [Population.of(prepared, m, *scoring, n / total, n, rng) for m, n in counts]
    kind, by_drift = type(parts[0]), collections.defaultdict(list)
    for (model, _), part in zip(counts, parts, strict=True):
        by_drift[model.drift].append(part)
    drifts = tuple(map(kind.joined, by_drift.values()))
    draws = kind.identified(drifts, Subsets(*np.any(subsets, axis=1)))
    if doubtful := [m.name for (m, _), one in zip(counts, parts, strict=True) if not one.reliable]:
        message = (
            f"The sampler could not cover the posterior of {', '.join(doubtful)}, so these "
            "intervals are unreliable. Simplify the drift or the prior."
        )
        notices = [*notices, Notice("unreliable_posterior", message)]
    if partial := [name for name, values in draws.items() if np.isnan(values).any()]:
        drift = max(drifts, key=lambda part: part.size)
        message = (
            f"The intervals of {some(partial, 12)} take the likeliest drift as right. It has "
            f"{drift.size / total:.1%} of the draws."
        )
        notices = [*notices, Notice("likeliest_drift", message)]

    # The weighting and the resampling each add to the variance.
    variance = sum((one.size / total) ** 2 * (1 / one.ess + 1 / one.size) for one in parts)
    draws |= _typical_drifts(prepared, drifts)
    order = np.random.default_rng(seed).permutation(total)  # so that any slice is a fair sample
    return Posterior(
        draws={name: values[order] for name, values in draws.items()},
        models=tuple((model, count / total) for model, count in counts),
        coverage=coverage,
        ess=1 / variance,
        reliable=not doubtful,
        warnings=tuple(notices),
        prepared=prepared,
        _drifts=drifts,
    )


def _typical_drifts(
    prepared: "Prepared | Filtered", drifts: "Sequence[Draws | Population]"
) -> dict[str, np.ndarray]:
    """The drift at three quantiles of the states, the covariates' means and the median time."""
    states = np.unique(_state_quantiles(prepared, [0.1, 0.5, 0.9]))
    digits = next(d for d in range(3, 18) if len({f"{x:.{d}g}" for x in states}) == len(states))
    labels = [f"{x:.{digits + 1}g}" for x in states]
    columns = columns_at(prepared, None, len(states))
    curves = _curves(drifts, np.array(labels, float), columns, _median_time(prepared))
    return {f"drift({x})": values for x, values in zip(labels, curves.T, strict=True)}


def _state_quantiles(prepared: Comparable, levels: list[float]) -> np.ndarray:
    return np.quantile(prepared.increments.sample(PILOT).x, levels)


def _median_time(prepared: Comparable) -> float:
    times = prepared.increments.panel.time
    return float(np.nanmedian(times[:: max(len(times) // PILOT, 1)]))


def _curves(
    drifts: "Sequence[Draws | Population]", x: np.ndarray, columns: np.ndarray, time: Any
) -> np.ndarray:
    """(draws, points): the drift at each state, with that state's own `columns`."""
    return np.concatenate([part.curve(x, columns, np.full(len(x), time)) for part in drifts])
