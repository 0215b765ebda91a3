"""A posterior, and a ranking's sensitivity to its prior, as tables."""

import math
from typing import TYPE_CHECKING

from sdebf_jax.report.cells import Cells
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.checks.sensitivity import Sensitivity
    from sdebf_jax.fitting.posterior import Posterior

MEANINGS = {
    "effect:": "effect: for one unit of the covariate, as a share of the drift at the means.",
    "xi:": "xi: the same, as a share of the drift where every covariate is zero.",
    "shift:": "shift: the drift that one unit adds.",
    "b0": "b0, b1, ...: the drift's coefficients, with the intercept xi_0 set to 1.",
    "drift(": "drift(X): the drift at the state X and the covariates' means.",
}


def posterior_cells(posterior: "Posterior") -> Cells:
    """Each quantity's median and 95% interval."""
    averaged, rows = len(posterior.models) > 1, []
    for row in posterior.intervals(0.95):
        values = [f"{value:.4g}" for value in (row.median, row.low, row.high)]
        chances = [f"{chance:.3f}" for chance in (row.positive, row.zero)[: 1 + averaged]]
        rows.append([row.name, *values, f"{row.error:.1g}", *chances])
    headers = ["quantity", "median", "2.5%", "97.5%", "MC error", "P(> 0)", "P(= 0)"]
    return Cells(headers[: 6 + averaged], rows, "<")


def posterior_heading(posterior: "Posterior") -> str:
    """Which models were drawn from, and how well."""
    count = len(posterior.models)
    text = f"averaged over {count} models" if count > 1 else f"of {posterior.models[0][0].name}"
    if count > 1 or posterior.coverage < 1:
        text += f", with {posterior.coverage:.1%} of the probability"
    worth = "" if math.isnan(posterior.ess) else f", worth {posterior.ess:,.0f} independent ones"
    flag = "" if posterior.reliable else "; UNRELIABLE"
    return f"Posterior {text}: {len(posterior):,} draws{worth}{flag}"


def posterior_text(posterior: "Posterior") -> str:
    legend = [
        meaning
        for prefix, meaning in MEANINGS.items()
        if any(name.startswith(prefix) for name in posterior.draws)
    ]
    heading = printable(posterior_heading(posterior))
    return "\n\n".join([heading, posterior_cells(posterior).text(), "\n".join(legend)])


def sensitivity_cells(sensitivity: "Sensitivity") -> Cells:
    """Probabilities under each factor on the prior's scale. A star marks the best model."""
    rows = []
    for kind, name, values in sensitivity.rows():
        stars = ["*" * (kind == "model" and name == best) for best in sensitivity.best]
        shown = ["unlisted" if math.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([kind, name, *map(str.__add__, stars, shown)])
    factors = [f"x {factor:g}" for factor in sensitivity.factors]
    return Cells(["probability of", "", *factors], rows, "<<")


def sensitivity_text(sensitivity: "Sensitivity") -> str:
    verdict = "is the same throughout" if sensitivity.stable else "changes"
    heading = f"With the prior's scale multiplied, the best model (*) {verdict}."
    return f"{heading}\n\n{sensitivity_cells(sensitivity).text()}"
