"""What a result is shown as: sections, which a terminal and a page each lay out in their way."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from sdebf_jax.analysis.fit_result import Fit
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.wording import printable


@dataclasses.dataclass(frozen=True)
class TextTable:
    """`align` has "<" or ">" for the first columns, and the rest are aligned right.

    >>> print(TextTable(["model", "p"], [["night", "0.75"], ["-", "0.25"]], "<"))
    model     p
    night  0.75
    -      0.25
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    align: str = ""
    title: str = ""

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in [self.headers, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = self.align.ljust(len(widths), ">")
        formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        return "\n".join([printable(self.title), *lines] if self.title else lines)


# Lines of text, which may be none; a table; a verdict with the findings that led to it; or a
# ranking or a fit, which stands for what it opens with: its verdict, and the answer in words.
Section: TypeAlias = list[str] | TextTable | Diagnosis | Ranking | Fit


def flagged(text: str, reliable: bool) -> str:
    return text if reliable else f"{text} UNRELIABLE"
