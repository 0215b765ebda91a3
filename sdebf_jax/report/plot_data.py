"""The data as a ranking's plots show them: binned, or thinned."""

from typing import NamedTuple

import numpy as np

from sdebf_jax.checks.sample import ResidualSample
from sdebf_jax.data.increments import Increments

PATHS = 8
PATH_POINTS = 600
BINS = 15
FEWEST_IN_BIN = 10


class Binned(NamedTuple):
    """The data's own drift in bins of the state, moved to the covariates' means."""

    x: np.ndarray
    drift: np.ndarray
    error: np.ndarray


class Trace(NamedTuple):
    """One individual's path, with NaN where an increment is left out."""

    label: str
    time: np.ndarray
    state: np.ndarray


def binned(data: ResidualSample) -> Binned:
    """Weighted means of dx / dt, less the fitted effects of the covariates."""
    block, fitted = data.block, data.fitted
    means = np.broadcast_to(fitted.summary.centre[:, None], block.g.shape)
    seen = fitted.drift(block.x, means) + fitted.innovations(block) / np.sqrt(block.dt)
    count = min(max(len(seen) // FEWEST_IN_BIN, 1), BINS)
    bins = np.searchsorted(np.quantile(block.x, np.arange(1, count) / count), block.x)
    weights = block.dt / data.sigma**2
    total, x, drift = (np.bincount(bins, weights * value) for value in (1, block.x, seen))
    total, x, drift = total[total > 0], x[total > 0], drift[total > 0]
    return Binned(x / total, drift / total, total**-0.5)


def traces(increments: Increments) -> list[Trace]:
    """The paths of a few individuals, evenly spaced through the panel."""
    panel = increments.panel
    active = np.flatnonzero(increments.active)
    found = []
    for i in np.unique(active[np.linspace(0, len(active) - 1, PATHS).astype(int)]):
        span = slice(panel.offsets[i], panel.offsets[i + 1])
        time, state = panel.time[span], panel.state[span]
        if len(time) > PATH_POINTS:
            kept = _envelope(state)
            time, state = time[kept], state[kept]
        else:
            breaks = np.flatnonzero(~increments.used[span][:-1]) + 1
            time, state = np.insert(time, breaks, np.nan), np.insert(state, breaks, np.nan)
        found.append(Trace(str(panel.ids[i]), time, state))
    return found


def _envelope(state: np.ndarray) -> np.ndarray:
    """The lowest and highest point of each short stretch, so that thinning hides no spike."""
    width = -(-len(state) // (PATH_POINTS // 2))
    table = np.pad(state, (0, -len(state) % width), "edge").reshape(-1, width)
    starts = np.arange(len(table)) * width
    return np.union1d(starts + table.argmin(axis=1), starts + table.argmax(axis=1))
