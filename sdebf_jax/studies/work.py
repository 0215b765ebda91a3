"""A study's work in hand: its sums and scores, and the checkpoints that keep them."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import results
from sdebf_jax.inference.estimators.methods import Method
from sdebf_jax.inference.scoring import score
from sdebf_jax.kernels.interfaces import Status
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import Table
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.studies import messages
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.ledger import Extension, Ledger, keys, unpack
from sdebf_jax.studies.progress import stage
from sdebf_jax.studies.stream import stream

CHECKPOINT_SECONDS = 2.0
CHECKPOINT_SHARE = 0.05  # of the time, at most; large checkpoints are rarer
EXPLODED = "exploded"  # stands as the method of a data set that holds an exploded path
FAILED = "failed: "

_STAGES = {"data": "simulating", "expected": "delta", "halved": "half step"}
_LARGEST_BATCH = 2048


class Scores(NamedTuple):
    """Evidences as a checkpoint holds them."""

    log_evidence: np.ndarray
    error: np.ndarray
    reliable: np.ndarray
    method: np.ndarray  # UTF-8: the estimator's name, `EXPLODED`, or `FAILED` and the reason
    ess: np.ndarray


@dataclasses.dataclass
class Work:
    """Computes what its ledgers lack, and nothing else."""

    design: Design
    truth: Truth
    candidates: Candidates
    seed: int
    chunk: int | None = None
    devices: Sequence[Any] | None = None
    progress: bool = False
    write: Callable[[bytes], None] | None = None  # keeps a checkpoint

    def __post_init__(self) -> None:
        self.ledgers: dict[str, Ledger] = {}
        self._saved = dict(self.ledgers)
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.progress = self.progress and jax.process_index() == 0

    def sums(self, kind: str, replicates: int, n: Sequence[int]) -> Sums:
        """Sums (replicates, len(n)) of the first n individuals: "data", "expected" or "halved"."""
        extension = Extension(self.ledgers.get(kind, Ledger()), replicates, n)
        paths = int(np.sum(extension.spans.stop - extension.spans.start))

        def settle() -> None:
            if (ledger := extension.ledger()) is not None:
                self.ledgers[kind] = ledger

        if paths:
            units = stream(
                self.design,
                self.truth,
                self.candidates.placed,
                extension.spans,
                seed=self.seed,
                centre=self.candidates.centre,
                scale=self.candidates.scale,
                expected=kind != "data",
                halved=kind == "halved",
                chunk=self.chunk,
                devices=self.devices,
            )
            try:
                with stage(_STAGES[kind], paths, "paths", self.progress) as advance:
                    for unit in units:
                        extension.add(unit)
                        advance(unit.individuals)
                        self._save_if_due(settle)
            finally:
                settle()
        return self.ledgers[kind].get(keys(replicates, n))

    def scores(self, key: np.ndarray, method: Method) -> Scores:
        """The log evidence of every model, along a last axis, on the data under each key."""
        groups = self.candidates.groups()
        names = [_score_name(method, group) for group in groups]
        missing = [key[~self.ledgers.get(name, Ledger()).holds(key)] for name in names]
        total = sum(
            len(lacking) * len(group) for lacking, group in zip(missing, groups, strict=True)
        )
        with stage("evidence", total, "values", self.progress) as advance:
            for name, group, lacking in zip(names, groups, missing, strict=True):
                self._fill(name, group, lacking, method, advance)
        order = np.argsort(np.concatenate(groups))
        parts = (self.ledgers[name].get(key) for name in names)
        return Scores(*(np.concatenate(part, -1)[..., order] for part in zip(*parts, strict=True)))

    def scored(self, method: Method) -> np.ndarray:
        """The keys of all data sets, from this run or an earlier one, with every model's score."""
        ledgers = [self.ledgers[_score_name(method, group)] for group in self.candidates.groups()]
        key = ledgers[0].key
        return key[np.all([ledger.holds(key) for ledger in ledgers], axis=0)]

    def stored_log_in(self, model: int, key: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each method that has scored a model: which keys it has, and log I_n under those."""
        found = []
        for group in (group for group in self.candidates.groups() if model in group):
            for name, ledger in self.ledgers.items():
                if name.startswith(_score_prefix(group)):
                    held = ledger.holds(key)
                    evidence = ledger.get(key[held]).log_evidence[:, group.index(model)]
                    truth = self.ledgers["data"].get(key[held]).log_likelihood
                    with np.errstate(invalid="ignore"):
                        found.append((held, evidence - truth))
        return found

    def save(self) -> None:
        """Write a checkpoint, if there is anything new and somewhere to keep it."""
        new = any(ledger is not self._saved.get(name) for name, ledger in self.ledgers.items())
        if self.write and new:
            self.write(self.checkpoint())
            self._saved = dict(self.ledgers)

    def checkpoint(self) -> bytes:
        trees = {"frame": self._frame(), **self.ledgers}
        return messages.pack(
            {
                f"{name}/{i}": np.asarray(leaf)
                for name, tree in trees.items()
                for i, leaf in enumerate(jax.tree.leaves(tree))
            }
        )

    def restore(self, checkpoint: bytes) -> None:
        """Continue from a checkpoint, in its bases and scalings: its sums hold in no others.

        Raises:
            ValueError: If its arrays are not laid out as this study's.
        """
        leaves: dict[str, list[np.ndarray]] = {}
        for label, array in messages.unpack(checkpoint).items():
            leaves.setdefault(label.rpartition("/")[0], []).append(array)
        frame = leaves.pop("frame", [])
        if list(map(np.shape, frame)) != list(map(np.shape, jax.tree.leaves(self._frame()))):
            raise ValueError("The checkpoint has other drifts or covariates.")
        placed, centre, scale = _like(self._frame(), frame)
        self.candidates = dataclasses.replace(
            self.candidates, placed=placed, centre=centre, scale=scale
        )
        kinds = (Statistics if isinstance(drift, Basis) else Table for drift in placed)
        sums = _blank(Sums)._replace(statistics=tuple(map(_blank, kinds)))
        for name, (key, *rows) in leaves.items():
            if np.ndim(key) != 1 or any(np.shape(row)[:1] != key.shape for row in rows):
                raise ValueError(f"The checkpoint's {name!r} is not a ledger.")
            self.ledgers[name] = Ledger(
                key, _like(sums if name in _STAGES else _blank(Scores), rows)
            )
        self._saved = dict(self.ledgers)

    def _frame(self) -> tuple[Any, ...]:
        return self.candidates.placed, self.candidates.centre, self.candidates.scale

    def _save_if_due(self, settle: Callable[[], None]) -> None:
        if self.write and (start := time.monotonic()) >= self._due:
            settle()
            self.save()
            now = time.monotonic()
            self._due = now + max(CHECKPOINT_SECONDS, (now - start) / CHECKPOINT_SHARE)

    def _fill(
        self, name: str, group: list[int], key: np.ndarray, method: Method, advance: Any
    ) -> None:
        """Score some models on the data sets under `key`, which the processes share out."""
        done: list[tuple[np.ndarray, Scores]] = []

        def settle() -> None:
            if done:
                key, scores = jax.tree.map(lambda *parts: np.concatenate(parts), *done)
                self.ledgers[name] = self.ledgers.get(name, Ledger()).extended(key, scores)
                done.clear()

        size, processes = 4, jax.process_count()
        try:
            while len(key):
                batch, key = np.split(key, [size * processes])
                mine = np.array_split(batch, processes)[jax.process_index()]
                scores = _from_all(self._score(group, mine, method))
                done.append((batch, scores))
                advance(scores.method.size)
                self._save_if_due(settle)
                # Samplers are slow, so their batches stay short enough to lose.
                sampled = np.isfinite(scores.ess).any()
                size = 16 if sampled else min(16 * size, _LARGEST_BATCH)
        finally:
            settle()

    def _score(self, group: list[int], key: np.ndarray, method: Method) -> Scores:
        model, subsets = self.candidates.models[group[0]], self.candidates.subsets(group)
        sums = self.ledgers["data"].get(key)
        summary = self.candidates.summary(model, sums, unpack(key)[1])
        found = results.failed(Status.EXPLODED, (len(key), len(group)))
        if len(sound := np.flatnonzero(sums.exploded == 0)):
            results.put(
                found, sound, score(summary.take(sound), subsets, model.prior, method, self.seed)
            )

        def label(status: int, estimator: int) -> bytes:
            if reason := results.failure(status, model.drift.name):
                return f"{FAILED}{reason}".encode()
            return (
                EXPLODED if status == Status.EXPLODED else results.estimator_name(estimator)
            ).encode()

        codes, which = np.unique(
            [found.status.ravel(), found.estimator.ravel()], axis=1, return_inverse=True
        )
        text = np.array([label(*pair) for pair in codes.T], bytes)[which].reshape(
            found.status.shape
        )
        return Scores(found.value, found.error, found.reliable, text, found.ess)


def _score_name(method: Method, group: list[int]) -> str:
    return f"{_score_prefix(group)}{method!r}"


def _score_prefix(group: list[int]) -> str:
    return f"scores of models {group} by "


def _like(tree: Any, leaves: list[np.ndarray]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _blank(kind: Any) -> Any:
    return kind(*[0] * len(kind._fields))


def _from_all(scores: Scores) -> Scores:
    if jax.process_count() == 1:
        return scores
    parts = [messages.unpack(part) for part in messages.exchange(messages.pack(scores._asdict()))]
    return Scores(*(np.concatenate([part[field] for part in parts]) for field in Scores._fields))
