"""A table of cells from any source, and what a reader is asked to fetch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from sdebf_jax.data import cells
from sdebf_jax.data.columns import find, fold

MAX_COLUMNS = 20_000
MAX_TITLE_ROWS = 1_000


@dataclasses.dataclass(frozen=True)
class Request:
    """What to fetch from a source. Names that it lacks are passed over.

    Attributes:
        key: Names by which the header is known.
        wanted: Columns to fetch, or None for all.
        labels: Columns to keep as text, even where they look like numbers.
        sheet: Name of a workbook's sheet, or its number from 1.
        separator: Separator of a text file, if it is not to be detected.
        decimal: Decimal mark, if it is not to be detected.
        encoding: Encoding of a text file that is not UTF-8 and has no byte-order mark.
    """

    key: tuple[str, ...]
    wanted: tuple[str, ...] | None
    labels: tuple[str, ...]
    sheet: str | int | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where the wanted columns are among `names`."""
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"The table has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
        wanted = {fold(name) for name in (names if self.wanted is None else self.wanted)} - {""}
        return [k for k, name in enumerate(names) if fold(name) in wanted]

    def score(self, row: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: the key names in it, then its filled cells."""
        filled = {fold(cell) for cell in row} - {""}
        return len(filled & {fold(name) for name in self.key}), len(filled)

    def header(self, rows: Sequence[Sequence[str]]) -> int:
        """Position of the header among a table's first rows, below any titles."""
        scores = [self.score(row) for row in rows[: MAX_TITLE_ROWS + 1]]
        if not scores or not (best := max(scores))[1]:
            raise ValueError("The table is empty.")
        return next(k for k, (keys, n) in enumerate(scores) if keys == best[0] and 2 * n > best[1])


@dataclasses.dataclass
class Table:
    """Cells, as the source had them.

    Attributes:
        names: Names of all the source's columns.
        columns: Those that were fetched, by position, in any form that `cells.to_arrow` takes.
        notation: How the cells are written.
    """

    names: list[str]
    columns: dict[int, Any]
    notation: cells.Notation

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return fold(name) in map(fold, self.names)

    def position(self, name: str) -> int:
        """Where a column is."""
        return self.names.index(find(name, self.names))

    def column(self, name: str) -> pa.ChunkedArray:
        """The cells of a column."""
        return cells.to_arrow(self.columns[self.position(name)])
