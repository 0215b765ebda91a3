"""Tables that can be laid out for a terminal or for a page."""

from typing import NamedTuple

from sdebf_jax.report.text import table


class Cells(NamedTuple):
    """A table's text. `align` has "<" or ">" for each column; the rest are aligned right."""

    headers: list[str]
    rows: list[list[str]]
    align: str

    def text(self) -> str:
        return table(*self)
