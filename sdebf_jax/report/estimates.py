"""A fit, a posterior and what it predicts, as text and tables."""

import math

import numpy as np

from sdebf_jax.analysis.fit_result import Fit
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.fitting.bands import Band, tails
from sdebf_jax.fitting.posterior import Posterior
from sdebf_jax.fitting.prediction import Prediction
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.prepared import Comparable
from sdebf_jax.model.drifts import Drift
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import counted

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
    "rate": "of return to the level, per {time}",
    "level": "of {state}, where the drift is zero",
    "half_life": "time to go half way to the level",
    "slope": "change of {state} per {time}",
    "rate:": "change of the rate for one unit",
    "level:": "change of the level for one unit",
    "slope:": "change of the slope for one unit",
    "sigma": "the diffusion's constant factor",
    "power": "the diffusion is sigma {state}^power",
    "sigma:": "change of log sigma for one unit",
    "measurement_error": "sd of a reading, in units of {state}",
    "sd:level": "sd of individuals' levels, in units of {state}",
    "sd:rate": "sd of individuals' rates, per {time}",
    "sd:sigma": "sd of individuals' log sigma",
    "sd:": "sd of individuals' effects, as a share of the drift",
}
OWN_SHIFTS = "sd of individuals' effects, in {state} per {time}"


def heading(result: Ranking | Fit) -> str:
    """The size of the data, and the diffusion as the result's own table has it."""
    return result.prepared.heading(result.prepared.noise.at(result.quantities))


def quantity_table(result: Ranking | Fit, drift: Drift, title: str = "") -> TextTable:
    """The estimates of a model with this drift, with their 95% intervals."""
    panel, meanings = result.prepared.increments.panel, _meanings(result.prepared, drift)
    units = {"state": panel.state_name, "time": panel.clock.one_unit}
    rows = []
    for name, one in result.quantities.items():
        meaning = meanings.get(name) or meanings.get(name.partition(":")[0] + ":", "")
        rows.append([name, *_interval(one), meaning.format(**units)])
    return TextTable(["quantity", "estimate", "95% interval", "meaning"], rows, "<><<", title)


def _meanings(data: Comparable, drift: Drift) -> dict[str, str]:
    """`QUANTITIES`, with the spreads whose units follow the drift or a covariate's role."""
    found, (multipliers, shifts) = {}, data.largest
    for j, name in enumerate(data.increments.names):
        found[f"sd:shift:{name}"] = OWN_SHIFTS
        if shifts[j] and not multipliers[j]:
            found[f"sd:{name}"] = OWN_SHIFTS
    found |= QUANTITIES
    if not drift.polynomial or drift.size > 2:
        found["sd:rate"] = "sd of individuals' multipliers, as a share of the drift"
    elif drift.size < 2:
        found["sd:rate"] = "sd of individuals' slopes, in {state} per {time}"
    return found | ({"sd:level": "sd of individuals' log sizes"} if drift.sized else {})


def _interval(estimate: Estimate) -> list[str]:
    if estimate.low == estimate.high and math.isfinite(estimate.low):
        return [f"{estimate.value:.6g}", "fixed"]
    value, low, high = estimate.figures()
    return [value, "not identified" if math.isnan(estimate.low) else f"{low} to {high}"]


def fit_sections(fit: Fit) -> list[Section]:
    status = "converged" if fit.converged else "NOT CONVERGED"
    maximum = (
        f"{fit.model.name}: log likelihood {fit.log_likelihood:.4f} against zero drift, "
        f"{counted(fit.parameters, 'parameter')}, {status}"
    )
    notes = [fit.normalisation, EFFECTS] if fit.effects else [fit.normalisation]
    estimates: Section = quantity_table(fit, fit.model.drift) if fit.quantities else []
    return [fit, [heading(fit), maximum], estimates, _fit_table(fit), notes]


def _fit_table(fit: Fit) -> TextTable:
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
    """Each quantity's median and 95% interval, and for several models its chance of being 0."""
    legend = [
        meaning
        for prefix, meaning in MEANINGS.items()
        if any(name.startswith(prefix) for name in posterior.draws)
    ]
    headers = ["quantity", "median", "2.5%", "97.5%", "MC error", "P(> 0)", "P(= 0)"]
    rows = []
    for row in posterior.intervals(0.95):
        values = [f"{value:.4g}" for value in (row.median, row.low, row.high)]
        rows.append(
            [row.name, *values, f"{row.error:.1g}", f"{row.positive:.3f}", f"{row.zero:.3f}"]
        )
    width = len(headers) if len(posterior.models) > 1 else -1
    table = TextTable(headers[:width], [row[:width] for row in rows], "<")
    return [[_posterior_heading(posterior)], table, legend]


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
