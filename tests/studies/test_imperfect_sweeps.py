"""Sweeps of imperfect data, against dense Gaussian laws of the readings."""

import numpy as np
import pytest
from scipy import integrate, stats

from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.model.model import Model
from sdebf_jax.studies import denominator, stream
from sdebf_jax.studies.limit import kl_rate
from sdebf_jax.studies.loading import load_sweep
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.study_file import read_study
from sdebf_jax.studies.sweep import sweep


def law(times, x0, sigma, offset, slope, loadings, every=1, error=0.0):
    """Mean and covariance of the readings of dX = (offset + slope X + loadings . u) dt + sigma dW.

    Each coefficient has a value for every step, and u is standard normal.
    """
    dt = np.diff(times)
    offset, slope, sigma, *loadings = np.broadcast_arrays(offset, slope, sigma, *loadings, dt)[:-1]
    means, weights = [x0], [np.zeros(len(dt) + len(loadings))]  # of all the normals in each state
    for j, h in enumerate(dt):
        new = np.append(np.eye(len(dt))[j] * sigma[j] * h**0.5, [c[j] * h for c in loadings])
        means.append(means[-1] + (offset[j] + slope[j] * means[-1]) * h)
        weights.append(weights[-1] * (1 + slope[j] * h) + new)
    kept = np.array(weights[::every])
    return np.array(means[::every]), kept @ kept.T + error**2 * np.eye(len(kept))


def log_ratio(y, times, sigma, mean, covariance):
    """Against zero drift, given the first reading, which is independent of the others."""
    true = stats.multivariate_normal(mean[1:], covariance[1:, 1:]).logpdf(y[..., 1:])
    return true - stats.norm(0, sigma * np.diff(times) ** 0.5).logpdf(np.diff(y)).sum(axis=-1)


def closest_line(mean, covariance, dt, beta=None):
    """K and beta of the Euler line with sigma = 1, by default the best, for readings dt apart."""
    second = covariance + np.outer(mean, mean)
    x, xx, xy = mean[:-1].sum(), np.trace(second[:-1, :-1]), np.trace(second, 1)
    u, V = np.array([mean[-1] - mean[0], xy - xx]), dt * np.array([[len(mean) - 1, x], [x, xx]])
    squares = xx - 2 * xy + np.trace(second[1:, 1:])
    entropy = np.linalg.slogdet(covariance[1:, 1:] / dt)[1] + len(mean) - 1
    beta = np.linalg.solve(V, u) if beta is None else np.array(beta)
    return (squares / dt - entropy + beta @ V @ beta) / 2 - u @ beta, beta


def streamed(design, truth, n):
    """Each individual's sums in replicate 1, and the same individuals as a table."""
    line = drifts.linear().place(np.linspace(-1, 1, 9))
    sums = stream.total(design, truth, [line], stream.segments([1], range(1, n + 1)), seed=3)
    frame = simulate(design, truth, n, seed=3, replicate=1).to_frame()
    return sums, line, [rows for _, rows in frame.groupby("id")]


def reverting(every, error, level):
    """An Ornstein-Uhlenbeck study, and the law of its readings."""
    design = Design(12, 3.0, x0=1.0, observe_every=every, measurement_error=error)
    truth = Truth("linear", [0.5, -1.0], random={"level": level})
    return design, truth, law(np.linspace(0, 3, 13), 1.0, 1.0, 0.5, -1.0, [level], every, error)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("every", "error", "level"),
    [(3, 0.3, 0.8), *(pytest.param(*c, marks=slow) for c in [(4, 0, 0), (1, 0.3, 0), (1, 0, 0.8)])],
)
def test_delta_and_the_closest_line_belong_to_the_readings(every, error, level):
    design, truth, readings = reverting(every, error, level)
    delta, beta = closest_line(*readings, every / 4)
    limit = kl_rate(design, truth, "linear", seed=1)
    assert abs(limit.delta - delta) < 4 * limit.delta_error + 1e-9 < 0.05 * delta
    assert (abs(limit.closest.beta - beta) < 4 * limit.closest_error.beta + 1e-9).all()
    assert limit.closest_error.beta.max() < 0.005
    assert not limit.warnings


