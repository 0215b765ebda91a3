"""Bring the parts of a sweep up to date: their deltas, their sums and then their evidences."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.kernels.table import ORDER
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import Design
from sdebf_jax.notices import Notice
from sdebf_jax.studies import limit
from sdebf_jax.studies.accuracy import EstimatorUse
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import FAILURES, Checkpoint
from sdebf_jax.studies.extending import extend_evidences, extend_sums, seconds
from sdebf_jax.studies.folder import Folder
from sdebf_jax.studies.ledger import Ledger, keys, unpack
from sdebf_jax.studies.nesting import OpenPart, extend_nested
from sdebf_jax.studies.result import Trajectories, tidy
from sdebf_jax.studies.simulator import Simulator
from sdebf_jax.studies.sweep_warnings import Failures, sweep_warnings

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
    timed: bool  # whether to measure what each model's evidence costs

    def batch_size(self, design: Design) -> int:
        """The individuals in each batch for delta."""
        tenth = int(self.replicates) * int(self.n[-1]) // 10
        usual = min(max(limit.usual_paths(design), tenth), _MOST_DELTA_PATHS)
        return limit.batch_size(design, self.delta_paths or usual)

    def refuse_if_too_large(self, candidates: Candidates, evidences: int) -> None:
        """The sums of one part are held at a time, with this many evidences for each data set."""
        for i, filtering in candidates.filtered.items():
            filtering.refuse_if_too_large(int(self.n[-1]), "the largest n")
            limit.sample_size(candidates, i, filtering.design, self.delta_paths)
        q, numbers = 1 + len(candidates.names), 4 + _PER_EVIDENCE * evidences
        for drift in candidates.placed:
            if isinstance(drift, Basis):
                numbers += q * len(drift.mixing) * (1 + q * len(drift.mixing))
            else:
                numbers += len(drift.grid.edges) * ORDER * q * (1 + q)
        if (size := 8 * numbers * int(self.replicates) * len(self.n)) > MAX_BYTES:
            raise ValueError(
                f"{self.replicates:,} replicates at {len(self.n):,} values of n need "
                f"{size / 2**30:,.1f} GiB for their statistics, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Take fewer of either."
            )


class Findings(NamedTuple):
    """One part's share of a `Sweep`."""

    models: tuple[Trajectories, ...]
    failures: list[Failures]
    exploded: np.ndarray
    warnings: list[Notice]
    table: Any  # if a folder has it, a data frame of all that any run has finished
    ran_on: dict[str, str]  # the device and the kernel, if they are known


def run(request: SweepRequest, family: Sequence[OpenPart]) -> Iterator[Findings]:
    """Bring parts up to date that differ only in their horizons, at a fixed step."""
    batches = [[request.batch_size(part.simulator.design)] for part in family]
    for kind in limit.kinds(request.step_check):
        extend_nested(family, kind, limit.BATCHES, batches)
    extend_nested(family, "data", request.replicates, [request.n.tolist()] * len(family))
    return (_finish(request, *part) for part in family)


def _finish(
    request: SweepRequest, simulator: Simulator, checkpoint: Checkpoint, folder: Folder | None
) -> Findings:
    """Compute what the checkpoint lacks, and save it in the folder."""
    n, replicates, method = request.n, request.replicates, request.method
    size, kinds, runs = request.batch_size(simulator.design), limit.kinds(request.step_check), []
    for kind in kinds:
        batches = extend_sums(checkpoint, folder, simulator, kind, limit.BATCHES, [size])
        runs.append(jax.tree.map(lambda a: a[:, 0], batches))
    sampled = {
        i: [_on_sample(request, simulator, checkpoint, i, kind) for kind in kinds]
        for i in checkpoint.candidates.filtered
    }
    limits = limit.limits(checkpoint.candidates, simulator.truth, runs, size, sampled)

    sums = extend_sums(checkpoint, folder, simulator, "data", replicates, n.tolist())
    key, table = keys(replicates, n), None
    extend_evidences(checkpoint, folder, key, method, simulator.seed, simulator.progress)
    values, failures = _trajectories(checkpoint, key, method, limits, n)
    if folder:
        folder.save(checkpoint)
        key = checkpoint.scored(method)
        table = tidy(_trajectories(checkpoint, key, method, limits, n)[0], *unpack(key))
    if request.timed:
        values = tuple(
            dataclasses.replace(model, estimation=_estimation(request, simulator, checkpoint, i))
            for i, model in enumerate(values)
        )
    warnings = list(sweep_warnings(values, failures, sums, checkpoint.candidates))
    ran_on = folder.ran_on(simulator.ran_on) if folder else simulator.ran_on
    return Findings(values, failures, sums.exploded, warnings, table, ran_on)


def _on_sample(
    request: SweepRequest, simulator: Simulator, checkpoint: Checkpoint, model: int, kind: str
) -> str:
    size = limit.sample_size(checkpoint.candidates, model, simulator.design, request.delta_paths)
    if (key := limit.sample_key(model, kind, size)) not in checkpoint.closest:
        checkpoint.closest[key] = limit.on_sample(
            checkpoint.candidates, model, simulator, kind, size
        )
    return checkpoint.closest[key]


def _estimation(
    request: SweepRequest, simulator: Simulator, checkpoint: Checkpoint, model: int
) -> EstimatorUse:
    own, kinds = checkpoint.candidates.method(model, request.method), methods.METHODS.items()
    name = next((name for name, kind in kinds if kind is type(own)), repr(own))
    cost = seconds(checkpoint, model, keys(1, request.n)[0], own, simulator.seed)
    return EstimatorUse(
        name, getattr(own, "draws", None), cost, checkpoint.candidates.models[model].name
    )


def _trajectories(
    checkpoint: Checkpoint,
    key: np.ndarray,
    method: methods.Method,
    limits: list[limit.Limit],
    grid: np.ndarray,
) -> tuple[tuple[Trajectories, ...], list[Failures]]:
    """Each model's values and failures on the data sets under `key`."""
    log_truth = checkpoint.sums["data"].get(key).log_likelihood
    scorings = {i: scoring for scoring in checkpoint.scorings(method) for i in scoring.models}
    values, failures = [], []
    for i, scoring in sorted(scorings.items()):
        stored, rows = checkpoint.evidences[scoring]
        found = Ledger(stored, results.take(rows, (..., scoring.models.index(i)))).get(key)
        with np.errstate(invalid="ignore"):
            log_in = found.value - log_truth
        labels = checkpoint.labels(scoring, found)
        values.append(Trajectories(grid, log_in, found.error, found.reliable, labels, limits[i]))
        failed = np.isin(found.status, FAILURES)
        reason = checkpoint.reason(scoring, found.status[failed][0]) if failed.any() else ""
        failures.append(Failures(failed, reason))
    return tuple(values), failures
