"""Sweeps: log I_n of several models, over a grid of n and many replicates of a known truth."""

import numbers
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.kernels.table import ORDER
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.studies import limit
from sdebf_jax.studies.candidates import Candidates, checked, refuse_paper_prior
from sdebf_jax.studies.checkpoint import FAILURES, Checkpoint, method_key
from sdebf_jax.studies.extending import extend_evidences, extend_sums
from sdebf_jax.studies.ledger import Ledger, keys, unpack
from sdebf_jax.studies.result import Sweep, Trajectories, check_goal, tidy
from sdebf_jax.studies.resuming import resumed
from sdebf_jax.studies.simulator import Simulator
from sdebf_jax.studies.sweep_warnings import Failures, sweep_warnings

MAX_BYTES = 2**31  # of the sums and evidences of all replicates and n
_MOST_DELTA_PATHS = 10**9  # by default


def sweep(
    design: Design,
    truth: Truth,
    models: Sequence[Model | Truth | str],
    n: Sequence[int],
    *,
    replicates: int = 20,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    method: methods.Method | str = "auto",
    delta_paths: int | None = None,
    step_check: bool = False,
    bayes_factor: float = Sweep.bayes_factor,
    probability: float = Sweep.probability,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
    source: bytes | None = None,
    force: bool = False,
) -> Sweep:
    """Simulate data from a truth, and follow each model's log I_n (2.6) as n grows.

    Each replicate is simulated once, to the largest n, and reduced as it goes: no path is kept,
    and the smaller n are its first individuals. Chunks, devices, processes and interruptions
    change the results only by rounding.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        models: The candidates, with distinct names. A `Truth` is a model of one theta.
        n: The numbers of individuals.
        replicates: The number of independent data sets.
        seed: Fixes all noise.
        out: A folder for the study, its checkpoints and its results. The same call resumes it,
            and more replicates or other n extend it.
        method: The estimator of the evidence.
        delta_paths: Individuals simulated for delta. By default a tenth of the sweep's, and no
            fewer than `kl_rate` takes.
        step_check: Also halve the time step, and report how far each delta moves.
        bayes_factor: The summary gives the n that is needed to reach this Bayes factor.
        probability: It is to be reached with this probability.
        chunk: Most individuals that a device takes at a time.
        devices: The local devices to use, by default all.
        progress: Show progress on standard error. By default it is shown on a terminal.
        source: A study file's content, to be copied to `out`.
        force: Replace results in `out` that are read-only, edited or not ours, and do without a
            lock where the file system has none. It never replaces another study or a study file.

    Raises:
        ValueError: If `out` holds another study or another run is writing to it.

    >>> result = sweep(Design(steps=4), Truth("constant", [1.0]), ["zero"], n=[10, 10_000])
    >>> round(result["zero"].delta, 9), round(result["zero"].rates.limit.value, 1)
    (0.5, -0.5)
    """
    candidates, grid, estimator = checked(design, models), _grid(n), methods.get(method)
    for model in candidates:
        refuse_paper_prior(model.prior)
    check_count(replicates, "replicates", 1)
    check_goal(bayes_factor, probability)
    if delta_paths is None:
        tenth = int(replicates) * int(grid[-1]) // 10
        delta_paths = min(max(limit.usual_paths(design), tenth), _MOST_DELTA_PATHS)
    check_count(delta_paths, "delta_paths", 1)
    if chunk is not None:
        check_count(chunk, "chunk", 1)
    show = os.isatty(2) if progress is None else progress
    placed = Candidates.place(design, truth, candidates, seed)
    _refuse_if_too_large(placed, replicates, len(grid))
    simulator = Simulator(design, truth, seed, chunk, devices, show)
    settings = {
        "n": grid.tolist(),
        "replicates": replicates,
        "method": method_key(estimator),
        "delta_paths": delta_paths,
        "step_check": step_check,
        "chunk": chunk,
    }

    with resumed(simulator, placed, out, source, force, settings) as (checkpoint, folder):
        size, runs = limit.batch_size(design, delta_paths), []
        for kind in limit.kinds(step_check):
            batches = extend_sums(checkpoint, folder, simulator, kind, limit.BATCHES, [size])
            runs.append(jax.tree.map(lambda a: a[:, 0], batches))
        limits = limit.limits(checkpoint.candidates, truth, runs, size)

        sums = extend_sums(checkpoint, folder, simulator, "data", replicates, grid.tolist())
        key = keys(replicates, grid)
        extend_evidences(checkpoint, folder, key, estimator, seed, show)
        values, failures = _trajectories(checkpoint, key, estimator, limits, grid)
        if all(failed.where.all() for failed in failures):
            raise ValueError(failures[0].reason)

        warnings = [*sweep_warnings(values, failures, sums, checkpoint.candidates)]
        distinct = tuple(dict.fromkeys(warnings + (folder.notices if folder else [])))
        result = Sweep(grid, values, seed, sums.exploded, distinct, bayes_factor, probability)
        if folder:
            folder.save(checkpoint)
            key = checkpoint.scored(estimator)
            everything, _ = _trajectories(checkpoint, key, estimator, limits, grid)
            folder.publish(result, tidy(everything, *unpack(key)))
    return result


def _grid(n: Any) -> np.ndarray:
    """Distinct whole numbers in increasing order. 1e6 will do for a million."""
    given = list(n) if np.iterable(n) and not isinstance(n, str) else [n]
    if not given:
        raise ValueError("n must list at least one number of individuals.")
    for i, value in enumerate(given):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
            given[i] = int(value)  # type: ignore[call-overload]
        check_count(given[i], "Each n", 1)
    return np.unique(np.array(given, np.int64))


def _refuse_if_too_large(candidates: Candidates, replicates: int, points: int) -> None:
    q, numbers = 1 + len(candidates.names), 4 + 12 * len(candidates.models)
    for drift in candidates.placed:
        if isinstance(drift, Basis):
            numbers += q * len(drift.mixing) * (1 + q * len(drift.mixing))
        else:
            numbers += len(drift.grid.edges) * ORDER * q * (1 + q)
    if (size := 8 * numbers * int(replicates) * points) > MAX_BYTES:
        raise ValueError(
            f"{replicates:,} replicates at {points:,} values of n need {size / 2**30:,.1f} GiB for "
            f"their statistics, and the limit is {MAX_BYTES // 2**30} GiB. Take fewer of either."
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
