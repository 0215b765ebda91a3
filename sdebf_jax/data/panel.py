"""A panel: individuals, each observed at its own times."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sdebf_jax.data import arrays
from sdebf_jax.data.columns import Categories, Column, Covariates
from sdebf_jax.data.increments import Increments, Transform
from sdebf_jax.data.ordering import Clock, order_rows, place, tally

if TYPE_CHECKING:
    import pandas as pd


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
class Panel:
    """Observations of n individuals, in N rows sorted by individual and time.

    Build one with `read_panel` or `Panel.from_arrays`. `len(panel)` is n.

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
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    source_index: np.ndarray | None = None
    first_row: int = 0

    def __post_init__(self) -> None:
        if self.max_gap is not None and not self.max_gap > 0:
            raise ValueError(f"max_gap must be positive, got {self.max_gap}.")

    @classmethod
    def from_arrays(
        cls,
        time: Any,
        state: Any,
        *,
        id: Any = None,
        covariates: Mapping[str, Any] | None = None,
        sigma: Any = None,
        max_gap: float | None = None,
        time_unit: str | None = None,
    ) -> "Panel":
        """Build a panel from long, rectangular or ragged arrays.

        Float64 arrays that are already in order are not copied, so do not change them afterwards.

        Args:
            time: In the shape of `state`, or one grid for all individuals.
            state: Shape (rows,), shape (individuals, points), or a list of one array per
                individual. NaN marks a missing value.
            id: A label for each row of a one-dimensional `state`, else for each individual.
            covariates: By name, each in the shape of `state`, or one path shared by all
                individuals, or one value per individual (an array, or `{id: value}`).
            sigma: Known diffusion coefficient: a number, one per individual, or one per row.
            max_gap: Longest step that counts as an increment. By default, 10 times each
                individual's median step.
            time_unit: Name of the unit of time. Dates are converted to it.

        Raises:
            ValueError: If shapes disagree, one time has two states, or sigma is not positive.

        >>> Panel.from_arrays([0, 1, 2], [[0.0, 0.3, 0.1], [1.0, 0.8]], sigma=[1, 2])
        Panel(2 individuals, 5 observations of 'x', time 0 to 2, known sigma)
        """
        form = arrays.long_form(time, state, id)
        times, clock = arrays.as_times(form.time, time_unit)
        loaders = {
            name: functools.partial(
                arrays.as_covariate, form.spread(values, name, may_be_shared=True), name
            )
            for name, values in ({} if covariates is None else covariates).items()
        }
        if sigma is not None:
            sigma = arrays.as_numbers(form.spread(sigma, "sigma", may_be_shared=False), "sigma")
        states = arrays.as_numbers(form.state, "state")
        return assemble(
            form.individual, times, states, sigma, loaders, clock=clock, max_gap=max_gap
        )

    def increments(
        self, covariates: Sequence[str] = (), transforms: Mapping[str, Transform] | None = None
    ) -> Increments:
        """The increments that every model with some of these covariates is scored on.

        Args:
            covariates: Names of all the candidates.
            transforms: Functions g_l by covariate, each from a 1-D array to one of equal length.

        >>> Panel.from_arrays([0, 1, 2], [0, 1, 3], covariates={"z": [1, np.nan, 2]}).increments(
        ...     ["z"]
        ... )
        Increments(1 used, of 1 individual; 1 increment left out (z missing))
        """
        return Increments(self, covariates, transforms or {})

    @property
    def time_unit(self) -> str | None:
        """Name of the unit of time, if it is known."""
        return self.clock.unit

    def describe(self, row: int) -> str:
        """Name one of the panel's rows by its individual, its time and its row in the source."""
        label = self.ids[np.searchsorted(self.offsets, row, side="right") - 1]
        position = row if self.source_index is None else int(self.source_index[row])
        return place(label, self.time[row], self.clock, position + self.first_row)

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
            f"{len(self):,} individual{'s' * (len(self) != 1)}",
            f"{len(self.state):,} observations of {self.state_name!r}",
            span.strip(),
            "" if self.sigma is None else "known sigma",
            f"covariates {list(self.covariates)}" if self.covariates else "",
            tally(self.skipped, "row"),
        ]
        return f"Panel({', '.join(filter(None, parts))})"


def assemble(
    individual: Categories,
    time: np.ndarray,
    state: np.ndarray,
    sigma: np.ndarray | None,
    covariates: Mapping[str, Callable[[], Column]],
    *,
    clock: Clock,
    max_gap: float | None,
    state_name: str = "x",
    first_row: int = 0,
) -> Panel:
    """Sort and check columns that have one entry per row of the source."""
    for name, values in (("time", time), (state_name, state), ("sigma", sigma)):
        if values is not None and (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{name!r} is {values[infinite.argmax()]} at row {infinite.argmax() + first_row}. "
                "Correct it, or mark it as missing."
            )
    ordering = order_rows(individual, time, state, first_row, clock)

    def arranged(name: str, load: Callable[[], Column]) -> Column:
        return ordering.arrange(load(), name)

    panel = Panel(
        ids=ordering.ids,
        offsets=ordering.offsets,
        time=ordering.time,
        state=cast(np.ndarray, ordering.arrange(state, state_name)),
        sigma=None if sigma is None else cast(np.ndarray, ordering.arrange(sigma, "sigma")),
        covariates=Covariates(
            {name: functools.partial(arranged, name, load) for name, load in covariates.items()}
        ),
        max_gap=max_gap,
        clock=clock,
        state_name=state_name,
        skipped=ordering.skipped,
        source_index=ordering.index,
        first_row=first_row,
    )
    if panel.sigma is not None and (bad := panel.sigma <= 0).any():
        row = int(bad.argmax())
        raise ValueError(
            f"sigma must be positive, got {panel.sigma[row]} at {panel.describe(row)}."
        )
    return panel
