"""What is asked of XLA's CPU back end is granted, and is not asked of an untried version."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sdebf_jax.kernels import _cpu

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is asked")
X = np.ones(4096, np.float32)


def doubling():
    """The compiled kernel X -> 2^turns X, with an argument that it does not need."""

    def kernel(x, idle, turns):
        def loop():
            return lax.fori_loop(0, turns, lambda _, s: (2 * s[0], s[1] + idle), (x, x))[0]

        return _cpu.one_function(loop)

    return jax.jit(kernel, compiler_options=_cpu.compiler_options()).lower(X, X, 3).compile()


@pytest.mark.skipif(not _cpu.compiler_options(), reason="this version of JAX has not been tried")
def test_a_plain_loop_is_one_function_even_with_an_idle_argument():
    compiled = doubling()
    assert "xla_cpu_small_call" in compiled.as_text()
    assert (compiled(X, X, 3) == 8).all()


@pytest.mark.parametrize("version", [(0, 10, 1), (0, 11, 3)])
def test_an_untried_version_takes_the_ordinary_route(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert _cpu.compiler_options() == {}
    compiled = doubling()
    assert "xla_cpu_small_call" not in compiled.as_text()
    assert (compiled(X, X, 3) == 8).all()


def test_the_compiler_keeps_the_branch_that_stores_a_result():
    compiled = jax.jit(lambda x: _cpu.stored(jnp.exp, x) + 1).lower(X).compile()
    assert "conditional(" in compiled.as_text()
    np.testing.assert_allclose(compiled(X), np.e + 1, rtol=1e-6)
