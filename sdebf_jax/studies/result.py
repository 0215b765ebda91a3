"""What a sweep finds: log I_n for each model, its convergence, and comparisons between models."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sdebf_jax.display import Displayed, views
from sdebf_jax.notices import Notice
from sdebf_jax.studies import rates
from sdebf_jax.studies.checkpoint import FAILED
from sdebf_jax.studies.limit import Limit
from sdebf_jax.studies.rates import Estimate, Rates
from sdebf_jax.wording import find

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Accuracy(NamedTuple):
    """One model's estimator, with its cost and its errors in nats. Arrays are (len(n),)."""

    method: str
    draws: int | None  # the most that the method may use
    seconds: np.ndarray  # for one evidence by itself, once compiled
    reference: str  # a model's name, which may be its own
    actual_error: np.ndarray  # root mean square, against the reference; NaN for that model itself
    bias: np.ndarray  # the mean of the same differences
    stated_error: np.ndarray  # root mean square of the errors that the method gives
    reliable_share: np.ndarray
    collapses_at: int | None  # the n from which most values stay unreliable


@dataclasses.dataclass(frozen=True, eq=False)
class Trajectories:
    """One model in a sweep. The arrays have the shape (replicates, len(n)).

    Attributes:
        n: The grid.
        log_in: log I_n of (2.6): the log evidence minus the truth's log likelihood.
        error: Its numerical error.
        reliable: Whether that error is small and can be trusted.
        method: How each value was computed, or why it is NaN.
        limit: Delta and the closest coefficients, computed without these values.
        estimation: Its estimator's errors and cost, if any model names its method or draws.
    """

    n: np.ndarray
    log_in: np.ndarray
    error: np.ndarray
    reliable: np.ndarray
    method: np.ndarray
    limit: Limit
    estimation: Accuracy | None = None

    @property
    def name(self) -> str:
        return self.limit.name

    @property
    def delta(self) -> float:
        return self.limit.delta

    @property
    def delta_error(self) -> float:
        return self.limit.delta_error

    @property
    def doubtful(self) -> np.ndarray:
        """Where there is a value, but not a reliable one."""
        return np.isfinite(self.log_in) & ~self.reliable

    def failures(self) -> tuple[np.ndarray, str]:
        """Where the model could not be scored though no path exploded, and the first reason."""
        failed = np.zeros(self.log_in.shape, bool)
        failed[~self.reliable] = [label.startswith(FAILED) for label in self.method[~self.reliable]]
        return failed, self.method[failed][0].removeprefix(FAILED) if failed.any() else ""

    @functools.cached_property
    def trusted(self) -> np.ndarray:
        """`log_in` as every rate uses it: NaN if unreliable, or if over a tenth at its n are."""
        return rates.trusted(self.log_in, self.reliable)

    @functools.cached_property
    def rates(self) -> Rates:
        """The measured limit and rate, with intervals."""
        delta = np.full(len(self.n), self.delta)
        d = self.limit.dimension
        return rates.convergence(self.trusted, self.n, delta, self.delta_error, d)


