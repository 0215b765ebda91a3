"""The filter's likelihood against dense Gaussian densities, quadrature and a particle filter."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sdebf_jax as sb
from sdebf_jax.mixed import skewness
from sdebf_jax.mixed.anchoring import matched
from sdebf_jax.mixed.evaluation import Effort, Evaluator
from sdebf_jax.mixed.mode import Mode, Point, pool
from sdebf_jax.runtime import float64

SHAPE = (30, 12)
TERMS = {"covariates": ["z", "dose"], "shifts": ["z", "dose"]}


class Dense:
    """The readings of an affine model as one normal vector, built from independent shocks.

    dX = [xi . g (b0 + b1 (X - mean) / sd + m) + shifts . g] dt + sigma dW, where g is 1 and the
    standardised z and dose. An increment whose z is missing is skipped, and the path starts again.
    """

    def __init__(self, panel, exact=True, free=True):
        self.exact, self.free = exact, free
        self.t, self.y = panel.time.reshape(SHAPE), panel.state.reshape(SHAPE)
        self.sigma = np.ones(SHAPE) if panel.sigma is None else panel.sigma.reshape(SHAPE)
        raw = [np.reshape(panel.covariates[name], SHAPE)[:, :-1] for name in ("z", "dose")]
        self.used = np.isfinite(raw[0])
        scaled = [(g - g[self.used].mean()) / g[self.used].std() for g in raw]
        self.g = np.stack([np.ones(self.used.shape), *scaled], axis=-1)
        states = np.append(self.y[range(30), self.used.argmax(axis=1)], self.y[:, 1:][self.used])
        self.mean, self.sd = states.mean(), states.std()

    def innovations(self, i, params):
        """Individual i's, and their variances. Each parameter has a last axis of cases."""
        xi, shifts, (b0, b1), rest = params
        shock, cases = iter(np.eye(40)[1:, :, None]), np.ones((1, len(b0)))
        one, tau, steps = (
            np.eye(40)[0][:, None],
            np.sqrt(rest.error)[None],
            np.flatnonzero(self.used[i]),
        )
        m, rows, seen = np.sqrt(rest.level_variance)[None] * next(shock), [], []
        for j in steps:
            g, dt = self.g[i, j], self.t[i, j + 1] - self.t[i, j]
            if j == steps[0] and self.free:
                away = np.sqrt(rest.start_variance)[None] * next(shock)
                x, m = (g @ rest.start)[None] * one + away, m + rest.link[None] * away
                rows, seen = [x + tau * next(shock)], [self.y[i, j]]
            elif j - 1 not in steps:
                x = self.y[i, j] * one * cases + tau * next(shock)
            phi, sigma = g @ xi, np.sqrt(rest.variance) * np.exp(rest.own_log_sigma)
            if len(rest.sigma_effects):
                sigma = sigma * np.exp(g[1:] @ rest.sigma_effects)
            J, pull = phi * b1 / self.sd, phi * (b0 - b1 * self.mean / self.sd) + g @ shifts
            A, h, var = 1 + J * dt, dt + 0 * J, dt
            if self.exact:
                J = np.where(J == 0, 1e-300, J)
                A, h, var = np.exp(J * dt), np.expm1(J * dt) / J, np.expm1(2 * J * dt) / (2 * J)
            x = A[None] * x + h[None] * (pull[None] * one + phi[None] * m)
            x = x + (self.sigma[i, j] * sigma * np.sqrt(var))[None] * next(shock)
            rows, seen = [*rows, x + tau * next(shock)], [*seen, self.y[i, j + 1]]
        rows = np.transpose(rows, (2, 0, 1))
        root = np.linalg.cholesky(rows[:, :, 1:] @ rows[:, :, 1:].mT)
        normals = np.linalg.solve(root, (np.array(seen)[None] - rows[:, :, 0])[:, :, None])[:, :, 0]
        sds = np.diagonal(root, 0, 1, 2)
        return normals * sds, sds**2

    def log_density(self, i, params):
        v, S = self.innovations(i, params)
        return -np.sum(np.log(S) + v**2 / S, axis=1) / 2


def family_of(panel, model):
    return sb.prepare(panel, model).scorer_of(model).family


