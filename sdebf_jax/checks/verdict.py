"""One check's result, and the verdict that the checks add up to."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Level = Literal["skipped", "ok", "caution", "fail"]
LEVELS: tuple[Level, ...] = ("skipped", "ok", "caution", "fail")


class Check(NamedTuple):
    """One way in which the model may not apply."""

    code: str  # stable, for scripts
    level: Level  # "skipped", "ok", "caution" or "fail"
    value: float  # the size of the effect, which docs/checks.md defines; NaN if skipped
    finding: str
    remedy: str = ""  # empty unless the level is "caution" or "fail"

    @property
    def raised(self) -> bool:
        return self.level in ("caution", "fail")

    @property
    def message(self) -> str:
        return f"{self.finding} {self.remedy}".strip()


def skipped(code: str, why: str) -> Check:
    return Check(code, "skipped", math.nan, why)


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
