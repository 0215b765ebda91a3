"""The one pass over a panel: from its increments to every drift's statistics."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.block_sums import BlockSums, block_sums
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.summary import Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.drifts import Drift
from sdebf_jax.runtime import bucket, concurrently, on_cpu
from sdebf_jax.wording import some

PILOT = 2**14  # increments that place the bases
TILE = 1024  # increments whose working arrays stay in a CPU's cache
CELLS = (32, 256, 2048)  # of a non-linear drift's table, as it is refined


class Totals(NamedTuple):
    """Sums that are free of the drift. Equal totals mean the same increments and diffusion."""

    variation: float  # sum dx^2 / (sigma^2 dt)
    exposure: float  # sum dt / sigma^2
    state: float  # sum |x| dt / sigma^2


class Reduction(NamedTuple):
    summaries: tuple[Summary, ...]  # one for each drift
    totals: Totals

    def rescaled(self, factor: float) -> "Reduction":
        """The reduction with sigma multiplied by `factor`."""
        summaries = tuple(_rescaled(summary, factor) for summary in self.summaries)
        return Reduction(summaries, Totals(*(total / factor**2 for total in self.totals)))


def block_size(increments: Increments, width: int = 1) -> int:
    """Increments to a kernel call, when each needs `width` numbers of working space."""
    room = 2**21 if on_cpu() else 2**27
    largest = 2 ** max((room // max(width, 32)).bit_length() - 1, 10)
    return bucket(len(increments.used), 2**16, largest)


def reduce(
    increments: Increments,
    drifts: Sequence[Drift],
    shifts: bool,
    diffusion: FittedDiffusion,
    level: int = 0,
) -> Reduction:
    """Sum every drift's statistics in one pass, in float64.

    Args:
        increments: The data.
        drifts: The drifts.
        shifts: Whether any covariate will shift the drift.
        diffusion: The diffusion.
        level: Which of `CELLS` to use for non-linear drifts.
    """
    pilot = increments.sample(PILOT)
    centre, scale = pilot.g.mean(axis=1), pilot.g.std(axis=1)
    scale = np.where(scale > 1e-13 * np.abs(centre), scale, np.maximum(np.abs(centre), 1.0))
    placed = tuple(
        drift.place(
            pilot.x if drift.linear else _with_extremes(pilot.x, increments), shifts, CELLS[level]
        )
        for drift in drifts
    )
    q = 1 + len(centre)
    width = max(
        q * len(one.mixing) if isinstance(one, Basis) else table.ORDER * q * (q + 3) // 2
        for one in placed
    )
    blocks = increments.blocks(size := block_size(increments, width))
    # The highest polynomial's sums hold those of the others.
    highest = max(range(len(drifts)), key=lambda j: (drifts[j].polynomial, drifts[j].size))
    sources = [highest if drift.polynomial else j for j, drift in enumerate(drifts)]
    tile = min(size, TILE) if on_cpu() else size
    constants = jax.device_put(({j: placed[j] for j in sources}, diffusion.shape, centre, scale))

    def one_block(index: int) -> BlockSums:
        block = blocks[index]
        filled = min(size, len(increments.used) - index * size)
        return block_sums(tile, filled, *constants, *block[:4], diffusion.base(block))

    statistics, totals, first, second = functools.reduce(
        functools.partial(jax.tree.map, np.add), concurrently(one_block, range(len(blocks)))
    )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((statistics, totals))):
        explain(increments, drifts, placed, diffusion)

    # Standardise exactly, now that the columns' moments are known. A constant column becomes zero.
    mean = first / increments.count
    variance = second / increments.count - mean**2
    varies = variance > 1e-13 * mean**2 + 1e-26 * (centre / scale) ** 2
    spread = np.sqrt(np.where(varies, variance, 1.0))
    change = np.diag(np.append(1.0, varies / spread))
    change[1:, 0] = -mean * varies / spread

    def summary(drift: Drift, one: Basis | Curve, source: int) -> Summary:
        sums = statistics[source]
        if isinstance(one, Basis):
            k = len(one.mixing)
            sums = Statistics(sums.u[:, :k], sums.V[:, :k, :, :k])

        @functools.cache
        def refine() -> Summary:
            return reduce(increments, [drift], shifts, diffusion, level + 1).summaries[0]

        return Summary(
            drift,
            one,
            jax.tree.map(lambda field: field[None], _recombined(sums, change)),
            np.array([increments.individuals]),
            increments.names,
            centre + scale * mean,
            scale * spread,
            refine if isinstance(one, Curve) and level + 1 < len(CELLS) else None,
            categories=tuple(lines for lines in increments.groups.values() if len(lines) > 1),
        )

    return Reduction(tuple(map(summary, drifts, placed, sources)), Totals(*map(float, totals)))


def _with_extremes(states: np.ndarray, increments: Increments) -> np.ndarray:
    every, used = increments.panel.state, increments.used
    return np.append(
        states, [every.min(where=used, initial=np.inf), every.max(where=used, initial=-np.inf)]
    )


def _recombined(sums: Statistics | table.Table, change: np.ndarray) -> Statistics | table.Table:
    if isinstance(sums, table.Table):
        return sums._replace(u=sums.u @ change.T, V=change @ sums.V @ change.T)
    V = np.einsum("al,lkmj,bm->akbj", change, sums.V, change, optimize=True)
    return Statistics(change @ sums.u, V)


def _rescaled(summary: Summary, factor: float) -> Summary:
    old, finer = summary.statistics, summary.refine
    statistics = old._replace(u=old.u / factor**2, V=old.V / factor**2)
    refine = None if finer is None else functools.cache(lambda: _rescaled(finer(), factor))
    return dataclasses.replace(summary, statistics=statistics, refine=refine)


def explain(
    increments: Increments,
    drifts: Sequence[Drift],
    placed: Sequence[Basis | Curve],
    diffusion: FittedDiffusion,
) -> None:
    """Raise the error that says why a sum is not finite."""
    size, panel = block_size(increments), increments.panel
    found: dict[str, list[np.ndarray]] = {}
    for index, block in enumerate(increments.blocks(size)):
        shape = np.asarray(diffusion.shape(block.x))
        faults = {
            f"The diffusion {diffusion.family!r} is not positive": ~((shape > 0) & (shape < np.inf))
        }
        for drift, one in zip(drifts, placed, strict=True):
            if isinstance(one, Basis):
                finite = np.isfinite(one.psi(block.x)).all(axis=0)
                faults[f"The drift {drift.name!r} is undefined"] = ~finite
        for fault, where in faults.items():
            if (where := where & (block.dt > 0)).any():
                found.setdefault(fault, []).append(index * size + np.flatnonzero(where))
    for fault, parts in found.items():
        rows = np.concatenate(parts)
        owners = panel.ids[np.unique(np.searchsorted(panel.offsets, rows, "right") - 1)]
        extent = (
            f" That holds at {len(rows):,} observations, of {len(owners):,} "
            f"individual{'s' * (len(owners) > 1)}: {some(owners[:21], 20)}."
        )
        raise ValueError(
            f"{fault} at the state {panel.state[rows[0]]:g}, in {increments.describe(rows[0])}."
            f"{extent * (len(rows) > 1)} Choose another family, or shift the state."
        )
    raise ValueError("The data overflow float64. Rescale the state, the time or the covariates.")