def some_theta(family, spreads=0.0):
    """Every entry that the largest model frees is away from any special value."""
    at, rest, theta = family.at, family.at.nuisance, np.zeros(len(family))
    theta[at.xi], theta[at.shifts] = [1, 0.2, -0.15], [0.3, -0.1, 0.8]
    theta[at.beta], theta[rest.start] = [0.4, -1.5], [0.2, 0.1, -0.3]
    theta[[rest.variance, rest.error, rest.level_variance]] = 0.6, 0.05, 0.3
    theta[[rest.link, rest.start_variance]] = 0.25, 1.2
    theta[rest.sigma_effects], theta[rest.spreads] = [0.2, -0.3][: len(rest.sigma_effects)], spreads
    return np.where(family.free(family.largest) | (theta == 0), theta, family.held)


@pytest.fixture(scope="module")
def family(mixed_panel):
    return family_of(mixed_panel, sb.Model("linear", **TERMS))


@float64()
def test_the_default_model_has_the_dense_density(family, mixed_panel):
    theta, dense = some_theta(family), Dense(mixed_panel)
    expected = [dense.log_density(i, family.form.params(theta[:, None]))[0] for i in range(30)]
    assert Evaluator(family, Effort()).by_individual(theta[None])[0] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("drift", ["linear", "constant"])
@pytest.mark.parametrize("start", ["free", "first"])
@pytest.mark.parametrize("transition", ["exact", "euler"])
@float64()
def test_restarts_and_known_sigmas_have_the_dense_density(mixed_panel, drift, start, transition):
    rng, dense = np.random.default_rng(1), Dense(mixed_panel)
    z, dose = (np.reshape(mixed_panel.covariates[name], SHAPE).copy() for name in ("z", "dose"))
    z[rng.random(SHAPE) < 0.15] = np.nan
    given = {"covariates": {"z": z, "dose": dose}, "sigma": rng.uniform(0.5, 1.5, SHAPE)}
    panel = sb.Panel.from_arrays(dense.t, dense.y, **given)
    allowances = {"start": start, "transition": transition, "sigma_covariates": ["z", "dose"]}
    random = "level" if drift == "linear" else "rate"
    model = sb.Model(drift, **TERMS, random=random, measurement_error="auto", **allowances)
    family, dense = family_of(panel, model), Dense(panel, transition == "exact", start == "free")
    theta = some_theta(family)
    assert np.isnan(z[:, 0]).any() and theta[family.at.nuisance.level_variance] > 0
    expected = [dense.log_density(i, family.form.params(theta[:, None]))[0] for i in range(30)]
    assert Evaluator(family, Effort()).by_individual(theta[None])[0] == pytest.approx(expected)


@float64()
def test_the_nodes_integrate_the_rate_sigma_and_responses(family, mixed_panel):
    sds = np.array([0.25, 0.3, 0.15, 0.3])
    theta, dense, at = some_theta(family, sds**2), Dense(mixed_panel), family.at
    points, weights = np.polynomial.hermite_e.hermegauss(7)
    grid = np.array(list(itertools.product(range(7), repeat=4))).T
    thetas = np.tile(theta[:, None], grid.shape[1])
    own = [at.xi[0], at.nuisance.own_log_sigma, at.xi[1], at.shifts[1]]
    thetas[own] += sds[:, None] * points[grid]
    shares, params = (weights / weights.sum())[grid].prod(axis=0), family.form.params(thetas)
    expected = [logsumexp(dense.log_density(i, params), b=shares) for i in range(8)]

    evaluator, eta = Evaluator(family, Effort()), np.zeros((30, 4))
    for _ in range(5):
        pooled = pool(evaluator, Point(theta, eta))
        evaluator, eta = evaluator.anchored(pooled.anchors), pooled.eta
    mode = Mode(evaluator, Point(theta, eta), *[None] * 6)
    fisher, fitted = (
        one.evaluator.by_individual(theta[None])[0, :8] for one in (mode, matched(mode))
    )
    assert np.linalg.norm(fitted - expected) < 0.8 * np.linalg.norm(fisher - expected)
    errors = []
    while evaluator:
        errors.append(np.abs(evaluator.by_individual(theta[None])[0, :8] - expected).max())
        evaluator = evaluator.finer("rule")
    assert errors[0] < 0.2 and errors[-1] < 0.02


