import json

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from typer.testing import CliRunner

import sdebf_jax as sb
from sdebf_jax.cli.main import app


def assert_matches(fit, expected, names):
    values, errors, log_likelihood = expected
    assert fit.converged and fit.parameters == len(names)
    np.testing.assert_allclose(([fit.estimates[n] for n in names] - values) / errors, 0, atol=1e-3)
    np.testing.assert_allclose([fit.errors[name] for name in names], errors, rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-5)


def codes(result):
    return {notice.code for notice in result.warnings}


@pytest.fixture(scope="module")
def data():
    paths = oracles.paths(0, 200, [1.0, 0.5, -0.3])
    return paths._replace(z=paths.z + np.array([0.7, -0.4])[:, None, None])


def test_linear_drift_matches_a_direct_regression(data):
    fit = sb.fit(data.panel(), sb.Model("linear", data.names))
    expected = oracles.regression(
        data, lambda x, z, t: (1 + t[:2] @ z) * (t[2] + t[3] * x), [0, 0, 1, -1]
    )
    assert_matches(fit, expected, ["xi:z0", "xi:z1", "b0", "b1"])
    assert (fit.xi["intercept"], fit.errors["xi:intercept"]) == (1, 0)
    assert list(fit.to_frame().index) == list(fit.estimates)


def test_shifts_and_transforms_mean_what_they_do_in_the_log_likelihood(data):
    model = sb.Model("linear", "z0", shifts="z1", transforms={"z0": np.tanh})
    fit = sb.fit(data.panel(), model)
    expected = oracles.regression(
        data,
        lambda x, z, t: (1 + t[0] * np.tanh(z[0])) * (t[2] + t[3] * x) + t[1] * z[1] + t[4],
        [1, 0, 1, -1, 0],
    )
    assert_matches(fit, expected, ["xi:z0", "shift:z1", "b0", "b1", "shift:intercept"])
    again = sb.log_likelihood(data.panel(), model, beta=fit.beta, xi=fit.xi, shifts=fit.shifts)
    assert again == pytest.approx(fit.log_likelihood)


def test_units_change_only_what_they_must(data):
    model = sb.Model("linear", data.names, plain=True)
    plain = sb.fit(data.panel(None), model)
    moved = oracles.Paths(data.time * 1e-10, 100 * data.x + 1e7, data.z * 1e3)
    fit = sb.fit(moved.panel(None), model)
    assert fit.converged and fit.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-8)
    assert fit.beta[1] == pytest.approx(plain.beta[1] * 1e10, rel=1e-6)
    assert -fit.beta[0] / fit.beta[1] - 1e7 == pytest.approx(
        -100 * plain.beta[0] / plain.beta[1], 1e-5
    )
    assert fit.errors["xi:z0"] == pytest.approx(plain.errors["xi:z0"] / 1e3, rel=1e-6)


def test_a_category_gets_a_multiplier_for_each_level_but_the_first(data):
    group = np.resize(["a", "b", "c"], len(data.x))
    panel = sb.Panel.from_arrays(data.time, data.x, covariates={"group": group}, sigma=1)
    fit = sb.fit(panel, sb.Model("constant", "group"))
    speed = {level: np.mean((data.x[:, -1] - data.x[:, 0])[group == level]) for level in "abc"}
    assert fit.beta[0] == pytest.approx(speed["a"])
    assert 1 + fit.xi["group=c"] == pytest.approx(speed["c"] / speed["a"])


def test_a_zero_intercept_is_said_and_a_weak_one_is_warned_of():
    z = np.repeat([0.0, 1.0], 50)
    x = np.column_stack([np.zeros(100), 2 * z + np.resize([-1, 1], 100)])

    def fitted(x):
        panel = sb.Panel.from_arrays([0, 1], x, covariates={"z": z}, sigma=1)
        return sb.fit(panel, sb.Model("constant", "z"))

    fit = fitted(x)
    assert fit.xi == pytest.approx({"intercept": 0, "z": 1}) and fit.beta == pytest.approx([2])
    assert "intercept is zero" in fit.normalisation
    assert "weak_intercept" in codes(fitted(x + np.array([[0, 0.1]])))
    assert "weak_intercept" not in codes(fitted(x + np.array([[0, 1.0]])))


def test_repeated_covariates_have_no_errors_but_the_drift_keeps_its_own(data):
    twins = data._replace(z=np.stack([data.z[0], 2 * data.z[0]]))
    fit = sb.fit(twins.panel(), sb.Model("linear", twins.names))
    expected = oracles.regression(
        data, lambda x, z, t: (1 + t[0] * z[0]) * (t[1] + t[2] * x), [0, 1, -1]
    )
    assert np.isnan([fit.errors["xi:z0"], fit.errors["xi:z1"]]).all()
    assert fit.xi["z0"] + 2 * fit.xi["z1"] == pytest.approx(expected[0][0], rel=1e-5)
    assert fit.errors["b1"] == pytest.approx(expected[1][2], rel=1e-3)
    assert {"not_identified", "collinear"} <= codes(fit)


