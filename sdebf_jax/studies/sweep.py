"""Sweeps: log I_n of several models, over a grid of n and many replicates of a known truth."""

import io
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators import methods
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.table import ORDER, Table
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.strict_json import strict_json
from sdebf_jax.studies import store
from sdebf_jax.studies.candidates import Candidates, checked, refuse_paper_prior
from sdebf_jax.studies.ledger import keys, unpack
from sdebf_jax.studies.limit import Limit, limits, usual_paths
from sdebf_jax.studies.result import Sweep, Trajectories, check_goal, tidy
from sdebf_jax.studies.resuming import kept
from sdebf_jax.studies.work import FAILED, Work

MAX_BYTES = 2**31  # of the sums and scores of all replicates and n


def sweep(
    design: Design,
    truth: Truth,
    models: Sequence[Model | str],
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
        models: The candidates, with distinct names.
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
        delta_paths = min(max(usual_paths(design), int(replicates) * int(grid[-1]) // 10), 10**9)
    check_count(delta_paths, "delta_paths", 1)
    if chunk is not None:
        check_count(chunk, "chunk", 1)
    show = os.isatty(2) if progress is None else progress
    placed = Candidates.place(design, truth, candidates, seed)
    _refuse_if_too_large(placed, replicates, len(grid))
    work = Work(design, truth, placed, seed, chunk, devices, show)
    settings = [grid.tolist(), replicates, repr(estimator), delta_paths, step_check, chunk]
    names = "n", "replicates", "method", "delta_paths", "step_check", "chunk"
    agreed = dict(zip(names, map(str, settings), strict=True))

    with kept(work, out, source, force, agreed) as folder:
        found = limits(work, delta_paths, step_check)
        sums = work.sums("data", replicates, grid.tolist())
        values = _trajectories(work, keys(replicates, grid), estimator, found, grid)
        if all(text.startswith(FAILED) for model in values for text in model.method.flat):
            raise ValueError(values[0].method[0, -1].removeprefix(FAILED))
        warnings = dict.fromkeys(
            [*_warnings(values, sums, placed), *(folder.notices if folder else ())]
        )
        result = Sweep(grid, values, seed, sums.exploded, (*warnings,), bayes_factor, probability)
        if folder:
            work.save()
            key = work.scored(estimator)
            everything = _trajectories(work, key, estimator, found, grid)
            _publish(folder, result, tidy(everything, *unpack(key)))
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
    work: Work, key: np.ndarray, method: methods.Method, found: list[Limit], grid: np.ndarray
) -> tuple[Trajectories, ...]:
    scores, truth = work.scores(key, method), work.ledgers["data"].get(key).log_likelihood
    labels, which = np.unique(scores.method, return_inverse=True)
    text = np.array([label.decode() for label in labels], object)[
        which.reshape(scores.method.shape)
    ]
    with np.errstate(invalid="ignore"):
        log_in = scores.log_evidence - truth[..., None]
    fields = (np.moveaxis(a, -1, 0) for a in (log_in, scores.error, scores.reliable, text))
    return tuple(Trajectories(grid, *model) for model in zip(*fields, found, strict=True))


def _warnings(
    models: tuple[Trajectories, ...], sums: Sums, candidates: Candidates
) -> Iterator[Notice]:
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
    for model in models:
        yield from model.limit.warnings
        yield from _model_warnings(model, sums.exploded == 0)
    if len(sums.exploded) < 3:
        yield Notice("few-replicates", "Intervals need three or more replicates.")


def _model_warnings(model: Trajectories, sound: np.ndarray) -> Iterator[Notice]:
    reasons = [text for text in dict.fromkeys(model.method.ravel()) if text.startswith(FAILED)]
    failed = np.isin(model.method, reasons)
    if reasons:
        yield Notice(
            "not-scored",
            f"Model {model.name!r} could not be scored on {failed.sum():,} of {failed.size:,} data "
            f"sets, up to n = {model.n[failed.any(axis=0)][-1]:,}. "
            + reasons[0].removeprefix(FAILED),
        )
    if (doubtful := sound & ~failed & ~model.reliable).any():
        yield Notice(
            "unreliable",
            f"{doubtful.sum():,} of the {doubtful.size:,} values of log I_n of model "
            f"{model.name!r} are not reliable; their errors reach "
            f"{model.error[doubtful].max():.2g} nats, and the rates use them as they are.",
        )
    if model.delta > 0 and len(model.n) > 1 and not model.rates.asymptotic:
        yield Notice(
            "short-grid",
            f"On this grid the term in log n is still a large part of log I_n / n + delta for "
            f"model {model.name!r}, so its exponent need not be -1/2 yet. Add larger n.",
        )


def _publish(folder: store.Store, result: Sweep, table: Any) -> None:
    contents = {
        store.TABLE: table.to_parquet(index=False),
        store.SUMMARY: strict_json(result.to_dict()).encode(),
    }
    figure = result.plot()
    for name in store.PLOTS:
        figure.savefig(picture := io.BytesIO(), format=name.rpartition(".")[2], dpi=150)
        contents[name] = picture.getvalue()
    folder.publish(contents)