@float64()
def test_the_score_and_information_are_the_dense_densitys(family, mixed_panel):
    theta, dense, d = some_theta(family)[: family.form.size], Dense(mixed_panel), family.form.size
    found = Evaluator(family, Effort()).expand(np.tile(theta, (30, 1)))
    up, down = (family.form.params(theta[:, None] + step * np.eye(d)) for step in (1e-6, -1e-6))
    for i in range(0, 30, 7):
        score = (dense.log_density(i, up) - dense.log_density(i, down)) / 2e-6
        assert found.score[i] == pytest.approx(score, abs=1e-6)
        dv, dS = np.subtract(dense.innovations(i, up), dense.innovations(i, down)) / 2e-6
        S = dense.innovations(i, family.form.params(theta[:, None]))[1]
        information = (dv / S) @ dv.T + (dS / S**2) @ dS.T / 2
        assert found.information[i] == pytest.approx(information, abs=1e-5)


def heun(x, drift, dt, rng, steps=16):
    """Paths with sigma = 1, to second order in the step."""
    for _ in range(steps):
        noise, slope = math.sqrt(dt / steps) * rng.normal(size=x.shape), drift(x)
        x = x + (slope + drift(x + slope * dt / steps + noise)) * dt / steps / 2 + noise
    return x


def particle_filter(y, drift, dt, tau, rng, particles=20_000):
    """The log density of one individual's readings, given the first, less log(2 pi) / 2 each."""
    x, total = y[0] + tau * rng.normal(size=particles), 0.0
    for reading in y[1:]:
        x = heun(x, drift, dt, rng)
        weights = np.exp(-(((reading - x) / tau) ** 2) / 2) / tau
        levels = (np.arange(particles) + rng.random()) / particles
        x, total = (
            x[np.searchsorted(weights.cumsum() / weights.sum(), levels)],
            total + np.log(weights.mean()),
        )
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("b1", "b3", "dt", "most"),
    [
        (-1, 0.0, 0.3, 0.0),
        (-1, -0.1, 0.3, 0.001),
        (1, -1.0, 0.1, 0.001),
        (1, -1.0, 0.3, 0.02),  # two wells, which a path may cross between readings
        (2, -2.0, 0.5, 0.15),
    ],
)
@float64()
def test_a_curved_drift_is_near_a_particle_filter(b1, b3, dt, most):
    """The filter takes each law to be normal. That costs at most `most` nats for a reading."""
    rng, tau, x = np.random.default_rng(2), 0.3, np.zeros(SHAPE)

    def drift(x):
        return x * (b1 + b3 * x * x)

    x[:, 0] = rng.normal(0, 0.7, 30)
    for j in range(11):
        x[:, j + 1] = heun(x[:, j], drift, dt, rng)
    y = x + tau * rng.normal(size=SHAPE)
    model = sb.Model("b0*x + b1*x**3", diffusion=1, measurement_error=tau, transition="exact")
    family = family_of(sb.Panel.from_arrays(dt * np.arange(12), y), model)
    theta = family.held.copy()
    theta[family.at.beta] = family.placed.mixing @ [b1, b3]
    found = Evaluator(family, Effort(halvings=5))(theta[None])[0]
    expected = sum(particle_filter(row, drift, dt, tau, rng) for row in y)
    assert abs(found - expected) < 0.5 + 330 * most  # 0.5 is for the particles' own noise
    foreseen = skewness.lost(Mode(Evaluator(family, Effort()), Point(theta, None), *[None] * 6))
    assert foreseen / 4 - 0.5 < expected - found < 4 * foreseen + 0.5


@float64()
def test_a_users_own_drift_is_not_compiled_as_one_function(mixed_panel, monkeypatch):
    """XLA would abort the interpreter on some of them. The formula's filter is compiled so."""

    def log_likelihood(drift):
        family = family_of(mixed_panel, sb.Model(drift, diffusion=1, transition="exact"))
        theta = family.held.copy()
        theta[family.at.beta] = family.placed.mixing @ [-0.5]
        return Evaluator(family, Effort())(theta[None])

    expected = log_likelihood("b0*tanh(x)")
    monkeypatch.setattr("sdebf_jax.mixed.evaluation.one_function", pytest.fail)
    own = sb.drifts.function(lambda x, beta: beta[0] * jnp.tanh(x), 1)
    assert log_likelihood(own) == pytest.approx(expected)
