"""Loops that a CPU runs as one native function, and the pieces that are written for them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sdebf_jax as sb
from sdebf_jax.kernels import elementary, table
from sdebf_jax.kernels.paths import sample_paths
from sdebf_jax.kernels.staging import compiler_options, one_function
from sdebf_jax.model import bases
from sdebf_jax.runtime import float64
from sdebf_jax.studies import recording
from sdebf_jax.studies.system import build_system


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has such functions")
def test_a_plain_loop_is_one_function_even_with_an_idle_argument():
    def kernel(x, idle, turns):
        def loop():
            return lax.fori_loop(0, turns, lambda _, s: (2 * s[0], s[1] + idle), (x, x))[0]

        return one_function(loop)

    x = np.ones(4096, np.float32)
    compiled = jax.jit(kernel, compiler_options=compiler_options()).lower(x, x, 3).compile()
    assert "xla_cpu_small_call" in compiled.as_text()
    assert (compiled(x, x, 3) == 8).all()


def test_short_paths_are_not_judged_by_what_a_longer_one_left_behind():
    times = [np.linspace(0, 1, 4)] * 200 + [np.linspace(0, 1, 9)]
    design = sb.Design(times=times, x0=5, sigma=0.1, diffusion="sqrt")
    panel = sb.simulate(design, sb.Truth("zero"), 500, seed=0)
    np.testing.assert_allclose(panel.sigma, 0.1 * np.sqrt(panel.state))
    explosive = sb.Design(times=times, x0=[0.0] * 3 + [1e200] + [0.0] * 300)
    with pytest.raises(ValueError, match="Individual 3 exploded"):
        sb.simulate(explosive, sb.Truth("poly:2", [0, 0, 1]), 300, seed=0)


def test_cohorts_of_lengths_change_no_path(monkeypatch):
    times = [np.linspace(0, 1, points) for points in (2, 100, 3, 90)]
    study = sb.Design(times=times, covariates={"z": sb.CovariateSDE()}), sb.Truth("linear", [1, -1])
    together = sb.simulate(*study, 150, seed=0).to_frame()
    monkeypatch.setattr(recording, "_IDLE", 0)
    np.testing.assert_allclose(sb.simulate(*study, 150, seed=0).to_frame(), together, atol=1e-12)


@pytest.mark.parametrize(("steps", "shared"), [(4, True), (5, False)])
def test_the_composable_kernel_gives_the_simulated_paths(steps, shared):
    covariates = {"z": sb.CovariateSDE(shared=shared)}
    design = sb.Design(steps, x0=9, sigma=[0.1, 0.2], diffusion="sqrt", covariates=covariates)
    truth = sb.Truth("linear", [1, -1], {"z": 0.3})
    with float64():
        paths = jax.device_get(sample_paths(build_system(design, truth, 4), 0, np.arange(3)))
    panel = sb.simulate(design, truth, 3, seed=4)
    columns = [panel.state, panel.covariates["z"], panel.sigma]
    for ours, column in zip([paths.state, paths.g[:, 0], paths.sigma], columns, strict=True):
        np.testing.assert_allclose(ours - column.reshape(3, -1).T, 0, atol=1e-6)


def test_a_simulated_panel_can_go_to_another_process_before_its_times_are_read():
    panel = sb.simulate(sb.Design(2, horizon=[1, 4]), sb.Truth("zero"), 3, seed=0)
    assert pickle.loads(pickle.dumps(panel)).time.tolist() == [0, 0.5, 1, 0, 2, 4, 0, 0.5, 1]


@float64()
def test_the_logarithm():
    x = np.append(np.geomspace(1e-300, 1e300, 5001), 1 + np.linspace(-0.4, 0.5, 1001))
    np.testing.assert_allclose(elementary.log(jnp.asarray(x)), np.log(x), rtol=1e-15)
    special = elementary.log(jnp.array([0, np.inf, np.nan, -1]))
    np.testing.assert_array_equal(special, [-np.inf, np.inf, np.nan, np.nan])
    assert jax.grad(elementary.log)(4.0) == 0.25


@float64()
@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_table_holds_the_chebyshev_moments_of_each_cell(offset):
    rng = np.random.default_rng(0)
    x, dx, g = offset + rng.standard_t(3, 600), rng.normal(size=600), rng.normal(size=(2, 600))
    dt, sigma = rng.uniform(0.5, 2, (2, 600))
    grid = bases.grid(x[:50], 16, 0.0)
    x[:15] = grid.edges[1:-1]
    found = jax.jit(table.tabulate)(grid, x, dx, dt, g, sigma)

    cell = np.clip(np.searchsorted(grid.edges, x, "right") - 1, 0, 15)
    left, right = grid.edges[cell], grid.edges[cell + 1]
    T = np.polynomial.chebyshev.chebvander((2 * x - left - right) / (right - left), 7)
    f, inside = np.vstack([np.ones(600), g]) / sigma, cell == np.arange(16)[:, None]
    u = np.einsum("cm,mj,am->cja", inside, T, f * dx / sigma)
    V = np.einsum("cm,mj,am,bm->cjab", inside, T, f * dt, f)
    np.testing.assert_allclose(found.u, u, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(found.V, V, rtol=1e-7, atol=1e-7)
    assert found.outside == np.sum((x < grid.edges[0]) | (x > grid.edges[-1])) > 0