class Comparison(NamedTuple):
    """B_n, the Bayes factor of one model against another (Corollaries 6 and 13)."""

    first: str
    second: str
    log_bn: np.ndarray  # (replicates, len(n))
    error: np.ndarray  # its numerical error
    limit: Estimate  # of log B_n / n
    delta_difference: float  # the second's delta minus the first's: the theory's limit
    delta_difference_error: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Displayed):
    """The result of `sweep`. `result[name]` or `result[position]` gives one model.

    Attributes:
        n: The grid, increasing.
        models: Each candidate's values, in the order given.
        seed: The study's seed.
        exploded: (replicates, len(n)) paths that exploded among the first n. Such values are NaN.
        warnings: What limits the results.
        bayes_factor: The Bayes factor for which `n_needed` and the summary answer by default.
        probability: Likewise, the chance of reaching it.
        at: In a cell of a grid, its settings.
        device: The kind of device that last simulated its data sets, or "" if that is not known.
        kernel: Its loop: "native" or "loop" on a CPU, and "fused" or "plain" on a GPU.
    """

    n: np.ndarray
    models: tuple[Trajectories, ...]
    seed: int
    exploded: np.ndarray
    warnings: tuple[Notice, ...]
    bayes_factor: float = 100.0
    probability: float = 0.8
    at: dict[str, Any] = dataclasses.field(default_factory=dict)
    device: str = ""
    kernel: str = ""

    def __getitem__(self, model: str | int) -> Trajectories:
        if isinstance(model, str):
            names = [candidate.name for candidate in self.models]
            model = names.index(find(model, names, "model"))
        return self.models[model]

    @property
    def replicates(self) -> int:
        return len(self.exploded)

    @property
    def rivals(self) -> list[Trajectories]:
        """The models that compete. Of those that differ only in their estimators, the reference."""
        return [m for m in self.models if not m.estimation or m.estimation.reference == m.name]

    @property
    def best(self) -> Trajectories:
        """The model that wins in the limit: the least delta, then the least d, then most wins."""
        nearest = min(self.rivals, key=lambda model: np.nan_to_num(model.delta, nan=np.inf))
        equals = [m for m in self.rivals if m is nearest or _gap(nearest, m) == 0]
        fewest = min(model.limit.dimension for model in equals)
        tied = [model for model in equals if model.limit.dimension == fewest]
        wins = rates.choices(np.stack([model.trusted for model in tied], axis=2))[0]
        known = wins[np.isfinite(wins).all(axis=1)]
        return tied[known[-1].argmax() if len(known) else 0]

    def log_bn(self, first: str | int, second: str | int) -> np.ndarray:
        """log B_n of `first` against `second`, (replicates, len(n))."""
        return self[first].log_in - self[second].log_in

    def compare(self, first: str | int, second: str | int) -> Comparison:
        """log B_n with its errors, and its measured limit beside the theory's."""
        a, b, log_bn = self[first], self[second], self.log_bn(first, second)
        limit = rates.limit(a.trusted - b.trusted, self.n, a.limit.dimension - b.limit.dimension)
        error = np.hypot(a.error, b.error)
        return Comparison(a.name, b.name, log_bn, error, limit, b.delta - a.delta, _gap_error(a, b))

    def comparisons(self) -> list[Comparison]:
        """The best model against each of the others."""
        best = self.best
        return [self.compare(best.name, model.name) for model in self.rivals if model is not best]

    def choices(self) -> dict[str, Estimate]:
        """For each model, the chance at each n that its evidence is the highest, as arrays."""
        table = rates.choices(np.stack([model.trusted for model in self.rivals], axis=2))
        blank = {model.name: Estimate(*np.full((3, len(self.n)), np.nan)) for model in self.models}
        return blank | {
            model.name: Estimate(*table[:, :, i]) for i, model in enumerate(self.rivals)
        }

    def estimators(self) -> dict[str, Accuracy]:
        """Each model's errors and cost at each n, if any model names its method or draws."""
        return {model.name: model.estimation for model in self.models if model.estimation}

    def power(self, model: str | int, bayes_factor: float | None = None) -> Estimate:
        """The chance at each n that `model` beats every other by `bayes_factor`, as arrays."""
        factor = self.bayes_factor if bayes_factor is None else bayes_factor
        check_goal(factor, self.probability)
        own = self[model]
        same = own.estimation.reference if own.estimation else own.name
        rivals = [other.trusted for other in self.rivals if other.name != same]
        lead = own.trusted - np.max(rivals, axis=0) if rivals else np.nan * own.trusted
        wins, count = (lead > math.log(factor)).sum(axis=0), np.isfinite(lead).sum(axis=0)
        return Estimate(*rates.wilson(wins, count))

    def n_needed(
        self,
        first: str | int,
        second: str | int,
        bayes_factor: float | None = None,
        probability: float | None = None,
    ) -> Estimate:
        """The n from which `first` beats `second` by `bayes_factor`, with `probability`.

        Beyond the grid, log B_n is continued along the theory's trend, n (delta_2 - delta_1) +
        (d_2 - d_1) / 2 log n. An answer at the grid's first n means that n or fewer, and an
        infinite one means never.
        """
        factor = self.bayes_factor if bayes_factor is None else bayes_factor
        chance = self.probability if probability is None else probability
        check_goal(factor, chance)
        a, b = self[first], self[second]
        log_bn, gap = a.trusted - b.trusted, _gap(a, b)
        extra, upper = b.limit.dimension - a.limit.dimension, rates.upper_half(self.n)
        # Models with equal deltas drift apart like sqrt(n), unless their closest drifts are one.
        apart = rates.spread_exponent(log_bn[:, upper], self.n[upper]).value > 0.25
        # An individual adds a variance of about the squared distance between the closest drifts,
        # each of which lies sqrt(2 delta) from the truth.
        near, far = np.sqrt(2 * np.abs([a.delta, b.delta]))
        growth = rates.Growth(
            _gap_error(a, b) if gap else 0.0,
            ((far - near) ** 2, (far + near) ** 2) if min(a.delta, b.delta) >= 0 else (0, np.inf),
            a.limit.dimension + b.limit.dimension,
        )
        return rates.n_needed(
            log_bn,
            self.n,
            math.log(factor),
            chance,
            lambda n: gap * n + extra / 2 * np.log(n),
            gap != 0 or (abs(a.delta) > 0 and apart),
            growth,
        )

    def to_frame(self) -> "pd.DataFrame":
        """One row for each model, replicate and n."""
        return tidy(self.models, np.arange(self.replicates)[:, None], self.n)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as `sdebf sweep --json` prints it."""
        choices, estimators = self.choices(), self.estimators()
        return {
            "n": self.n,
            "replicates": self.replicates,
            "seed": self.seed,
            "device": self.device,
            "kernel": self.kernel,
            "models": [
                {key: value for key, value in model.limit.to_dict().items() if key != "warnings"}
                | {"log_in": model.log_in, "error": model.error, "reliable": model.reliable}
                | {"rates": model.rates, "chosen": choices[model.name]}
                | {"power": self.power(model.name), "jackknife": model.limit.jackknife}
                | ({"estimator": estimators[model.name]} if estimators else {})
                for model in self.models
            ],
            "bayes_factor": self.bayes_factor,
            "probability": self.probability,
            "comparisons": [
                pair._asdict() | {"n_needed": self.n_needed(pair.first, pair.second)}
                for pair in self.comparisons()
            ],
            "exploded": self.exploded,
            "warnings": self.warnings,
        }

    def plot(self) -> "Figure":
        """Trajectories and bands against n, the -delta lines, the rates and the choices."""
        return views().plot(self)


def check_goal(bayes_factor: float, probability: float) -> None:
    if not 0 < bayes_factor < math.inf:
        raise ValueError(f"bayes_factor must be a positive number, got {bayes_factor!r}.")
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, got {probability!r}.")


def tidy(models: tuple[Trajectories, ...], replicate: np.ndarray, n: np.ndarray) -> "pd.DataFrame":
    """A long table of models whose values broadcast against `replicate` and `n`."""
    import pandas as pd

    def rows(model: Trajectories) -> pd.DataFrame:
        arrays = np.broadcast_arrays(
            replicate, n, model.log_in, model.error, model.reliable, model.method
        )
        names = "replicate", "n", "log_in", "error", "reliable", "method"
        columns = dict(zip(names, map(np.ravel, arrays), strict=True))
        limit = {"delta": model.delta, "delta_error": model.delta_error}
        return pd.DataFrame({"model": model.name, **columns, **limit})

    return pd.concat(map(rows, models), ignore_index=True)


def _gap_error(a: Trajectories, b: Trajectories) -> float:
    """The error of the deltas' difference. They share their paths, so much of it cancels."""
    return float(rates.jackknife_error(b.limit.jackknife - a.limit.jackknife))


def _gap(a: Trajectories, b: Trajectories) -> float:
    """b's delta minus a's, or 0 if their errors cannot tell them apart."""
    gap = b.delta - a.delta
    noise = 3 * _gap_error(a, b) + 1e-9 * max(abs(a.delta), abs(b.delta))
    return 0.0 if abs(gap) <= noise and (a.delta == 0) == (b.delta == 0) else gap
