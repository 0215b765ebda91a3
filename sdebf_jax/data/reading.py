"""Read a panel from a long table, with one row per observation."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sdebf_jax.counts import check_count
from sdebf_jax.data import cells, dates, joining, sources, times
from sdebf_jax.data.arrays import one_individual
from sdebf_jax.data.columns import Categories, Column, Covariates
from sdebf_jax.data.header import Request
from sdebf_jax.data.observations import Clock
from sdebf_jax.data.panel import Panel, assemble
from sdebf_jax.data.raw_columns import RawColumns
from sdebf_jax.wording import find, fold

Names = str | Sequence[str]
Sentinels = float | str | Sequence[float | str | tuple[str, float | str]]
Loaders = dict[str, Callable[[], Column]]


def read_panel(
    source: Any,
    *,
    id: str | None = None,
    time: Names = "time",
    state: str = "x",
    covariates: Names | None = None,
    sigma: str | None = None,
    categorical: Names = (),
    missing: Sentinels | Mapping[str, Sentinels] = (),
    max_gap: float | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    covariate_table: Any = None,
    covariate_time: Names | None = None,
    covariate_time_format: str | None = None,
    covariate_sheet: str | int | None = None,
    hold_covariates: bool = False,
    skip_rows: int = 0,
    comment: str | None = None,
    sheet: str | int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Panel:
    """Read a panel from a table with one row per observation, in any order.

    Column names match without regard to case and outer spaces.

    Args:
        source: Path of a CSV, TSV, Parquet, Excel, Stata, SPSS or SAS file, which may be
            compressed; or a pandas or Polars frame, or an Arrow table.
        id: Column of labels. By default "id", and one individual if there is no such column.
        time: Column of numbers, dates or timestamps, or a pair of columns: date and time of day.
        state: Column of states.
        covariates: Columns to keep. By default all others; each is checked when it is first used.
        sigma: Column of known diffusion coefficients.
        categorical: Covariates that are categories, whatever they look like.
        missing: Values that stand for a missing one, such as -200, in every column but id and
            time. For one column, give a pair (column, value) or a mapping from column to values.
        max_gap: Longest step that counts as an increment, in units of time. By default, 10 times
            each individual's median step.
        time_unit: The unit that dates are converted to, or the name of the unit of numbers.
        time_format: A strptime pattern such as "%Y%m%d%H", or "number" for plain numbers.
        timezone: Zone of dates that have none, such as "Europe/Paris".
        date_order: "dmy", "mdy" or "ymd", for dates that do not show it.
        covariate_table: A second source of covariates. Each observation takes the latest row at or
            before its time, among its individual's rows if that table has the id column.
        covariate_time: The second table's time column, if it has another name.
        covariate_time_format: The second table's time format, if it has another.
        covariate_sheet: The second table's sheet.
        hold_covariates: Use a row of the second table however old it is. By default, a row of a
            regular table lapses after 10 of that table's steps.
        skip_rows: Rows at the top of a text file or a sheet that cannot be the header.
        comment: The mark that starts a row to leave out, or "none". By default "#".
        sheet: Sheet of a workbook, by name or by number from 1.
        separator: Separator of a text file. By default it is detected.
        decimal: Decimal mark, "." or ",". By default it is detected.
        encoding: Encoding of a text file. By default UTF-8, or what its byte-order mark says.

    Raises:
        ValueError: With the cause and the row, if the table is faulty or ambiguous.

    >>> read_panel({"id": ["a", "a", "b", "b"], "time": [0, 1, 0, 2], "x": [0.0, 0.4, 1.0, 0.7]})
    Panel(2 individuals, 4 observations of 'x', time 0 to 2)
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', got {decimal!r}.")
    if date_order is not None:
        date_order = find(date_order, dates.ORDERS, "date order")
    id_name, time_names, declared = id or "id", _time_names(time), _tuple(categorical)
    listed = None if covariates is None else _tuple(covariates)
    measured = (state,) if sigma is None else (state, sigma)
    meaning = _Meaning(id_name, declared, _sentinels(missing), comment, date_order, timezone)
    request = Request(
        key=(id_name, *time_names, *measured),
        others=listed,
        labels=(id_name, *declared),
        sheet=sheet,
        skip_rows=check_count(skip_rows, "skip_rows", 0),
        comment=comment,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
    )
    table = sources.load(source, request)
    roles = request.key if id or table.has(id_name) else request.key[1:]
    if len({table.position(name) for name in roles}) < len(roles):
        raise ValueError(f"One column cannot serve as two of id, time, state and sigma: {roles}.")
    individual, moments = meaning.rows(table, time_names, measured, time_format)
    elapsed, clock = times.elapsed(moments, time_unit)
    is_category = fold(id_name) in map(fold, declared)
    loaders = meaning.covariates(table, request.key[1:] if is_category else roles)

    names = list(table.names)
    if covariate_table is not None:
        clock_names = time_names if covariate_time is None else _time_names(covariate_time)
        key = (id_name, *clock_names)
        with _in_covariate_table():
            second = dataclasses.replace(request, key=key, sheet=covariate_sheet, skip_rows=0)
            other = sources.load(covariate_table, second)
            if covariate_time is None and other.has(id_name) and not other.has(clock_names[0]):
                clock_names = ()
            by_time = meaning.panel(other, clock_names, covariate_time_format or time_format, clock)
        owner = individual if other.has(id_name) else None
        asked = elapsed if clock_names else np.zeros(len(elapsed))  # with no times, all are at 0
        rows = joining.latest_rows(owner, asked, by_time, hold=hold_covariates or not clock_names)
        names += [name for name in other.names if not table.has(name)]
        for name in by_time.covariates:
            loaders = {n: load for n, load in loaders.items() if fold(n) != fold(name)}
            loaders[name] = functools.partial(_joined, by_time, name, rows)
            if table.has(name):
                loaders[name] = _refused(f"Both tables have a column {name!r}. Rename one.")
    others = (name for name in listed or () if fold(name) != "time")
    for name in (*declared, *(column for column, _ in meaning.missing if column), *others):
        find(name, names)

    states, *sigmas = (
        cells.numbers(table.column(n), n, meaning.notation(table, n)) for n in measured
    )
    left_out, first_row = table.left_out, table.notation.first_row
    del table, moments  # frees the text of the columns that have been converted
    pa.default_memory_pool().release_unused()
    panel = assemble(
        individual,
        elapsed,
        states,
        sigmas[0] if sigmas else None,
        loaders,
        left_out,
        clock=clock,
        max_gap=max_gap,
        first_row=first_row,
        id_name=id_name,
        time_name=time_names[0] if len(time_names) == 1 else "time",
        state_name=state,
        sigma_name=sigma or "sigma",
    )
    if listed is None:
        return panel
    known = panel.with_covariates(listed).covariates
    chosen = {n: functools.partial(known.__getitem__, find(n, known, "covariate")) for n in listed}
    return dataclasses.replace(panel, covariates=Covariates(chosen))


