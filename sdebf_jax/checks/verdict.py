"""One check's result, and the verdict that the checks add up to.

A check is raised when its effect is large enough to matter, and also too large to be chance.
The first condition keeps clean data quiet at a large n, and the second at a small one.
"""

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


class Thresholds(NamedTuple):
    """The sizes at which an effect is a caution, and a failure."""

    caution: float
    fail: float


def graded(
    code: str,
    value: float,
    thresholds: Thresholds,
    significant: object,
    finding: str,
    remedy: str,
    size: float | None = None,
) -> Check:
    """The check of an effect `value`, which is judged by `size` if that is given."""
    size = value if size is None else size
    if not size >= thresholds.caution:
        return Check(code, "ok", float(value), finding)
    if not significant:
        return Check(code, "ok", float(value), f"{finding} That may be chance.")
    return Check(
        code, "fail" if size >= thresholds.fail else "caution", float(value), finding, remedy
    )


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