def test_a_non_linear_drift_far_from_zero_keeps_its_own_coefficients():
    data = oracles.paths(1, 300, [3.0, 0.8], lambda x: np.tanh(0.5 - x))
    values, errors, height = oracles.regression(
        data, lambda x, z, t: (t[0] + t[1] * z[0]) * np.tanh(t[2] + t[3] * x), [3, 1, 0.5, -1]
    )
    model = sb.Model("tanh(b0 + b1*x)", "z0")
    fit = sb.fit(data.panel(), model)
    assert_matches(fit, (values, errors, height), ["xi:intercept", "xi:z0", "b0", "b1"])
    assert "cannot be set to 1" in fit.normalisation
    far = sb.fit(data._replace(x=100 * data.x + 1e7).panel(100.0), model)
    assert far.converged and far.log_likelihood == pytest.approx(height, abs=1e-5)
    assert far.beta[0] + 1e7 * far.beta[1] == pytest.approx(values[2], abs=1e-4)
    assert far.errors["b1"] == pytest.approx(errors[3] / 100, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "b", "beta", "offset"),
    [
        ("b0*sin(b1*x)", lambda x, t: t[0] * np.sin(t[1] * x), [2.0, 3.0], 0),
        ("michaelis-menten", lambda x, t: t[0] * x / (t[1] + x), [9.0, 12.0], 12),
        ("exp(b0 + b1*x)", lambda x, t: np.exp(t[0] + t[1] * x), [0.3, -0.4], 0),
    ],
)
def test_a_drift_that_can_take_its_own_size_has_the_intercept_one(name, b, beta, offset):
    data = oracles.paths(2, 1000, [1.0, 0.4], lambda x: b(x + offset, beta))
    data = data._replace(x=data.x + offset)
    values, errors, height = oracles.regression(
        data, lambda x, z, t: (1 + t[0] * z[0]) * b(x, t[1:]), [0.4, *beta]
    )
    fit = sb.fit(data.panel(), sb.Model(name, "z0"))
    assert fit.converged and fit.xi["intercept"] == 1
    assert fit.log_likelihood == pytest.approx(height, abs=1e-3)
    np.testing.assert_allclose(np.abs(fit.beta), np.abs(values[1:]), rtol=1e-3)
    np.testing.assert_allclose([fit.errors["b0"], fit.errors["b1"]], errors[1:], rtol=1e-2)


@pytest.mark.slow
def test_a_free_knot_reaches_the_top_of_its_profile():
    data = oracles.paths(3, 200, [1.0], lambda x: -0.3 * x - 2 * np.maximum(x - 0.4, 0))
    x, dx, dt, _ = data.flat()

    def height(knot):
        f = np.stack([np.ones_like(x), x, np.maximum(x - knot, 0)])
        return f @ dx @ np.linalg.solve(f * dt @ f.T, f @ dx) / 2

    fit = sb.fit(data.panel(), sb.Model("piecewise:2:free"))
    assert fit.converged
    assert height(fit.beta[3]) > max(map(height, np.linspace(-1, 2, 1001))) - 0.02


def test_collinear_terms_are_refused(data):
    with pytest.raises(ValueError, match="collinear"):
        sb.fit(data.panel(), sb.Model("b0*x + b1*2*x"))


def test_the_kernel_finds_the_highest_peak_under_vmap_at_any_n():
    rng, angle = np.random.default_rng(0), np.linspace(0, np.pi, 20001)
    problems = [oracles.random_statistics(rng, 3, 2, n) for n in np.geomspace(1, 1e8, 40)]
    with jax.enable_x64(True):
        stats = sb.kernels.Statistics(*map(jnp.array, zip(*problems, strict=True)))
        found = jax.device_get(jax.vmap(sb.kernels.maximum_likelihood)(stats))
    beta = np.column_stack([np.cos(angle), np.sin(angle)])
    assert found.converged.all()
    for (u, V), xi, b, value, _ in zip(problems, *found, strict=True):
        a, A = beta @ u.T, np.einsum("nk,lkmj,nj->nlm", beta, V, beta, optimize=True)
        scan = np.sum(np.linalg.solve(A, a[..., None])[..., 0] * a, axis=1).max() / 2
        w = np.outer(xi, b).ravel()
        assert value == pytest.approx(w @ u.ravel() - w @ V.reshape(6, 6) @ w / 2)
        assert value >= scan * (1 - 1e-12) and xi @ xi == pytest.approx(b @ b)


def test_the_kernel_does_not_call_nan_converged():
    stats = sb.kernels.Statistics(jnp.full((2, 1), jnp.nan), jnp.eye(2).reshape(2, 1, 2, 1))
    assert not sb.kernels.maximum_likelihood(stats).converged


def test_the_command_prints_the_fit_as_json(data, tmp_path):
    data.panel(None).to_frame().to_csv(tmp_path / "panel.csv", index=False)
    arguments = ["fit", str(tmp_path / "panel.csv"), "--covariates", "z0,z1", "--plain", "--json"]
    printed = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    values = oracles.regression(
        data, lambda x, z, t: (1 + t[:2] @ z) * (t[2] + t[3] * x), [0, 0, 1, -1]
    )[0]
    assert [*printed["xi"].values(), *printed["beta"]] == pytest.approx([1, *values], rel=1e-5)
    assert printed["converged"] and printed["data"]["increments"] == 8000
    assert printed["diffusion"]["scale"] == pytest.approx(1, abs=0.03)
