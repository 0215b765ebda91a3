"""A panel's statistics split into parts, which can be summed again with any weights.

A part is an individual. In a large panel it is a random group of individuals, which bounds the
memory and leaves the variance of a resampled sum as it was. With very few individuals it is a
stretch of time, since the model's scores over different stretches are uncorrelated.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.residuals import sigma
from sdebf_jax.inference.scoring import quick_to_score, score
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.blocks import sum_flat
from sdebf_jax.kernels.reducers import Increment
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import bucket, concurrently, float64

MOST_PARTS = 1024
ELEMENTS = 2**24  # of all the parts' statistics for one drift
FEWEST_INDIVIDUALS = 5
STRETCHES = 40
ROUGH = methods.Importance(draws=4096, tolerance=0.4)  # resampling moves an evidence far more


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    """The statistics of each part of a panel. Made by `split`."""

    prepared: Prepared
    summaries: dict[Drift, Summary]  # with one data set for each part
    by_individual: bool
    increments: np.ndarray  # (parts,)
    individuals: np.ndarray  # (parts,); zero for stretches

    def __len__(self) -> int:
        return len(self.increments)

    @float64()
    def log_evidence(self, weights: np.ndarray, models: Sequence[Model], seed: int) -> np.ndarray:
        """(data sets, models), for data sets that hold part j `weights[i, j]` times.

        It is NaN where a data set is too poor to define the prior, or to be scored within one nat.
        """
        found = np.full((len(weights), len(models)), np.nan)
        for drift, places, subsets in by_drift(self.prepared, models):
            prior = self.prepared.prior(models[places[0]].prior, drift)
            method = "auto" if is_quick(self.prepared, models[places[0]]) else ROUGH
            step = max(ELEMENTS // 4 // self.summaries[drift].statistics.V[0].size, 1)
            for rows in np.array_split(np.arange(len(weights)), -(-len(weights) // step)):
                scores = score(self._summed(drift, weights[rows]), subsets, prior, method, seed)
                found[rows[:, None], places] = np.where(scores.error < 1, scores.value, np.nan)
        return found

    def _summed(self, drift: Drift, weights: np.ndarray) -> Summary:
        summary, everyone = self.summaries[drift], self.prepared.increments.individuals
        statistics = jax.tree.map(lambda field: np.tensordot(weights, field, 1), summary.statistics)
        counts = weights @ self.individuals if self.by_individual else [everyone] * len(weights)
        return dataclasses.replace(summary, statistics=statistics, individuals=np.array(counts))


def by_drift(
    data: Comparable, models: Sequence[Model]
) -> Iterator[tuple[Drift, list[int], Subsets]]:
    """Each drift, with the positions of its models and their covariates."""
    for drift in dict.fromkeys(model.drift for model in models):
        places = [j for j, model in enumerate(models) if model.drift == drift]
        yield drift, places, Subsets.stack([data.subset(models[j]) for j in places])


def is_quick(prepared: Prepared, model: Model) -> bool:
    """Whether this model's evidence takes well under a millisecond."""
    prior = prepared.prior(model.prior, model.drift)
    return quick_to_score(prepared.summary(model.drift), prepared.largest, prior)


@float64()
def split(prepared: Prepared) -> Partition:
    """Reduce each part of the panel, in one more pass."""
    increments, summaries = prepared.increments, prepared.reduction.summaries
    most = min(max(ELEMENTS // max(one.statistics.V.size for one in summaries), 8), MOST_PARTS)
    if by_individual := increments.individuals >= FEWEST_INDIVIDUALS:
        active = by_id(increments)
        if len(active) > most:
            active = np.random.default_rng(0).permutation(active)
        groups = np.array_split(active, min(len(active), most))
        individuals = np.array([len(group) for group in groups])
        parts: Iterable[np.ndarray] = (_rows(increments, np.sort(group)) for group in groups)
    else:
        parts = stretches(increments, min(STRETCHES, most))
        individuals = np.zeros(len(parts), int)
    count, centre, scale = len(individuals), summaries[0].centre, summaries[0].scale
    size, sizes = bucket(increments.count // count, 256, 4096), np.zeros(count, int)
    reducers = jax.device_put(tuple(one.placed.reducer for one in summaries))

    def batches() -> Iterator[tuple[int, np.ndarray]]:
        for part, rows in enumerate(parts):
            sizes[part] = len(rows)
            yield from ((part, rows[start : start + size]) for start in range(0, len(rows), size))

    def one_batch(item: tuple[int, np.ndarray]) -> tuple:
        part, rows = item
        block = increments.at(np.pad(rows, (0, size - len(rows)), "edge"))
        real, g = np.arange(size) < len(rows), (block.g - centre[:, None]) / scale[:, None]
        weight = real / sigma(prepared.noise, block) ** 2
        return part, sum_flat(reducers, Increment(block.x, block.dx, block.dt, g, weight))

    totals = [
        jax.tree.map(lambda field: np.zeros((count, *field.shape)), one.statistics)
        for one in summaries
    ]
    for part, sums in concurrently(one_batch, batches()):
        for total, value in zip(jax.tree.leaves(totals), jax.tree.leaves(sums), strict=True):
            total[part] += value
    parted = {
        one.drift: dataclasses.replace(one, statistics=total, individuals=individuals, refine=None)
        for one, total in zip(summaries, totals, strict=True)
    }
    return Partition(prepared, parted, by_individual, sizes, individuals)


def by_id(increments: Increments) -> np.ndarray:
    """The individuals that have increments, in an order that is not the file's."""
    active = np.flatnonzero(increments.active)
    return active[np.argsort(increments.panel.ids[active])]


def stretches(increments: Increments, most: int) -> list[np.ndarray]:
    """The rows of each of `most` equal stretches, or of as many as there are increments."""
    return np.array_split(_rows(increments, by_id(increments)), min(increments.count, most))


def _rows(increments: Increments, members: np.ndarray) -> np.ndarray:
    """The used rows of these individuals, in their order."""
    rows = increments.panel.rows_of(members)
    return rows[increments.used[rows]]
