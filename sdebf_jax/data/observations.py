"""Observations sorted by individual and time, and the ways to take some of them."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.data.columns import Categories, Column, Covariates, ramps, take
from sdebf_jax.wording import counted, find, fold, some, tally

if TYPE_CHECKING:
    import pandas as pd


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

    @property
    def one_unit(self) -> str:
        """What a rate is per, such as "hour"."""
        if not self.unit:
            return "unit of time"
        return self.unit.removesuffix("s") if len(self.unit) > len("ms") else self.unit

    def show(self, time: float) -> str:
        """A time as the table gave it: a number or a date."""
        if self.origin is None or self.tick is None:
            return f"{time:.12g}"
        ticks = round(time * (self.tick / np.timedelta64(1, "us")))
        moment = np.datetime_as_string(self.origin + np.timedelta64(ticks, "us"), unit="auto")
        return str(moment).replace("T", " ") + (" UTC" if self.zoned else "")

    def read(self, moment: Any) -> float:
        """A number as it is, and a date or a duration as a time on this axis."""
        if isinstance(moment, numbers.Real) and not isinstance(moment, np.timedelta64):
            return float(moment)
        if self.tick is None:
            raise ValueError(f"The panel's times are numbers, so give a number, not {moment!r}.")
        import pandas as pd

        if self.origin is None:
            return float(pd.Timedelta(moment).to_timedelta64() / self.tick)
        return float((pd.Timestamp(moment).to_datetime64() - self.origin) / self.tick)


class _Deferred:
    """A field for an array, which may be given as a function to call when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> np.ndarray:
        if instance is None:
            raise AttributeError(self._name)  # so the field has no default
        fields = vars(instance)
        if callable(value := fields[self._name]):
            value = fields[self._name] = value()
        return value

    def __set__(self, instance: object, value: np.ndarray | Callable[[], np.ndarray]) -> None:
        vars(instance)[self._name] = value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Observations:
    """Observations of n individuals, in N rows sorted by individual and time.

    Attributes:
        ids: Label of each individual, shape (n,).
        offsets: Individual i has rows `offsets[i]:offsets[i + 1]`, at least one. Shape (n + 1,).
        time: Shape (N,), increasing within each individual.
        state: Shape (N,), finite.
        sigma: Known diffusion coefficient at each row, shape (N,), or None.
        covariates: Columns by name: float64 with NaN where missing, or `Categories`.
        max_gap: Longest step that counts as an increment, in units of time. None stands for 10
            times each individual's median step.
        clock: The unit of time and, if times were dates, their origin.
        state_name: What the state is called.
        time_name: What the time is called.
        id_name: What the ids are called.
        sigma_name: What sigma is called.
        skipped: Number of rows of the source that were left out, by reason.
        source_index: Position of each row in the source, or None if no row has moved.
        first_row: The number by which messages call the source's first row.
    """

    ids: np.ndarray
    offsets: np.ndarray
    time: _Deferred = _Deferred()
    state: np.ndarray  # type: ignore[misc]  # `time` has no default
    sigma: np.ndarray | None = None
    covariates: Mapping[str, Column] = dataclasses.field(default_factory=dict)
    max_gap: float | None = None
    clock: Clock = dataclasses.field(default_factory=Clock)
    state_name: str = "x"
    time_name: str = "time"
    id_name: str = "id"
    sigma_name: str = "sigma"
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    source_index: np.ndarray | None = None
    first_row: int = 0

    def __post_init__(self) -> None:
        if self.max_gap is not None and not self.max_gap > 0:
            raise ValueError(f"max_gap must be positive, got {self.max_gap}.")

    @property
    def time_unit(self) -> str | None:
        """Name of the unit of time, if it is known."""
        return self.clock.unit

    def owner(self, rows: Any) -> Any:
        """The position of the individual that has each of these rows."""
        return np.searchsorted(self.offsets, rows, "right") - 1

    def rows_of(self, individuals: np.ndarray) -> np.ndarray:
        """All the rows of the individuals at these positions, in their order."""
        counts = self.offsets[individuals + 1] - self.offsets[individuals]
        return np.repeat(self.offsets[individuals], counts) + ramps(counts)

    def describe(self, row: int) -> str:
        """Name one of the panel's rows by its individual, its time and its row in the source."""
        label = self.ids[self.owner(row)]
        position = row if self.source_index is None else int(self.source_index[row])
        time = self.clock.show(self.time[row])
        return f"individual {str(label)!r}, time {time} (row {position + self.first_row})"

    def is_time(self, name: str) -> bool:
        """Whether the covariate of this name is the panel's own time."""
        if fold(name) not in (fold(self.time_name), "time"):
            return False
        covariates = self.with_covariates([name]).covariates
        return np.array_equal(cast(Any, covariates[find(name, covariates)]), self.time)

    def with_covariates(self, names: Iterable[str]) -> Self:
        """The panel, with any of these names that mean its time, state, id or sigma as covariates.

        "time" always means the time, unless a covariate has that name.
        """
        own: dict[str, Callable[[], Any]] = {
            "time": lambda: self.time,
            fold(self.id_name): self._id_column,
            fold(self.time_name): lambda: self.time,
            fold(self.state_name): lambda: self.state,
        }
        if self.sigma is not None:
            own[fold(self.sigma_name)] = lambda: self.sigma
        listed = set(map(fold, self.covariates))
        added = {name: own[fold(name)] for name in names if fold(name) in own.keys() - listed}
        loaders = {
            name: functools.partial(self.covariates.__getitem__, name) for name in self.covariates
        }
        return dataclasses.replace(self, covariates=Covariates(loaders | added)) if added else self

    def _id_column(self) -> Column:
        """The ids as any other column is read: numbers if they all are, and else categories."""
        owner = np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.offsets))
        try:
            return self.ids.astype(np.float64)[owner]
        except (ValueError, TypeError):
            return Categories(owner, self.ids)

    def __getitem__(self, individuals: Any) -> Self:
        """Individuals by position, as NumPy takes them: an integer, a slice, a list or a mask."""
        is_label = np.asarray(individuals).dtype.kind in "USf" and np.size(individuals)
        if is_label or isinstance(individuals, tuple):
            raise ValueError(
                f"panel[...] takes positions of individuals, got {individuals!r}. Use subset for "
                "labels, between or thin for times, and covariates for a column."
            )
        chosen = np.atleast_1d(np.arange(len(self))[individuals])
        return self._rows(self.rows_of(chosen), chosen, np.diff(self.offsets)[chosen])

    def subset(self, ids: Any) -> Self:
        """The individuals with these labels, in this order. 7 and "7" are the same label."""
        positions = {str(label): k for k, label in enumerate(self.ids)}
        wanted = [str(label) for label in ([ids] if np.isscalar(ids) else ids)]
        if unknown := [label for label in wanted if label not in positions]:
            raise ValueError(f"No individual is {some(unknown)}. The ids are {some(self.ids[:6])}.")
        return self[[positions[label] for label in wanted]]

    def between(self, start: Any = None, stop: Any = None) -> Self:
        """The observations from `start` to `stop`, both included, as numbers or as dates."""
        first = -np.inf if start is None else self.clock.read(start)
        last = np.inf if stop is None else self.clock.read(stop)
        return self._where((self.time >= first) & (self.time <= last))

    def thin(self, k: int) -> Self:
        """Every k-th observation of each individual, starting with its first."""
        return self._where(ramps(np.diff(self.offsets)) % check_count(k, "k", 1) == 0)

    def _where(self, keep: np.ndarray) -> Self:
        rows = np.flatnonzero(keep)
        counts = np.diff(np.searchsorted(rows, self.offsets))
        return self._rows(rows, np.flatnonzero(counts), counts[counts > 0])

    def _rows(self, rows: np.ndarray, individuals: np.ndarray, counts: np.ndarray) -> Self:
        if not len(rows):
            raise ValueError(f"That choice keeps no observation of {self}.")

        def covariate(name: str) -> Column:
            return take(self.covariates[name], rows)

        return dataclasses.replace(
            self,
            ids=self.ids[individuals],
            offsets=np.append(0, np.cumsum(counts)),
            time=self.time[rows],
            state=self.state[rows],
            sigma=None if self.sigma is None else self.sigma[rows],
            covariates=Covariates({n: functools.partial(covariate, n) for n in self.covariates}),
            source_index=rows if self.source_index is None else self.source_index[rows],
        )

    def to_frame(self) -> "pd.DataFrame":
        """The panel as a long table: id, time, the state, sigma if known, and the covariates."""
        import pandas as pd

        columns = {"id": np.repeat(self.ids, np.diff(self.offsets)), "time": self.time}
        columns[self.state_name] = self.state
        if self.sigma is not None:
            columns["sigma"] = self.sigma
        frame = pd.DataFrame(columns)
        for name, column in self.covariates.items():
            values = pd.Categorical.from_codes(*column) if isinstance(column, tuple) else column
            frame.insert(frame.shape[1], name, values, allow_duplicates=True)
        return frame

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        span = f"time {self.time.min():.6g} to {self.time.max():.6g} {self.time_unit or ''}"
        parts = [
            counted(len(self), "individual"),
            f"{len(self.state):,} observations of {self.state_name!r}",
            span.strip(),
            "" if self.sigma is None else "known sigma",
            f"covariates {list(self.covariates)}" if self.covariates else "",
            tally(self.skipped, "row"),
        ]
        return f"Panel({', '.join(filter(None, parts))})"
