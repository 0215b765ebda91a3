"""A ranking, and a comparison of diffusions, as text and tables."""

import textwrap

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.inference.fitted_diffusion import DiffusionComparison
from sdebf_jax.inference.spaces.space import Term
from sdebf_jax.report.estimates import heading, quantity_table
from sdebf_jax.report.tables import Section, TextTable, flagged
from sdebf_jax.wording import counted

EFFECTS = (
    "Effects are the best model's, for one unit of the covariate, as a share of the drift at the "
    "covariates' means."
)
SCORE = "The score is the Euler log likelihood less Schwarz's penalty, relative to the best."
MOST_INDIVIDUALS = 200
ODDS = [
    "The log posterior odds are relative to the best diffusion. They come from the posterior of",
    "the exponent of the state, with 2 nats in favour of constant.",
]


def ranking_sections(ranking: Ranking) -> list[Section]:
    sections: list[Section] = [ranking, [heading(ranking), coverage(ranking)]]
    if ranking.quantities:
        sections.append(best_table(ranking))
    if (terms := term_table(ranking)).rows:
        sections += [terms, effects_note(ranking)]
    if len(ranking.drift_probability) > 1:
        sections.append(drift_table(ranking))
    sections.append(model_table(ranking))
    if comparison := ranking.prepared.noise.comparison:
        sections += comparison_sections(comparison)
    return sections


def best_table(ranking: Ranking) -> TextTable:
    return quantity_table(ranking, ranking.best.drift, f"The best model, {ranking.best.name}:")


def model_table(ranking: Ranking) -> TextTable:
    best = ranking.models[0].log_evidence
    rows = [
        [
            str(place),
            row.model.drift.name,
            ", ".join(row.model.terms) or "none",
            _thousandths(row.probability),
            f"{row.log_evidence:.3f}",
            f"{row.log_evidence - best:.3f}",
            flagged(_thousandths(row.error), row.reliable),
        ]
        for place, row in enumerate(ranking.models[: ranking.settings.top], 1)
    ]
    headers = ["rank", "drift", "covariates", "probability", "log evidence", "log BF", "error"]
    return TextTable(headers, rows, "><<")


def term_table(ranking: Ranking) -> TextTable:
    """Each term's support and effect. A category has a line for each of its columns.

    If a covariate has two terms, a column gives its probability in any role.
    """
    effects = {effect.term: effect for effect in ranking.effects}
    increments, settings = ranking.prepared.increments, ranking.settings
    terms = [*settings.forced, *(t for t in settings.terms if str(t) in ranking.term_inclusion)]
    covariates = list(dict.fromkeys(term.covariate for term in terms))
    rows, shown = [], set()
    for term in sorted(terms, key=lambda term: covariates.index(term.covariate)):
        name, support = str(term), ["", "always", ""]
        if term not in settings.forced:
            factor = ranking.log_inclusion_bayes_factor[name]
            support[1:] = _thousandths(ranking.term_inclusion[name]), f"{factor:.2f}"
        if term.covariate not in shown:
            support[0] = _thousandths(ranking.inclusion[term.covariate])
            shown.add(term.covariate)
        columns = increments.groups[term.covariate]
        lines = [str(Term(increments.names[j], term.shift)) for j in columns]
        found = [effects[line] for line in lines if line in effects]
        if [effect.term for effect in found] != [name]:
            rows.append([name, *support, "", ""])
            support = ["", "", ""]
        for line, estimate, error in found:
            label = line if line == name else f"  {line}"
            rows.append([label, *support, f"{estimate:+.3g}", f"{error:.2g}"])
    headers = ["covariate", "any role", "inclusion", "log BF", "effect", "std. error"]
    if len(covariates) == len(terms):
        headers, *rows = ([row[0], *row[2:]] for row in (headers, *rows))
    return TextTable(headers, rows, "<")


def individual_table(ranking: Ranking) -> TextTable:
    """The first rows of `ranking.individuals()`."""
    increments, own = ranking.prepared.increments, ranking.own_effects
    ids = increments.panel.ids[increments.active][:MOST_INDIVIDUALS]
    rows = [[one, *(f"{values[i]:+.3g}" for values in own.values())] for i, one in enumerate(ids)]
    title = f"The departures of {len(ids):,} of {counted(increments.individuals, 'individual')}"
    return TextTable(["individual", *own], rows, "<", title)


def drift_table(ranking: Ranking) -> TextTable:
    ordered = sorted(ranking.drift_probability.items(), key=lambda item: -item[1])
    return TextTable(
        ["drift", "probability"], [[name, _thousandths(p)] for name, p in ordered], "<"
    )


def effects_note(ranking: Ranking) -> list[str]:
    shifts = " A shift's is the drift that it adds." if ranking.best.shifts else ""
    return textwrap.wrap(EFFECTS + shifts, 92) if ranking.effects else []


def coverage(ranking: Ranking) -> str:
    """How many models there are, and how they were covered."""
    count, listed = ranking.count, min(ranking.settings.top, len(ranking.models))
    text = counted(count, "model") if count < 10**9 else f"{count:.2e} models"
    if listed < count:
        text += f", the best {listed} listed"
    if ranking.strategy != "exact":
        text += f"; inclusion probabilities by {ranking.strategy}, +- {ranking.inclusion_error:.1g}"
    return text


def comparison_sections(comparison: DiffusionComparison) -> list[Section]:
    """The scores, what they are, and the first sentence of why each other family was not fitted."""
    best = comparison.candidates[0].score
    if comparison.filtered:
        rows = [[row.diffusion.name, f"{row.score - best:.2f}"] for row in comparison.candidates]
        return [TextTable(["diffusion", "log odds"], rows, "<"), ODDS]
    rows = [
        [
            row.diffusion.name,
            row.fitted.formula,
            str(row.parameters),
            f"{row.log_likelihood:.2f}",
            f"{row.score - best:.2f}",
        ]
        for row in comparison.candidates
    ]
    table = TextTable(["diffusion", "sigma", "parameters", "log likelihood", "score"], rows, "<<")
    reasons = {name: why.partition(". ")[0].rstrip(".") for name, why in comparison.refused.items()}
    return [table, [SCORE, *(f"Not {name}: {why}." for name, why in reasons.items())]]


def _thousandths(value: float) -> str:
    return "<0.001" if value < 5e-4 else f"{value:.3f}"
