"""Compute the sums and evidences that a checkpoint lacks, and save it along the way."""

import contextlib
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import results
from sdebf_jax.inference.scoring import score
from sdebf_jax.kernels.interfaces import LogEvidence, Method, Status
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.progress import Advance, stage
from sdebf_jax.runtime import accelerated
from sdebf_jax.studies import processes
from sdebf_jax.studies.checkpoint import Scoring, method_key
from sdebf_jax.studies.ledger import Ledger, NewRows, NewSums, keys, unpack
from sdebf_jax.studies.resuming import OpenPart

# Data sets that a process scores between two chances to save. Samplers are slow, so their batches
# stay short enough to lose.
_FIRST_BATCH, _SAMPLED_BATCH, _LARGEST_BATCH, _GROWTH = 4, 16, 2048, 16
_WORTH_A_GPU = 2**16  # evidences by quadrature: a CPU is done with fewer before a GPU has compiled


class Recipient(NamedTuple):
    """One ledger of a part, and the rows that are on their way into it."""

    part: OpenPart
    new: NewSums | NewRows
    own: Callable[[Any], Any] = lambda piece: piece  # its share of a piece that serves several


def extend_sums(part: OpenPart, kind: str, replicates: int, n: Sequence[int]) -> Sums:
    """The sums (replicates, len(n)) over the first n individuals. No path is simulated twice."""
    simulator, checkpoint, _ = part
    new = NewSums(checkpoint.sums.get(kind, Ledger()), replicates, n)
    deliver(simulator.chunks(checkpoint.candidates, kind, new.spans), kind, [Recipient(part, new)])
    return checkpoint.sums[kind].get(keys(replicates, n))


def extend_evidences(part: OpenPart, key: np.ndarray, method: Method) -> None:
    """Score every model on those data sets under `key` on which `method` has not yet scored it."""
    simulator, checkpoint, _ = part
    ledgers = {one: checkpoint.evidences.get(one, Ledger()) for one in checkpoint.scorings(method)}
    missing = {scoring: key[~ledger.holds(key)] for scoring, ledger in ledgers.items()}
    total = sum(len(missing[scoring]) * len(scoring.models) for scoring in ledgers)
    with stage("evidence", total, "values", simulator.progress) as advance:
        for scoring, ledger in ledgers.items():
            own = checkpoint.candidates.method(scoring.models[0], method)
            batches = _batches(part, scoring, missing[scoring], own, advance)
            deliver(batches, scoring, [Recipient(part, NewRows(ledger))])


def seconds(part: OpenPart, model: int, key: np.ndarray, method: Method) -> np.ndarray:
    """The time that one model's evidence takes on each data set under `key`, once compiled."""
    method = part.checkpoint.candidates.method(model, method)
    scoring, times = Scoring((model,), method_key(method)), []
    for one in (key[:1], *key[:, None]):
        start = time.perf_counter()
        _scored(part, scoring, one, method)
        times.append(time.perf_counter() - start)
    return np.array(times[1:])


def deliver(
    pieces: Generator[Any, None, None], name: str | Scoring, recipients: Sequence[Recipient]
) -> None:
    """Add `pieces` to each recipient's ledger of this name, which keeps them however this ends.

    All are saved together, whenever the last one is due, so that they can resume together.
    """

    def keep() -> None:
        for (_, checkpoint, _), new, _ in recipients:
            ledgers: Any = checkpoint.sums if isinstance(name, str) else checkpoint.evidences
            if len((ledger := new.ledger()).key):
                ledgers[name] = ledger

    folder = recipients[-1].part.folder
    with contextlib.closing(pieces):
        try:
            for piece in pieces:
                for _, new, own in recipients:
                    new.add(own(piece))
                if folder and folder.save_is_due():
                    keep()
                    for recipient in recipients:
                        recipient.part.save()
        finally:
            keep()


def _batches(
    part: OpenPart, scoring: Scoring, key: np.ndarray, method: Method, advance: Advance
) -> Generator[Ledger, None, None]:
    """The evidences of the data sets under `key`, which the processes share out."""
    checkpoint, size, count, sampled = part.checkpoint, _FIRST_BATCH, jax.process_count(), True
    filtered = scoring.models[0] in checkpoint.candidates.filtered
    many = len(key) * len(scoring.models) >= _WORTH_A_GPU * count
    while len(key):
        batch, key = np.split(key, [size * count])
        mine = np.array_split(batch, count)[jax.process_index()]
        with accelerated(many and not sampled):
            found = processes.concatenated(_scored(part, scoring, mine, method))
        if (found.status == Status.REFUSED).any():
            reasons = processes.exchange(checkpoint.refusals.get(scoring, "").encode())
            checkpoint.refusals[scoring] = next(filter(None, reasons), b"").decode()
        yield Ledger(batch, found)
        advance(found.value.size)
        sampled = filtered or np.isfinite(found.ess).any()
        size = _SAMPLED_BATCH if sampled else min(_GROWTH * size, _LARGEST_BATCH)


def _scored(part: OpenPart, scoring: Scoring, key: np.ndarray, method: Method) -> LogEvidence:
    """The evidences (len(key), models). Those that the method refuses get `Status.REFUSED`."""
    simulator, checkpoint, _ = part
    candidates, sums = checkpoint.candidates, checkpoint.sums["data"].get(key)
    model, subsets = candidates.models[scoring.models[0]], candidates.subsets(scoring.models)
    filtering, (replicate, n) = candidates.filtered.get(scoring.models[0]), unpack(key)
    found = results.failed(Status.EXPLODED, (len(key), len(scoring.models)))
    sound = np.flatnonzero(sums.exploded == 0)
    together = [sound] if len(sound) else []
    for rows in sound if filtering else together:  # the filter takes one data set at a time
        try:
            if filtering:
                scored = filtering.evidence(int(replicate[rows]), int(n[rows]), method)
            else:
                summary = candidates.summary(model, sums, n).take(sound)
                scored = score(summary, subsets, model.prior, method, simulator.seed)
            results.put(found, rows, scored)
        except ValueError as error:
            found.status[rows], checkpoint.refusals[scoring] = Status.REFUSED, str(error)
    return found
