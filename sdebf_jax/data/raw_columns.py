"""A source's columns before they are converted, and its rows that are not observations."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow.compute as pc

from sdebf_jax.data import cells
from sdebf_jax.wording import find, fold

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
        rows = list(zip(*tops, strict=True))
        is_data = [bool(re.match(DATE_LIKE, r[0])) or any(map(cells.is_number, r)) for r in rows]
        for k in range(is_data.index(True) if any(is_data) else 0):
            reason = "header" if any(rows[k]) else "empty"
            self.left_out.setdefault(reason, np.zeros(len(self.columns[0]), bool))[k] = True

    def leave_out_comments(self, mark: str | None, id: str, measured: Sequence[str]) -> None:
        """Leave out rows whose first cell or id starts with a mark, by default #.

        Raises:
            ValueError: If no mark was given, and what looks like one could be part of a label.
        """
        for position in sorted({0, self.position(id) if self.has(id) else 0}):
            text = cells.to_arrow(cells.blanked(self.columns[position], *self.left_out.values()))
            if mark == "none" or not cells.holds_text(text):
                continue
            if cells.where(text, lambda part: pc.starts_with(part, mark or "#")).any():
                filled = cells.where(text, cells.is_present)  # #N/A is a missing value
                marked = filled & cells.matches(text, cells.commented(mark or "#"))
                if not mark and 2 * marked.sum() > len(marked):
                    if np.array_equal(marked, filled):
                        continue  # the labels are #1, #2, ...
                    self._refuse_mark(text, marked, position)
                self.left_out["commented"] = marked | self.left_out.get("commented", False)
            if not mark and fold(self.names[position]) not in map(fold, measured):
                self._refuse_other_marks(cells.blanked(text, *self.left_out.values()), position)

    def _refuse_other_marks(self, text: Any, position: int) -> None:
        """Refuse C10 among numbered ids: it may be a label, or NONMEM's mark of a comment."""
        if (marked := cells.matches(text, OTHER_MARKS)).any():
            numbered, absent = cells.matches(text, r"^\s*\d"), ~cells.where(text, cells.is_present)
            flags = absent.any() and not cells.matches(text, r"^[Cc].").any()  # only C and blanks
            if (numbered.any() or flags) and (marked | numbered | absent).all():
                self._refuse_mark(text, marked, position)

    def _refuse_mark(self, text: Any, marked: np.ndarray, position: int) -> NoReturn:
        raise ValueError(
            f"{self.notation.cell(self.names[position], text, marked)}, which may comment the row "
            f'out. Leave such rows out with --comment "{str(text[int(marked.argmax())])[0]}", or '
            "keep them with --comment none."
        )
