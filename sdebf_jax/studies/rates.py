"""Convergence rates with 95% intervals, from values of shape (replicates, len(n)).

Replicates are independent and the n within one are not, so every interval comes from the spread
between replicates. A replicate that lacks a value which an estimate needs is left out of it.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + LEVEL) / 2)
LARGEST_N = 1e15  # beyond this, an n that is needed counts as infinite


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN if there are too few replicates."""

    value: float
    low: float
    high: float


def jackknife_error(left_out: np.ndarray) -> np.ndarray:
    """The standard error of a statistic, from its values with each sample left out in turn."""
    return np.sqrt(len(left_out) - 1) * np.std(left_out, axis=0)


def limit(values: np.ndarray, n: np.ndarray, dimension: int) -> Estimate:
    """The limit of values / n, where values = limit n - (dimension / 2) log n + constant + noise.

    The gain from an earlier n is free of the constant, which biases values / n itself.
    """
    earlier = np.flatnonzero(4 * n <= n[-1])
    if not len(earlier):
        return _mean(values[:, -1] / n[-1])
    j = earlier[-1]
    gain = values[:, -1] - values[:, j] + dimension / 2 * np.log(n[-1] / n[j])
    return _mean(gain / (n[-1] - n[j]))


def discrepancy(measured: Estimate, theory: float, error: float) -> Estimate:
    """measured - theory, with an interval that includes the theory's own standard error."""
    reach = np.hypot(measured.high - measured.value, _Z * error)
    return Estimate(*(measured.value - theory + reach * np.array([0, -1, 1])).tolist())


def asymptotic(n: np.ndarray, delta: float, dimension: int) -> np.ndarray:
    """Where the noise of log I_n, at least about sqrt(2 delta n), is twice its term in log n."""
    return 2 * delta * n >= 4 * (1 + dimension / 2 * np.log(n)) ** 2


def upper_half(n: np.ndarray) -> np.ndarray:
    """The upper half of a grid on a logarithmic scale, with at least two points if it has them."""
    return (n.astype(float) ** 2 >= float(n[0]) * n[-1]) | (n >= n[-2:][0])


def exponent(distance: np.ndarray, n: np.ndarray, error: float = 0.0) -> Estimate:
    """The slope of the log root mean square of `distance` against log n.

    `error` is the standard error of a constant that was subtracted from every distance.
    """

    def slope(mean: np.ndarray, square: np.ndarray, shift: float = 0.0) -> np.ndarray:
        return _slope(np.log(square + 2 * shift * mean + shift**2) / 2, n)

    def swing(mean: np.ndarray, square: np.ndarray) -> float:
        return np.ptp([slope(mean, square, shift) for shift in (-error, 0, error)])

    return _from_moments(distance, slope, swing)


def spread_exponent(values: np.ndarray, n: np.ndarray) -> Estimate:
    """The slope of the log standard deviation between replicates against log n."""
    centred = values - values[np.isfinite(values).all(axis=1).argmax()]
    return _from_moments(centred, lambda mean, square: _slope(np.log(square - mean**2) / 2, n))


def log_n_coefficient(values: np.ndarray, n: np.ndarray) -> Estimate:
    """The slope of values against log n."""
    return _mean(_slope(values, n))


def choices(log_in: np.ndarray) -> np.ndarray:
    """(3, len(n), models): how often each model leads, and the ends of its Wilson interval.

    Args:
        log_in: (replicates, len(n), models). Equal leaders share a replicate.
    """
    complete = np.isfinite(log_in).all(axis=2, keepdims=True)
    leads = complete & (log_in >= log_in.max(axis=2, keepdims=True) - 1e-9)
    wins = np.sum(leads / np.maximum(leads.sum(axis=2, keepdims=True), 1), axis=0)
    return wilson(wins, complete.sum(axis=0))


