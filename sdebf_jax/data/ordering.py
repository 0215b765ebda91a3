"""Put rows in order of individual and time, and account for those that are left out."""

import dataclasses

import numpy as np

from sdebf_jax.data import batches
from sdebf_jax.data.columns import Categories, Column, is_missing, take


def place(label: object, time: float, clock: "Clock", row: int) -> str:
    """Name one observation in a message."""
    return f"individual {str(label)!r}, time {clock.show(time)} (row {row})"


@dataclasses.dataclass(frozen=True)
class Clock:
    """What a time means.

    Attributes:
        unit: Name of the unit of time, if it is known.
        origin: The moment at time 0, if times were dates. In UTC if they had a zone.
        tick: Length of the unit, if times were dates or durations.
        zoned: Whether the dates had a zone.
    """

    unit: str | None = None
    origin: np.datetime64 | None = None
    tick: np.timedelta64 | None = None
    zoned: bool = False

    def show(self, time: float) -> str:
        """A time as the table gave it: a number or a date."""
        if self.origin is None or self.tick is None:
            return f"{time:.12g}"
        ticks = round(time * (self.tick / np.timedelta64(1, "us")))
        moment = np.datetime_as_string(self.origin + np.timedelta64(ticks, "us"), unit="auto")
        return str(moment).replace("T", " ") + (" UTC" if self.zoned else "")


@dataclasses.dataclass(frozen=True)
class Ordering:
    """Which rows of a table make the panel, and in what order.

    Attributes:
        ids: Labels of the individuals that have a row, shape (n,).
        offsets: Where each individual's rows start, and where the last ends, shape (n + 1,).
        time: Times of the rows kept.
        index: Positions of the rows kept, or None when every row stays where it is.
        repeats: Positions of the rows left out as repeats (second line) and of the rows that
            they repeat (first line), shape (2, repeats).
        skipped: Number of rows left out, by reason.
        first_row: The number by which messages call the row at position 0.
        clock: What a time means.
    """

    ids: np.ndarray
    offsets: np.ndarray
    time: np.ndarray
    index: np.ndarray | None
    repeats: np.ndarray
    skipped: dict[str, int]
    first_row: int
    clock: Clock

    def arrange(self, column: Column, name: str) -> Column:
        """Put a column in panel order, refusing repeated rows that disagree about it."""
        if self.index is None:
            return column
        values = column.codes if isinstance(column, Categories) else column
        first, second = values[self.repeats]
        differ = (first != second) & ~(np.isnan(first) & np.isnan(second))
        if differ.any():
            pair = self.repeats[:, differ.argmax()]
            both = take(column, pair)
            one, other = (both.labels() if isinstance(both, Categories) else both).tolist()
            row = int(np.flatnonzero(self.index == pair[0])[0])
            label = self.ids[np.searchsorted(self.offsets, row, side="right") - 1]
            where = place(label, self.time[row], self.clock, pair[0] + self.first_row)
            raise ValueError(
                f"Two values of {name!r} at one time: {one!r} at {where} and {other!r} at row "
                f"{pair[1] + self.first_row}. {self._remedy()}"
            )
        return take(column, self.index)

    def _remedy(self) -> str:
        remedy = "Correct or remove one row."
        if len(self.ids) == 1:
            remedy += " If the table holds several individuals, name their column with --id."
        if self.clock.origin is not None and self.clock.unit == "days":
            remedy += " If another column has the time of day, name both: --time DATE,CLOCK."
        if self.clock.origin is not None and not self.clock.zoned:
            remedy += " If the clocks went back at that time, name the zone with --timezone."
        return remedy


def order_rows(
    individual: Categories, time: np.ndarray, state: np.ndarray, first_row: int, clock: Clock
) -> Ordering:
    """Sort the rows, leaving out repeats and those that lack an id, a time or a state."""
    index, skipped = _complete_rows(individual, time, state)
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
    return Ordering(ids, offsets, time, index, repeats, skipped, first_row, clock)


def tally(counts: dict[str, int], noun: str) -> str:
    """Counts by reason, in words.

    >>> tally({"state missing": 2, "repeated": 1}, "row")
    '2 rows left out (state missing), 1 row left out (repeated)'
    """
    return ", ".join(f"{n:,} {noun}{'s' * (n != 1)} left out ({why})" for why, n in counts.items())


def _complete_rows(
    individual: Categories, time: np.ndarray, state: np.ndarray
) -> tuple[np.ndarray | None, dict[str, int]]:
    no_time, no_state = np.isnan(time), np.isnan(state)
    reasons = {
        "empty": no_time & no_state,
        "id missing": is_missing(individual),
        "time missing": no_time,
        "state missing": no_state,
    }
    keep = np.ones(len(time), bool)
    skipped = exclude(keep, reasons)
    return (np.flatnonzero(keep) if skipped else None), skipped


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
