"""Sweeps: log I_n of several models, over a grid of n and many replicates of a known truth."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators import methods
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.progress import stage
from sdebf_jax.studies import parts, running
from sdebf_jax.studies.accuracy import with_accuracy
from sdebf_jax.studies.candidates import Candidates, as_recorded, checked_models, refuse_paper_prior
from sdebf_jax.studies.checkpoint import method_key
from sdebf_jax.studies.grid import Cell, cell, combinations, naming, shrunk
from sdebf_jax.studies.grid_result import GridSweep
from sdebf_jax.studies.parts import ROOT, Part
from sdebf_jax.studies.result import Sweep, check_goal
from sdebf_jax.studies.resuming import OpenPart, resumed
from sdebf_jax.studies.running import Findings, SweepRequest
from sdebf_jax.studies.simulator import Simulator


def sweep(
    design: Design,
    truth: Truth,
    models: Sequence[Model | Truth | str],
    n: Sequence[int],
    *,
    grid: Mapping[str, Any] | Sequence[Cell] | None = None,
    shrink: Sequence[str] | str = (),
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
) -> Any:
    """Simulate data from a truth, and follow each model's log I_n (2.6) as n grows.

    Each replicate is simulated once, to the largest n, and reduced as it goes: no path is kept,
    and the smaller n are its first individuals. Chunks, devices, processes and interruptions
    change the results only by rounding.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        models: The candidates, with distinct names. A `Truth` is a model of one theta.
        n: The numbers of individuals.
        grid: Values by key, such as "truth.beta", "design.horizon" or "covariates.z.sigma". Every
            combination is a cell, and all cells have the same noise.
        shrink: Keys whose values are divided by sqrt(n). Each n is then a cell of its own.
        replicates: The number of independent data sets.
        seed: Fixes all noise.
        out: A folder for the study, its checkpoints and its results. The same call resumes it,
            and more replicates, n, models or cells extend it.
        method: The estimator of the evidence, for the models that name none.
        delta_paths: Individuals simulated for delta. By default a tenth of the sweep's, and no
            fewer than `kl_rate` takes.
        step_check: Also halve the time step, and report how far each delta moves.
        bayes_factor: The summary gives the n that is needed to reach this Bayes factor.
        probability: It is to be reached with this probability.
        chunk: Most individuals that a device takes at a time.
        devices: The local devices to simulate on. By default all the GPUs if the job is large
            enough to gain, and else the CPU.
        progress: Show progress on standard error. By default it is shown on a terminal.
        source: A study file's content, to be copied to `out`.
        force: Replace results in `out` that are read-only, edited or not ours, and do without a
            lock where the file system has none. It never replaces another study or a study file.

    Returns:
        A `Sweep`, or with `grid` or `shrink` a `GridSweep`.

    Raises:
        ValueError: If `out` holds another study or another run is writing to it.

    >>> result = sweep(Design(steps=4), Truth("constant", [1.0]), ["zero"], n=[10, 10_000])
    >>> round(result["zero"].delta, 9), round(result["zero"].rates.limit.value, 1)
    (0.5, -0.5)
    """
    base, sizes = Cell({}, design, truth), _sizes(n)
    if isinstance(grid, Mapping):
        grid = [cell(design, truth, at) for at in combinations(grid)]
    cells = list(grid or [base])
    if not all(isinstance(one, Cell) for one in cells):
        raise ValueError(f"grid must map keys to lists of values, got {grid!r:.60}.")
    if shrink:
        cells = shrunk(cells, shrink, sizes.tolist())
    for one in cells:
        with naming(one.at):
            listed = checked_models(one.design, models)
    for model in listed:
        refuse_paper_prior(model.prior)
    check_count(replicates, "replicates", 1)
    check_goal(bayes_factor, probability)
    for name, count in (("delta_paths", delta_paths), ("chunk", chunk)):
        if count is not None:
            check_count(count, name, 1)
    named = any(model.method or model.draws for model in listed)
    request = SweepRequest(sizes, replicates, methods.get(method), delta_paths, step_check, named)
    show = (os.isatty(2) if progress is None else progress) and jax.process_index() == 0
    several = len(cells) > 1
    path = None if out is None else Path(out).expanduser()
    agreed = vars(request) | {
        "n": sizes.tolist(),
        "method": method_key(request.method),
        "chunk": chunk,
        "cells": [one.at for one in cells],
        "names": [model.name for model in listed],
    }

    @contextlib.contextmanager
    def opened(part: Part) -> Iterator[OpenPart]:
        (at, _, truth), design = part.cell, as_recorded(part.cell.design, part.models)
        with naming(at):
            placed = Candidates.place(design, truth, part.models, seed)
        request.refuse_if_too_large(placed, len(cells) * len(listed))
        simulator = Simulator(design, truth, seed, chunk, devices, show and not several)
        copy = source if part.place == ROOT else None
        with resumed(simulator, placed, path and path / part.place, copy, force, agreed) as found:
            yield found

    with contextlib.ExitStack() as stack:
        layout = [[Part(one, own, "") for own in parts.alike(one, listed)] for one in cells]
        root, folder = None, None
        fixed_step = all(one.design.step is not None for one in cells)
        if path is not None or jax.process_count() > 1:
            first = parts.first_part(path, [base, *cells], listed, seed)
            root = stack.enter_context(opened(first))
            folder, layout = root.folder, parts.parts(path, cells, listed, seed)
        if folder:
            plan = [{"at": own[0].cell.at, "parts": [p.place for p in own]} for own in layout]
            folder.record_run({"cells": plan, "fixed_step": fixed_step})
        findings: list[list[Findings]] = [[] for _ in cells]
        with stage("grid", sum(map(len, layout)), "simulations", show and several) as advance:
            for family in parts.families(layout, fixed_step):
                at = cells[next(iter(family))].at
                asked = dataclasses.replace(request, n=np.array([at["n"]])) if shrink else request
                with contextlib.ExitStack() as others:
                    ready = [
                        root if root and part.place == ROOT else others.enter_context(opened(part))
                        for part in family.values()
                    ]
                    for i, new in zip(family, running.run(asked, ready), strict=True):
                        findings[i].append(new)
                        advance(1)

        found = []
        for one, own in zip(cells, findings, strict=True):
            with naming(one.at):
                result = _joined(own, listed, request.method, seed)
            warnings = (*result.warnings, *(folder.notices if folder else ()))
            goal: dict[str, Any] = {"bayes_factor": bayes_factor, "probability": probability}
            found.append(dataclasses.replace(result, warnings=warnings, at=one.at, **goal))

        whole = GridSweep(tuple(found), fixed_step) if cells[0].at else found[0]
        if folder:
            import pandas as pd

            table = whole.to_frame() if cells[0].at else pd.concat(f.table for f in findings[0])
            folder.publish(whole, table)
    return whole


def _joined(
    findings: list[Findings], models: Sequence[Model], method: methods.Method, seed: int
) -> Sweep:
    """One cell's result, from those of its parts."""
    by_name = {model.name: model for part in findings for model in part.models}
    values = tuple(by_name[model.name] for model in models)
    if all(one.failures()[0].all() for one in values):
        raise ValueError(values[0].failures()[1])
    if seconds := {name: cost for part in findings for name, cost in part.seconds.items()}:
        values = tuple(with_accuracy(models, values, method, seconds))
    exploded = np.max([part.exploded for part in findings], axis=0)
    warnings = dict.fromkeys(notice for part in findings for notice in part.warnings)
    return Sweep(values[0].n, values, seed, exploded, tuple(warnings), **findings[-1].ran_on)


def _sizes(n: Any) -> np.ndarray:
    """Distinct whole numbers in increasing order. 1e6 will do for a million."""
    given = list(n) if np.iterable(n) and not isinstance(n, str) else [n]
    if not given:
        raise ValueError("n must list at least one number of individuals.")
    for i, value in enumerate(given):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
            given[i] = int(value)  # type: ignore[call-overload]
        check_count(given[i], "Each n", 1)
    return np.unique(np.array(given, np.int64))
