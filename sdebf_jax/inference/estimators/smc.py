"""BlackJAX's adaptive tempered SMC, run several times so that its error is measured."""

import functools
import math

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import random_walk
from blackjax.smc import resampling
from jax import lax

from sdebf_jax.inference.estimators.coordinates import jax_key
from sdebf_jax.inference.estimators.general import interpolation_error
from sdebf_jax.inference.estimators.importance import STUDENT, Sample
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import Target, target
from sdebf_jax.runtime import concurrently

RUNS = 16
MAX_TEMPERATURES = 300
MAX_SCATTER = 0.5  # between runs; beyond it their mean is biased low by more than its error


def tempered(problem: Problems, rng: np.random.Generator, particles: int) -> Sample:
    """Estimate the evidence of the only problem, keeping draws of the free rows of z."""
    density = target(problem)
    moves = 10 + 5 * density.dimension

    def run(key: np.ndarray) -> tuple[jax.Array, ...]:
        with jax.numpy_rank_promotion("allow"):
            return _run(density, key, particles, moves)

    keys = rng.integers(2**32, size=(RUNS, 2), dtype=np.uint32)
    logs, finished, z = (np.array(field) for field in zip(*concurrently(run, keys), strict=True))
    points = z.reshape(RUNS * particles, -1)[:, density.free]
    if not np.isfinite(logs).all():
        return Sample(points, np.full(len(points), 1 / len(points)), math.nan, math.inf, 0, False)
    values = np.exp(logs - logs.max())
    scatter = logs.std(ddof=1)
    error = STUDENT * max(scatter, values.std(ddof=1) / values.mean()) / math.sqrt(RUNS)
    error = math.hypot(error, interpolation_error(problem, points[:: max(len(points) // 256, 1)]))
    weights = np.repeat(values / values.sum() / particles, particles)
    sound = bool(finished.all() and scatter < MAX_SCATTER and particles >= 100)
    return Sample(points, weights, logs.max() + math.log(values.mean()), error, math.nan, sound)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(density: Target, words: jax.Array, particles: int, moves: int) -> tuple:
    free = jnp.asarray(density.free)

    def step(carry: tuple) -> tuple:
        count, state, log_evidence = carry
        offsets = jnp.where(free, state.particles - state.particles.mean(axis=0), 0)
        root = jnp.linalg.qr(offsets / math.sqrt(particles), mode="r")

        def jump(key: jax.Array, _: jax.Array) -> jax.Array:
            # Steps of many lengths serve separated modes and thin ridges alike.
            length, heading = jax.random.split(key)
            normal = jax.random.normal(heading, root.shape[:1])
            return normal @ root * 10 ** (0.2 - 2.7 * jax.random.uniform(length) ** 2)

        smc = blackjax.adaptive_tempered_smc(
            lambda z: density.coordinates.log_prior(z[:, None], free)[0],
            # BlackJAX multiplies this by a temperature of zero.
            lambda z: jnp.maximum(density.log_likelihood(z[:, None])[0], -1e100),
            functools.partial(random_walk.build_additive_step(), random_step=jump),
            random_walk.init,
            {},
            resampling.systematic,
            target_ess=0.7,
            num_mcmc_steps=moves,
        )
        state, info = smc.step(jax.random.fold_in(key, count), state)
        return count + 1, state, log_evidence + info.log_likelihood_increment

    key = jax_key(~words)
    start = blackjax.smc.tempered.init(density.coordinates.draw(words, jnp.uint32(0), particles).T)
    _, state, log_evidence = lax.while_loop(
        lambda carry: (carry[0] < MAX_TEMPERATURES) & (carry[1].tempering_param < 1),
        step,
        (0, start, 0.0),
    )
    z = state.particles[
        resampling.systematic(jax.random.fold_in(key, MAX_TEMPERATURES), state.weights, particles)
    ]
    return log_evidence, state.tempering_param >= 1, z
