"""General samplers as peers: each estimates a log evidence under N(0, I) priors.

Running them to an error of 0.01 would take hours, so each reports the time and the measured error
of one run on every core. Both fall as the square root of the effort, which scales them.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.runtime import float64
from sdebf_jax.threads import cores, in_threads

MOVES = {"random walk": (10, 30), "Hamiltonian": (2, 6)}  # settings to try, for each temperature


class Run(NamedTuple):
    """One run's cost and accuracy, with the work shared among the cores."""

    value: float
    error: float  # root mean square
    seconds: float


def tempered(
    particles: int, log_likelihood: Callable, size: int, truth: float, quick: bool
) -> Callable[[], Run]:
    """BlackJAX's adaptive tempered SMC, at the most efficient of several settings."""
    import blackjax

    def measured(setting: tuple[str, int], first: int, runs: int) -> Run:
        run = float64()(
            functools.partial(_smc, blackjax, log_likelihood, size, particles, *setting)
        )
        run(0)
        start = time.perf_counter()
        values = np.array(list(in_threads(lambda j: float(run(j)), range(first, first + runs))))
        error = math.sqrt(np.mean((values - truth) ** 2)) if not quick else values.std() + 0.05
        return Run(values.mean(), error, (time.perf_counter() - start) / runs)

    settings = [(kind, moves) for kind, counts in MOVES.items() for moves in counts]
    best = settings[1]
    if not quick:
        trials = {setting: measured(setting, 0, 8) for setting in settings}
        best = min(
            trials,
            key=lambda s: np.nan_to_num(trials[s].seconds * trials[s].error ** 2, nan=np.inf),
        )
    return lambda: measured(best, 100, 2 if quick else 32)


@functools.partial(jax.jit, static_argnums=range(6))
def _smc(
    blackjax: Any,
    log_likelihood: Callable,
    size: int,
    particles: int,
    kind: str,
    moves: int,
    seed: int,
) -> jax.Array:
    def step(carry: tuple) -> tuple:
        count, state, total = carry
        # Proposals follow the particles, folded onto one sign so that two modes do not widen them.
        points = state.particles
        axis = jnp.linalg.eigh(points.T @ points)[1][:, -1]
        covariance = jnp.cov((points * jnp.sign(points @ axis)[:, None]).T)
        root = jnp.linalg.cholesky(covariance)

        def move(key: jax.Array, state: Any, density: Callable) -> Any:
            length, key = jax.random.split(key)
            length = 10 ** jax.random.uniform(length, minval=-1.0, maxval=0.0)
            if kind == "Hamiltonian":
                return blackjax.hmc.build_kernel()(key, state, density, length, covariance, 8)
            jump = blackjax.mcmc.random_walk.normal(2 * length * root)
            return blackjax.mcmc.random_walk.build_additive_step()(key, state, density, jump)

        smc = blackjax.adaptive_tempered_smc(
            lambda theta: -theta @ theta / 2,
            log_likelihood,
            move,
            blackjax.hmc.init if kind == "Hamiltonian" else blackjax.mcmc.random_walk.init,
            {},
            blackjax.smc.resampling.systematic,
            target_ess=0.7,
            num_mcmc_steps=moves,
        )
        state, info = smc.step(jax.random.fold_in(key, count), state)
        return count + 1, state, total + info.log_likelihood_increment

    first, key = jax.random.split(jax.random.key(seed))
    start = blackjax.smc.tempered.init(jax.random.normal(first, (particles, size)))
    going = lambda carry: (carry[1].tempering_param < 1) & (carry[0] < 500)  # noqa: E731
    return jax.lax.while_loop(going, step, (0, start, 0.0))[2]


def nested(log_likelihood: Callable, size: int, truth: float, quick: bool) -> Callable[[], Run]:
    """dynesty's static sampler, with random walks: uniform proposals stall on the ridge.

    One run is timed and its time divided by the cores, since independent runs would fill them.
    Its error is the one that it states, which flatters it.
    """
    import dynesty
    from scipy.special import ndtri

    def run() -> Run:
        start = time.perf_counter()
        sampler = dynesty.NestedSampler(
            log_likelihood,
            ndtri,
            size,
            sample="rwalk",
            nlive=100 if quick else 500,
            rstate=np.random.default_rng(0),
        )
        sampler.run_nested(dlogz=0.1, print_progress=False)
        results = sampler.results
        return Run(results.logz[-1], results.logzerr[-1], (time.perf_counter() - start) / cores())

    return run
