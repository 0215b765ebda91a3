"""Read a panel from a long table, with one row per observation."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sdebf_jax.data import cells, joining, sources, times
from sdebf_jax.data.arrays import one_individual
from sdebf_jax.data.columns import Categories, Column, find, fold
from sdebf_jax.data.ordering import Clock, order_rows
from sdebf_jax.data.panel import Panel, assemble
from sdebf_jax.data.table import Request, Table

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
    timezone: str | None = None,
    date_order: str | None = None,
    covariate_table: Any = None,
    covariate_time: Names | None = None,
    covariate_sheet: str | int | None = None,
    sheet: str | int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Panel:
    """Read a panel from a table with one row per observation, in any order.

    Column names match without regard to case and outer spaces.

    Args:
        source: Path of a CSV, TSV, Parquet or Excel file, which may be compressed; or a pandas or
            Polars frame, or an Arrow table.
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
        timezone: Zone of dates that have none, such as "Europe/Paris".
        date_order: "dmy", "mdy" or "ymd", for dates that do not show it.
        covariate_table: A second source of covariates. Each observation takes the latest row at or
            before its time, among its individual's rows if that table has the id column.
        covariate_time: The second table's time column, if it has another name.
        covariate_sheet: The second table's sheet.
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
    id_name, time_names, declared = id or "id", _time_names(time), _tuple(categorical)
    listed = None if covariates is None else _tuple(covariates)
    measured = (state,) if sigma is None else (state, sigma)
    meaning = _Meaning(declared, _sentinels(missing), timezone, date_order)

    def request(tab: str | int | None, clock: tuple[str, ...], *others: str) -> Request:
        key = (id_name, *clock, *others)
        wanted = None if listed is None else (*key, *listed)
        labels = (id_name, *declared, *clock[1:])
        return Request(key, wanted, labels, tab, separator, decimal, encoding)

    table = sources.load(source, request(sheet, time_names, *measured))
    roles = (*([id_name] if id or table.has(id_name) else []), *time_names, *measured)
    if len({table.position(name) for name in roles}) < len(roles):
        raise ValueError(f"One column cannot serve as two of id, time, state and sigma: {roles}.")
    if table.has(id_name):
        individual = cells.labels(table.column(id_name))
    else:
        individual = one_individual(len(table.column(state)))
    elapsed, clock = times.elapsed(meaning.times(table, time_names, individual), time_unit)
    loaders = meaning.covariates(table, roles if listed is None else time_names)
    if listed is not None and len(time_names) == 1:
        loaders[time_names[0]] = functools.partial(np.asarray, elapsed)

    names = list(table.names)
    if covariate_table is not None:
        clock_names = time_names if covariate_time is None else _time_names(covariate_time)
        other = sources.load(covariate_table, request(covariate_sheet, clock_names))
        names += [name for name in other.names if not table.has(name)]
        with _in_covariate_table():
            if covariate_time is None and other.has(id_name) and not other.has(clock_names[0]):
                clock_names = ()
            joined = _join(other, id_name, clock_names, meaning, individual, elapsed, clock)
        for name, load in joined.items():
            loaders[name] = functools.partial(_in_both, name) if table.has(name) else load
            for twin in [n for n in loaders if n != name and fold(n) == fold(name)]:
                del loaders[twin]
    for name in (*declared, *(key for key, _ in meaning.missing if key), *(listed or ())):
        find(name, names)
    if listed is not None:
        loaders = {name: loaders[find(name, loaders, "covariate")] for name in listed}

    # From here each column's cells are freed as soon as they have been converted.
    remaining = [meaning.numbers(table, name) for name in measured]
    first_row = table.notation.first_row
    del table
    states, *sigmas = [_convert(remaining.pop(0)) for _ in measured]
    return assemble(
        individual,
        elapsed,
        states,
        sigmas[0] if sigmas else None,
        loaders,
        clock=clock,
        max_gap=max_gap,
        state_name=state,
        first_row=first_row,
    )


@dataclasses.dataclass(frozen=True)
class _Meaning:
    """What the user said about cells, in either table."""

    categorical: tuple[str, ...]
    missing: list[tuple[str | None, str]]  # column (None for all) and value
    timezone: str | None
    date_order: str | None

    def times(self, table: Table, names: tuple[str, ...], individual: Categories) -> times.Times:
        columns = [table.column(name) for name in names]
        written = times.read(columns, ", ".join(names), table.notation, self.date_order)
        return times.localise(written, self.timezone, individual.codes, table.notation.first_row)

    def numbers(self, table: Table, name: str) -> Callable[[], np.ndarray]:
        notation = self._notation(table, name)
        return functools.partial(cells.numbers, table.column(name), name, notation)

    def covariates(self, table: Table, except_for: Sequence[str]) -> Loaders:
        loaders: Loaders = {}
        for position, column in table.columns.items():
            name = table.names[position].strip()
            if name in loaders:
                loaders[name] = functools.partial(_named_twice, name)
            elif fold(name) not in map(fold, except_for):
                declared = fold(name) in map(fold, self.categorical)
                notation = self._notation(table, name)
                loaders[name] = functools.partial(_covariate, column, name, notation, declared)
        return loaders

    def _notation(self, table: Table, name: str) -> cells.Notation:
        own = (value for key, value in self.missing if key is None or fold(key) == fold(name))
        return dataclasses.replace(table.notation, missing=tuple(own))


def _covariate(column: Any, name: str, notation: cells.Notation, declared: bool) -> Column:
    pa.default_memory_pool().release_unused()
    if declared or str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum")):
        return cells.category(cells.to_arrow(column), notation)
    return cells.covariate(cells.to_arrow(column), name, notation)


def _convert(load: Callable[[], np.ndarray]) -> np.ndarray:
    pa.default_memory_pool().release_unused()
    return load()


def _join(
    other: Table,
    id_name: str,
    time_names: tuple[str, ...],
    meaning: _Meaning,
    individual: Categories,
    time: np.ndarray,
    clock: Clock,
) -> Loaders:
    """Loaders of the second table's columns, with one entry for each row of the first."""
    by_id = other.has(id_name)
    count = len(other.column(id_name if by_id else time_names[0]))
    owner = cells.labels(other.column(id_name)) if by_id else one_individual(count)
    if time_names:
        moments = times.on_clock(meaning.times(other, time_names, owner), clock)
    else:
        moments, clock = np.full(count, -np.inf), Clock()
    ordering = order_rows(owner, moments, np.zeros(count), other.notation.first_row, clock)
    rows = joining.latest_rows(individual if by_id else None, time, ordering)

    def joined(name: str, load: Callable[[], Column]) -> Column:
        with _in_covariate_table():
            return joining.look_up(ordering.arrange(load(), name), rows)

    loaders = meaning.covariates(other, (id_name, *time_names))
    return {name: functools.partial(joined, name, load) for name, load in loaders.items()}


@contextlib.contextmanager
def _in_covariate_table() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the covariate table: {error}") from None


def _in_both(name: str) -> Column:
    raise ValueError(f"Both tables have a column {name!r}. Rename one.")


def _named_twice(name: str) -> Column:
    raise ValueError(f"Several columns are named {name!r}. Rename all but one.")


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
