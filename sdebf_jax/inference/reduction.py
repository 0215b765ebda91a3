"""The one pass over a panel: from its increments to every drift's statistics."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference import maximum
from sdebf_jax.inference.faults import explain
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.maximum import DEFAULT_PRIOR
from sdebf_jax.inference.origins import shift_origin
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.blocks import TotalsReducer, sum_block
from sdebf_jax.model import priors
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.drifts import Drift
from sdebf_jax.runtime import batch_size, bucket, concurrently, float64, on_cpu

PILOT = 2**14  # increments that place the bases
TILE = 1024  # increments whose working arrays stay in a CPU's cache
CELLS = (32, 256, 2048)  # of a non-linear drift's table, as it is refined
_ROUNDING = 1e-13  # a column that varies by less than this share of its size is constant


class Totals(NamedTuple):
    """Sums that are free of the drift. Equal totals mean the same increments and diffusion."""

    variation: float  # sum dx^2 / (sigma^2 dt)
    exposure: float  # sum dt / sigma^2
    state: float  # sum |x| dt / sigma^2


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """What the pass leaves, and the maxima that have been found from it, each of them once.

    Attributes:
        diffusion: The one that weighted the sums.
        largest: Every term that a model may have.
        summaries: The statistics of each drift.
        totals: The sums that are free of the drift.
    """

    diffusion: FittedDiffusion
    largest: Subsets
    summaries: tuple[Summary, ...]
    totals: Totals
    _maxima: dict[tuple, Fitted] = dataclasses.field(default_factory=dict, repr=False)

    def summary(self, drift: Drift) -> Summary:
        """The statistics of one drift."""
        for summary in self.summaries:
            if summary.drift == drift:
                return summary
        raise ValueError(f"These statistics were not prepared for the drift {drift.name!r}.")

    @float64()
    def fitted(
        self, drift: Drift, subset: Subsets, prior: priors.Prior = DEFAULT_PRIOR, seed: int = 0
    ) -> Fitted:
        """One model at its maximum. The prior says only where its shifts are zero."""
        summary = self.summary(drift)
        key = (drift, np.array(subset).tobytes(), shift_origin(summary, subset, prior), seed)
        if key not in self._maxima:
            self._maxima[key] = maximum.fit_model(summary, subset, prior, seed)
        return self._maxima[key]

    def fullest(self, prior: priors.Prior = DEFAULT_PRIOR) -> Fitted:
        """The drift that fits best with every term."""
        fits = (self.fitted(one.drift, self.largest, prior) for one in self.summaries)
        return max(fits, key=lambda fitted: fitted.log_likelihood)

    def annotated(self, **fields: Any) -> "Reduction":
        """With some fields of the diffusion replaced, which must leave sigma as it is."""
        return dataclasses.replace(self, diffusion=dataclasses.replace(self.diffusion, **fields))

    def rescaled(self, factor: float) -> "Reduction":
        """With sigma multiplied by `factor`, which moves no maximum."""
        other = Reduction(
            dataclasses.replace(self.diffusion, scale=self.diffusion.scale * factor),
            self.largest,
            tuple(_rescaled(summary, factor) for summary in self.summaries),
            Totals(*(total / factor**2 for total in self.totals)),
        )
        for key, fitted in self._maxima.items():
            regression = fitted.regression._replace(summary=other.summary(fitted.summary.drift))
            other._maxima[key] = Fitted(regression, fitted.params)
        return other


def block_size(increments: Increments, width: int = 1) -> int:
    """Increments to a kernel call, when each needs `width` numbers of working space."""
    cached = 2 ** max((2**21 // max(width, 32)).bit_length() - 1, 10)
    largest = max(batch_size(max(width, 32), cpu=cached, most=2**22), 2**10)
    return bucket(len(increments.used), 2**16, largest)


def reduce(
    increments: Increments,
    drifts: Sequence[Drift],
    largest: Subsets,
    diffusion: FittedDiffusion,
    level: int = 0,
) -> Reduction:
    """Sum every drift's statistics in one pass, in float64.

    Args:
        increments: The data.
        drifts: The drifts.
        largest: Every term that a model may have.
        diffusion: The diffusion.
        level: Which of `CELLS` to use for non-linear drifts.
    """
    pilot, shifts = increments.sample(PILOT), bool(largest.shifts.any())
    centre, scale = pilot.g.mean(axis=1), pilot.g.std(axis=1)
    scale = np.where(scale > _ROUNDING * np.abs(centre), scale, np.maximum(np.abs(centre), 1.0))
    placed = tuple(
        drift.place(
            pilot.x if drift.linear else _with_extremes(pilot.x, increments), shifts, CELLS[level]
        )
        for drift in drifts
    )
    # The highest polynomial's sums hold those of the others.
    highest = max(range(len(drifts)), key=lambda j: (drifts[j].polynomial, drifts[j].size))
    sources = [highest if drift.polynomial else j for j, drift in enumerate(drifts)]
    distinct = sorted(set(sources))
    totals, *found = _summed(increments, [placed[j] for j in distinct], diffusion, centre, scale)
    statistics = [found[distinct.index(j)] for j in sources]
    checked = jax.tree.leaves([found, *(totals[name] for name in Totals._fields)])
    if not all(np.isfinite(leaf).all() for leaf in checked):
        explain(increments, drifts, placed, diffusion)

    # The pilot's scaling was rough. Make it exact, now that the columns' moments are known.
    mean, mean_square = (totals[name] / increments.count for name in ("g", "g_squared"))
    spread, change = _standardising(mean, mean_square, centre / scale)

    def summary(drift: Drift, one: Basis | Curve, sums: Any) -> Summary:
        @functools.cache
        def refine() -> Summary:
            return reduce(increments, [drift], largest, diffusion, level + 1).summaries[0]

        return Summary(
            drift,
            one,
            one.recombined(sums, change),
            np.array(increments.individuals),
            increments.names,
            centre + scale * mean,
            scale * spread,
            None if drift.linear or level + 1 == len(CELLS) else refine,
            categories=tuple(lines for lines in increments.groups.values() if len(lines) > 1),
        )

    summaries = tuple(map(summary, drifts, placed, statistics))
    sums = Totals(*(float(totals[name]) for name in Totals._fields))
    return Reduction(diffusion, largest, summaries, sums)


def _summed(
    increments: Increments,
    placed: Sequence[Basis | Curve],
    diffusion: FittedDiffusion,
    centre: np.ndarray,
    scale: np.ndarray,
) -> list[Any]:
    """The sums of `TotalsReducer`, then each drift's, for the covariates (g - centre) / scale."""
    width = max(one.footprint(1 + len(centre)).per_increment for one in placed)
    blocks = increments.blocks(size := block_size(increments, width))
    tile = min(size, TILE) if on_cpu() else size
    reducers = TotalsReducer(), *(one.reducer for one in placed)
    constants = jax.device_put((reducers, diffusion.shape, centre, scale))

    def one_block(index: int) -> list[Any]:
        block, filled = blocks[index], min(size, len(increments.used) - index * size)
        arrays = block.x, block.dx, block.dt, block.g, diffusion.base(block)
        return sum_block(tile, *constants, filled, *arrays)

    add = functools.partial(jax.tree.map, np.add)
    return functools.reduce(add, concurrently(one_block, range(len(blocks))))


def _standardising(
    mean: np.ndarray, mean_square: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's sd (p,), and the matrix (q, q) that takes (1, g) to mean 0 and variance 1.

    The columns were moved by `offset` before their moments were taken. A constant one becomes zero.
    """
    variance = mean_square - mean**2
    varies = variance > _ROUNDING * mean**2 + (_ROUNDING * offset) ** 2
    spread = np.sqrt(np.where(varies, variance, 1.0))
    change = np.diag(np.append(1.0, varies / spread))
    change[1:, 0] = -mean * varies / spread
    return spread, change


def _with_extremes(states: np.ndarray, increments: Increments) -> np.ndarray:
    every, used = increments.panel.state, increments.used
    return np.append(
        states, [every.min(where=used, initial=np.inf), every.max(where=used, initial=-np.inf)]
    )


def _rescaled(summary: Summary, factor: float) -> Summary:
    old, finer = summary.statistics, summary.refine
    statistics = old._replace(u=old.u / factor**2, V=old.V / factor**2)
    refine = None if finer is None else functools.cache(lambda: _rescaled(finer(), factor))
    return dataclasses.replace(summary, statistics=statistics, refine=refine)
