"""One simulation for several horizons at a fixed step.

A longer path begins with the shorter ones, so the longest cell's simulation can stop at each
horizon and hand over its sums so far. They are rewritten in each cell's own bases and scalings, so
that every cell gets what a simulation of its own would give, to rounding.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model.bases import Basis, evaluate
from sdebf_jax.runtime import float64
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.chunks import Chunk
from sdebf_jax.studies.extending import Recipient, deliver
from sdebf_jax.studies.ledger import Ledger, NewSums
from sdebf_jax.studies.processes import exchange
from sdebf_jax.studies.resuming import OpenPart
from sdebf_jax.studies.simulator import Simulator
from sdebf_jax.studies.system import build_system

_WORST_CONDITION = 100.0  # of a change of basis, whose square multiplies the rounding in V
_ROUNDING = 1e-12  # relative: a basis that misses another by more spans other functions

Rewrite = Callable[[Sums], Sums]


def extend_nested(
    family: Sequence[OpenPart], kind: str, replicates: int, n: Sequence[Sequence[int]]
) -> None:
    """Extend the sums of those parts that can share a simulation, and leave the others.

    The parts of `family` differ only in their horizons, at a fixed step. The other arguments are
    those of `extend_sums`, with one `n` for each part.
    """
    if len(family) < 2 or not _can_stop(family[0].simulator):
        return
    work = [
        (part, NewSums(part.checkpoint.sums.get(kind, Ledger()), replicates, sizes))
        for part, sizes in zip(family, n, strict=True)
    ]
    work = [(part, new) for part, new in work if (new.spans.stop > new.spans.start).any()]
    work.sort(key=lambda job: job[0].simulator.design.steps)
    while work:
        longest, wanted = work.pop()
        served = []
        for part, new in work:
            # Steps are taken in pairs, so a walk can stop only after an even number.
            even, rewrite = part.simulator.design.steps % 2 == 0, None
            if even and np.array_equal(new.spans, wanted.spans):
                rewrite = _rewrite(longest.checkpoint.candidates, part.checkpoint.candidates)
            if _everywhere(rewrite is not None) and rewrite:
                served.append((part, new, rewrite))
        if served:
            work = [job for job in work if all(job[1] is not new for _, new, _ in served)]
            _simulate([*served, (longest, wanted, lambda sums: sums)], kind)


def _everywhere(holds: bool) -> bool:
    """Whether it holds in every process."""
    return all(exchange(b"yes" if holds else b""))


def _can_stop(simulator: Simulator) -> bool:
    """Whether the paths are nested, and their kernel can stop on the way."""
    design = simulator.design
    standardised = any(getattr(z, "standardise", False) for z in design.covariates.values())
    return not (standardised or build_system(design, simulator.truth, 0).imperfect)


def _simulate(served: list[tuple[OpenPart, NewSums, Rewrite]], kind: str) -> None:
    """Simulate the last part, which is the longest, and stop on the way for each of the others."""

    def at_stop(k: int, rewrite: Rewrite, chunk: Chunk) -> Chunk:
        return chunk._replace(sums=rewrite(jax.tree.map(lambda a: a[:, k], chunk.sums)))

    (simulator, checkpoint, _), wanted, _ = served[-1]
    stops = [part.simulator.design.steps for part, _, _ in served]
    recipients = [
        Recipient(part, new, functools.partial(at_stop, k, rewrite))
        for k, (part, new, rewrite) in enumerate(served)
    ]
    deliver(simulator.chunks(checkpoint.candidates, kind, wanted.spans, stops), kind, recipients)


@float64()
def _rewrite(source: Candidates, target: Candidates) -> Rewrite | None:
    """From the source's sums to the target's, unless a drift has a table or knots of its own."""
    # (1, (g - centre) / scale) of the target = change @ that of the source.
    change = np.diag(np.append(1.0, source.scale / target.scale))
    change[1:, 0] = (source.centre - target.centre) / target.scale
    mixes = []
    for old, new in zip(source.placed, target.placed, strict=True):
        if not (isinstance(old, Basis) and isinstance(new, Basis)):
            return None
        before, after = (np.asarray(evaluate(one.psi, source.states)).T for one in (old, new))
        if not np.isfinite([before, after]).all():
            return None
        mix = np.linalg.lstsq(before, after)[0]  # after = before @ mix
        spans = np.abs(before @ mix - after).max() <= _ROUNDING * np.abs(after).max()
        if not (spans and np.linalg.cond(np.kron(change, mix)) < _WORST_CONDITION):
            return None
        mixes.append(mix)

    @np.errstate(invalid="ignore", over="ignore")  # `exploded` reports these
    def rewrite(sums: Sums) -> Sums:
        statistics = []
        for (u, V), mix in zip(sums.statistics, mixes, strict=True):
            both = np.kron(change, mix.T)
            flat = both @ V.reshape(len(V), len(both), -1) @ both.T
            statistics.append(Statistics(change @ u @ mix, flat.reshape(V.shape)))
        return sums._replace(statistics=tuple(statistics))

    return rewrite
