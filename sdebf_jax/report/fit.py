"""A maximum likelihood fit as tables."""

import math
from typing import TYPE_CHECKING

from sdebf_jax.report.cells import Cells
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.analysis.fit import Fit

EFFECTS = (
    "Effects are for one unit of the covariate, as a share of the drift at the covariates' means."
)


def fit_cells(fit: "Fit") -> Cells:
    """Each coefficient and, beside a multiplier, its effect."""
    effects = {f"xi:{term}": [f"{value:+.4g}", _error(error)] for term, value, error in fit.effects}
    rows = [
        [name, f"{value:.7g}", _error(fit.errors[name]), *effects.get(name, ["", ""])]
        for name, value in fit.estimates.items()
    ]
    width = 5 if effects else 3
    headers = ["coefficient", "estimate", "std. error", "effect", "std. error"]
    return Cells(headers[:width], [row[:width] for row in rows], "<")


def fit_heading(fit: "Fit") -> list[str]:
    status = "converged" if fit.converged else "NOT CONVERGED"
    return [
        str(fit.prepared),
        f"{fit.model.name}: log likelihood {fit.log_likelihood:.4f} against zero drift, "
        f"{fit.parameters} parameter{'s' * (fit.parameters != 1)}, {status}",
    ]


def fit_notes(fit: "Fit") -> list[str]:
    return [fit.normalisation, *([EFFECTS] if fit.effects else [])]


def fit_text(fit: "Fit") -> str:
    heading, notes = (
        "\n".join(map(printable, lines)) for lines in (fit_heading(fit), fit_notes(fit))
    )
    return "\n\n".join([str(fit.diagnosis), heading, fit_cells(fit).text(), notes])


def _error(value: float) -> str:
    return "not identified" if math.isnan(value) else f"{value:.2g}" if value else "fixed"
