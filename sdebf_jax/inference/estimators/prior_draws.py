"""The evidence as the mean likelihood of prior draws, in memory that follows the batch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.inference.estimators.general import interpolation_error
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import Target, target
from sdebf_jax.inference.summary import Scores
from sdebf_jax.kernels import noise
from sdebf_jax.kernels.staging import batch_jit, stage
from sdebf_jax.runtime import concurrently, on_cpu

MIN_ESS = 200


def prior_draws(problem: Problems, draws: int, seed: int) -> Scores:
    """Average the likelihood of the only problem over `draws` draws from its prior."""
    density, key = target(problem, collapse=False), noise.stream_key(seed, "prior")
    batch, batches = (2**10, 2**7) if on_cpu() else (2**18, 2**4)
    density = jax.device_put(density)

    def part(start: int) -> tuple[jax.Array, ...]:
        return _sums(density, key, start, min(start + batch * batches, draws), batch)

    top, first, second, best = zip(
        *concurrently(part, range(0, draws, batch * batches)), strict=True
    )
    highest = np.max(top)
    if not np.isfinite(highest):
        return Scores.of(highest, math.inf, False, "prior", 0)
    scale = np.exp(np.array(top) - highest)
    total = scale @ np.array(first)
    ess = total**2 / (scale**2 @ np.array(second))
    error = math.sqrt(max(1 / ess - 1 / draws, 0))  # rounding can dip below 0
    likeliest = np.asarray(best[int(np.argmax(top))])[np.asarray(density.free)]
    error = math.hypot(error, interpolation_error(problem, likeliest[None], collapse=False))
    # The largest weight is 1. If it carries much of the sum, larger ones are likely to be missing.
    ok = ess >= MIN_ESS and total >= MIN_ESS / 4 and error < 0.1
    return Scores.of(highest + math.log(total / draws), error, ok, "prior", ess)


@batch_jit(4)
def _sums(
    density: Target, key: jax.Array, start: jax.Array, stop: jax.Array, batch: int
) -> tuple[jax.Array, ...]:
    """The top log likelihood, the sums of weights and of their squares below it, and its draw."""

    def add(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, first, second, best = state
        begin = start + index * batch
        z = density.coordinates.draw(key, begin, batch)
        wanted = jnp.arange(batch, dtype=jnp.int32) < jnp.int32(stop - begin)
        values = stage(index, lambda: jnp.where(wanted, density.log_likelihood(z), -jnp.inf))
        highest = jnp.maximum(top, jnp.max(values))
        weights, fade = jnp.exp(values - highest), jnp.exp(top - highest)
        best = jnp.where(highest > top, begin, best)
        return highest, first * fade + weights, second * fade**2 + weights**2, best

    zeros = jnp.zeros(batch)
    state = (jnp.finfo(zeros.dtype).min, zeros, zeros, start)
    top, first, second, best = lax.fori_loop(0, (stop - start + batch - 1) // batch, add, state)
    z = density.coordinates.draw(key, best, batch)
    top = jnp.where(jnp.sum(first) > 0, top, -jnp.inf)
    return top, jnp.sum(first), jnp.sum(second), z[:, jnp.argmax(density.log_likelihood(z))]
