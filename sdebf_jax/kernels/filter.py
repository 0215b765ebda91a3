"""A Kalman filter on one individual's state X and own level m, one step at a time.

    dX = f(X, t) dt + c m dt + s(X) dW,        Y = X + tau e.

With f(x) = f + J (x - mean) over a step of length dt, the transition is normal:

    X' = mean + h (f + c m) + A (X - mean) + noise,    h = (exp(J dt) - 1) / J,    A = 1 + J h,

and the noise has variance s^2 h (1 + A) / 2. That is exact for an affine f and a constant s.
Otherwise X is taken to stay normal, and the error of the step is of second order in dt.
An Euler step has h = dt and variance s^2 dt.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.kernels._cpu import kept
from sdebf_jax.kernels.elementary import log, polynomial

_SMALL = 0.01  # |J dt| below which h comes from its series
_SERIES = 1 / np.cumprod(np.arange(1.0, 8.0))  # (exp(u) - 1) / u


class Belief(NamedTuple):
    """The joint normal law of (X, m), given the readings so far."""

    x: Any  # E X
    m: Any  # E m
    xx: Any  # Var X
    xm: Any  # Cov(X, m)
    mm: Any  # Var m


class Innovation(NamedTuple):
    """A reading less its prediction, which is N(0, variance) under the model."""

    value: Any
    variance: Any

    def log_density(self) -> jax.Array:
        """Without the constant -log(2 pi) / 2, which every model shares."""
        return -(log(self.variance) + self.value**2 / self.variance) / 2


def advance(
    belief: Belief,
    f: Callable[[jax.Array], jax.Array],
    c: jax.Array,
    variance: Callable[[jax.Array], jax.Array],
    dt: jax.Array,
    exact: bool = True,
    curved: bool = False,
) -> Belief:
    """The belief a time dt later.

    Args:
        belief: Now.
        f: The drift, as a function of the state.
        c: What multiplies the own level m in the drift.
        variance: s^2, as a function of the state.
        dt: The length of the step. Zero changes nothing.
        exact: Otherwise take an Euler step.
        curved: Allow for f'' and f''', which are zero for an affine drift.
    """
    x, m, xx, xm, mm = belief

    drift, J, *higher = derivatives(f, x, 3 if curved else 1)
    drift = drift + c * m
    if curved:  # f and J are averaged over the belief, as it will be in the middle of the step
        ahead = dt / 2 / (1 + jnp.abs(J) * dt) if exact else 0
        spread = xx + ahead * (2 * J * xx + variance(x))
        J += higher[0] * ahead * drift + higher[1] * spread / 2
        drift += higher[0] * spread / 2
    drift, J = kept((drift, J))
    h = kept(dt * _relative_growth(J * dt)) if exact else dt
    A, B = 1 + J * h, c * h
    noise = variance(x + h * drift / 2) * h * (1 + A) / 2 if exact else variance(x) * dt
    return Belief(
        x + h * drift, m, A * (A * xx + 2 * B * xm) + B * B * mm + noise, A * xm + B * mm, mm
    )


def observe(
    belief: Belief, y: jax.Array, error: jax.Array, seen: jax.Array
) -> tuple[Belief, Innovation]:
    """The belief given a reading y of error variance tau^2, and the reading's innovation.

    Where `seen` is false there is no reading, and the innovation has a log density of zero.
    """
    x, m, xx, xm, mm = belief
    v, S = jnp.where(seen, y - x, 0), jnp.where(seen, xx + error, 1)
    gain = jnp.where(seen, 1 / S, 0)
    left = jnp.where(seen, error * gain, 1)  # 1 - xx / S, without the cancellation
    after = Belief(x + xx * gain * v, m + xm * gain * v, xx * left, xm * left, mm - xm * xm * gain)
    return after, Innovation(v, S)


def restart(belief: Belief, y: jax.Array, error: jax.Array, where: jax.Array) -> Belief:
    """Condition on a reading without scoring it: X ~ N(y, tau^2), independent of m."""
    x, m, xx, xm, mm = belief
    x, xx, xm = jnp.where(where, y, x), jnp.where(where, error, xx), jnp.where(where, 0, xm)
    return Belief(x, m, xx, xm, mm)


def derivatives(
    f: Callable[[jax.Array], jax.Array], x: jax.Array, order: int
) -> tuple[jax.Array, ...]:
    """f(x), f'(x) and so on."""
    if not order:
        return (f(x),)
    lower, slopes = jax.jvp(lambda x: derivatives(f, x, order - 1), (x,), (jnp.ones_like(x),))
    return (*lower, slopes[-1])


def _relative_growth(u: jax.Array) -> jax.Array:
    """(exp(u) - 1) / u."""
    small = jnp.abs(u) < _SMALL
    return jnp.where(small, polynomial(_SERIES, u), (jnp.exp(u) - 1) / jnp.where(small, 1, u))
