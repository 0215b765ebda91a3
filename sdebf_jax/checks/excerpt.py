"""The increments that the checks read: all of a small panel, and a bounded part of a large one.

The part is made of runs of neighbouring increments, from individuals drawn in proportion to their
length. One cheap scan of the whole panel adds the places where a sample could miss something large.
"""

from typing import NamedTuple

import numpy as np

from sdebf_jax.data import batches
from sdebf_jax.data.columns import ramps
from sdebf_jax.data.increments import Block, Increments
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.residuals import shape
from sdebf_jax.inference.summary import Summary

WHOLE = 2**17  # increments up to which a panel is read whole
SAMPLE = 2**15  # increments that are read of a larger one
ELEMENTS = 2**22  # a wide model reads fewer increments, to stay within this many numbers
RUN = 64  # neighbouring increments
FEWEST_DRAWS = 128  # of individuals
SUSPECTS = 3  # individuals that each criterion singles out
MISSED_VARIANCE = 0.3  # of a covariate, from which its extreme rows are read too


class Excerpt(NamedTuple):
    """Rows of the panel, each the start of a used increment."""

    rows: np.ndarray  # increasing; a fair sample, less the extremes
    block: Block  # their increments
    extremes: np.ndarray  # rows of the largest moves, states and covariates; none if read whole
    suspects: np.ndarray  # individuals whose paths vary the most or the least


def excerpt(increments: Increments, diffusion: FittedDiffusion, summary: Summary) -> Excerpt:
    """Choose the rows. The choice is the same on every call."""
    room = ELEMENTS // (8 + summary.drift.size + 2 * len(increments.names))
    if increments.count <= min(WHOLE, room):
        rows = np.flatnonzero(increments.used)
        return Excerpt(rows, increments.at(rows), rows[:0], rows[:0])
    extremes, suspects = _scan(increments, diffusion)
    rows = _runs(increments, min(SAMPLE, room))
    rows = rows[~np.isin(rows, extremes, kind="sort")]
    block = increments.at(rows)
    # A column whose variance the sample misses, or exaggerates, owes it to a few rows.
    squares = np.mean((block.g - summary.centre[:, None]) ** 2, axis=1) / summary.scale**2
    missed = np.flatnonzero(np.abs(squares - 1) > MISSED_VARIANCE).tolist()
    if outlying := [increments.extremes(column) for column in missed]:
        extremes = np.unique(np.concatenate([extremes, *outlying]))
        rows = rows[~np.isin(rows, extremes, kind="sort")]
        block = increments.at(rows)
    return Excerpt(rows, block, extremes, suspects)


def _runs(increments: Increments, size: int) -> np.ndarray:
    """About `size` rows, in evenly spaced runs within a systematic sample of individuals."""
    offsets, used = increments.panel.offsets, increments.used
    wanted = size * len(used) / increments.count  # rows, used or not
    draws = int(max(wanted * len(increments.panel) / len(used), FEWEST_DRAWS))
    picks = (np.arange(draws) + np.random.default_rng(0).random(draws)) * (len(used) / draws)
    chosen, times = np.unique(increments.panel.owner(picks), return_counts=True)
    starts, stops = offsets[chosen], offsets[chosen + 1]
    # Powers of two keep the runs of individuals that share a time grid at the same times.
    stride = RUN * 2 ** np.round(np.log2((stops - starts) * draws / (times * wanted))).clip(0)
    counts = np.ceil((stops - starts) / stride).astype(int)
    firsts = np.repeat(starts, counts) + ramps(counts) * np.repeat(stride.astype(int), counts)
    lengths = np.minimum(np.repeat(stops, counts) - firsts, RUN)
    rows = np.repeat(firsts, lengths) + ramps(lengths)
    rows = rows[used[rows]]
    return rows if len(rows) >= size // 8 else np.flatnonzero(used)[:size]


def _scan(increments: Increments, diffusion: FittedDiffusion) -> tuple[np.ndarray, np.ndarray]:
    """Each batch's largest move and extreme states, and the individuals of oddest variation.

    By the Cauchy-Schwarz inequality, whatever carries a large share of an effect has either large
    moves or extreme regressors.
    """
    panel, extremes, parts = increments.panel, [], {}

    def scan(start: int, stop: int) -> None:
        x, unused = panel.state[start:stop], np.flatnonzero(~increments.used[start:stop])
        first, last = panel.owner([start, stop - 1])
        edges = np.maximum(panel.offsets[first : last + 1] - start, 0)
        lengths = np.diff(edges, append=len(x))
        with np.errstate(all="ignore"):
            moves = panel.state[start + 1 : stop + 1] - x
            if diffusion.family == "column" and panel.sigma is not None:
                moves /= panel.sigma[start:stop]
            elif diffusion.factors is not None:
                moves /= np.repeat(diffusion.factors[first : last + 1], lengths)
            elif diffusion.power or diffusion.family == "function":
                moves /= shape(diffusion, x)
            moves *= moves
            moves /= panel.time[start + 1 : stop + 1] - panel.time[start:stop]
        moves[unused] = 0
        counts = lengths - np.diff(np.searchsorted(unused, edges), append=len(unused))
        parts[start] = first, np.add.reduceat(moves, edges), counts
        extremes.extend([start + moves.argmax(), start + x.argmin(), start + x.argmax()])

    batches.for_rows(scan, len(panel.time) - 1)
    variation, counts = np.zeros((2, len(panel)))
    for _, (first, sums, lengths) in sorted(parts.items()):
        variation[first : first + len(sums)] += sums
        counts[first : first + len(sums)] += lengths
    excess = np.abs(variation * (counts.sum() / variation.sum()) - counts) / np.sqrt(counts + 1)
    found = np.unique(extremes)
    return found[increments.used[found]], largest(excess, SUSPECTS)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest values."""
    count = min(count, len(values))
    return np.sort(np.argpartition(values, len(values) - count)[len(values) - count :])
