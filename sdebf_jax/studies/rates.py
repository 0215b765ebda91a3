"""Convergence rates with 95% intervals, from values of shape (replicates, len(n)).

Replicates are independent and the n within one are not, so every interval comes from the spread
between replicates. A replicate that lacks a value which an estimate needs is left out of it.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sdebf_jax.inference.estimates import Estimate

LEVEL = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + LEVEL) / 2)
LARGEST_N = 1e15  # beyond this, an n that is needed counts as infinite
MOST_UNRELIABLE = 0.1  # share of the values at one n, beyond which the rest are a biased sample
VARIANCE_SLACK = 2.0  # factor by which the variance of log B_n may miss the theory's range


UNKNOWN = Estimate(np.nan, np.nan, np.nan)


class Rates(NamedTuple):
    """How log I_n behaves at large n. A rate that does not apply to the model's delta is None.

    When the horizon grows, read T or nT for n.
    """

    limit: Estimate  # of log I_n / n; the theory says -delta
    discrepancy: Estimate  # limit + delta, with the errors of both; the theory says 0
    exponent: Estimate | None  # of n in |log I_n / n + delta|; -1/2
    spread_exponent: Estimate | None  # of n in the standard deviation of log I_n / n; -1/2
    log_n_coefficient: Estimate | None  # in log I_n when delta = 0; -d/2
    fitted_from: float  # the least n behind `exponent` or `log_n_coefficient`
    asymptotic: bool  # False: the grid ends before `exponent` can be expected to reach -1/2


class Growth(NamedTuple):
    """What the theory says of log B_n beyond its trend, when two deltas differ."""

    gap_error: float = 0.0  # standard error of the trend's slope in n
    variance: tuple[float, float] = (0.0, np.inf)  # the range of what each individual adds
    parameters: int = 0  # of both models: each adds half a chi-square, whatever n is


def trusted(values: np.ndarray, reliable: np.ndarray) -> np.ndarray:
    """`values` with NaN for the unreliable ones, and for all at an n where those are common."""
    finite = np.isfinite(values)
    common = (finite & ~reliable).sum(axis=0) > MOST_UNRELIABLE * finite.sum(axis=0)
    return np.where(reliable & ~common, values, np.nan)


def convergence(
    log_in: np.ndarray, n: np.ndarray, delta: np.ndarray, delta_error: float, dimension: int
) -> Rates:
    """The limit and the rates, from the n at which there are values.

    Args:
        log_in: (replicates, len(n)).
        n: The amount of data at each point, never decreasing: n, T or nT.
        delta: (len(n),) for each unit of that amount. It varies if the horizon does.
        delta_error: Its standard error at the last point.
        dimension: d.
    """
    if (known := np.isfinite(log_in).any(axis=0)).any():
        log_in, n, delta = log_in[:, known], n[known], delta[known]
    measured, upper = limit(log_in, n, dimension), upper_half(n)
    missed = discrepancy(measured, limit(-(delta * n)[None], n, 0).value, delta_error)
    if not delta.any():
        slope = log_n_coefficient(log_in[:, upper], n[upper])
        return Rates(measured, missed, None, None, slope, n[upper][0].item(), True)
    used = asymptotic(n, delta[-1], dimension)
    long_enough = bool(used.any() and n[-1] >= 10 * n[used][0])
    if not long_enough:
        used = n >= np.max(n, where=10 * n <= n[-1], initial=0)
    ratio = log_in / n
    slope = exponent((ratio + delta)[:, used], n[used], delta_error)
    spread = spread_exponent(ratio[:, upper | used], n[upper | used])
    return Rates(measured, missed, slope, spread, None, n[used][0].item(), long_enough)


def finite_mean(values: np.ndarray) -> np.ndarray:
    """Over the replicates that have a value, and NaN if none has."""
    return np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)


def jackknife_weights(count: int) -> np.ndarray:
    """(1 + count, count): ones for all the samples, and then with each left out in turn."""
    return np.vstack([np.ones(count), 1 - np.eye(count)])


def jackknife_error(left_out: np.ndarray) -> np.ndarray:
    """The standard error of a statistic, from its values with each sample left out in turn."""
    return np.sqrt(len(left_out) - 1) * np.std(left_out, axis=0)


def limit(values: np.ndarray, n: np.ndarray, dimension: int) -> Estimate:
    """The limit of values / n, where values = limit n - (dimension / 2) log n + constant + noise.

    The gain from an earlier n is free of the constant, which biases values / n itself. So
    one n gives no limit.
    """
    known = np.isfinite(values).any(axis=0)
    values, n = values[:, known], n[known]
    if len(np.unique(n)) < 2:
        return UNKNOWN
    j = earlier(n)
    gain = values[:, -1] - values[:, j] + dimension / 2 * np.log(n[-1] / n[j])
    return _mean(gain / (n[-1] - n[j]))


def earlier(n: np.ndarray) -> int:
    """The position of the last n at or below a quarter of the largest, or else of the first."""
    return int(np.flatnonzero(4 * n <= n[-1]).max(initial=0))


def discrepancy(measured: Estimate, theory: float, error: float) -> Estimate:
    """measured - theory, with an interval that includes the theory's own standard error."""
    reach = np.hypot(measured.high - measured.value, _Z * error)
    return Estimate(*(measured.value - theory + reach * np.array([0, -1, 1])).tolist())


def asymptotic(n: np.ndarray, delta: float, dimension: int) -> np.ndarray:
    """Where the noise of log I_n, at least about sqrt(2 delta n), is twice its term in log n."""
    return 2 * np.abs(delta) * n >= 4 * (1 + dimension / 2 * np.log(n)) ** 2


