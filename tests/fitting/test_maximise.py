"""The optimisers against SciPy, and the derivatives of a maximum against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.tree_util import Partial
from scipy import optimize

from sdebf_jax.inference.least_squares import maximise_bilinear
from sdebf_jax.kernels import Statistics, maximum_likelihood
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.kernels.maximise import Bounds, Ending, maximise
from sdebf_jax.runtime import float64

NONE = np.zeros(0)


@pytest.mark.parametrize(
    "solver", [maximise_bilinear, pytest.param(maximise, marks=pytest.mark.slow)]
)
def test_both_optimisers_reach_the_maximum_in_a_box(solver):
    rng = np.random.default_rng(0)
    low, high = np.array([1, -np.inf, -0.1, -0.5, 0]), np.array([1, np.inf, 0.1, 0.5, np.inf])
    bounds = Bounds(*(Params(end[:3], NONE, end[3:]) for end in (low, high)))
    points = np.clip(rng.standard_normal((16, 5)), low, high)
    starts = Params(points[:, :3], np.zeros((16, 0)), points[:, 3:])
    for _ in range(3):
        u, V = oracles.random_statistics(rng, 3, 2, 100)

        def loss(theta, u=u, V=V):
            w = np.outer(theta[:3], theta[3:]).ravel()
            return w @ V.reshape(6, 6) @ w / 2 - w @ u.ravel()

        box = optimize.Bounds(low, high)
        expected = -min(optimize.minimize(loss, p, bounds=box, tol=1e-13).fun for p in points[:4])
        with float64():
            likelihood = jax.device_get(Bilinear.of(Statistics(u, V)))
            found = jax.device_get(solver(likelihood, starts, bounds)).best()
        theta = np.append(found.params.xi, found.params.beta)
        assert found.status == Ending.CONVERGED and np.all((low <= theta) & (theta <= high))
        assert (
            -loss(theta) == pytest.approx(found.log_likelihood) and -loss(theta) > expected - 1e-8
        )


def test_any_likelihood_is_maximised_in_any_units_with_a_status():
    """A normal sample far from zero, whose mean is beta and whose sd is a nuisance."""
    sample = 1e6 + 1e-2 * np.random.default_rng(0).standard_normal(50)

    def log_density(sample, params):
        return jax.scipy.stats.norm.logpdf(sample, params.beta, params.nuisance).sum()

    none = np.zeros((3, 0))
    starts = Params(none, none, np.array([[1e6], [1e6 + 1], [1e6]]), np.array([1.0, 0.1, 0.0]))
    with float64():
        ends = jax.device_get(maximise(Partial(log_density, sample), starts))
    assert ends.status.tolist()[2] == Ending.UNDEFINED and ends.log_likelihood[2] == -np.inf
    assert ends.best().status == Ending.CONVERGED
    np.testing.assert_allclose(ends.params.beta[:2, 0], sample.mean(), atol=1e-7, rtol=0)
    np.testing.assert_allclose(np.abs(ends.params.nuisance[:2]), sample.std(), rtol=1e-5)
    with float64(), pytest.raises(ValueError, match="stop_gradient"):
        jax.grad(lambda x: maximise(Partial(log_density, x), starts).log_likelihood[0])(sample)


def test_the_derivatives_of_the_maximum_match_finite_differences():
    rng = np.random.default_rng(1)
    problems = [oracles.random_statistics(rng, 3, 2, n) for n in (30, 1e4, 100, 100)]
    u, V = (np.array(field) for field in zip(*problems, strict=True))
    du, dV = rng.standard_normal(u.shape), rng.standard_normal(V.shape)
    du, dV = u * du, V * (dV + dV.transpose(0, 3, 4, 1, 2))
    # A column of zeros pads the third problem. In the fourth, one column repeats another.
    mixing = np.array([np.eye(3), np.eye(3), np.diag([1, 1, 0]), np.eye(3)[[0, 1, 1]]])
    u, du = (mixing @ a for a in (u, du))
    V, dV = (np.einsum("sal,slkmj,sbm->sakbj", mixing, a, mixing) for a in (V, dV))

    def along(t, u, V, du, dV):
        found = maximum_likelihood(Statistics(u + t * du, V + t * dV))
        return jnp.concatenate([found.xi, found.beta]), found.log_likelihood

    @jax.jit
    @Partial(jax.vmap, in_axes=(None, 0, 0, 0, 0))
    def with_slopes(t, *data):
        point = jax.jacrev(lambda t: along(t, *data)[0])(t)
        return along(t, *data), (point, jax.grad(lambda t: along(t, *data)[1])(t))

    with float64():
        (_, slopes), (above, _), (below, _) = (
            jax.device_get(with_slopes(t, u, V, du, dV)) for t in (0.0, 1e-5, -1e-5)
        )
    np.testing.assert_allclose(
        slopes[0][:3], (above[0] - below[0])[:3] / 2e-5, rtol=1e-3, atol=1e-4
    )
    np.testing.assert_allclose(slopes[1], (above[1] - below[1]) / 2e-5, rtol=1e-5)
    assert np.isnan(slopes[0][3]).all()
