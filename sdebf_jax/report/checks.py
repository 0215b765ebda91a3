"""A diagnosis, and a ranking's stability and sensitivity, as text and tables."""

import math
import re
import textwrap

from sdebf_jax.analysis.fit_result import Fit
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.checks.sensitivity import Sensitivity
from sdebf_jax.checks.stability import Stability
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import counted, printable

WIDTH = 100


def check_table(diagnosis: Diagnosis) -> TextTable:
    rows = [[check.code, check.level, check.message] for check in diagnosis.checks]
    return TextTable(["check", "result", "finding"], rows, "<<<")


def verdict_text(diagnosis: Diagnosis) -> str:
    """The verdict, above each finding that led to it."""
    return "\n".join([str(diagnosis.verdict), *_findings(diagnosis)])


def lead_text(result: Ranking | Fit) -> str:
    """The verdict and the answer in words. A failure's reasons come first, a caution's last."""
    first, *others = result.equation.split("\n")
    answer = [
        [_wrapped(sentence, 0) for sentence in result.summary],
        [_by_terms(first, 2), *(_by_terms(line, 4) for line in others)],
        [_wrapped(result.allowances["text"], 0)],
    ]
    verdict, findings = result.diagnosis.verdict, _findings(result.diagnosis)
    if verdict.level == "fail" or not findings:
        blocks = [[str(verdict), *findings], *answer]
    else:
        blocks = [[str(verdict)], *answer, ["The verdict's reasons:", *findings]]
    return "\n\n".join("\n".join(block) for block in blocks)


def _findings(diagnosis: Diagnosis) -> list[str]:
    return [_wrapped(f"{one.level} [{one.code}]: {one.message}", 2) for one in diagnosis.raised]


def _by_terms(line: str, indent: int) -> str:
    """A line of an equation, wrapped only before a term."""
    first, *terms = re.split(r" (?=[+-] [\d.e+-]+ )", printable(line))
    lines = [" " * indent + first]
    for term in terms:
        if len(lines[-1]) + len(term) >= WIDTH:
            lines.append(" " * (indent + 3))
        lines[-1] += f" {term}"
    return "\n".join(lines)


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_on_hyphens=False,
        break_long_words=False,
    )


def stability_sections(stability: Stability) -> list[Section]:
    summary = (
        f"The best of {counted(stability.models, 'leading model')} stays first in "
        f"{stability.best:.0%} (+- {stability.error:.0%}) of {stability.replicates} resamples "
        f"of the {stability.unit}."
    )
    rows = []
    for kind, name, probability, chosen, low, high in stability.rows:
        shown = "-" if math.isnan(probability) else f"{probability:.3f}"
        rows.append([kind, name, shown, f"{chosen:.0%}", f"{low:.2f} to {high:.2f}"])
    headers = ["", "", "probability", "chosen", "middle 90% of resamples"]
    return [[summary], TextTable(headers, rows, "<<")]


def sensitivity_sections(sensitivity: Sensitivity) -> list[Section]:
    """Probabilities under each factor on the prior's scale. A star marks the best model."""
    verdict = "is the same throughout" if sensitivity.stable else "changes"
    heading = f"With the prior's scale multiplied, the best model (*) {verdict}."
    rows = []
    for kind, name, values in sensitivity.rows():
        stars = ["*" if (kind, name) == ("model", best) else "" for best in sensitivity.best]
        shown = ["unlisted" if math.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([kind, name, *(star + text for star, text in zip(stars, shown, strict=True))])
    factors = [f"x {factor:g}" for factor in sensitivity.factors]
    return [[heading], TextTable(["probability of", "", *factors], rows, "<<")]