@slow
def test_thinning_slows_the_rate_and_half_the_step_reads_the_same_times():
    design, truth, readings = reverting(4, 0, 0)
    limit = kl_rate(design, truth, "linear", step_check=True)
    np.testing.assert_allclose(limit.closest.beta, np.array([0.5, -1]) * (1 - 0.75**4), rtol=1e-8)
    finer = law(np.linspace(0, 3, 25), 1.0, 1.0, 0.5, -1.0, [], 8)
    change = closest_line(*finer, 1.0)[0] - closest_line(*readings, 1.0)[0]
    assert limit.step_check.change == pytest.approx(change, rel=1e-6)


@slow
@pytest.mark.parametrize("truth", [Truth("zero"), Truth("constant", 0.7)])
def test_a_model_that_holds_the_readings_law_has_no_delta(truth):
    assert kl_rate(Design(12, observe_every=3), truth, "constant", paths=1000).delta == 0


@slow
def test_in_the_example_log_in_over_n_reaches_the_closed_form():
    result = read_study("imperfect").run()
    readings = law(np.linspace(0, 5, 101), 0.0, 1.0, 0.5, -1.0, [0.8], 10, 0.2)
    for name, beta in (("linear", None), ("true coefficients", [0.5, -1])):
        delta, (value, low, high) = closest_line(*readings, 0.5, beta)[0], result[name].rates.limit
        assert abs(value + delta) < high - low < 0.02
        assert abs(result[name].delta - delta) < 4 * result[name].delta_error < 0.03
    assert "b1 = -0.4" in str(result)


@slow
def test_the_stream_sums_the_panels_readings_and_has_their_density():
    grids = [np.linspace(0, 2, 12) ** 1.5, np.linspace(1, 2, 8), np.linspace(0, 1, 70)]
    z = [np.cos(3 * grid) for grid in grids]
    design = Design(
        x0=[0.3, -1],
        sigma=0.7,
        times=grids,
        covariates={"z": z},
        observe_every=3,
        measurement_error=0.2,
    )
    random = {"level": 0.5, "z": 0.4}
    truth = Truth("b0*t + b1*x", [0.5, -1], {}, {"z": 0.6}, random, sigma_covariates={"z": 0.3})
    assert denominator.is_exact(design, truth)
    sums, line, tables = streamed(design, truth, 7)
    for i, rows in enumerate(tables):
        t, g, y = grids[i % 3], z[i % 3][:-1], rows["x"].to_numpy()
        offset, sigma = 0.5 * t[:-1] + 0.6 * g, 0.7 * np.exp(0.3 * g)
        readings = law(t, [0.3, -1][i % 2], sigma, offset, -1.0, [0.5, 0.4 * g], 3, 0.2)
        assert sums.log_likelihood[i] == pytest.approx(
            log_ratio(y, t[::3], 0.7, *readings), abs=1e-5
        )
        f = np.array([np.ones(len(y)), rows["z"]])[:, None, :-1] * np.array(line.psi(y[:-1]))[None]
        u, V = f @ np.diff(y), np.tensordot(f * np.diff(t[::3]), f, (2, 2))
        np.testing.assert_allclose(sums.statistics[0].u[i], u / 0.49, atol=1e-4)
        np.testing.assert_allclose(sums.statistics[0].V[i], V / 0.49, atol=1e-4)


@slow
def test_random_rates_and_sigmas_are_integrated_out_of_a_curved_drift():
    design = Design(30, 2.0, x0=Uniform(-1, 1))
    truth = Truth("double-well", [1, -1], random={"rate": 0.4, "sigma": 0.5})
    assert denominator.is_exact(design, truth)
    sums, _, tables = streamed(design, truth, 5)
    for found, rows in zip(sums.log_likelihood, tables, strict=True):
        x, dt = rows["x"].to_numpy(), 2 / 30
        b, dx = (x - x**3)[:-1] * dt, np.diff(x)

        def density(s, b=b, dx=dx, dt=dt):
            covariance = np.exp(2 * s) * dt * np.eye(30) + 0.16 * np.outer(b, b)
            true = stats.multivariate_normal(b, covariance).logpdf(dx)
            return np.exp(true - stats.norm(0, dt**0.5).logpdf(dx).sum()) * stats.norm(0, 0.5).pdf(
                s
            )

        assert found == pytest.approx(np.log(integrate.quad(density, -3, 3)[0]), abs=1e-4)