@dataclasses.dataclass(frozen=True)
class _Meaning:
    """What the user said about cells, in either table."""

    id: str
    categorical: tuple[str, ...]
    missing: list[tuple[str | None, str]]  # column (None for all) and value
    comment: str | None
    date_order: str | None
    timezone: str | None

    def rows(
        self, table: RawColumns, clock: Sequence[str], measured: Sequence[str], pattern: str | None
    ) -> tuple[Categories, times.Times]:
        """Whose each row is, and its time. Rows that are not observations are noted in `table`."""
        if clock:
            table.leave_out_header_rows(clock[0], measured)
        table.leave_out_comments(self.comment, self.id, (*clock, *measured))
        individual = one_individual(len(table.columns[0]))
        if table.has(self.id):
            individual = cells.labels(table.column(self.id), self.id)
        if not clock:
            return individual, times.Times(np.zeros(len(individual.codes)))
        order = self.date_order
        reader = times.TimeReader(individual.codes, table.notation, pattern, order, self.timezone)
        return individual, reader.read({name: table.column(name) for name in clock})

    def panel(
        self, table: RawColumns, names: Sequence[str], pattern: str | None, clock: Clock
    ) -> Panel:
        """A table of covariates as a panel, on the main table's axis of time."""
        individual, moments = self.rows(table, names, (), pattern)
        time = joining.on_clock(moments, clock) if names else moments.values
        loaders = self.covariates(table, (self.id, *names))
        fields = {"clock": clock if names else Clock(), "first_row": table.notation.first_row}
        return assemble(individual, time, np.zeros(len(time)), None, loaders, None, **fields)

    def covariates(self, table: RawColumns, except_for: Sequence[str]) -> Loaders:
        loaders: Loaders = {}
        for position, column in table.columns.items():
            name = table.names[position].strip()
            if name in loaders:
                loaders[name] = _refused(f"Several columns are named {name!r}. Rename all but one.")
            elif name and fold(name) not in map(fold, except_for):
                notation, masks = self.notation(table, name), table.left_out.values()
                loaders[name] = functools.partial(self._covariate, column, name, notation, *masks)
        return loaders

    def notation(self, table: RawColumns, name: str) -> cells.Notation:
        own = (value for key, value in self.missing if key is None or fold(key) == fold(name))
        return dataclasses.replace(table.notation, missing=tuple(own))

    def _covariate(
        self, column: Any, name: str, notation: cells.Notation, *masks: np.ndarray
    ) -> Column:
        typed = str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))
        declared = typed or fold(name) in map(fold, self.categorical)
        convert = cells.category if declared else cells.covariate
        return convert(cells.blanked(column, *masks), name, notation)


def _joined(other: Panel, name: str, rows: np.ndarray) -> Column:
    with _in_covariate_table():
        return joining.look_up(other.covariates[name], rows)


@contextlib.contextmanager
def _in_covariate_table() -> Iterator[None]:
    """Say which table is at fault, and name that table's own flags."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"--(sheet|time-format|time)(?![-\w])", r"--covariate-\1", str(error))
        raise ValueError(f"In the covariate table: {message}") from None


def _refused(message: str) -> Callable[[], Column]:
    """Stands for a column that must not be used."""

    def refuse() -> Column:
        raise ValueError(message)

    return refuse


def _tuple(values: Any) -> tuple[str, ...]:
    return (str(values),) if np.isscalar(values) else tuple(map(str, values))


def _sentinels(missing: Any) -> list[tuple[str | None, str]]:
    if isinstance(missing, Mapping):
        return [(key, value) for key, values in missing.items() for value in _tuple(values)]
    entries = [missing] if np.isscalar(missing) else missing
    return [(e[0], str(e[1])) if isinstance(e, tuple) else (None, str(e)) for e in entries]


def _time_names(time: Names) -> tuple[str, ...]:
    if len(names := _tuple(time)) not in (1, 2):
        raise ValueError(f"Time takes one column, or a date and a time of day, got {names}.")
    return names
