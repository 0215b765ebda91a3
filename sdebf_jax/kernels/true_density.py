"""The truth's density of imperfect readings, by a Kalman filter along its own Euler steps.

The filter's state is v = (X, the individual's random effects in the drift). Over one step,

    X' = X + f(v) dt + sigma dW,    with f linearised about the mean of v.

That is exact if f is linear in whatever the readings leave unknown. Otherwise the product of the
filter's normal predictions is still a density, and approximates the truth's. A random sigma is
integrated out by running one filter at each node of a rule. Below, `...` is the shape of the
individuals, and d is one more than the number of effects.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sdebf_jax.kernels import effects
from sdebf_jax.kernels.walk import Step, Walk, rows, weighted_rows


class SigmaRule(NamedTuple):
    """How the truth's density is computed."""

    nodes: ArrayLike  # (nodes,) departures of log sigma_i
    log_weights: ArrayLike  # (nodes,)
    normal: ArrayLike  # whether the filter's prediction is the very law of the next reading


class TrueBelief(NamedTuple):
    """The normal law of v at one node, given the readings so far."""

    mean: jax.Array  # (d, ...)
    covariance: jax.Array  # (d, d, ...)


def first_belief(walk: Walk) -> TrueBelief:
    """Before any reading. A uniform start is given its mean and variance."""
    x, start = walk.start.x, walk.system.start
    variances = [0.0, *(effect.sd**2 for effect in walk.system.effects)]
    if start.width is not None:
        x, variances[0] = (
            jnp.full_like(x, (start.low + start.width / 2).mean()),
            start.width**2 / 12,
        )
    mean = jnp.zeros((len(variances), *x.shape), x.dtype).at[0].set(x)
    diagonal = jnp.diag(jnp.array(variances, x.dtype))
    return TrueBelief(mean, rows(diagonal, mean[None]) + jnp.zeros_like(mean)[None])


def predicted(belief: TrueBelief, node: jax.Array, walk: Walk, step: Step, time: Any) -> TrueBelief:
    """The belief after one step, of which only the length and the covariates are used."""
    system, (mean, covariance) = walk.system, belief
    f, pull = jax.vjp(lambda v: effects.own_drift(system, v[1:], v[0], step.true_g, time), mean)
    (gradient,) = pull(jnp.ones_like(f))
    # An error may put the mean where the path never goes, and f or sigma is undefined.
    f, gradient, sigma = (
        jnp.where(jnp.isfinite(a), a, 0) for a in (f, gradient, walk.sigma(mean[0]))
    )
    sigma = effects.own_sigma(system, node, jnp.where(sigma == 0, walk.scale, sigma), step.true_g)
    jacobian = (gradient * jnp.broadcast_to(step.dt, f.shape)[None]).at[0].add(1)  # of X' in v
    row = weighted_rows(jacobian[:, None], covariance)
    row = row.at[0].set(weighted_rows(jacobian, row) + sigma**2 * step.dt)  # Cov(X', v')
    return TrueBelief(mean.at[0].add(f * step.dt), covariance.at[0].set(row).at[:, 0].set(row))


def given(belief: TrueBelief, y: jax.Array, error: Any) -> TrueBelief:
    """The belief after the reading y, whose error has this standard deviation."""
    mean, covariance = belief
    variance = covariance[0, 0] + error**2
    gain = covariance[0] / jnp.where(variance > 0, variance, jnp.inf)[None]
    return TrueBelief(
        mean + gain * (y - mean[0])[None], covariance - gain[:, None] * covariance[:1]
    )