@np.errstate(invalid="ignore")
def wilson(wins: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """(3, ...): a share, and the ends of its Wilson interval."""
    centre = (wins + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * np.sqrt(np.abs(wins * (count - wins)) / count + _Z**2 / 4) / (count + _Z**2)
    return np.clip([wins / count, centre - reach, centre + reach], 0, 1)


def n_needed(
    log_b: np.ndarray,
    n: np.ndarray,
    goal: float,
    probability: float,
    trend: Callable[[np.ndarray], np.ndarray],
    diffusive: bool,
) -> Estimate:
    """The n from which log B_n stays above `goal` with the given probability.

    The (1 - probability) quantile of log B_n is followed to where it last crosses the goal. The
    interval does the same with the order statistics that bracket that quantile, so it assumes no
    distribution, and its upper end is infinite if the replicates are too few to bracket it.

    Args:
        log_b: The log Bayes factors.
        n: Their grid.
        goal: The log of the Bayes factor to reach.
        probability: The chance of reaching it.
        trend: The theory's growth of log B_n, which carries it between and beyond the grid.
        diffusive: Whether the spread of log B_n grows like sqrt(n), or else stays as it is.
    """
    from scipy.special import bdtr

    usable = np.isfinite(log_b).mean(axis=0) >= 0.5
    rest, n = log_b[:, usable] - trend(n[usable]), n[usable]
    rest = np.sort(rest[np.isfinite(rest).all(axis=1)], axis=0)
    if not rest.size:
        return Estimate(np.nan, np.nan, np.nan)
    count = len(rest)
    fine = np.union1d(n, np.geomspace(n[0], LARGEST_N, 8192).round())
    axis = np.sqrt if diffusive else np.log
    growth = np.sqrt(fine / n[-1]) if diffusive else 1.0

    def crossing(quantile: np.ndarray) -> float:
        beyond = rest[:, -1].mean() + (quantile[-1] - rest[:, -1].mean()) * growth
        curve = np.where(fine > n[-1], beyond, np.interp(axis(fine), axis(n), quantile))
        short = np.flatnonzero(curve + trend(fine) < goal)
        return float(np.append(fine, np.inf)[short[-1] + 1 if len(short) else 0])

    # The chance that the quantile lies below each order statistic.
    below = bdtr(np.arange(count), count, 1 - probability)
    under, over = np.flatnonzero(below <= (1 - LEVEL) / 2), np.flatnonzero(below >= (1 + LEVEL) / 2)
    return Estimate(
        crossing(np.quantile(rest, 1 - probability, axis=0, method="median_unbiased")),
        crossing(rest[over[0]]) if len(over) else 1.0,
        crossing(rest[under[-1]]) if len(under) else np.inf,
    )


def _slope(values: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Of least-squares lines against log n, along the last axis."""
    x = np.log(n) - np.log(n).mean()
    return values @ x / (x @ x) if len(n) > 1 else np.full(values.shape[:-1], np.nan)


def _interval(value: float, error: float, count: int) -> Estimate:
    from scipy.special import stdtrit

    reach = stdtrit(count - 1, (1 + LEVEL) / 2) * error if count > 1 else np.nan
    return Estimate(float(value), float(value - reach), float(value + reach))


def _mean(values: np.ndarray) -> Estimate:
    values = values[np.isfinite(values)]
    if not len(values):
        return Estimate(np.nan, np.nan, np.nan)
    return _interval(values.mean(), values.std() / np.sqrt(max(len(values) - 1, 1)), len(values))


@np.errstate(all="ignore")  # too few replicates give NaN
def _from_moments(
    values: np.ndarray,
    statistic: Callable[..., np.ndarray],
    swing: Callable[..., float] | None = None,
) -> Estimate:
    """A function of the mean and the mean square at each n, with a jackknife interval.

    `swing` gives its range under one standard error, up and down, from another source.
    """
    values = values[np.isfinite(values).all(axis=1)]
    count, moments = len(values), (values, values**2)
    if not count:
        return Estimate(np.nan, np.nan, np.nan)
    whole = [moment.mean(axis=0) for moment in moments]
    error = jackknife_error(statistic(*((m.sum(axis=0) - m) / (count - 1) for m in moments)))
    error = np.hypot(error, swing(*whole) / 2 if swing else 0)
    return _interval(float(statistic(*whole)), float(error), count)
