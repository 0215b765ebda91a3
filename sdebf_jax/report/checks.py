"""A diagnosis, and a ranking's stability and sensitivity, as text and tables."""

import math
import textwrap

from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.checks.sensitivity import Sensitivity
from sdebf_jax.checks.stability import Stability
from sdebf_jax.checks.verdict import raised
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import counted, printable

WIDTH = 100


def check_table(diagnosis: Diagnosis) -> TextTable:
    rows = [[check.code, check.level, check.message] for check in diagnosis.checks]
    return TextTable(["check", "result", "finding"], rows, "<<<")


def verdict_text(diagnosis: Diagnosis) -> str:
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


def stability_sections(stability: Stability) -> list[Section]:
    return [[stability_summary(stability)], stability_table(stability)]


def stability_summary(stability: Stability) -> str:
    return (
        f"The best of {counted(stability.models, 'leading model')} stays first in "
        f"{stability.best:.0%} (+- {stability.error:.0%}) of {stability.replicates} resamples "
        f"of the {stability.unit}."
    )


def stability_table(stability: Stability) -> TextTable:
    rows = []
    for kind, name, probability, chosen, low, high in stability.rows:
        shown = "-" if math.isnan(probability) else f"{probability:.3f}"
        rows.append([kind, name, shown, f"{chosen:.0%}", f"{low:.2f} to {high:.2f}"])
    return TextTable(["", "", "probability", "chosen", "middle 90% of resamples"], rows, "<<")


def sensitivity_sections(sensitivity: Sensitivity) -> list[Section]:
    verdict = "is the same throughout" if sensitivity.stable else "changes"
    heading = f"With the prior's scale multiplied, the best model (*) {verdict}."
    return [[heading], sensitivity_table(sensitivity)]


def sensitivity_table(sensitivity: Sensitivity) -> TextTable:
    """Probabilities under each factor on the prior's scale. A star marks the best model."""
    rows = []
    for kind, name, values in sensitivity.rows():
        stars = ["*" if (kind, name) == ("model", best) else "" for best in sensitivity.best]
        shown = ["unlisted" if math.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([kind, name, *(star + text for star, text in zip(stars, shown, strict=True))])
    factors = [f"x {factor:g}" for factor in sensitivity.factors]
    return TextTable(["probability of", "", *factors], rows, "<<")
