"""Polynomials, and a logarithm that vectorises on a CPU, unlike XLA's own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SERIES = 2 / np.arange(1, 20, 2)  # log((1 + s) / (1 - s)) / s, in powers of s^2


def polynomial(coefficients: np.ndarray, x: jax.Array) -> jax.Array:
    """Horner's rule, in the dtype of x."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + x.dtype.type(coefficient)
    return value


def split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """e and f with x = 2^e (1 + f) and 1 + f within a factor sqrt(2) of 1, for a normal x > 0."""
    whole, digits = np.dtype(f"i{x.dtype.itemsize}").type, jnp.finfo(x.dtype).nmant
    lowest = np.array(math.sqrt(0.5), x.dtype).view(whole)
    bits = lax.bitcast_convert_type(x, whole) - lowest
    f = lax.bitcast_convert_type((bits & whole(2**digits - 1)) + lowest, x.dtype) - 1
    return jnp.int32(bits >> whole(digits)).astype(x.dtype), f


@jax.custom_jvp
@jax.jit
def log(x: jax.Array) -> jax.Array:
    """log x, to a few units in the last place."""
    e, f = split(x)
    s = f / (2 + f)
    value = e * math.log(2) + s * polynomial(_SERIES, s * s)
    return jnp.where(
        (x > 0) & (x < jnp.inf), value, jnp.where(x > 0, x, jnp.where(x == 0, -jnp.inf, jnp.nan))
    )


log.defjvps(lambda tangent, _, x: tangent / x)
