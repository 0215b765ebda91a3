"""Correct an evidence for the nodes and the steps, by finer ones at a few posterior draws.

The ratio of two evidences is the posterior mean of the ratio of their likelihoods. The log of that
ratio is smooth in theta, so its regression on theta carries it from the probes to every draw.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sdebf_jax.inference.estimators.modes import LogDensity
from sdebf_jax.inference.estimators.results import resampled
from sdebf_jax.inference.spaces.space import log_sum
from sdebf_jax.mixed.evaluation import Effort, Evaluator

AXES = ("rule", "halvings")
MOST_PROBES = 2048
PROBES_A_SLOPE = 3  # fewer than that, and no regression is made
REACH = 4.0  # standard deviations of theta, beyond which the regression is held level
MOST_TILT = 4.0  # nats, by which the regression may move a draw's weight
MINOR = 0.4  # an error this share of another adds 8% to it
UNSEEN = 0.5  # times the scatter of the log ratio and that of its misfit
USUAL_PROBES = 64  # beyond which that falls in proportion
FASTEST = 0.25  # the least share of one rung's change that is taken to be left after it
ALIKE = 0.5  # of the goal: a correction that varies less over one posterior serves other models


class Weighted(NamedTuple):
    """Draws of a posterior."""

    thetas: np.ndarray  # (count, D)
    weights: np.ndarray  # (count,), summing to 1


@dataclasses.dataclass(eq=False)
class Remembered:
    """A function of some points, each of which is evaluated when it is first wanted."""

    function: LogDensity
    points: np.ndarray
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))

    def first(self, count: int) -> np.ndarray:
        """Its values at the first `count` points."""
        if len(more := self.points[len(self.values) : count]):
            self.values = np.append(self.values, self.function(more))
        return self.values[:count]


class Correction(NamedTuple):
    """What finer likelihoods add to a log evidence."""

    value: float = 0.0
    error: float = 0.0
    scatter: float = 0.0  # of the log ratio over the posterior

    def plus(self, other: "Correction") -> "Correction":
        errors = (math.hypot(*pair) for pair in zip(self[1:], other[1:], strict=True))
        return Correction(self.value + other.value, *errors)


class Stopping(NamedTuple):
    """When a correction stops."""

    goal: float  # its error, in nats
    work: float  # filter steps
    error: float = 0.0  # that the evidence has already

    @property
    def enough(self) -> float:
        """The goal, or an error that would add little to the present one."""
        return max(self.goal, MINOR * self.error)

    def sizes(self, function: "Evaluator | Gains", most: int) -> list[int]:
        """Numbers of points at which to evaluate it: one batch, and then doubling, up to `most`."""
        first = min(function.batch, most)
        last = max(min(most, self.work / function.work), first)
        return [first << power for power in range(int(math.log2(last / first)) + 1)]


@dataclasses.dataclass(frozen=True)
class Gains:
    """What the first rungs add to a log likelihood, at points theta (count, D)."""

    coarse: Evaluator

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        coarse = self.coarse(thetas)
        return sum((rung(thetas) - coarse for rung in self.rungs), np.zeros(len(thetas)))

    @property
    def rungs(self) -> list[Evaluator]:
        return [rung for axis in AXES if (rung := first_rung(self.coarse, axis))]

    @property
    def batch(self) -> int:
        return self.coarse.batch

    @property
    def work(self) -> int:
        return sum(one.work for one in (self.coarse, *self.rungs))


class Ladder(NamedTuple):
    """What one model found along one axis."""

    first: Correction  # to the first rung
    rest: Correction  # and from there on
    goal: float


class Refiner:
    """Corrects the models of one peak. Only the first climbs beyond the first rung."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Effort], Ladder] = {}

    def corrected(
        self, evaluator: Evaluator, draws: Weighted, limits: Stopping, rng: np.random.Generator
    ) -> tuple[Correction, Weighted]:
        """The whole correction, and the draws weighted for the first rungs."""
        total = Correction()
        for axis in AXES:
            known = self._known.get(key := (axis, evaluator.effort))
            known = known if known and known.goal <= limits.goal else None
            if known and known.first.scatter < ALIKE * limits.enough:
                total = total.plus(known.first).plus(Correction(0.0, known.first.scatter))
            elif rung := first_rung(evaluator, axis):
                first, draws = compare(evaluator, rung, draws, limits, rng)
                limits = limits._replace(error=math.hypot(limits.error, first.error))
                if known is None:
                    probes = draws.thetas[resampled(draws.weights, MOST_PROBES // 8, rng)]
                    rest = _remainder(rung, axis, first.value, probes, limits)
                    known = self._known[key] = Ladder(first, rest, limits.goal)
                total = total.plus(first)
            total = total.plus(known.rest) if known else total
        return total, draws


def first_rung(evaluator: Evaluator, axis: str) -> Evaluator | None:
    """The next finer likelihood that differs in kind: a rule must gain a radius."""
    finer = evaluator.finer(axis)
    return finer.finer(axis) if finer and axis == "rule" and finer.radii == 1 else finer


@np.errstate(all="ignore")
def compare(
    coarse: Evaluator, fine: Evaluator, draws: Weighted, limits: Stopping, rng: np.random.Generator
) -> tuple[Correction, Weighted]:
    """From as many probes as the limits ask for. The draws come back weighted for `fine`."""
    probes = resampled(draws.weights, MOST_PROBES, rng)
    roots = coarse.family.default_laws.root(draws.thetas)
    centre, sd = roots[probes].mean(axis=0), roots[probes].std(axis=0)
    varies = np.ptp(roots[probes], axis=0) > 0
    columns = np.nan_to_num((roots - centre[None]) / sd[None])[:, varies].clip(-REACH, REACH)
    gain = Remembered(lambda thetas: fine(thetas) - coarse(thetas), draws.thetas[probes])
    for size in limits.sizes(fine, min(MOST_PROBES, len(roots))):
        ratios = np.nan_to_num(gain.first(size), nan=-np.inf, neginf=-np.inf)
        if not np.isfinite(np.median(ratios)):
            return Correction(0.0, math.inf, math.inf), draws
        taken = probes[:size]
        fits = [_regressed(one, taken, ratios) for one in (columns, np.c_[columns, columns**2])]
        tilt, misfit = min(fits, key=lambda fit: mean_error(fit[1]))
        # A log ratio that is curved in theta has a long upper tail, which few probes mostly miss.
        unseen = UNSEEN * min(scatter(ratios), 1) * scatter(misfit) * min(USUAL_PROBES / size, 1)
        if (error := math.hypot(mean_error(misfit), unseen)) <= limits.enough:
            break
    logs = np.log(draws.weights) + tilt
    value = log_sum(logs) + log_sum(ratios - tilt[taken]) - math.log(size)
    # Weights that are less even than before add to the sampling's own error.
    weights = softmax(logs)
    uneven = math.sqrt(max(weights @ weights - draws.weights @ draws.weights, 0))
    found = Correction(value, math.hypot(error, uneven), scatter(ratios))
    return found, draws._replace(weights=weights)


def _regressed(
    columns: np.ndarray, taken: np.ndarray, ratios: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The fitted log ratio (count,) of every draw, and each probe's misfit when it is left out."""
    X, (low, high) = (
        columns[taken] - columns[taken].mean(axis=0)[None],
        np.quantile(ratios, [0.16, 0.84], method="nearest"),
    )
    if len(np.unique(taken)) < PROBES_A_SLOPE * X.shape[1] or not 0 < high - low < MOST_TILT:
        return np.zeros(len(columns)), ratios
    tamed = ratios.clip(2 * low - high, 2 * high - low)
    inverse = np.linalg.solve(X.T @ X + np.eye(X.shape[1]), X.T)
    slopes, leverage = inverse @ (tamed - tamed.mean()), np.sum(X * inverse.T, axis=1)
    misfit = (ratios - tamed.mean() - X @ slopes) / (1 - leverage)
    if mean_error(misfit) > mean_error(ratios):
        return np.zeros(len(columns)), ratios
    tilt = (columns - columns[taken].mean(axis=0)[None]) @ slopes
    return tilt.clip(-MOST_TILT, MOST_TILT), misfit


def mean_error(logs: np.ndarray) -> float:
    """Of the log of their exponentials' mean: as observed, or if larger as for log-normal ones."""
    observed = np.sum(softmax(logs) ** 2) - 1 / len(logs)
    return math.sqrt(max(observed, math.expm1(min(scatter(logs) ** 2, 9)) / len(logs)))


def scatter(logs: np.ndarray) -> float:
    """A standard deviation that a few extreme values do not disturb."""
    return float(np.subtract(*np.quantile(logs.clip(-1e6, 1e6), [0.84, 0.16]))) / 2


@np.errstate(all="ignore")
def _remainder(
    first: Evaluator, axis: str, change: float, probes: np.ndarray, limits: Stopping
) -> Correction:
    """What the likelihoods beyond the `first` rung add, which itself added `change`.

    `probes` (count, D) are draws under that rung. Rungs are tried until little is left, which is
    taken to be the last change times the factor by which it fell from the one before. The steps'
    error is of second order, so a third of their last change is yet to come.
    """
    rung, total = first, Correction()
    start = values = Remembered(first, probes)
    left = abs(change) * (1 if axis == "halvings" else 2 * FASTEST)
    while left > limits.enough and (finer := rung.finer(axis)):
        if finer.work * finer.batch > limits.work:
            break
        coarser, values = values, Remembered(finer, probes)
        for size in limits.sizes(finer, len(probes)):
            logs = np.array([one.first(size) - start.first(size) for one in (coarser, values)])
            if not (error := np.linalg.norm(np.subtract(*softmax(logs, axis=1)))) > limits.enough:
                break
        if not math.isfinite(step := log_sum(logs[1]) - log_sum(logs[0])):
            return Correction(0.0, math.inf)
        left = abs(step) * min(max(abs(step / change), FASTEST), 1)
        total, rung, change = total.plus(Correction(step, float(error))), finer, step
    return total.plus(Correction(change / 3 if axis == "halvings" else 0.0, left))
