"""delta against closed forms. Moments of the Euler scheme follow exact recursions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from sdebf_jax.model import priors
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.model.model import Model
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.limit import kl_rate

REVERTING = Truth("linear", [0.5, -1.0])
DOSES = np.array([-1.0, 0.5, 2.0])
SIGMAS = np.array([1.0, 2.0])
DOSED = Design(steps=4, horizon=2.0, sigma=SIGMAS, covariates={"z": DOSES[:, None]})
RANDOM_DOSE = Design(steps=4, covariates={"z": CovariateSDE(sigma=0, z0=Uniform(0, 3))})


def drift_moments(steps, x0=0.0):
    """E b and E b^2 under REVERTING, averaged over the left ends of the steps in [0, 1]."""
    dt, mean, variance, moments = 1 / steps, 0.5 - x0, 0.0, []
    for _ in range(steps):
        moments.append([mean, mean**2 + variance])
        mean, variance = mean * (1 - dt), variance * (1 - dt) ** 2 + dt
    return np.mean(moments, axis=0)


def delta_of_constant(steps):
    mean, square = drift_moments(steps)
    return (square - mean**2) / 2


def test_constant_against_mean_reversion_and_the_halved_step():
    limit = kl_rate(Design(steps=4), REVERTING, "constant", seed=1, step_check=True)
    assert abs(limit.delta - delta_of_constant(4)) < 4 * limit.delta_error < 0.003
    assert limit.closest.xi == {"intercept": 1.0}
    assert abs(limit.closest.beta - drift_moments(4)[0]) < 4 * limit.closest_error.beta < 0.006
    change, error = limit.step_check
    assert abs(change - (delta_of_constant(8) - delta_of_constant(4))) < 4 * error < 0.0006
    assert limit.dimension == 1
    assert "Halving" in str(limit)


def test_a_coarse_step_is_remarked():
    limit = kl_rate(Design(steps=4, horizon=4.0), REVERTING, "constant", step_check=True)
    assert [notice.code for notice in limit.warnings] == ["time-step"]


def test_covariates_that_differ_between_individuals():
    """Lists of lengths 3 and 2 repeat after 6 individuals, each of which counts equally."""
    limit = kl_rate(DOSED, Truth("constant", [1.5], {"z": 0.4}), "constant", paths=100)
    drift = 1.5 * (1 + 0.4 * DOSES)
    assert limit.delta == pytest.approx(drift.var() * np.mean(2.0 / SIGMAS**2) / 2, rel=1e-10)
    assert limit.closest.beta == pytest.approx([drift.mean()])


def test_error_is_calibrated_and_the_bias_of_a_minimum_is_removed():
    """With 32 individuals the plain minimum is a variance that is too low by 1/32."""
    truth = Truth("constant", [2.0], {"z": 1.0})
    limits = [kl_rate(RANDOM_DOSE, truth, "constant", seed=s, paths=32) for s in range(40)]
    deltas, errors = np.array([(limit.delta, limit.delta_error) for limit in limits]).T
    assert abs(deltas.mean() - 1.5) < 3 * deltas.std() / np.sqrt(40)
    assert 0.7 < errors.mean() / deltas.std() < 1.4
    left_out = limits[0].jackknife
    plain = left_out.mean() * (31 / 32) / (30 / 31)
    assert limits[0].delta == pytest.approx(plain * 32 / 31, rel=1e-9)


class Positive:
    """An exponential law on [1, inf), which says so only through log_prob."""

    def sample(self, key, sample_shape=()):
        return 1 + jax.random.exponential(key, sample_shape)

    def log_prob(self, value):
        return jnp.where(value >= 1, 1 - value, -jnp.inf)


@pytest.mark.parametrize(
    ("prior", "nearest"),
    [
        ("uniform:-0.5,0.5", -0.25),
        ("truncated:0,1,0,inf", 0.0),
        ("fixed:2", 4.0),
        ("normal:5,0.01", -3.0),
        ("uniform:-2,1.6", -3.0),
        (priors.each(xi=priors.fixed(1), beta=Positive()), 1.0),
    ],
)
def test_minimum_is_over_the_priors_support(prior, nearest):
    limit = kl_rate(DOSED, Truth("constant", [-3.0]), Model("constant", prior=prior), paths=6)
    assert limit.delta == pytest.approx((nearest + 3) ** 2 * np.mean(1 / SIGMAS**2), abs=1e-9)
    assert limit.closest.beta == pytest.approx([nearest], abs=1e-7)


@pytest.mark.parametrize(
    ("model", "dimension"),
    [
        (Model("linear", ["z"]), 3),
        (Model("linear", ["z"], shifts=["z"], prior="normal:0,1"), 4),
        (Model("linear", ["z"], prior="normal:0,1; intercept=fixed:1; b1=fixed:-1"), 2),
    ],
)
def test_a_model_that_holds_the_truth_has_delta_zero_exactly(model, dimension):
    limit = kl_rate(DOSED, Truth("linear", [1.0, -2.0], {"intercept": 0.5, "z": 0.1}), model)
    assert (limit.delta, limit.delta_error, limit.dimension) == (0, 0, dimension)
    assert limit.regular and not limit.warnings
    assert limit.closest.xi == pytest.approx({"intercept": 1.0, "z": 0.2})
    assert limit.closest.beta == pytest.approx([0.5, -1.0])


def test_the_default_prior_gives_a_shift_an_origin():
    design = Design(steps=4, horizon=2.0, sigma=SIGMAS, covariates={"z": 100 + DOSES[:, None]})
    limit = kl_rate(design, Truth("constant", [1.5], {"z": 0.4}), Model("zero", shifts=["z"]))
    assert (limit.delta, limit.dimension) == (0, 2)
    assert limit.closest.shifts == pytest.approx({"z": 0.6, "intercept": 1.5})


@pytest.mark.parametrize("origin", [1.0, 300.0])
def test_a_shift_holds_the_truth_whatever_its_origin(origin):
    """The truth is -(1 + 0.2 w) x + 0.6 z, and the model sees only z + origin."""
    covariates = {"z": DOSES[:, None], "seen": origin + DOSES[:, None], "w": [[0.0], [1.0]]}
    design = Design(steps=4, x0=1.0, covariates=covariates)
    truth = Truth("linear", [0, -1], {"w": 0.2}, {"z": 0.6})
    limit = kl_rate(design, truth, Model("linear", ["w"], shifts=["seen"]), paths=600)
    assert (limit.delta, limit.dimension, limit.regular) == (0, 5, True)
    assert limit.closest.xi == pytest.approx({"intercept": 1, "w": 0.2})
    assert limit.closest.shifts == pytest.approx(
        {"seen": 0.6, "intercept": -0.6 * origin}, abs=1e-6
    )


def test_only_the_default_prior_gives_shifts_a_constant(monkeypatch):
    """Through zero, the best slope leaves 1.5 (1 - z E z / E z^2) of the truth 1.5 + 0.6 z."""
    truth, model = Truth("constant", [1.5], {"z": 0.4}), Model("zero", shifts=["z"])
    missed = 1.5**2 * (1 - DOSES.mean() ** 2 / np.mean(DOSES**2)) * np.mean(1 / SIGMAS**2)
    assert kl_rate(DOSED, truth, model, paths=6).delta == 0
    explicit = kl_rate(DOSED, truth, Model("zero", shifts=["z"], prior="normal:0,1"), paths=6)
    assert explicit.delta == pytest.approx(missed) and list(explicit.closest.shifts) == ["z"]

    summary = Candidates.summary
    monkeypatch.setattr(
        Candidates, "summary", lambda *given: replace(summary(*given), anchored=np.ones(1, bool))
    )
    assert kl_rate(DOSED, truth, model, paths=6).delta == pytest.approx(missed)


def test_a_multiplier_only_approaches_a_shift():
    """(1 + xi z)(b0 + b1 x) + gamma_0 nears the truth as xi falls and b0 = -gamma_0 grows."""
    design = Design(steps=4, x0=1.0, covariates={"z": DOSES[:, None], "w": [[0.0], [1.0]]})
    truth = Truth("linear", [0, -1], shifts={"z": 0.6})
    for seed in range(3):
        limit = kl_rate(design, truth, Model("poly:3", ["z"], shifts=["w"]), paths=600, seed=seed)
        assert limit.delta + limit.delta_error < 1e-7
        assert [notice.code for notice in limit.warnings] == ["no-minimum"]


def test_a_tiny_effect_is_not_taken_for_none():
    limit = kl_rate(DOSED, Truth("constant", [1.0], {"z": 1e-4}), "constant", paths=6)
    assert limit.delta == pytest.approx(1e-8 * DOSES.var() * np.mean(1 / SIGMAS**2), rel=1e-4)


def test_no_drift_is_a_singular_point():
    limit = kl_rate(DOSED, Truth("constant", [0.0]), "constant", paths=6)
    assert limit.delta == 0 and [notice.code for notice in limit.warnings] == ["singular"]


@pytest.mark.slow
def test_a_knot_that_the_truth_lacks_is_a_singular_point():
    limit = kl_rate(Design(steps=4), REVERTING, "piecewise:2:free", paths=3000)
    assert (limit.delta, limit.dimension, limit.regular) == (0, 4, False)


@pytest.mark.slow
def test_a_drift_that_only_approaches_the_truth():
    limit = kl_rate(Design(steps=4), REVERTING, "tanh(b0 + b1*x)", paths=3000)
    assert limit.delta < 1e-6 and [notice.code for notice in limit.warnings] == ["no-minimum"]


def test_a_state_far_from_zero():
    truth = Truth("linear", [1e5, -1.0])
    limit = kl_rate(Design(steps=4, x0=1e5), truth, Model("linear", prior="normal:0,1"))
    assert limit.delta == 0 and limit.closest.beta == pytest.approx(truth.beta, rel=1e-6)


@pytest.mark.parametrize("prior", ["default", pytest.param("uniform:-3,3", marks=pytest.mark.slow)])
def test_a_non_linear_drift_against_scipy(prior):
    """With one step, K is a mean over the listed starts."""
    x = np.linspace(-2, 2, 9)
    model = Model("b0*tanh(b1*x)", prior=prior)
    limit = kl_rate(Design(steps=1, x0=x), Truth("b0*sin(b1*x)", [2.0, 1.0]), model, paths=9)
    fit = optimize.least_squares(lambda b: b[0] * np.tanh(b[1] * x) - 2 * np.sin(x), [1, 1])
    assert limit.delta == pytest.approx(fit.cost / 9, rel=1e-5)
    assert limit.closest.xi == {"intercept": 1.0} and limit.dimension == 2
    assert np.abs(limit.closest.beta) == pytest.approx(fit.x, rel=1e-3)


@pytest.mark.slow
def test_a_periodic_truth_is_found_among_its_local_minima():
    x, truth = np.linspace(-2, 2, 9) ** 3 / 4, Truth("b0*sin(b1*x)", [2.0, 3.0])
    limit = kl_rate(Design(steps=1, x0=x), truth, "b0*sin(b1*x)", paths=9)
    assert limit.delta == 0 and np.abs(limit.closest.beta) == pytest.approx([2, 3], rel=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model("linear", ["zz"]), "Did you mean 'z'"),
        (Model("linear", diffusion=2.0), "its own diffusion"),
        (
            Model("linear", ["z"], transforms={"z": lambda z: jnp.log(z - 9)}),
            "not finite on all its",
        ),
        (Model("linear", prior="b9=fixed:1"), "no coefficient named 'b9'"),
        (Model("b0*log(x)"), "not finite on all the states"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        kl_rate(DOSED, Truth("constant", [1.0]), model)
