"""Put rows in order of individual and time, and account for those that are left out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sdebf_jax.data import batches
from sdebf_jax.data.columns import Categories, is_missing
from sdebf_jax.wording import tally


class Ordering(NamedTuple):
    """Which rows of a table make the panel, and in what order."""

    ids: np.ndarray  # (n,) labels of the individuals that have a row
    offsets: np.ndarray  # (n + 1,) where each individual's rows start, and where the last ends
    time: np.ndarray  # times of the rows kept
    rows: np.ndarray | None  # positions of the rows kept, or None if every row stays in place
    repeats: np.ndarray  # (2, repeats) positions of rows kept, and of the rows that repeat them
    skipped: dict[str, int]  # number of rows left out, by reason


def order_rows(
    individual: Categories, time: np.ndarray, state: np.ndarray, left_out: Mapping[str, np.ndarray]
) -> Ordering:
    """Sort the rows, leaving out repeats and those that lack an id, a time or a state."""
    no_time, no_state = np.isnan(time), np.isnan(state)
    reasons = {
        **left_out,
        "empty": no_time & no_state,
        "id missing": is_missing(individual),
        "time missing": no_time,
        "state missing": no_state,
    }
    keep = np.ones(len(time), bool)
    skipped = exclude(keep, reasons)
    index = np.flatnonzero(keep) if skipped else None
    codes = individual.codes
    if index is not None:
        codes, time = batches.gather(codes, index), batches.gather(time, index)
    if not len(time):
        raise ValueError(f"Nothing is left to analyse: {tally(skipped, 'row') or 'no rows'}.")

    repeats = np.empty((2, 0), np.intp)
    same = codes[1:] == codes[:-1]
    if (codes[1:] < codes[:-1]).any() or (same & (time[1:] <= time[:-1])).any():
        order, codes, time = _sort(codes, time)
        index = order if index is None else batches.gather(index, order)
        same = codes[1:] == codes[:-1]
        repeated = np.append(False, same & (time[1:] == time[:-1]))
        if repeated.any():
            kept, again = np.flatnonzero(~repeated), np.flatnonzero(repeated)
            repeats = np.stack([index[kept[np.searchsorted(kept, again) - 1]], index[again]])
            skipped["repeated"] = len(again)
            codes, time, index = codes[kept], time[kept], index[kept]
            same = codes[1:] == codes[:-1]

    offsets = _offsets(same)
    ids = individual.levels[codes[offsets[:-1]]]
    return Ordering(ids, offsets, time, index, repeats, skipped)


def exclude(keep: np.ndarray, reasons: dict[str, np.ndarray]) -> dict[str, int]:
    """Clear `keep` wherever a reason holds, and count each entry under its first reason."""
    counts = {}
    for reason, holds in reasons.items():
        if holds.any() and (count := int(np.count_nonzero(keep & holds))):
            counts[reason] = count
            keep &= ~holds
    return counts


def _offsets(same: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.flatnonzero(~same) + 1, [len(same) + 1]])


def _sort(codes: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order by code and then time, and both in that order. Much faster than `lexsort`."""
    order, codes = _sort_stably(codes)
    time = batches.gather(time, order)

    def by_time(start: int, stop: int) -> None:
        owner, moment = codes[start:stop], time[start:stop]
        if ((owner[1:] == owner[:-1]) & (moment[1:] < moment[:-1])).any():
            within = np.argsort(moment)
            within = within[_sort_stably(owner[within])[0]]
            time[start:stop], order[start:stop] = moment[within], order[start:stop][within]

    offsets = _offsets(codes[1:] == codes[:-1])
    batches.for_each(by_time, offsets[batches.whole_individuals(offsets)])
    return order, codes, time


def _sort_stably(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Packing the position under the code lets NumPy's vectorised sort stand in for a stable one.
    keys = np.left_shift(codes, 32, dtype=np.int64)
    keys |= np.arange(len(codes), dtype=np.uint32)
    keys.sort()
    order = keys.astype(np.uint32)
    keys >>= 32
    return order, keys.astype(np.int32)
