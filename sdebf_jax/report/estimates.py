"""A fit, a posterior and what it predicts, as text and tables."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.fitting.bands import Band, tails
from sdebf_jax.fitting.posterior import Posterior
from sdebf_jax.fitting.prediction import Prediction
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import counted

if TYPE_CHECKING:
    from sdebf_jax.analysis.fit_result import Fit

BAND_ROWS = 11
EFFECTS = (
    "Effects are for one unit of the covariate, as a share of the drift at the covariates' means."
)
MEANINGS = {
    "effect:": "effect: for one unit of the covariate, as a share of the drift at the means.",
    "xi:": "xi: the same, as a share of the drift where every covariate is zero.",
    "shift:": "shift: the drift that one unit adds.",
    "b0": "b0, b1, ...: the drift's coefficients, with the intercept xi_0 set to 1.",
    "drift(": "drift(X): the drift at the state X and the covariates' means.",
}
# By name, or else by the part before the colon.
QUANTITIES = {
    "rate": "of return to the level, per unit of time",
    "level": "where the drift is zero",
    "half_life": "time to go half way to the level",
    "level:": "change of the level for one unit",
    "sigma": "the diffusion's constant factor",
    "sigma:": "change of log sigma for one unit",
    "measurement_error": "standard deviation of a reading",
    "sd:": "spread between individuals",
}


def quantity_sections(quantities: Mapping[str, Estimate], title: str = "") -> list[Section]:
    """A table of estimates with their 95% intervals, or nothing if there are none."""
    rows = [
        [name, *_interval(one), QUANTITIES.get("".join(name.partition(":")[:2]), "")]
        for name, one in quantities.items()
    ]
    headers = ["quantity", "estimate", "95% interval", "meaning"]
    return [TextTable(headers, rows, "<><<", title)] if rows else []


def _interval(estimate: Estimate) -> list[str]:
    """The value and its interval, in enough digits to tell the two ends apart."""
    value, low, high = estimate
    if low == high and math.isfinite(low):
        return [f"{value:.6g}", "fixed"]
    size = abs(value) / (high - low) if low < high else 0
    digits = 3 + int(math.log10(size)) if 1 < size < math.inf else 3
    shown = [f"{number:.{digits}g}" for number in estimate]
    return [shown[0], "not identified" if math.isnan(low) else f"{shown[1]} to {shown[2]}"]


def fit_sections(fit: "Fit") -> list[Section]:
    status = "converged" if fit.converged else "NOT CONVERGED"
    heading = (
        f"{fit.model.name}: log likelihood {fit.log_likelihood:.4f} against zero drift, "
        f"{counted(fit.parameters, 'parameter')}, {status}"
    )
    notes = [fit.normalisation, EFFECTS] if fit.effects else [fit.normalisation]
    estimates = quantity_sections(fit.quantities)
    return [fit.diagnosis, [str(fit.prepared), heading], *estimates, _fit_table(fit), notes]


def _fit_table(fit: "Fit") -> TextTable:
    """Each coefficient and, beside a multiplier, its effect."""
    effects = {f"xi:{term}": [f"{value:+.4g}", _error(error)] for term, value, error in fit.effects}
    rows = [
        [name, f"{value:.7g}", _error(fit.errors[name]), *effects.get(name, ["", ""])]
        for name, value in fit.estimates.items()
    ]
    width = 5 if effects else 3
    headers = ["coefficient", "estimate", "std. error", "effect", "std. error"]
    return TextTable(headers[:width], [row[:width] for row in rows], "<")


def _error(value: float) -> str:
    return "not identified" if math.isnan(value) else f"{value:.2g}" if value else "fixed"


def posterior_sections(posterior: Posterior) -> list[Section]:
    legend = [
        meaning
        for prefix, meaning in MEANINGS.items()
        if any(name.startswith(prefix) for name in posterior.draws)
    ]
    return [[_posterior_heading(posterior)], posterior_table(posterior), legend]


def posterior_table(posterior: Posterior) -> TextTable:
    """Each quantity's median and 95% interval. Only an average of models can make one zero."""
    headers = ["quantity", "median", "2.5%", "97.5%", "MC error", "P(> 0)", "P(= 0)"]
    rows = []
    for row in posterior.intervals(0.95):
        values = [f"{value:.4g}" for value in (row.median, row.low, row.high)]
        rows.append(
            [row.name, *values, f"{row.error:.1g}", f"{row.positive:.3f}", f"{row.zero:.3f}"]
        )
    width = len(headers) if len(posterior.models) > 1 else -1
    return TextTable(headers[:width], [row[:width] for row in rows], "<")


def _posterior_heading(posterior: Posterior) -> str:
    """Which models were drawn from, and how well."""
    count = len(posterior.models)
    text = f"averaged over {count} models" if count > 1 else f"of {posterior.models[0][0].name}"
    if count > 1 or posterior.coverage < 1:
        text += f", with {posterior.coverage:.1%} of the probability"
    worth = "" if math.isnan(posterior.ess) else f", worth {posterior.ess:,.0f} independent ones"
    flag = "" if posterior.reliable else "; UNRELIABLE"
    return f"Posterior {text}: {len(posterior):,} draws{worth}{flag}"


def band_table(band: Band, title: str = "") -> TextTable:
    shown = np.unique(np.linspace(0, len(band.x) - 1, BAND_ROWS).round().astype(int))
    rows = [[f"{values[j]:.4g}" for values in band.columns().values()] for j in shown]
    low, _, high = (f"{100 * tail:.4g}%" for tail in tails(band.level))
    return TextTable([band.axis, "median", low, high], rows, title=title)


def prediction_sections(prediction: Prediction) -> list[Section]:
    table = band_table(prediction.band(), f"{len(prediction.paths):,} predictive paths")
    return [table, [notice.message for notice in prediction.warnings]]
