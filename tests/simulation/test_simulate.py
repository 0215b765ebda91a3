"""Kept panels against plain loops and known laws, and the designs that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sdebf_jax.kernels import noise
from sdebf_jax.model import diffusions
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.studies.simulate import simulate

ZERO = Truth("zero")


def table(panel, column):
    return column.reshape(len(panel), -1)


def draws(name, replicate, n, steps):
    key = noise.replicate_key(noise.stream_key(5, name), replicate)
    found = jax.jit(noise.normals)(key, np.arange(n)[:, None], np.arange(steps))
    return np.asarray(found, np.float64)


def test_the_papers_model_follows_a_plain_loop():
    covariates = {
        "own": CovariateSDE((0.3, -1.0), sigma=0.5, z0=[1, 2]),
        "all": CovariateSDE((0.1, 0.2), z0=0.5, shared=True),
        "given": np.arange(18.0).reshape(3, 6) / 10,
    }
    design = Design(
        5, 2.0, [0, 1, 2], [1, 3], covariates=covariates, transforms={"own": jnp.square}
    )
    truth = Truth("linear", [0.5, -1], {"own": 0.2, "all": -0.4, "given": 0.1}, {"all": 0.7})
    panel = simulate(design, truth, 7, seed=5, replicate=2)

    dw, dz = (np.sqrt(0.4) * draws(name, 2, 7, 5) for name in ("state", "covariate own"))
    shared_dz = np.sqrt(0.4) * draws("shared covariate all", 0, 1, 5)[0]
    rows = []
    for i in range(7):
        x, z, s, sigma = i % 3, 1 + i % 2, 0.5, [1, 3][i % 2]
        for j, given in enumerate(covariates["given"][i % 3]):
            rows.append([0.4 * j, x, sigma, z**2, s, given])
            if j < 5:
                phi = 1 + 0.2 * z**2 - 0.4 * s + 0.1 * given
                x += (phi * (0.5 - x) + 0.7 * s) * 0.4 + sigma * dw[i, j]
                z += (0.3 - z) * 0.4 + 0.5 * dz[i, j]
                s += (0.1 + 0.2 * s) * 0.4 + shared_dz[j]
    found = [panel.time, panel.state, panel.sigma, *panel.covariates.values()]
    np.testing.assert_allclose(found, np.transpose(rows), atol=1e-12)


def test_an_individual_depends_on_nothing_but_its_number():
    z = CovariateSDE(z0=Uniform(0, 1))
    design, truth = Design(x0=Uniform(-1, 1), covariates={"z": z}), Truth("constant", 1, {"z": 1})
    few, many = (simulate(design, truth, n, seed=1) for n in (7, 3000))
    np.testing.assert_allclose(few.state, many.state[: 7 * 501], atol=1e-12)
    assert len(np.unique(table(many, many.state)[:, -1])) == 3000
    wider = Design(x0=Uniform(-1, 1), covariates={"first": z, "z": z})
    np.testing.assert_allclose(simulate(wider, truth, 7, seed=1).state, few.state, atol=1e-12)


def test_the_callers_settings_neither_matter_nor_change():
    plain = simulate(Design(10), ZERO, 3, seed=1)
    with jax.default_prng_impl("rbg"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        np.testing.assert_array_equal(simulate(Design(10), ZERO, 3, seed=1).state, plain.state)
    assert plain.state.dtype == np.float64 and jnp.zeros(1).dtype == np.float32


def test_uniform_constants_are_uniform_and_independent():
    design = Design(2, Uniform(1, 3), Uniform(-1, 0), Uniform(0.5, 2))
    panel, other = (simulate(design, ZERO, 20_000, seed=1, replicate=r) for r in (0, 1))
    x, horizon, sigma = table(panel, panel.state), panel.time[2::3], panel.sigma[::3]
    end = stats.norm.cdf((x[:, -1] - x[:, 0]) / sigma / np.sqrt(horizon))
    levels = [(horizon - 1) / 2, x[:, 0] + 1, (sigma - 0.5) / 1.5, end, other.state[::3] + 1]
    assert all(stats.kstest(level, "uniform").pvalue > 1e-3 for level in levels)
    assert np.abs(np.corrcoef(levels) - np.eye(5)).max() < 4 / np.sqrt(20_000)


def test_a_shared_covariate_is_one_path_in_real_time_for_every_replicate():
    design = Design(8, horizon=[2.0, 1.0, 0.7], covariates={"z": CovariateSDE(shared=True)})
    panel, other = (simulate(design, ZERO, 3, seed=1, replicate=r) for r in (0, 1))
    z = panel.covariates["z"]
    np.testing.assert_allclose(z, np.interp(panel.time, panel.time[:9], z[:9]), atol=1e-12)
    np.testing.assert_array_equal(other.covariates["z"], z)
    assert not np.allclose(simulate(design, ZERO, 3, seed=2).covariates["z"], z)


def test_standardised_covariates_have_mean_0_and_variance_1_over_time():
    covariates = {
        "own": CovariateSDE((1, -1), z0=1e3, standardise=True),
        "plain": CovariateSDE(sigma=0, z0=4),
        "all": CovariateSDE(shared=True, standardise=True),
    }
    time = np.linspace(1, 2, 12) ** 2
    panel = simulate(Design(times=time, covariates=covariates), ZERO, 5, seed=1)
    assert (panel.covariates["plain"] == 4).all()
    for name in ("own", "all"):
        z = table(panel, panel.covariates[name])[:, :-1]
        moments = np.average([z, z**2], axis=2, weights=np.diff(time))
        np.testing.assert_allclose(moments, [[0] * 5, [1] * 5], atol=1e-9)


def test_own_time_grids_keep_every_step():
    times = [[0, 0.01, 0.02, 0.03, 5], [1, 2]]
    panel = simulate(Design(times=times, sigma=1e-9), Truth("constant", [2.0]), 3, seed=1)
    assert panel.offsets.tolist() == [0, 5, 7, 12] and panel.increments().count == 9
    np.testing.assert_array_equal(panel.time, times[0] + times[1] + times[0])
    np.testing.assert_allclose(panel.state, 2 * np.array([*times[0], 0, 1, *times[0]]), atol=1e-7)


def test_a_step_below_zero_is_reflected_and_counted():
    design = Design(10, x0=0.01, sigma=2, diffusion=diffusions.sqrt(0.5))
    x, dw = [np.full(50, 0.01)], np.sqrt(0.1) * draws("state", 0, 50, 10)
    crossings = 0
    for step in dw.T:
        free = x[-1] + 0.1 + np.sqrt(x[-1]) * step * 1.0
        crossings += np.sum(free < 0)
        x.append(np.abs(free))
    with pytest.warns(UserWarning, match=f"^{crossings} of the steps"):
        panel = simulate(design, Truth("constant", [1.0]), 50, seed=5)
    np.testing.assert_allclose(table(panel, panel.state), np.transpose(x), atol=1e-12)
    np.testing.assert_allclose(panel.sigma, np.sqrt(panel.state))


def test_an_explosion_names_the_individual_and_the_step():
    design = Design(10, horizon=10.0, x0=[0.0] * 4 + [1e50], sigma=1e-12)
    with pytest.raises(ValueError, match="Individual 4 exploded at step 2"):
        simulate(design, Truth("poly:3", [0, 0, 0, 1]), 6, seed=0)


def test_a_bad_diffusion_or_covariate_is_named():
    design = Design(4, x0=[2, 0.6], sigma=1e-9, diffusion=lambda x: x)
    with pytest.raises(ValueError, match=r"Individual 1 has a diffusion .* at step 3"):
        simulate(design, Truth("constant", [-1.0]), 2, seed=0)
    design = Design(2, covariates={"z": [[1, 1, 1], [1, -1, 1]]}, transforms={"z": jnp.log})
    with pytest.raises(ValueError, match=r"Individual 1 has a covariate 'z' .* at step 1"):
        simulate(design, ZERO, 2, seed=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Design(steps=0), "steps must be a whole number"),
        (lambda: Design(steps=2.5), "steps must be a whole number"),
        (lambda: Design(sigma=[1, 0]), "sigma must be positive"),
        (lambda: Design(horizon=Uniform(-1, 1)), "horizon must be positive"),
        (lambda: Design(x0=float("nan")), "x0 must be a finite number"),
        (lambda: Design(x0=[]), "x0 must be a list of finite numbers"),
        (lambda: Design(diffusion="sqrt"), "positive x0"),
        (lambda: Design(x0=1, diffusion="power"), "needs its exponent"),
        (lambda: Design(times=[0, 1, 1]), "increasing"),
        (lambda: Design(horizon=2, times=[0, 1]), "not both"),
        (lambda: Design(3, covariates={"z": [1, 2]}), "one constant per individual"),
        (lambda: Design(3, covariates={"z": [[1, 2]]}), "2 values in row 0, not 4"),
        (lambda: Design(covariates={"intercept": CovariateSDE()}), "cannot be named"),
        (lambda: Design(covariates={"z": CovariateSDE(), "Z": CovariateSDE()}), "too like"),
        (lambda: Design(transforms={"z": jnp.exp}), "no covariate named 'z'"),
        (lambda: Uniform(2, 1), "low <= high"),
        (lambda: CovariateSDE(drift=(1, 2, 3)), "intercept, slope"),
        (lambda: CovariateSDE(z0=[0, 1], shared=True), "one start"),
        (lambda: Truth("linear", [1.0]), "2 coefficients"),
        (lambda: Truth("linear", [1, 2], xi=[1, 2]), "must map"),
        (lambda: simulate(Design(), Truth("zero", xi={"intercep": 1}), 1, seed=0), "'intercept'"),
        (lambda: simulate(Design(), ZERO, 0, seed=0), "n must be"),
        (lambda: simulate(Design(), ZERO, 10**9, seed=0), "too many to keep"),
        (
            lambda: simulate(
                Design(covariates={"z": CovariateSDE()}, transforms={"z": np.tanh}), ZERO, 1, seed=0
            ),
            "written with jax.numpy",
        ),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
