"""Evidence that a checkpoint or a folder is a study's own, where it bears no mark that says so.

Version 0.1.0 neither marked its checkpoints nor stored formulas. Such a folder is audited once.
"""

from pathlib import Path

import jax
import numpy as np

from sdebf_jax.kernels.spans import Spans, Sums
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.studies.functions import Function, functions_of, other_formula
from sdebf_jax.studies.ledger import pack, unpack
from sdebf_jax.studies.stream import total
from sdebf_jax.studies.work import Work

_CHEAP, _AFFORDABLE = 10**7, 10**9  # steps of paths to simulate again
_ROUNDING = 1e-4  # relative: the noise is float32, and another machine rounds it differently


def sums_agree(work: Work) -> bool:
    """Whether some stored sums come out the same a second time. All processes must call it."""
    kind = next((kind for kind in ("data", "expected") if kind in work.ledgers), None)
    if kind is None:
        return True
    ledger, candidates = work.ledgers[kind], work.candidates
    replicate, n = unpack(ledger.key)
    cost = n * float(work.design.steps)
    chosen = n[cost <= _CHEAP].max(initial=n.min())
    if (each := chosen * float(work.design.steps)) > _AFFORDABLE:
        return True
    rows = np.flatnonzero(n == chosen)[: max(int(_CHEAP // each), 1)]
    again = total(
        work.design,
        work.truth,
        candidates.placed,
        Spans(replicate[rows], np.zeros_like(rows), n[rows]),
        seed=work.seed,
        centre=candidates.centre,
        scale=candidates.scale,
        expected=kind == "expected",
        chunk=work.chunk,
        devices=work.devices,
    )
    stored = ledger.get(ledger.key[rows])
    return all(map(_close, _smooth(stored), _smooth(again)))


def results_agree(work: Work, table: Path) -> bool:
    """Whether the folder's table of results, if it has one, holds the checkpoint's log I_n."""
    import pandas as pd

    try:
        results = pd.read_parquet(table, columns=["model", "replicate", "n", "log_in"])
    except (OSError, ValueError):
        return True
    for i, (_, rows) in enumerate(results.groupby("model", sort=False)):
        by_method = work.stored_log_in(i, pack(rows["replicate"], rows["n"]))
        if by_method and not any(
            np.allclose(log_in, rows["log_in"][held], equal_nan=True) for held, log_in in by_method
        ):
            return False
    return True


def other_formula_in(file: Path, functions: dict[str, Function]) -> str | None:
    """The first of the functions for which a study file, if it can be read, has another formula."""
    from sdebf_jax.studies.study_file import read_study

    try:
        study = read_study(file)
    except ValueError:
        return None
    found = (
        other_formula(place, stored.formula, functions[place])
        for place, stored in functions_of(study.design, study.truth, ()).items()
        if place in functions
    )
    return next(filter(None, found), None)


def _smooth(sums: Sums) -> list[np.ndarray]:
    """The sums that rounding cannot move far. It can move a step to another cell of a table."""
    linear = [part for part in sums.statistics if isinstance(part, Statistics)]
    return jax.tree.leaves((sums.log_likelihood, linear))


def _close(stored: np.ndarray, again: np.ndarray) -> bool:
    size = np.abs(again[np.isfinite(again)]).max(initial=1.0)
    return stored.shape == again.shape and np.allclose(stored, again, 0, _ROUNDING * size, True)
