"""Bring the parts of a sweep up to date: their deltas, their sums and then their evidences."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.model.design import Design
from sdebf_jax.notices import Notice
from sdebf_jax.studies import limit
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import Checkpoint
from sdebf_jax.studies.extending import extend_evidences, extend_sums, seconds
from sdebf_jax.studies.ledger import Ledger, keys, unpack
from sdebf_jax.studies.nesting import extend_nested
from sdebf_jax.studies.planning import sum_numbers
from sdebf_jax.studies.result import Trajectories, tidy
from sdebf_jax.studies.resuming import OpenPart
from sdebf_jax.studies.sweep_warnings import sweep_warnings

MAX_BYTES = 2**31  # of the sums and evidences of all replicates and n
_MOST_DELTA_PATHS = 10**9  # by default
_PER_EVIDENCE = 12  # numbers held for each, over the checkpoint, the result and its table


@dataclasses.dataclass(frozen=True)
class SweepRequest:
    """What a run asks of a part. Most fields are arguments of `sweep`."""

    n: np.ndarray
    replicates: int
    method: methods.Method
    delta_paths: int | None
    step_check: bool
    compare_estimators: bool  # whether to measure what each model's evidence costs

    def paths_per_batch(self, design: Design) -> int:
        """The individuals in each batch for delta."""
        tenth = int(self.replicates) * int(self.n[-1]) // 10
        usual = min(max(limit.usual_paths(design), tenth), _MOST_DELTA_PATHS)
        return limit.paths_per_batch(design, self.delta_paths or usual)

    def refuse_if_too_large(self, candidates: Candidates, evidences: int) -> None:
        """Check that memory holds one part's sums, and this many evidences for each data set."""
        for i, filtering in candidates.filtered.items():
            filtering.refuse_if_too_large(int(self.n[-1]), "the largest n")
            limit.sample_size(candidates, i, filtering.design, self.delta_paths)
        numbers = sum_numbers(candidates.placed, len(candidates.names)) + _PER_EVIDENCE * evidences
        if (size := 8 * numbers * int(self.replicates) * len(self.n)) > MAX_BYTES:
            raise ValueError(
                f"{self.replicates:,} replicates at {len(self.n):,} values of n need "
                f"{size / 2**30:,.1f} GiB for their statistics, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Take fewer of either."
            )


class Findings(NamedTuple):
    """One part's share of a `Sweep`."""

    models: tuple[Trajectories, ...]
    exploded: np.ndarray
    warnings: list[Notice]
    table: Any  # if a folder has it, a data frame of all that any run has finished
    ran_on: dict[str, Any]  # "device" and "kernel", if they are known
    seconds: dict[str, np.ndarray]  # by model, for one evidence at each n, if that was measured


def run(request: SweepRequest, family: Sequence[OpenPart]) -> Iterator[Findings]:
    """Bring parts up to date that differ only in their horizons, at a fixed step."""
    batches = [[request.paths_per_batch(part.simulator.design)] for part in family]
    for kind in limit.kinds(request.step_check):
        extend_nested(family, kind, limit.BATCHES, batches)
    extend_nested(family, "data", request.replicates, [request.n.tolist()] * len(family))
    return (_finish(request, part) for part in family)


def _finish(request: SweepRequest, part: OpenPart) -> Findings:
    """Compute what the checkpoint lacks, and save it in the folder."""
    (simulator, checkpoint, folder), n, method = part, request.n, request.method
    limits, key, table = _limits(request, part), keys(request.replicates, n), None
    sums = extend_sums(part, "data", request.replicates, n.tolist())
    extend_evidences(part, key, method)
    values = _trajectories(checkpoint, key, method, limits, n)
    if folder:
        part.save()
        key = checkpoint.scored(method)
        table = tidy(_trajectories(checkpoint, key, method, limits, n), *unpack(key))
    timed = range(len(values)) if request.compare_estimators else ()
    costs = {values[i].name: seconds(part, i, keys(1, n)[0], method) for i in timed}
    warnings = list(sweep_warnings(values, sums, checkpoint.candidates))
    ran_on = folder.ran_on(simulator.ran_on) if folder else simulator.ran_on
    return Findings(values, sums.exploded, warnings, table, ran_on, costs)


def _limits(request: SweepRequest, part: OpenPart) -> list[limit.Limit]:
    """Each model's delta, from what the checkpoint holds or is now given."""
    (simulator, checkpoint, _), kinds = part, limit.kinds(request.step_check)
    candidates, size = checkpoint.candidates, request.paths_per_batch(simulator.design)
    batches = (extend_sums(part, kind, limit.BATCHES, [size]) for kind in kinds)
    runs = [jax.tree.map(lambda a: a[:, 0], sums) for sums in batches]

    def on_sample(model: int, kind: str) -> str:
        own = limit.sample_size(candidates, model, simulator.design, request.delta_paths)
        if (key := limit.sample_key(model, kind, own)) not in checkpoint.closest:
            checkpoint.closest[key] = limit.on_sample(candidates, model, simulator, kind, own)
        return checkpoint.closest[key]

    sampled = {i: [on_sample(i, kind) for kind in kinds] for i in candidates.filtered}
    return limit.limits(candidates, simulator.truth, runs, size, sampled)


def _trajectories(
    checkpoint: Checkpoint,
    key: np.ndarray,
    method: methods.Method,
    limits: list[limit.Limit],
    n: np.ndarray,
) -> tuple[Trajectories, ...]:
    """Each model's values on the data sets under `key`."""
    log_truth = checkpoint.sums["data"].get(key).log_likelihood
    scorings = {i: scoring for scoring in checkpoint.scorings(method) for i in scoring.models}
    values = []
    for i, scoring in sorted(scorings.items()):
        stored, rows = checkpoint.evidences[scoring]
        found = Ledger(stored, results.take(rows, (..., scoring.models.index(i)))).get(key)
        with np.errstate(invalid="ignore"):
            log_in = found.value - log_truth
        labels = checkpoint.labels(scoring, found)
        values.append(Trajectories(n, log_in, found.error, found.reliable, labels, limits[i]))
    return tuple(values)
