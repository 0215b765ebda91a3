"""The logarithm that vectorises on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.kernels import elementary
from sdebf_jax.runtime import float64


@float64()
def test_the_logarithm():
    x = np.append(np.geomspace(1e-300, 1e300, 5001), 1 + np.linspace(-0.4, 0.5, 1001))
    np.testing.assert_allclose(elementary.log(jnp.asarray(x)), np.log(x), rtol=1e-15)
    special = elementary.log(jnp.array([0, np.inf, np.nan, -1]))
    np.testing.assert_array_equal(special, [-np.inf, np.inf, np.nan, np.nan])
    assert jax.grad(elementary.log)(4.0) == 0.25
