"""Every public kernel is pure, follows its inputs' dtype, and composes with jit, vmap and grad.

Each case is a function of one positive number s, on which the kernel's inputs depend.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from sdebf_jax import kernels


def increments(s):
    x, dx, dt = (
        jnp.array(row, s.dtype) for row in ([1, 2, -1, 0.5], [1, -1, 0.3, 0.2], [0.1, 0.9, 0.5, 1])
    )
    return s * x, dx, dt, s + dt


def statistics(s, k=2):
    x, dx, dt, sigma = increments(s)
    return kernels.sufficient_statistics(
        lambda x: jnp.stack([x, x**0][:k]), x, dx, dt, jnp.cos(dt)[None] * dx[None], sigma
    )


def pair(s):
    return jnp.stack([s, 1 - s])


def paths(s):
    time = jnp.linspace(0, 1, 4, dtype=s.dtype)
    return kernels.euler_paths(jax.random.key(0), lambda x, b: -b * x, s, pair(s), time, s)


def prior_draws(s):
    def prior(key):
        return s * jax.random.normal(key, dtype=jnp.float32)

    found = kernels.prior_draw_evidence(jax.random.key(0), lambda b: b - b**2 / 2, prior, 300, 128)
    return found.value, found.error


def normals(s):
    key = kernels.replicate_key(kernels.stream_key(1, "state"), jnp.uint32(s > 1))
    return s * kernels.normals(key, jnp.arange(3), jnp.uint32(s > 1))


CASES = {
    "bilinear_log_likelihood": lambda s: kernels.bilinear_log_likelihood(
        statistics(s), pair(s), pair(2 * s)
    ),
    "euler_paths": paths,
    "integrate_out": lambda s: kernels.integrate_out(
        *kernels.project(statistics(s), pair(s)), pair(s), 1
    ),
    "ito_sums": lambda s: kernels.ito_sums(*increments(s)),
    "log_evidence": lambda s: kernels.log_evidence(statistics(s, 1), sd=s).value,
    "log_likelihood": lambda s: kernels.log_likelihood(*increments(s)),
    "maximum_likelihood": lambda s: kernels.maximum_likelihood(statistics(s, 1))[:3],
    "normals": normals,
    "prior_draw_evidence": prior_draws,
    "project": lambda s: kernels.project(statistics(s), pair(s)),
    "sufficient_statistics": statistics,
}


def test_no_kernel_is_left_out():
    functions = {name for name in kernels.__all__ if not inspect.isclass(getattr(kernels, name))}
    assert functions == {*CASES, "stream_key", "replicate_key"}  # which "normals" covers


# These two are costly, and their own tests already take them through jit, vmap and grad.
COSTLY = ("log_evidence", "maximum_likelihood")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if name in COSTLY else name for name in CASES],
)
@jax.enable_x64(True)
def test_composes_with_jit_vmap_and_grad(name):
    traces = []

    def total(s):
        traces.append(s)
        values = ravel_pytree(CASES[name](s))[0]
        return values @ jnp.cos(jnp.arange(len(values)))

    compiled, step, at = jax.jit(total), 1e-3, np.array([0.7, 1.3])
    below, values, above = np.vectorize(lambda s: compiled(np.float64(s)))(
        at + np.array([[-step], [0], [step]])
    )
    assert len(traces) == 1
    together, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(at)
    np.testing.assert_allclose(together, values, rtol=1e-7)
    np.testing.assert_allclose(slopes, (above - below) / (2 * step), rtol=1e-3, atol=1e-4)
    assert np.all(slopes != 0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("x64", "dtype"), [(False, "float32"), (True, "float32"), (True, "float64")]
)
def test_follows_the_dtype_of_its_inputs(name, x64, dtype):
    with jax.enable_x64(x64):
        shapes = jax.eval_shape(CASES[name], jax.ShapeDtypeStruct((), dtype))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {dtype}
