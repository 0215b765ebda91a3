"""What to fetch from a source, and where its header is."""

import dataclasses
from collections.abc import Sequence

from sdebf_jax.data.cells import is_number
from sdebf_jax.wording import fold

MAX_COLUMNS = 20_000
MAX_TITLE_ROWS = 1_000
MAX_STACKED_ROWS = 3


@dataclasses.dataclass(frozen=True)
class Request:
    """What to fetch from a source, with the options of `read_panel` that say how.

    Attributes:
        key: Names of the id, time and state columns, by which the header is known.
        others: Further columns to fetch, or None for all.
        labels: Columns of labels, even where they look like numbers.
    """

    key: tuple[str, ...]
    others: tuple[str, ...] | None
    labels: tuple[str, ...]
    sheet: str | int | None = None
    skip_rows: int = 0
    comment: str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where the columns to fetch are. The first is among them, as it may mark comments."""
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"The table has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
        wanted = set(map(fold, names if self.others is None else (*self.key, *self.others)))
        return [k for k, name in enumerate(names) if k == 0 or fold(name) in wanted - {""}]

    def is_label(self, name: str) -> bool:
        """Whether a column holds labels."""
        return fold(name) in map(fold, self.labels)

    def is_key(self, name: str) -> bool:
        """Whether a column is the id, the time, the state or sigma."""
        return fold(name) in map(fold, self.key)

    def scores(self, rows: Sequence[Sequence[str]]) -> list[tuple[int, int]]:
        """The numbers of key names and of filled cells in each row that could be the header."""
        key = set(map(fold, self.key))
        tops = rows[self.skip_rows :][: MAX_TITLE_ROWS + 1]
        filled = ({fold(cell) for cell in self._uncommented(row)} - {""} for row in tops)
        return [(len(cells & key), len(cells)) for cells in filled] or [(0, 0)]

    def header(self, rows: Sequence[Sequence[str]]) -> tuple[int, list[str]]:
        """The position of the header among a table's first rows, and the columns' names.

        A header may be stacked: a key name that it lacks is taken from a row of words nearby.
        """
        scores = self.scores(rows)
        most_keys, most_cells = max(scores)
        if not most_cells:
            raise ValueError("The table is empty.")
        fits = [keys == most_keys and 2 * cells > most_cells for keys, cells in scores]
        position = self.skip_rows + fits.index(True)
        names = self._uncommented(rows[position])
        start = max(position - MAX_STACKED_ROWS, self.skip_rows)
        for number, row in enumerate(rows[start : position + MAX_STACKED_ROWS + 1], start):
            if not any(map(is_number, row)):
                for k, (name, cell) in enumerate(zip(names, row, strict=False)):
                    free = not self.is_key(name) if number > position else not name.strip()
                    if free and self.is_key(cell) and fold(cell) not in map(fold, names):
                        names[k] = cell
        return position, names

    def _uncommented(self, row: Sequence[str]) -> list[str]:
        """A row without the # that NONMEM and NumPy put before a header."""
        marked = row and row[0].startswith("#") and self.is_key(row[0][1:])
        return [row[0][1:], *row[1:]] if marked else list(row)
