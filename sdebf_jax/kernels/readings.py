"""Simulate imperfect data and reduce them in one step, keeping only the latest reading.

The reducers see what an analyst would: the increments between readings, with the covariates and
the design's sigma at their left ends. Likelihoods are ratios to that of zero drift, under which an
increment is N(0, sigma^2 dt).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sdebf_jax.kernels import effects, true_density
from sdebf_jax.kernels.reducers import Increment, Running
from sdebf_jax.kernels.true_density import SigmaRule, TrueBelief
from sdebf_jax.kernels.walk import State, Step, Walk, rows

Add = Callable[[list[Running], Increment], list[Running]]


class _Carry(NamedTuple):
    since: Increment  # from the latest reading x, with the time dt since then
    beliefs: TrueBelief  # (nodes, ...)
    log_ratios: jax.Array  # (nodes, ...) the truth's log likelihood at each node
    sums: list[Running]


def sum_readings(
    walk: Walk, rule: SigmaRule, expected: Any, add: Add, sums: Sequence[Running]
) -> tuple[State, list[Running], jax.Array]:
    """Walk some individuals to their end.

    Args:
        walk: The individuals.
        rule: For the truth's density.
        expected: Replace each increment and its log likelihood by their expectations given the
            earlier readings, if the rule knows them.
        add: Adds increments to sums. It is to set their owner and to scale their covariates.
        sums: Those to start from.

    Returns:
        The last state, the sums, and each individual's log likelihood at the truth.
    """
    readings, nodes, zero = walk.system.readings, jnp.asarray(rule.nodes), 0 * walk.start.x
    every, error = (1, 0.0) if readings is None else (readings.every, readings.error)
    expected = jnp.logical_and(expected, rule.normal)
    given = jax.vmap(true_density.given, (0, None, None))

    def reading(x: jax.Array, point: Any) -> jax.Array:
        if readings is None:
            return x
        return x + effects.reading_error(readings, walk.replicate, walk.individual, point // every)

    def read(carry: _Carry, step: Step, point: jax.Array) -> _Carry:
        """Close the increment that ends with this step."""
        since, beliefs, log_ratios, sums = carry
        y, real = reading(step.x_next, point), jnp.broadcast_to(step.dt > 0, zero.shape)
        mean, variance = beliefs.mean[:, 0], beliefs.covariance[:, 0, 0] + error**2
        dx = jnp.where(expected, mean[0], y) - since.x
        precision = since.weight / since.dt  # of an increment under zero drift
        excess = variance * precision[None] - 1
        surprise = jnp.where(expected, -excess, (y[None] - mean) ** 2 / variance)
        log_ratio = ((dx**2 * precision)[None] - surprise - jnp.log1p(excess)) / 2
        return _Carry(
            since._replace(x=y, dt=zero),
            given(beliefs, y, error),
            log_ratios + jnp.where(real[None], log_ratio, 0),
            add(sums, since._replace(dx=dx, weight=jnp.where(real, since.weight, 0))),
        )

    def one_step(carry: _Carry, step: Step, point: jax.Array) -> _Carry:
        since, opens = carry.since, point % every == 0
        since = since._replace(
            dt=since.dt + step.dt,
            g=jnp.where(opens, step.g, since.g),
            weight=jnp.where(opens, 1 / step.sigma**2, since.weight),
        )
        beliefs = jax.vmap(
            lambda belief, node: true_density.predicted(belief, node, walk, step, walk.time(point))
        )(carry.beliefs, nodes)
        carry, end = carry._replace(since=since, beliefs=beliefs), point + 1
        return lax.cond(end % every == 0, lambda c: read(c, step, end), lambda c: c, carry)

    def two_steps(pair: jax.Array, both: tuple[State, _Carry]) -> tuple[State, _Carry]:
        state, steps = walk.advance(both[0], pair)
        carry = both[1]
        for half, step in enumerate(steps):
            carry = one_step(carry, step, 2 * pair + half)
        return state, carry

    y, p = reading(walk.start.x, 0), len(walk.system.covariates)
    g = jnp.zeros(p if walk.system.shares_covariates else (p, *y.shape), y.dtype)
    first = true_density.given(true_density.first_belief(walk), y, error)
    beliefs, log_ratios = jax.vmap(lambda _: (first, zero))(nodes)
    start = walk.start, _Carry(Increment(y, zero, zero, g, zero), beliefs, log_ratios, list(sums))
    state, end = lax.fori_loop(jnp.uint32(0), jnp.uint32((walk.steps + 1) // 2), two_steps, start)
    weighted = end.log_ratios + rows(rule.log_weights, end.log_ratios)
    return state, end.sums, jax.nn.logsumexp(weighted, axis=0)