def upper_half(n: np.ndarray) -> np.ndarray:
    """The upper half of a grid on a logarithmic scale, with at least two points if it has them."""
    return (n.astype(float) ** 2 >= float(n[0]) * n[-1]) | (n >= n[-2:][0])


def exponent(distance: np.ndarray, n: np.ndarray, error: float = 0.0) -> Estimate:
    """The slope of the log root mean square of `distance` against log n.

    `error` is the standard error of a constant that was subtracted from every distance.
    """

    def slope(mean: np.ndarray, square: np.ndarray, shift: float = 0.0) -> np.ndarray:
        return _slope(np.log(square + 2 * shift * mean + shift * shift) / 2, n)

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
    growth: Growth = Growth(),  # noqa: B008
) -> Estimate:
    """The n from which log B_n stays above `goal` with the given probability.

    The (1 - probability) quantile of log B_n is followed to where it last crosses the goal. The
    interval does the same with the order statistics that bracket that quantile, so it assumes no
    distribution, and its upper end is infinite if the replicates are too few to bracket it.
    Beyond the grid it also allows for the errors in the trend and in the growth of the spread.

    Args:
        log_b: The log Bayes factors.
        n: Their grid.
        goal: The log of the Bayes factor to reach.
        probability: The chance of reaching it.
        trend: The theory's growth of log B_n, which carries it between and beyond the grid.
        diffusive: Whether the spread of log B_n grows like sqrt(n), or else stays as it is.
        growth: What else the theory says, if it is diffusive.
    """
    from scipy.special import bdtr

    usable = np.isfinite(log_b).mean(axis=0) >= 0.5
    rest, n = log_b[:, usable] - trend(n[usable]), n[usable]
    rest = np.sort(rest[np.isfinite(rest).all(axis=1)], axis=0)
    if not rest.size:
        return UNKNOWN
    count, z = len(rest), statistics.NormalDist().inv_cdf(probability)
    fine = np.union1d(n, np.geomspace(n[0], LARGEST_N, 8192).round())
    axis = np.sqrt if diffusive else np.log
    further, spread = np.maximum(fine - n[-1], 0), rest[:, -1].std(ddof=min(count - 1, 1))
    # (3, len(fine)): how far the quantile falls behind the trend, at the estimate and at its ends.
    lag = np.zeros((3, len(fine)))
    if diffusive:
        variance = np.array(_variance_rate(spread, count, n[-1], growth))
        lag = z * (np.sqrt(spread**2 + np.outer(variance, further)) - spread)
    doubt = _Z * growth.gap_error * further

    def crossing(quantile: np.ndarray, behind: np.ndarray) -> float:
        beyond = quantile[-1] - behind
        curve = np.where(fine > n[-1], beyond, np.interp(axis(fine), axis(n), quantile))
        short = np.flatnonzero(curve + trend(fine) < goal)
        return float(np.append(fine, np.inf)[short[-1] + 1 if len(short) else 0])

    # The chance that the quantile lies below each order statistic.
    below = bdtr(np.arange(count), count, 1 - probability)
    under, over = np.flatnonzero(below <= (1 - LEVEL) / 2), np.flatnonzero(below >= (1 + LEVEL) / 2)
    return Estimate(
        crossing(np.quantile(rest, 1 - probability, axis=0, method="median_unbiased"), lag[0]),
        crossing(rest[over[0]], lag.min(axis=0) - doubt) if len(over) else 1.0,
        crossing(rest[under[-1]], lag.max(axis=0) + doubt) if len(under) else np.inf,
    )


def _variance_rate(spread: float, count: int, n: int, growth: Growth) -> Estimate:
    """v, where log B_n has the variance v n + c and the standard deviation `spread` at this n.

    On a short grid c, from the chi-squares, hides v n. The theory's range then narrows what the
    replicates allow, unless they contradict it.
    """
    from scipy.special import chdtri

    freedom, (least, most) = max(count - 1, 1), growth.variance
    low, high = spread**2 * freedom / chdtri(freedom, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]) / n
    low = max(low - 2 * growth.parameters / n, 0)  # c is about 1/2 for each, with a long tail
    value = max(spread**2 - growth.parameters / 2, 0) / n
    if low <= most * VARIANCE_SLACK and least / VARIANCE_SLACK <= high:
        low, high = max(low, least / VARIANCE_SLACK), min(high, most * VARIANCE_SLACK)
        value = np.clip(value, least, most)
    return Estimate(float(np.clip(value, low, high)), low, high)


def _slope(values: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Of least-squares lines against log n, along the last axis."""
    x = np.log(n) - np.log(n).mean()
    return values @ x / (x @ x) if n[0] < n[-1] else np.full(values.shape[:-1], np.nan)


def _interval(value: float, error: float, count: int) -> Estimate:
    from scipy.special import stdtrit

    reach = stdtrit(count - 1, (1 + LEVEL) / 2) * error if count > 1 else np.nan
    return Estimate(float(value), float(value - reach), float(value + reach))


def _mean(values: np.ndarray) -> Estimate:
    values = values[np.isfinite(values)]
    if not len(values):
        return UNKNOWN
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
        return UNKNOWN
    whole = [moment.mean(axis=0) for moment in moments]
    error = jackknife_error(statistic(*((m.sum(axis=0) - m) / (count - 1) for m in moments)))
    error = np.hypot(error, swing(*whole) / 2 if swing else 0)
    return _interval(float(statistic(*whole)), float(error), count)
