"""Model checks, and the verdict that they add up to."""

import textwrap
from typing import TYPE_CHECKING

from sdebf_jax.checks.verdict import raised
from sdebf_jax.report.cells import Cells
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.checks.diagnosis import Diagnosis

WIDTH = 100


def check_cells(diagnosis: "Diagnosis") -> Cells:
    rows = [[check.code, check.level, check.message] for check in diagnosis.checks]
    return Cells(["check", "result", "finding"], rows, "<<<")


def verdict_text(diagnosis: "Diagnosis") -> str:
    """The verdict, above each finding that led to it."""
    lines = [
        textwrap.fill(
            f"{check.level} [{check.code}]: {printable(check.message)}",
            WIDTH,
            initial_indent="  ",
            subsequent_indent="    ",
            break_on_hyphens=False,
            break_long_words=False,
        )
        for check in raised(diagnosis.checks)
    ]
    return "\n".join([str(diagnosis.verdict), *lines])
