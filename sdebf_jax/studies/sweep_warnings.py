"""What limits a sweep's results, in words."""

from collections.abc import Iterator, Sequence

import numpy as np

from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.table import Table
from sdebf_jax.notices import Notice
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.result import Trajectories


def sweep_warnings(
    models: Sequence[Trajectories], sums: Sums, candidates: Candidates
) -> Iterator[Notice]:
    """Those about the paths, whose `sums` are (replicates, len(n)), and then each model's."""
    if (spoiled := sums.exploded[:, -1] > 0).any():
        first = spoiled.argmax()
        yield Notice(
            "exploded",
            f"{sums.exploded[:, -1].sum():,} paths exploded, in {spoiled.sum()} of {len(spoiled)} "
            f"replicates; the first is individual {sums.first_exploded[first, -1]} of replicate "
            f"{first}. log I_n is NaN from there on, and the rates describe only the replicates "
            "that survive. Take more steps or a shorter horizon, or check where each drift is "
            "finite.",
        )
    if reflections := sums.reflections[:, -1].sum():
        yield Notice(
            "reflected",
            f"{reflections:,} steps ended below zero and were reflected. The likelihood does not "
            "model that, so log I_n / n may miss -delta. More steps make it rarer.",
        )
    for drift, table in zip(candidates.drifts, sums.statistics, strict=True):
        if isinstance(table, Table) and (outside := np.nansum(table.outside[:, -1])):
            yield Notice(
                "extrapolated",
                f"{outside:,.0f} steps began beyond the range of states on which the drift "
                f"{drift.name!r} is tabulated, so its log I_n may be inaccurate.",
            )
    for candidate, model in zip(candidates.models, models, strict=True):
        if shifts := candidates.anchored_shifts(candidate):
            yield Notice(
                "anchored-shift",
                f"This folder was begun by version 0.1.0 and keeps its default prior, under which "
                f"model {model.name!r} measures its shift by {', '.join(map(repr, shifts))} from "
                "zero. Today every shift has an unknown origin; a new folder gives that model.",
            )
        yield from model.limit.warnings
        yield from _model_warnings(model, sums.exploded == 0)
    if len(sums.exploded) < 3:
        yield Notice("few-replicates", "Intervals need three or more replicates.")


def _model_warnings(model: Trajectories, sound: np.ndarray) -> Iterator[Notice]:
    failed, reason = model.failures()
    if failed.any():
        yield Notice(
            "not-scored",
            f"Model {model.name!r} could not be scored on {failed.sum():,} of {failed.size:,} data "
            f"sets, up to n = {model.n[failed.any(axis=0)][-1]:,}. {reason}",
        )
    if (doubtful := sound & ~failed & ~model.reliable).any():
        yield Notice(
            "unreliable",
            f"{doubtful.sum():,} of the {doubtful.size:,} values of log I_n of model "
            f"{model.name!r} are not reliable; their errors reach "
            f"{model.error[doubtful].max():.2g} nats. No rate, choice or n needed uses them, or "
            "any n at which they are over a tenth. Take more draws or another method.",
        )
    if abs(model.delta) > 0 and len(model.n) > 1 and not model.rates.asymptotic:
        yield Notice(
            "short-grid",
            f"On this grid the term in log n is still a large part of log I_n / n + delta for "
            f"model {model.name!r}, so its exponent need not be -1/2 yet. Add larger n.",
        )