@slow
def test_an_approximate_denominator_is_remarked_and_keeps_the_limit():
    covariates = {"z": CovariateSDE((0, -1))}
    design = Design(20, 2.0, 1.0, 0.3, "sqrt", covariates, observe_every=5, measurement_error=0.1)
    truth = Truth("logistic", [1, -0.3], {"z": 0.3}, random={"level": 0.3, "rate": 0.2})
    models = [
        Model("logistic", "z", prior="normal:0,1"),
        Model("b0*tanh(b1*x)", prior="normal:0,1"),
    ]
    result = sweep(design, truth, models, [500, 4000], replicates=8, seed=1, delta_paths=30_000)
    assert [notice.code for notice in result.warnings].count("approximate-truth") == 1
    for model in result.models:
        value, low, high = model.rates.discrepancy
        assert abs(value) < high - low < 0.2 * model.delta


@pytest.mark.parametrize(
    ("design", "truth", "exact"),
    [
        ({"observe_every": 2}, Truth("b0*(b1 - x)", [1, 2], random="level=1, sigma=0.2"), True),
        ({"measurement_error": 1}, Truth("constant", 1, random="rate=1"), True),
        ({"measurement_error": 1}, Truth("linear", [1, -1], random="rate=1"), False),
        ({}, Truth("linear", [1, -1], random="rate=1, level=1"), False),
        ({}, Truth("logistic", [1, -1], random="level=1"), False),
        ({}, Truth("zero", random="sigma=3"), False),
        ({"observe_every": 2}, Truth("b0*x + t*abs(x)", 1), False),
        ({"observe_every": 2, "x0": 1, "diffusion": "sqrt"}, Truth("zero"), False),
        ({"measurement_error": 1, "x0": Uniform(0, 1)}, Truth("zero"), False),
    ],
)
def test_where_the_denominator_is_exact(design, truth, exact):
    assert denominator.is_exact(Design(**design), truth) == exact


@slow
def test_the_filter_nears_the_density_under_random_levels_and_rates():
    design = Design(100, 5.0, observe_every=10, measurement_error=0.1)
    truth, n = Truth("linear", [0.5, -1], random={"level": 0.5, "rate": 0.3}), 2000
    found = stream.total(design, truth, [], stream.segments([0], [n]), seed=1).log_likelihood[0]
    y, t = simulate(design, truth, n, seed=1).state.reshape(n, -1), np.linspace(0, 5, 101)
    z = np.linspace(-5, 5, 41)
    weights = stats.norm.pdf(z)
    laws = (law(t, 0.0, 1.0, 0.5 * rate, -rate, [0.5 * rate], 10, 0.1) for rate in 1 + 0.3 * z)
    ratios = np.exp([log_ratio(y, t[::10], 1.0, *readings) for readings in laws])
    exact = np.log(weights @ ratios / weights.sum()).sum()
    assert 0 < (exact - found) / n < 0.005


@slow
def test_a_grid_of_imperfections_extends_and_loads(tmp_path):
    design, truth, _ = reverting(3, 0.3, 0.8)
    grid = {"design.observe_every": [2, 3], "truth.random.level": [0.4, 0.8]}
    study = design, truth, [Model(prior="normal:0,1")]
    options = {"grid": grid, "replicates": 3, "delta_paths": 20_000}
    sweep(*study, [17], out=tmp_path, **options)
    sweep(*study, [17, 90], out=tmp_path, chunk=20, **options)
    fresh = sweep(*study, [17, 90], **options)
    for cell, again in zip(load_sweep(tmp_path).cells, fresh.cells, strict=True):
        every, level = cell.at.values()
        delta = closest_line(*reverting(every, 0.3, level)[2], every / 4)[0]
        assert abs(cell[0].delta - delta) < 4 * cell[0].delta_error < 0.1 * delta
        np.testing.assert_allclose(cell[0].log_in, again[0].log_in, rtol=1e-6)


@slow
def test_the_closest_line_does_not_rest_on_a_poor_filter():
    design, truth = Design(100, 4.0, observe_every=25), Truth("double-well", [2, -1])
    y = simulate(design, truth, 40_000, seed=2).state.reshape(-1, 5)
    fitted = stats.linregress(y[:, :-1].ravel(), np.diff(y).ravel())
    limit = kl_rate(design, truth, "linear", seed=1)
    error = np.hypot(fitted.stderr, limit.closest_error.beta[1])
    assert abs(limit.closest.beta[1] - fitted.slope) < 4 * error < 0.01
