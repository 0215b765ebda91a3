"""Compute the sums and evidences that a checkpoint lacks, and save it along the way."""

import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np

from sdebf_jax.inference.estimators import results
from sdebf_jax.inference.scoring import score
from sdebf_jax.kernels.interfaces import LogEvidence, Method, Status
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.progress import Advance, stage
from sdebf_jax.runtime import accelerated
from sdebf_jax.studies import processes
from sdebf_jax.studies.checkpoint import Checkpoint, Scoring, method_key
from sdebf_jax.studies.folder import Folder
from sdebf_jax.studies.ledger import Ledger, NewRows, NewSums, keys, unpack
from sdebf_jax.studies.simulator import Simulator

# Data sets that a process scores between two chances to save. Samplers are slow, so their batches
# stay short enough to lose.
_FIRST_BATCH, _SAMPLED_BATCH, _LARGEST_BATCH, _GROWTH = 4, 16, 2048, 16
_WORTH_A_GPU = 2**16  # evidences by quadrature: a CPU is done with fewer before a GPU has compiled


def extend_sums(
    checkpoint: Checkpoint,
    folder: Folder | None,
    simulator: Simulator,
    kind: str,
    replicates: int,
    n: Sequence[int],
) -> Sums:
    """The sums (replicates, len(n)) over the first n individuals. No path is simulated twice."""
    new = NewSums(checkpoint.sums.get(kind, Ledger()), replicates, n)
    chunks = simulator.chunks(checkpoint.candidates, kind, new.spans)
    _gather(chunks, new, checkpoint.sums, kind, checkpoint, folder)
    return checkpoint.sums[kind].get(keys(replicates, n))


def extend_evidences(
    checkpoint: Checkpoint,
    folder: Folder | None,
    key: np.ndarray,
    method: Method,
    seed: int,
    progress: bool,
) -> None:
    """Score every model on those data sets under `key` on which `method` has not yet scored it."""
    scorings = checkpoint.scorings(method)
    ledgers = {scoring: checkpoint.evidences.get(scoring, Ledger()) for scoring in scorings}
    missing = {scoring: key[~ledger.holds(key)] for scoring, ledger in ledgers.items()}
    total = sum(len(missing[scoring]) * len(scoring.models) for scoring in scorings)
    with stage("evidence", total, "values", progress and jax.process_index() == 0) as advance:
        for scoring, ledger in ledgers.items():
            own = checkpoint.candidates.method(scoring.models[0], method)
            batches = _batches(checkpoint, scoring, missing[scoring], own, seed, advance)
            _gather(batches, NewRows(ledger), checkpoint.evidences, scoring, checkpoint, folder)


def seconds(
    checkpoint: Checkpoint, model: int, key: np.ndarray, method: Method, seed: int
) -> np.ndarray:
    """The time that one model's evidence takes on each data set under `key`, once compiled."""
    scoring, times = Scoring((model,), method_key(method)), []
    for one in (key[:1], *key[:, None]):
        start = time.perf_counter()
        _scored(checkpoint, scoring, one, method, seed)
        times.append(time.perf_counter() - start)
    return np.array(times[1:])


def _gather(
    pieces: Generator[Any, None, None],
    new: NewSums | NewRows,
    ledgers: dict[Any, Ledger],
    name: Any,
    checkpoint: Checkpoint,
    folder: Folder | None,
) -> None:
    """Add `pieces` to the checkpoint's `ledgers[name]`, which keeps them however this ends."""
    with contextlib.closing(pieces):
        try:
            for piece in pieces:
                new.add(piece)
                if folder and folder.save_is_due():
                    ledgers[name] = new.ledger()
                    folder.save(checkpoint)
        finally:
            if len((ledger := new.ledger()).key):
                ledgers[name] = ledger


def _batches(
    checkpoint: Checkpoint,
    scoring: Scoring,
    key: np.ndarray,
    method: Method,
    seed: int,
    advance: Advance,
) -> Generator[Ledger, None, None]:
    """The evidences of the data sets under `key`, which the processes share out."""
    size, count, sampled = _FIRST_BATCH, jax.process_count(), True
    filtered = scoring.models[0] in checkpoint.candidates.filtered
    many = len(key) * len(scoring.models) >= _WORTH_A_GPU * count
    while len(key):
        batch, key = np.split(key, [size * count])
        mine = np.array_split(batch, count)[jax.process_index()]
        with accelerated(many and not sampled):
            found = processes.concatenated(_scored(checkpoint, scoring, mine, method, seed))
        if (found.status == Status.REFUSED).any():
            reasons = processes.exchange(checkpoint.refusals.get(scoring, "").encode())
            checkpoint.refusals[scoring] = next(filter(None, reasons), b"").decode()
        yield Ledger(batch, found)
        advance(found.value.size)
        sampled = filtered or np.isfinite(found.ess).any()
        size = _SAMPLED_BATCH if sampled else min(_GROWTH * size, _LARGEST_BATCH)


def _scored(
    checkpoint: Checkpoint, scoring: Scoring, key: np.ndarray, method: Method, seed: int
) -> LogEvidence:
    """(len(key), models). Models that do not suit the method leave the others to be scored."""
    candidates, sums = checkpoint.candidates, checkpoint.sums["data"].get(key)
    model, subsets = candidates.models[scoring.models[0]], candidates.subsets(scoring.models)
    filtering, (replicate, n) = candidates.filtered.get(scoring.models[0]), unpack(key)
    found = results.failed(Status.EXPLODED, (len(key), len(scoring.models)))
    sound = np.flatnonzero(sums.exploded == 0)
    for rows in sound if filtering else [sound] if len(sound) else []:
        try:
            if filtering:
                scored = filtering.evidence(int(replicate[rows]), int(n[rows]), method)
            else:
                summary = candidates.summary(model, sums, n).take(sound)
                scored = score(summary, subsets, model.prior, method, seed)
            results.put(found, rows, scored)
        except ValueError as error:
            found.status[rows], checkpoint.refusals[scoring] = Status.REFUSED, str(error)
    return found
