"""Evidences with allowances against a reference value, the plain evidence, and their symmetries."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import sdebf_jax as sb
from sdebf_jax.cli.main import app
from sdebf_jax.model.priors import each, fixed

NOISY = Path(__file__).with_name("noisy.csv.gz")
NOISY_FACTOR = 14.8838  # by a grid over dense Gaussian densities
NOISY_OPTIONS = {"prior": "normal:0,1", "measurement_error": 0.2, "random": "level=0.5"}
NOISY_OPTIONS |= {"transition": "exact", "start": "first"}
SHAPE = (30, 12)
DRAWS = {"smc": 2**12, "prior": 2**17, "importance": 2**15}


def assert_agree(found, expected, most=0.1):
    error = math.hypot(found.error, expected.error)
    assert found.reliable and expected.reliable and error < most
    assert abs(found.log_evidence - expected.log_evidence) < 4 * error + 1e-4


def test_the_reference_bayes_factor():
    models = [sb.Model("linear", terms, diffusion=1, **NOISY_OPTIONS) for terms in (["dose"], [])]
    found = sb.bayes_factor(sb.read_panel(NOISY, covariates="dose"), *models)
    assert found.reliable and found.error < 0.06
    assert abs(found.log_value - NOISY_FACTOR) < 3 * found.error


@pytest.mark.slow
def test_the_reference_bayes_factor_by_the_command():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in NOISY_OPTIONS.items()]
    arguments = ["select", str(NOISY), "--covariates", "dose", "--sigma", "1", *flags, "--json"]
    dose, none = json.loads(CliRunner().invoke(app, arguments).stdout)["models"]
    error = math.hypot(dose["error"], none["error"])
    assert dose["covariates"] == ["dose"] and error < 0.06
    assert abs(dose["log_evidence"] - none["log_evidence"] - NOISY_FACTOR) < 3 * error


STATED = {
    "normal": ("linear", ["z"], [], "normal:0,1"),
    "off centre": ("linear", ["z", "dose"], [], each(xi="normal:0.5,0.7", beta="normal:-1,2")),
    "no terms": ("linear", [], [], "normal:0,1"),
    "uniform": ("linear", ["z"], [], "uniform:-2,3"),
    "fixed intercept": ("linear", ["z"], [], each(intercept=fixed(2))),
    "zero intercept": ("linear", ["dose"], [], each(intercept=fixed(0))),
    "fixed coefficient": ("linear", ["z"], [], each(b1=fixed(-0.5))),
    "fixed multiplier": ("linear", ["z"], [], each(z=fixed(0.1))),
    "shifts": ("linear", ["z"], ["dose", "z"], "normal:0,1"),
    "constant": ("constant", ["z"], ["dose"], "normal:0,1"),
    "cubic": ("poly:3", [], ["dose"], "normal:0,1"),
    "no drift": ("zero", [], ["dose"], "normal:0,1"),
    "terms": ("b0*x + b1*tanh(x)", ["z"], [], "normal:0,1"),
    "formula": ("b0*(b1 - x)", ["z"], [], "normal:0,1"),
    "formula with no factor": ("tanh(b0 + b1*x)", ["z"], [], "normal:0,1"),
}


@pytest.fixture(scope="module")
def off_centre(mixed_panel):
    """The shared panel with covariates that are neither centred nor of unit size."""
    return rebuilt(mixed_panel, z=lambda z: 0.5 * z + 0.7, dose=lambda dose: 2 * dose - 1)


def rebuilt(panel, order=slice(None), **changes):
    """With some columns passed through functions, and the individuals in another order."""
    columns = {"time": panel.time, "state": panel.state, **panel.covariates}
    columns = {
        k: changes.get(k, np.asarray)(np.reshape(v, SHAPE)[order]) for k, v in columns.items()
    }
    return sb.Panel.from_arrays(columns.pop("time"), columns.pop("state"), covariates=columns)


def plain_and_filtered(panel, model, **options):
    """An error that is too small to matter sends the same model through the filter."""
    filtered = dataclasses.replace(model, measurement_error=1e-8)
    return sb.evidence(panel, filtered, **options), sb.evidence(panel, model)


@pytest.mark.slow
@pytest.mark.parametrize("case", STATED)
def test_stated_priors_give_the_plain_evidence(off_centre, case):
    drift, covariates, shifts, prior = STATED[case]
    model = sb.Model(drift, covariates, shifts=shifts, prior=prior, diffusion=1)
    assert_agree(*plain_and_filtered(off_centre, model), most=0.2)


@pytest.mark.slow
def test_a_numpyro_law_gives_the_plain_evidence(off_centre):
    laws = pytest.importorskip("numpyro.distributions")
    prior = each(intercept=laws.LogNormal(0.0, 0.5), beta=laws.StudentT(4.0))
    model = sb.Model("linear", ["z"], prior=prior, diffusion=1)
    assert_agree(*plain_and_filtered(off_centre, model), most=0.2)


@pytest.mark.slow
def test_a_timed_formula_gives_the_plain_evidence(off_centre):
    timed, plain = (
        sb.evidence(off_centre, sb.Model(drift, ["z"], prior="normal:0,1", diffusion=1))
        for drift in ("b0 + b1*x + 0*t", "linear")
    )
    assert_agree(timed, plain)


@pytest.fixture(scope="module")
def small(mixed_panel):
    t, x, z = (
        a.reshape(SHAPE)[:4, :6]
        for a in (mixed_panel.time, mixed_panel.state, mixed_panel.covariates["z"])
    )
    return sb.Panel.from_arrays(t, x, covariates={"z": z})


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["default", "normal:0,1"])
@pytest.mark.parametrize("method", ["smc", "prior", "importance"])
def test_every_sampler_agrees_with_auto(small, method, prior):
    model = sb.Model("linear", ["z"], prior=prior, random="level,rate", start="first")
    found = sb.evidence(small, model, method=method, draws=DRAWS[method], seed=1)
    assert found.method == method
    assert_agree(found, sb.evidence(small, model), most=0.15)


def test_quadrature_is_refused(mixed_fit):
    with pytest.raises(ValueError, match="allowances"):
        sb.evidence(mixed_fit.prepared, mixed_fit.model, method="quadrature")


CHANGES = {
    "time": lambda t: 3600 * t + 1e6,
    "state": lambda x: 273 - 1e-3 * x,
    "z": lambda z: 40 - 9 * z,
    "dose": lambda dose: 1e4 * dose + 5e4,
    "order": np.random.default_rng(0).permutation(30),
}


@pytest.mark.slow
@pytest.mark.parametrize("drift", ["linear", "constant", "poly:3", "b0*(b1 - x)"])
def test_the_default_prior_is_free_of_units_origins_and_order(mixed_panel, drift):
    model = sb.Model(drift, ["z"], shifts=["dose"], diffusion="constant", random="level,rate")
    # A formula's coefficients are centred on zero, so the state's origin matters to its prior.
    changes = CHANGES if model.drift.linear else CHANGES | {"state": lambda x: 1e-3 * x}
    changed = sb.evidence(rebuilt(mixed_panel, **changes), model)
    assert_agree(changed, sb.evidence(mixed_panel, model), most=0.15)


@pytest.mark.slow
def test_the_default_prior_is_free_of_a_categorys_labels(mixed_panel):
    def labelled(labels):
        panel = rebuilt(mixed_panel, dose=lambda d: np.array(labels)[np.digitize(d, [-0.5, 0.8])])
        return sb.evidence(panel, sb.Model("linear", ["dose"], shifts=["dose"], random="level"))

    assert_agree(labelled(["a", "b", "c"]), labelled(["z", "x", "y"]))
