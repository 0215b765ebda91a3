"""Read a sweep's result from its folder, without simulating, scoring or writing."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from sdebf_jax import output_files as files
from sdebf_jax.model import priors
from sdebf_jax.model.allowances import PAPER
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.studies import limit
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import Checkpoint, stored_values
from sdebf_jax.studies.closest import with_arrays
from sdebf_jax.studies.folder import (
    STATE,
    SUMMARY,
    TABLE,
    mark_of,
    not_its_checkpoint,
    read_manifest,
    read_state,
)
from sdebf_jax.studies.grid_result import GridSweep
from sdebf_jax.studies.identity import describe, difference
from sdebf_jax.studies.ledger import Ledger, keys, unpack
from sdebf_jax.studies.limit import Coefficients, Limit, StepCheck
from sdebf_jax.studies.parts import ROOT
from sdebf_jax.studies.result import Accuracy, Sweep, Trajectories
from sdebf_jax.studies.stream import Pilot

_SETTINGS = ("bayes_factor", "probability", "at", "device", "kernel")  # of a `Sweep`
_ANY_STATES = np.linspace(0.5, 2.0, 64)  # a drift placed on them has the stored one's structure


def load_sweep(folder: str | os.PathLike[str]) -> Sweep | GridSweep:
    """The result of the latest run that finished in a folder. Nothing is simulated or written.

    If no run has finished, or its results have been removed or changed, they are taken from the
    checkpoints, with the warning `from-checkpoint`.

    Raises:
        ValueError: If the folder is not a sweep's, or holds no finished evidence.

    >>> import tempfile
    >>> from sdebf_jax import sweep
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = sweep(Design(steps=4), Truth("constant", [1.0]), ["zero"], n=[10], out=out)
    ...     load_sweep(out).to_frame().shape
    (20, 9)
    """
    path = Path(folder).expanduser()
    manifest = read_manifest(path)
    try:
        return _from_results(path, manifest) or _from_checkpoints(path, manifest)
    except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error!r:.80}). Run its study again.") from None


def _from_results(path: Path, manifest: dict[str, Any]) -> Sweep | GridSweep | None:
    import pandas as pd

    for name in (SUMMARY, TABLE):
        written = manifest.get("written", {}).get(name)  # version 0.1.0 kept no checksums
        if not (path / name).is_file() or (written and files.digest(path / name) != written[-1]):
            return None
    summary, table = json.loads((path / SUMMARY).read_bytes()), pd.read_parquet(path / TABLE)
    if "cells" not in summary:
        return _sweep(summary, table)
    rows = (rows for _, rows in table.groupby("cell"))
    return GridSweep(tuple(map(_sweep, summary["cells"], rows)), "horizons" in summary)


def _sweep(summary: dict[str, Any], table: Any) -> Sweep:
    """The inverse of `Sweep.to_dict`. The table has exact values, and how each was computed."""
    n, replicates, models = np.array(summary["n"]), summary["replicates"], []
    table = table[table["n"].isin(n) & (table["replicate"] < replicates)]
    for position, model in enumerate(summary["models"]):
        rows = table[table["model"] == model["name"]]
        columns = (rows[name].to_numpy() for name in ("log_in", "error", "reliable", "method"))
        log_in, error, reliable, method = (a.reshape(replicates, len(n)) for a in columns)
        estimation = None
        if how := model.get("estimator"):
            estimation = Accuracy(**with_arrays(how))
        found = _limit(model, position)
        models.append(Trajectories(n, log_in, error, reliable, method, found, estimation))
    exploded, notices = np.array(summary["exploded"]), [Notice(**w) for w in summary["warnings"]]
    settings = {key: summary[key] for key in _SETTINGS if key in summary}
    return Sweep(n, tuple(models), summary["seed"], exploded, tuple(notices), **settings)


def _limit(stored: dict[str, Any], position: int) -> Limit:
    def number(value: Any) -> Any:
        return np.array(value, float)[()]  # null is NaN

    def coefficients(blocks: dict[str, Any]) -> Coefficients:
        xi, shifts = ({k: number(v) for k, v in blocks[name].items()} for name in ("xi", "shifts"))
        allowances = {k: number(v) for k, v in blocks.get("allowances", {}).items()}
        return Coefficients(xi, shifts, number(blocks["beta"]), allowances)

    delta, error = (float(number(stored[key])) for key in ("delta", "delta_error"))
    # Version 0.1.0 kept no jackknife. Orthogonal waves stand for errors that are independent.
    wave = np.cos(np.pi * (1 + position % 31) * (np.arange(limit.BATCHES) + 0.5) / limit.BATCHES)
    jackknife = stored.get("jackknife", delta + error * wave * np.sqrt(2 / (limit.BATCHES - 1)))
    check = stored["step_check"] and StepCheck(*number(list(stored["step_check"].values())))
    closest = coefficients(stored["closest"]), coefficients(stored["closest_error"])
    counts = stored["dimension"], stored["regular"], stored["paths"]
    return Limit(stored["name"], delta, error, *closest, *counts, check, (), number(jackknife))


def _from_checkpoints(path: Path, manifest: dict[str, Any]) -> Sweep | GridSweep:
    run = manifest.get("run", {"cells": [{"at": {}, "parts": [ROOT]}]})
    cells = [found for cell in run["cells"] if (found := _cell(path, cell, manifest["seed"]))]
    if not cells:
        raise ValueError(f"{path} holds no finished evidence yet. Repeat its command to resume.")
    alike = len({(cell.replicates, cell.n.tobytes()) for cell in cells}) == 1
    return GridSweep(tuple(cells), run["fixed_step"] and alike) if cells[0].at else cells[0]


def _cell(path: Path, cell: dict[str, Any], seed: int) -> Sweep | None:
    """The most replicates and n on which every model has been scored, if there are any."""
    models: list[tuple[Ledger, Limit]] = []
    for part in (path / place for place in cell["parts"]):
        if not (part / STATE).exists():
            return None
        manifest, content = read_manifest(part), read_state(part)
        if mark_of(content).decode() not in ("", manifest.get("mark")):
            raise not_its_checkpoint(part)
        if len(values := stored_values(content)) < len(manifest["models"]):
            return None
        models += zip(values, _limits(manifest, content), strict=True)
    held = functools.reduce(np.intersect1d, (ledger.key for ledger, _ in models))
    replicate, every = unpack(held)
    n = np.array([cell["at"]["n"]]) if "n" in cell["at"] else np.unique(every)
    complete = np.isin(keys(replicate.max(initial=0) + 1, n), held).cumprod(axis=0, dtype=bool)
    if not complete.any():
        return None
    replicates = 1 + int(np.argmax(complete.sum(axis=1) * (1 + np.arange(len(complete)))))
    n = n[complete[replicates - 1]]
    rows = [(ledger.get(keys(replicates, n)), found) for ledger, found in models]
    trajectories = tuple(
        Trajectories(n, log_in, error, reliable, labels, found)
        for ((log_in, error, reliable, labels), _), found in rows
    )
    message = (
        "The folder has no results as a finished run left them, so these are the evidences in its "
        "checkpoints, without that run's warnings. Repeat its command to write the results."
    )
    notices = Notice("from-checkpoint", message), *(w for _, one in models for w in one.warnings)
    exploded = np.max([exploded for (_, exploded), _ in rows], axis=0)
    return Sweep(n, trajectories, seed, exploded, notices, at=cell["at"])


def _limits(manifest: dict[str, Any], content: bytes) -> list[Limit]:
    """Each model's delta from the stored sums, or unknown if it needs a user's Python objects."""
    try:
        models = tuple(map(_model, manifest["models"]))
        names = tuple(manifest["design"]["covariate order"])
        blank = np.zeros(len(names))
        candidates = Candidates.on_pilot(models, names, Pilot(_ANY_STATES, blank, blank + 1))
        checkpoint = Checkpoint.from_bytes(content, candidates)
    except (ValueError, TypeError):
        return [Limit.unknown(model["name"]) for model in manifest["models"]]
    candidates, expected = checkpoint.candidates, checkpoint.sums["expected"]
    if manifest.get("anchored", True):
        candidates = candidates.with_anchors()
    sizes, counts = np.unique(unpack(expected.key)[1], return_counts=True)
    size = int(sizes[counts == limit.BATCHES][-1])
    beta = manifest["truth"]["beta"]  # only a start for the search
    truth = Truth(f"poly:{len(beta) - 1}" if beta else "zero", beta)
    sampled = {
        i: [text]
        for i in range(len(models))
        for key, text in checkpoint.closest.items()
        if key.startswith(limit.sample_key(i, "expected"))
    }
    runs = [expected.get(keys(limit.BATCHES, [size])[:, 0])]
    return limit.limits(candidates, truth, runs, size, sampled)


def _model(stored: dict[str, Any]) -> Model:
    def law(fields: dict[str, Any]) -> priors.Marginal:
        return priors.Marginal(**{name: float(value) for name, value in fields.items()})

    given = stored["prior"]
    if "scale" in given:
        prior: priors.Prior = priors.Default(**given)
    else:
        named = tuple((name, law(fields)) for name, fields in given["named"])
        prior = priors.Each(law(given["xi"]), law(given["beta"]), law(given["shift"]), named)
    model = Model(stored["drift"]["name"], stored["covariates"], shifts=stored["shifts"])
    (described,) = describe(Design(), Truth("zero"), [model], 0)["models"]
    if difference(stored["drift"], described["drift"]):
        raise ValueError("The drift is a Python function that has a built-in one's name.")
    allowances = {name: stored[name] for name in vars(PAPER).keys() & stored.keys()}
    return dataclasses.replace(model, prior=prior, name=stored["name"], **allowances)
