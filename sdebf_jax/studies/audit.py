"""Evidence that a checkpoint or a folder is a study's own, where it bears no mark that says so.

Version 0.1.0 neither marked its checkpoints nor stored formulas. Such a folder is audited once.
"""

import dataclasses
import re
import tomllib
from pathlib import Path

import jax
import numpy as np

from sdebf_jax.kernels.spans import Spans, Sums
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.studies.checkpoint import Checkpoint
from sdebf_jax.studies.identity import Function, other_formula
from sdebf_jax.studies.ledger import pack, unpack
from sdebf_jax.studies.simulator import Simulator

_CHEAP, _AFFORDABLE = 10**7, 10**9  # steps of paths to simulate again
_ROUNDING = 1e-4  # relative: the noise is float32, and another machine rounds it differently


def sums_agree(checkpoint: Checkpoint, simulator: Simulator) -> bool:
    """Whether some stored sums come out the same a second time. All processes must call it."""
    kind = next((kind for kind in ("data", "expected") if kind in checkpoint.sums), None)
    if kind is None:
        return True
    ledger, steps = checkpoint.sums[kind], float(simulator.design.steps)
    replicate, n = unpack(ledger.key)
    chosen = n[n * steps <= _CHEAP].max(initial=n.min())
    if (each := chosen * steps) > _AFFORDABLE:
        return True
    rows = np.flatnonzero(n == chosen)[: max(int(_CHEAP // each), 1)]
    spans = Spans(replicate[rows], np.zeros_like(rows), n[rows])
    again = dataclasses.replace(simulator, progress=False).sums(checkpoint.candidates, kind, spans)
    stored = ledger.get(ledger.key[rows])
    return all(map(_close, _smooth(stored), _smooth(again)))


def results_agree(checkpoint: Checkpoint, table: Path) -> bool:
    """Whether the folder's table of results, if it has one, holds the checkpoint's log I_n."""
    import pandas as pd

    try:
        results = pd.read_parquet(table, columns=["model", "replicate", "n", "log_in"])
    except (OSError, ValueError):
        return True
    for i, (_, rows) in enumerate(results.groupby("model", sort=False)):
        agreement = []  # of each method that has scored model i
        key = pack(rows["replicate"], rows["n"])
        for scoring, ledger in checkpoint.evidences.items():
            if i in scoring.models:
                held = ledger.holds(key)
                evidence = ledger.get(key[held]).value[:, scoring.models.index(i)]
                with np.errstate(invalid="ignore"):
                    log_in = evidence - checkpoint.sums["data"].get(key[held]).log_likelihood
                agreement.append(np.allclose(log_in, rows["log_in"][held], equal_nan=True))
        if agreement and not any(agreement):
            return False
    return True


def other_formula_in(file: Path, functions: dict[str, Function]) -> str | None:
    """The first of the functions for which a study file, if it can be read, has another formula."""
    try:
        study = tomllib.loads(file.read_text("utf-8-sig"))
        stored = {"design.diffusion": study.get("design", {}).get("diffusion", "").strip()}
        for name, covariate in study.get("covariates", {}).items():
            text = covariate.get("transform", "")
            stored[f"design.transforms.{name}"] = re.sub(r"\bz\b", "x", text)
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        return None
    found = (other_formula(place, stored.get(place), one) for place, one in functions.items())
    return next(filter(None, found), None)


def _smooth(sums: Sums) -> list[np.ndarray]:
    """The sums that rounding cannot move far. It can move a step to another cell of a table."""
    linear = [part for part in sums.statistics if isinstance(part, Statistics)]
    return jax.tree.leaves((sums.log_likelihood, linear))


def _close(stored: np.ndarray, again: np.ndarray) -> bool:
    size = np.abs(again[np.isfinite(again)]).max(initial=1.0)
    return stored.shape == again.shape and np.allclose(stored, again, 0, _ROUNDING * size, True)
