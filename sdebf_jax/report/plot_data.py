"""The data as a ranking's plots show them: binned, or thinned."""

from typing import NamedTuple

import numpy as np

from sdebf_jax.analysis.mixed_ranking import MixedRanking
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.data.columns import Categories
from sdebf_jax.data.increments import Increments
from sdebf_jax.fitting.bands import Band
from sdebf_jax.inference.prepared import as_plain
from sdebf_jax.runtime import float64
from sdebf_jax.wording import find

PATHS = 8  # and the most groups, since each needs a colour
GROUPED_PATHS, FITTED_PATHS = 24, 4
PATH_POINTS = 600
FITTED_POINTS = 24  # of each path, few enough to tell a reading from its prediction
BINS = 15
FEWEST_IN_BIN = 10


class Binned(NamedTuple):
    """Weighted means of y in bins of x, with their standard errors."""

    x: np.ndarray
    y: np.ndarray
    error: np.ndarray


class Groups(NamedTuple):
    """A covariate that sorts the n individuals with an increment into a few groups."""

    labels: list[str]
    codes: np.ndarray  # (n,): indices of `labels`


class Trace(NamedTuple):
    """Values along one individual's path, with NaN where an increment is left out."""

    time: np.ndarray
    state: np.ndarray


def binned(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Binned:
    """In bins with equal shares of x. The weights are the precisions of y."""
    count = min(max(len(x) // FEWEST_IN_BIN, 1), BINS)
    bins = np.searchsorted(np.quantile(x, np.arange(1, count) / count), x)
    total, x, y = (np.bincount(bins, weights * value) for value in (1, x, y))
    total, x, y = total[total > 0], x[total > 0], y[total > 0]
    return Binned(x / total, y / total, total**-0.5)


def binned_drift(ranking: Ranking, band: Band) -> Binned:
    """The data's own dx / dt, less the fitted effects of the covariates and the individuals."""
    if isinstance(ranking, MixedRanking):
        tracks = ranking.described.tracks
        x, dt = tracks.readings.block.x, tracks.readings.block.dt
        found = binned(x, tracks.innovation / dt, (dt / tracks.sd) ** 2)
        return found._replace(y=found.y + np.interp(found.x, band.x, band.median))
    data = ranking.follow_ups.sample
    block, fitted = data.block, data.fitted
    means = np.broadcast_to(fitted.summary.centre[:, None], block.g.shape)
    seen = fitted.drift(block.x, means) + fitted.innovations(block) / np.sqrt(block.dt)
    return binned(block.x, seen, block.dt / data.sigma**2)


def residuals(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """The time at which each increment ends, and the standardised residual that the checks read."""
    time = ranking.prepared.increments.panel.time
    if isinstance(ranking, MixedRanking):
        return time[ranking.described.tracks.readings.rows + 1], ranking.described.tracks.z
    return time[ranking.follow_ups.sample.rows + 1], ranking.follow_ups.sample.z


def groups(ranking: Ranking) -> Groups | None:
    """The likeliest category or two-valued covariate that is constant within individuals."""
    increments, panel = ranking.prepared.increments, ranking.prepared.increments.panel
    for name in sorted(increments.groups, key=lambda name: -ranking.inclusion.get(name, 0)):
        column = panel.covariates[find(name, panel.covariates)]
        numbers, labels = (
            (column.codes, column.levels) if isinstance(column, Categories) else (column, None)
        )
        values = np.where(increments.used, numbers, np.nan)
        low, high = (end.reduceat(values, panel.offsets[:-1]) for end in (np.fmin, np.fmax))
        levels, codes = np.unique(low[increments.active], return_inverse=True)
        if not (low < high).any() and 2 <= len(levels) <= (2 if labels is None else PATHS):
            shown = [f"{level:g}" if labels is None else labels[int(level)] for level in levels]
            return Groups([f"{name}={level}" for level in shown], codes)
    return None


def chosen(codes: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` individuals, evenly spaced through each group of `codes` (n,)."""
    members = [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]
    each = max(count // len(members), 1)
    return np.unique([one[np.linspace(0, len(one) - 1, each).astype(int)] for one in members])


def observed(increments: Increments, individual: int) -> Trace:
    """The whole path of one of the panel's individuals."""
    panel = increments.panel
    span = slice(panel.offsets[individual], panel.offsets[individual + 1])
    time, state = panel.time[span], panel.state[span]
    if len(time) > PATH_POINTS:
        kept = _envelope(state)
        return Trace(time[kept], state[kept])
    breaks = np.flatnonzero(~increments.used[span][:-1]) + 1
    return Trace(np.insert(time, breaks, np.nan), np.insert(state, breaks, np.nan))


@float64()
def predicted(ranking: Ranking, individual: int) -> tuple[Trace, Trace]:
    """Its first readings, and the best model's prediction of each from those before it."""
    increments, panel = ranking.prepared.increments, ranking.prepared.increments.panel
    first, last = panel.offsets[individual : individual + 2]
    rows = first + np.flatnonzero(increments.used[first:last])[:FITTED_POINTS]
    if isinstance(ranking, MixedRanking):
        tracks = ranking.described.tracks
        expected = tracks.predicted[np.searchsorted(tracks.readings.rows, rows)]
    else:
        block = increments.at(rows)
        drift = as_plain(ranking.prepared).fitted(ranking.best).drift(block.x, block.g)
        expected = block.x + drift * block.dt
    span = slice(rows[0], rows[-1] + 2)
    line = np.full(span.stop - span.start, np.nan)
    line[rows - rows[0]] = panel.state[rows]  # a run of increments starts from its first reading
    line[rows - rows[0] + 1] = expected
    return Trace(panel.time[span], panel.state[span]), Trace(panel.time[span], line)


def _envelope(state: np.ndarray) -> np.ndarray:
    """The lowest and highest point of each short stretch, so that thinning hides no spike."""
    width = -(-len(state) // (PATH_POINTS // 2))
    table = np.pad(state, (0, -len(state) % width), "edge").reshape(-1, width)
    starts = np.arange(len(table)) * width
    return np.union1d(starts + table.argmin(axis=1), starts + table.argmax(axis=1))
