"""Model checks, and the verdict that they add up to."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from sdebf_jax.report.cells import Cells
from sdebf_jax.report.text import printable

if TYPE_CHECKING:
    from sdebf_jax.checks.diagnosis import Diagnosis

Level = Literal["skipped", "ok", "caution", "fail"]
LEVELS: tuple[Level, ...] = ("skipped", "ok", "caution", "fail")
WIDTH = 100


class Check(NamedTuple):
    """One way in which the model may not apply."""

    code: str  # stable, for scripts
    level: Level
    value: float  # the size of the effect, which docs/checks.md defines; NaN if skipped
    finding: str
    remedy: str = ""  # empty unless the level is "caution" or "fail"

    @property
    def raised(self) -> bool:
        return self.level in ("caution", "fail")

    @property
    def message(self) -> str:
        return f"{self.finding} {self.remedy}".strip()


class Verdict(NamedTuple):
    """The worst level among the checks, and what it means."""

    level: Level
    message: str

    def __str__(self) -> str:
        return f"Verdict: {self.level.upper()}. {self.message}"


def verdict(checks: Sequence[Check], subject: str) -> Verdict:
    """What these checks mean for the `subject`, such as "ranking"."""
    levels = [check.level for check in checks]
    if failed := levels.count("fail"):
        count = "A check fails" if failed == 1 else f"{failed} checks fail"
        return Verdict("fail", f"{count}, so the {subject} is not to be trusted.")
    if "caution" in levels:
        message = f"The model is only roughly right, so the {subject} may be overconfident."
        return Verdict("caution", message)
    if "ok" in levels:
        return Verdict("ok", "The checks found nothing against the model.")
    return Verdict("skipped", "These data are too few, or too regular, to check the model.")


def raised(checks: Sequence[Check]) -> list[Check]:
    """Failures, and then cautions."""
    return sorted((check for check in checks if check.raised), key=lambda c: c.level != "fail")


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
