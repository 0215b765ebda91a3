"""A ranking as tables."""

from typing import TYPE_CHECKING

from sdebf_jax.report.cells import Cells
from sdebf_jax.report.diffusions import comparison_text

if TYPE_CHECKING:
    from sdebf_jax.analysis.ranking import Ranking

EFFECTS = (
    "Effects are the best model's, for one unit of the covariate, as a share of the drift at the\n"
    "covariates' means."
)
SHIFTS = " A shift's is the drift that it adds."


def model_cells(ranking: "Ranking") -> Cells:
    best = ranking.models[0].log_evidence
    rows = [
        [
            str(place),
            row.model.drift.name,
            ", ".join(row.model.terms) or "none",
            _probability(row.probability),
            f"{row.log_evidence:.3f}",
            f"{row.log_evidence - best:.3f}",
            ("<0.001" if row.error < 5e-4 else f"{row.error:.3f}")
            + " UNRELIABLE" * (not row.reliable),
        ]
        for place, row in enumerate(ranking.models[: ranking.settings.top], 1)
    ]
    headers = ["rank", "drift", "covariates", "probability", "log evidence", "log BF", "error"]
    return Cells(headers, rows, "><<")


def term_cells(ranking: "Ranking") -> Cells:
    """Each term's support and effect. A category has a line for each of its columns."""
    effects = {effect.term: effect for effect in ranking.effects}
    increments, rows = ranking.prepared.increments, []
    for term in (*ranking.settings.forced, *ranking.settings.terms):
        name, support = str(term), ["always", ""]
        if term not in ranking.settings.forced:
            if name not in ranking.term_inclusion:
                continue
            factor = ranking.log_inclusion_bayes_factor[name]
            support = [_probability(ranking.term_inclusion[name]), f"{factor:.2f}"]
        lines = [
            "shift:" * term.shift + increments.names[j] for j in increments.groups[term.covariate]
        ]
        found = [effects[line] for line in lines if line in effects]
        if [effect.term for effect in found] != [name]:
            rows.append([name, *support, "", ""])
            support = ["", ""]
        for line, estimate, error in found:
            indent = "  " * (line != name)
            rows.append([indent + line, *support, f"{estimate:+.3g}", f"{error:.2g}"])
    return Cells(["covariate", "inclusion", "log BF", "effect", "std. error"], rows, "<")


def drift_cells(ranking: "Ranking") -> Cells:
    ordered = sorted(ranking.drift_probability.items(), key=lambda item: -item[1])
    return Cells(["drift", "probability"], [[name, _probability(p)] for name, p in ordered], "<")


def effects_note(ranking: "Ranking") -> str:
    return (EFFECTS + SHIFTS * bool(ranking.best.shifts)) * bool(ranking.effects)


def coverage(ranking: "Ranking") -> str:
    """How many models there are, and how they were covered."""
    count = f"{ranking.count:,}" if ranking.count < 10**9 else f"{ranking.count:.2e}"
    listed = min(ranking.settings.top, len(ranking.models))
    text = f"{count} model{'s' * (ranking.count != 1)}"
    text += f", the best {listed} listed" * (listed < ranking.count)
    if ranking.strategy != "exact":
        text += f"; inclusion probabilities by {ranking.strategy}, +- {ranking.inclusion_error:.1g}"
    return text


def ranking_text(ranking: "Ranking") -> str:
    parts = [str(ranking.diagnosis), f"{ranking.prepared}\n{coverage(ranking)}"]
    parts.append(model_cells(ranking).text())
    if len(ranking.drift_probability) > 1:
        parts.append(drift_cells(ranking).text())
    if (terms := term_cells(ranking)).rows:
        parts += filter(None, [terms.text(), effects_note(ranking)])
    if comparison := ranking.prepared.noise.comparison:
        parts.append(comparison_text(comparison))
    return "\n\n".join(parts)


def _probability(value: float) -> str:
    return f"{value:.3f}" if value >= 5e-4 else "<0.001"
