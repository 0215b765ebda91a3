"""A panel: individuals, each observed at its own times."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sdebf_jax.data.columns import Categories, Column, Covariates, take
from sdebf_jax.data.increments import Increments, Transform
from sdebf_jax.data.observations import Observations
from sdebf_jax.data.ordering import order_rows


class Panel(Observations):
    """Observations of n individuals, in N rows sorted by individual and time.

    Build one with `read_panel` or `Panel.from_arrays`. `len(panel)` is n. Take part of it with
    `panel[:10]`, `subset`, `between` or `thin`. Its attributes are those of `Observations`.

    >>> Panel.from_arrays(range(9), np.zeros((5, 9)))[:2].between(2, 8).thin(3)
    Panel(2 individuals, 6 observations of 'x', time 2 to 8)
    """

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
        from sdebf_jax.data import arrays, cells, times  # they import pandas and Arrow

        form, notation = arrays.long_form(time, state, id), cells.Notation()
        if form.time.dtype.kind in "biuf":
            moments = times.Times(form.time.astype(np.float64, copy=False))
        else:
            moments = times.TimeReader(form.individual.codes).read({"time": form.time})
        elapsed, clock = times.elapsed(moments, time_unit)
        loaders = {
            name: functools.partial(
                cells.covariate, form.spread(values, name, may_be_shared=True), name, notation
            )
            for name, values in ({} if covariates is None else covariates).items()
        }
        if sigma is not None:
            sigma = cells.numbers(
                form.spread(sigma, "sigma", may_be_shared=False), "sigma", notation
            )
        states = cells.numbers(form.state, "state", notation)
        return assemble(
            form.individual, elapsed, states, sigma, loaders, clock=clock, max_gap=max_gap
        )

    def increments(
        self,
        covariates: Sequence[str] = (),
        transforms: Mapping[str, Transform] | None = None,
        *,
        keep_gaps: bool = False,
    ) -> Increments:
        """The increments that every model with some of these covariates is scored on.

        Args:
            covariates: Names of all the candidates.
            transforms: Functions g_l by covariate, each from a 1-D array to one of equal length.
            keep_gaps: Keep long steps, unless the panel was given a `max_gap`.

        >>> Panel.from_arrays([0, 1, 2], [0, 1, 3], covariates={"z": [1, np.nan, 2]}).increments(
        ...     ["z"]
        ... )
        Increments(1 used, of 1 individual; 1 increment left out (z missing))
        """
        return Increments(self, covariates, transforms or {}, keep_gaps)


def assemble(
    individual: Categories,
    time: np.ndarray,
    state: np.ndarray,
    sigma: np.ndarray | None,
    covariates: Mapping[str, Callable[[], Column]],
    left_out: Mapping[str, np.ndarray] | None = None,
    **fields: Any,
) -> Panel:
    """Sort and check columns that have one entry per row of the source.

    Args:
        individual: Whose each row is.
        time: Time of each row.
        state: State of each row.
        sigma: Known diffusion coefficient of each row.
        covariates: By name, a function that converts the column.
        left_out: By reason, whether each row is not an observation.
        fields: The panel's other attributes.
    """
    first_row, state_name = fields.get("first_row", 0), fields.get("state_name", "x")
    for name, values in (("time", time), (state_name, state), ("sigma", sigma)):
        if values is not None and (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{name!r} is {values[infinite.argmax()]} at row {infinite.argmax() + first_row}. "
                "Correct it, or mark it as missing."
            )
    order = order_rows(individual, time, state, left_out or {})
    index, repeats = order.rows, order.repeats
    rows = Panel(
        order.ids,
        order.offsets,
        order.time,
        np.empty(0),
        skipped=order.skipped,
        source_index=index,
        **fields,
    )

    def arranged(name: str, load: Callable[[], Any]) -> Any:
        column = load()
        _refuse_conflicts(rows, repeats, column, name)
        return column if index is None else take(column, index)

    panel = dataclasses.replace(
        rows,
        state=arranged(state_name, lambda: state),
        sigma=None if sigma is None else arranged("sigma", lambda: sigma),
        covariates=Covariates(
            {n: functools.partial(arranged, n, f) for n, f in covariates.items()}
        ),
    )
    if panel.sigma is not None and (bad := panel.sigma <= 0).any():
        row = int(bad.argmax())
        raise ValueError(
            f"sigma must be positive, got {panel.sigma[row]} at {panel.describe(row)}."
        )
    return panel


def _refuse_conflicts(panel: Panel, repeats: np.ndarray, column: Column, name: str) -> None:
    """Refuse two rows of one individual at one time that differ in a column of the source."""
    first, second = (column.codes if isinstance(column, Categories) else column)[repeats]
    differ = (first != second) & ~(np.isnan(first) & np.isnan(second))
    if not differ.any():
        return
    pair = repeats[:, differ.argmax()]
    both = take(column, pair)
    one, other = (both.labels() if isinstance(both, Categories) else both).tolist()
    clock, remedy = panel.clock, "Correct or remove one row."
    if len(panel) == 1:
        remedy += " If the table holds several individuals, name their column with --id."
    if clock.origin is not None and clock.unit == "days":
        remedy += " If another column has the time of day, name both: --time DATE,CLOCK."
    if clock.origin is not None and not clock.zoned:
        remedy += " If the clocks went back at that time, name the zone with --timezone."
    if clock.origin is None and clock.tick is not None:
        remedy += " If another column has the date, name both: --time DATE,CLOCK."
    where = panel.describe(int(np.argmax(panel.source_index == pair[0])))
    raise ValueError(
        f"Two values of {name!r} at one time: {one!r} at {where} and {other!r} at row "
        f"{pair[1] + panel.first_row}. {remedy}"
    )
