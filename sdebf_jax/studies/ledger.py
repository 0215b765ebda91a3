"""Values by replicate and n: running sums or finished evidences, which later runs build on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.kernels.spans import Spans
from sdebf_jax.studies.chunks import Chunk, add, add_rows

_BITS = np.uint64(32)


def keys(replicates: int, n: Sequence[int] | np.ndarray) -> np.ndarray:
    """(replicates, len(n)) numbers that sort by replicate, then by n."""
    return pack(np.arange(replicates)[:, None], n)


def pack(replicate: Any, n: Any) -> np.ndarray:
    """The key of each replicate and n."""
    return np.asarray(replicate, np.uint64) << _BITS | np.asarray(n, np.uint64)


def unpack(key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The replicate and the n of each key."""
    return (key >> _BITS).astype(np.int64), key.astype(np.uint32).astype(np.int64)


class Ledger(NamedTuple):
    """Rows of arrays under sorted keys."""

    key: np.ndarray = np.zeros(0, np.uint64)
    rows: Any = None  # a pytree of arrays, each with one row for each key

    def holds(self, key: np.ndarray) -> np.ndarray:
        return np.isin(key, self.key)

    def get(self, key: np.ndarray) -> Any:
        """The rows under keys that it holds, with the keys' shape in front."""
        index = np.searchsorted(self.key, key)
        return jax.tree.map(lambda a: a[index], self.rows)

    def extended(self, key: np.ndarray, rows: Any) -> "Ledger":
        """A ledger with these rows too."""
        if self.rows is not None:
            rows = jax.tree.map(lambda *both: np.concatenate(both), self.rows, rows)
        key, index = np.unique(np.append(self.key, key), return_index=True)
        return Ledger(key, jax.tree.map(lambda a: a[index], rows))


class NewRows:
    """Rows on their way into a ledger, which is costly to extend for each batch."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._batches: list[Ledger] = []

    def add(self, batch: Ledger) -> None:
        self._batches.append(batch)

    def ledger(self) -> Ledger:
        """The ledger with the rows so far."""
        if self._batches:
            joined = jax.tree.map(lambda *parts: np.concatenate(parts), *self._batches)
            self._ledger, self._batches = self._ledger.extended(*joined), []
        return self._ledger


class NewSums:
    """The work that takes a ledger of sums over individuals [0, n) to a grid of replicates and n.

    Each n continues from the largest one below it, stored or on the grid. A stop between two
    grid points is one more stored n, so resuming and extending are the same thing.
    """

    def __init__(self, ledger: Ledger, replicates: int, n: Sequence[int]) -> None:
        self._ledger, wanted = ledger, keys(replicates, n)
        self._origin = keys(replicates, [0])
        stored = np.append(np.uint64(0), ledger.key)
        below = stored[np.searchsorted(stored, wanted, side="right") - 1]
        previous = np.hstack([self._origin, wanted[:, :-1]])
        self._from = np.maximum(below, previous)  # the key from which each wanted one continues
        # Whether that is the grid's previous n, and not a stored one.
        self._chained = (below < previous) & (previous > self._origin)
        replicate, start = unpack(self._from.ravel())
        self.spans = Spans(replicate, start, unpack(wanted.ravel())[1])
        self._reached, self._totals = start.copy(), None
        self._adding, self._latest = False, ledger

    def add(self, chunk: Chunk) -> None:
        """Take the next chunk of a stream of `spans`."""
        self._adding = True
        self._totals = add(self._totals, chunk, len(self._reached))  # type: ignore[assignment]
        self._reached[chunk.index] = chunk.spans.stop
        self._adding = False

    def ledger(self) -> Ledger:
        """The ledger with the work so far. If an interrupt cut `add` short, the last one given."""
        if self._adding or self._totals is None:
            return self._latest
        shape = self._from.shape
        sums = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]).copy(), self._totals)
        begun = (self._reached > self.spans.start).reshape(shape)
        resumed = begun & ~self._chained & (self._from > self._origin)
        if resumed.any():
            add_rows(sums, resumed, self._ledger.get(self._from[resumed]))
        for j in range(1, shape[1]):
            rows = np.flatnonzero(begun[:, j] & self._chained[:, j])
            add_rows(sums, (rows, j), jax.tree.map(lambda a, at=(rows, j - 1): a[at], sums))
        key = self._origin | self._reached.reshape(shape).astype(np.uint64)
        self._latest = self._ledger.extended(key[begun], jax.tree.map(lambda a: a[begun], sums))
        return self._latest
