"""A source's columns before they are converted, and its rows that are not observations."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sdebf_jax.data import cells
from sdebf_jax.data.columns import find, fold

MAX_HEADER_ROWS = 20
# Digits that belong to a date or a clock, and not to a unit such as "m2" or "days since 1970".
DATE_LIKE = r"(?i)^(?!.*since)(?:.*\d[^a-z\d]+\d|.*\d{4}|.*\d\W[a-z]{3}\W\d)"
OTHER_MARKS = r"^(?:[Cc](?:[\s\d]|$)|[@;!*%]|//)"


@dataclasses.dataclass
class RawColumns:
    """Cells, as the source had them.

    Attributes:
        names: Names of all the source's columns.
        columns: Those that were fetched, by position, in any form that `cells.to_arrow` takes.
        notation: How the cells are written.
        left_out: By reason, whether each row is not an observation. Its cells read as missing.
    """

    names: list[str]
    columns: dict[int, Any]
    notation: cells.Notation
    left_out: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return fold(name) in map(fold, self.names)

    def position(self, name: str) -> int:
        """Where a column is."""
        return self.names.index(find(name, self.names))

    def column(self, name: str) -> Any:
        """The cells of a column."""
        return cells.blanked(self.columns[self.position(name)], *self.left_out.values())

    def leave_out_header_rows(self, time: str, measured: Sequence[str]) -> None:
        """Leave out units and further names: the first rows that have no time and no number."""
        tops = [cells.first_cells(self.column(n), MAX_HEADER_ROWS) for n in (time, *measured)]
        header = np.zeros(len(self.columns[0]), bool)
        for k, row in enumerate(zip(*tops, strict=True)):
            if re.match(DATE_LIKE, row[0]) or any(re.match(cells.NUMBER, cell) for cell in row):
                break
            header[k] = any(row) or header.any()
        else:
            return  # words throughout are a fault, which conversion will name
        if header.any():
            self.left_out["header"] = header

    def leave_out_comments(self, mark: str | None, id: str, measured: Sequence[str]) -> None:
        """Leave out rows whose first cell or id starts with a mark, by default #.

        Raises:
            ValueError: If no mark was given, and some rows start with another that is in use.
        """
        if mark == "none":
            return
        for position in sorted({0, self.position(id) if self.has(id) else 0}):
            column = cells.blanked(self.columns[position], *self.left_out.values())
            if not cells.holds_text(column):
                continue
            text = cells.to_arrow(column)
            marked = cells.where(text, lambda t: pc.starts_with(t, mark or "#"))
            if marked.any():
                present = cells.where(text, cells.is_present)
                if mark or (present & ~marked).any():  # ids may all be written as #1, #2
                    earlier = self.left_out.get("commented", False)
                    self.left_out["commented"] = earlier | (marked & present)
            if mark is None and fold(self.names[position]) not in map(fold, measured):
                self._refuse_other_marks(cells.blanked(text, *self.left_out.values()), position)

    def _refuse_other_marks(self, text: Any, position: int) -> None:
        """C10 among ids that are numbers may be a label, or NONMEM's way to comment a row out."""
        marked = cells.matches(text, OTHER_MARKS)
        if not marked.any():
            return
        numbered = cells.matches(text, cells.NUMBER)
        absent = ~cells.where(text, cells.is_present)
        flags = absent.any() and not cells.matches(text, r"^[Cc].").any()  # a column of C or .
        if not ((numbered.any() or flags) and (marked | numbered | absent).all()):
            return
        row = int(marked.argmax())
        cell = text[row].as_py()
        raise ValueError(
            f"Column {self.names[position]!r} has {cell[:40]!r} at row "
            f"{row + self.notation.first_row}, which may comment the row out. Leave such rows out "
            f'with --comment "{cell[0]}", or keep them with --comment none.'
        )
