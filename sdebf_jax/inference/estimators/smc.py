"""BlackJAX's adaptive tempered SMC, run several times so that its error is measured."""

import functools
import math
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import random_walk
from blackjax.smc import resampling
from jax import lax

from sdebf_jax.inference.estimators.about_modes import params_at
from sdebf_jax.inference.estimators.importance import standard_error
from sdebf_jax.inference.estimators.results import Sample, estimate, failed
from sdebf_jax.kernels.integrand import Integrand
from sdebf_jax.kernels.interfaces import Estimator, Status
from sdebf_jax.runtime import concurrently

RUNS = 16
MAX_TEMPERATURES = 300
MAX_SCATTER = 0.5  # between runs; beyond it their mean is biased low by more than its error
FEWEST_PARTICLES = 100
TARGET_ESS = 0.7


class _Run(NamedTuple):
    log_evidence: Any
    finished: Any  # whether the temperature reached 1
    z: Any  # (particles, d), equally weighted


def sample(integrand: Integrand, key: jax.Array, particles: int) -> Sample:
    """Estimate the evidence from `RUNS` runs of so many particles."""
    moves = 10 + 5 * int(integrand.sampled.sum())

    def run(number: int) -> _Run:
        with jax.numpy_rank_promotion("allow"):
            return _run(integrand, jax.random.fold_in(key, number), particles, moves)

    logs, finished, z = map(np.array, zip(*concurrently(run, range(RUNS)), strict=True))
    points = z.reshape(RUNS * particles, -1)[:, integrand.sampled]
    if not np.isfinite(logs).all():
        status = Status.UNDEFINED_DRIFT if np.isneginf(logs).all() else Status.NOT_FINITE
        return Sample(points, np.full(len(points), 1 / len(points)), failed(status))
    values, status = np.exp(logs - logs.max()), Status.OK
    if particles < FEWEST_PARTICLES:
        status = Status.FEW_DRAWS
    elif not (finished.all() and logs.std(ddof=1) < MAX_SCATTER):
        status = Status.RUNS_DISAGREE
    error = max(standard_error(logs), standard_error(values / values.mean()))
    found = estimate(logs.max() + math.log(values.mean()), error, math.nan, status, Estimator.SMC)
    weights = np.repeat(values / values.sum() / particles, particles)
    return Sample(points, weights, found, functools.partial(params_at, integrand))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(integrand: Integrand, key: jax.Array, particles: int, moves: int) -> _Run:
    """BlackJAX cannot leave temperature 0 while many particles have no likelihood.

    So the prior is cut to where the drift is defined, and the mass of that part is a factor.
    """
    prior_key, start_key, loop_key, end_key = jax.random.split(key, 4)

    def log_prior(z: jax.Array) -> jax.Array:
        return jnp.where(integrand.log_likelihood(z) > -jnp.inf, integrand.log_prior(z), -jnp.inf)

    def log_likelihood(z: jax.Array) -> jax.Array:
        return jnp.maximum(integrand.log_likelihood(z), -1e100)  # it is multiplied by zero

    def warming(carry: tuple) -> jax.Array:
        count, state, log_evidence = carry
        return (count < MAX_TEMPERATURES) & (state.tempering_param < 1) & (log_evidence > -jnp.inf)

    def step(carry: tuple) -> tuple:
        count, state, log_evidence = carry
        offsets = jnp.where(integrand.sampled, state.particles - state.particles.mean(axis=0), 0)
        root = jnp.linalg.qr(offsets / math.sqrt(particles), mode="r")

        def jump(key: jax.Array, _: jax.Array) -> jax.Array:
            # Steps of many lengths serve separated modes and thin ridges alike.
            length, heading = jax.random.split(key)
            normal = jax.random.normal(heading, root.shape[:1])
            return normal @ root * 10 ** (0.2 - 2.7 * jax.random.uniform(length) ** 2)

        smc = blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            functools.partial(random_walk.build_additive_step(), random_step=jump),
            random_walk.init,
            {},
            resampling.systematic,
            target_ess=TARGET_ESS,
            num_mcmc_steps=moves,
        )
        state, info = smc.step(jax.random.fold_in(loop_key, count), state)
        return count + 1, state, log_evidence + info.log_likelihood_increment

    z = integrand.prior.draw(prior_key, particles).T
    defined = (jax.vmap(integrand.log_likelihood)(z) > -jnp.inf).astype(z.dtype)
    z = z[resampling.systematic(start_key, defined / defined.sum(), particles)]
    start = (0, blackjax.smc.tempered.init(z), jnp.log(defined.mean()))
    _, state, log_evidence = lax.while_loop(warming, step, start)
    z = state.particles[resampling.systematic(end_key, state.weights, particles)]
    return _Run(log_evidence, state.tempering_param >= 1, z)
