"""Evidence and prior draws, beside general samplers that are given the same statistics."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import sdebf_jax as sb
from benchmarks import samplers
from benchmarks.harness import Contest, Peer, Scale, job
from sdebf_jax.kernels import Statistics, log_evidence
from sdebf_jax.runtime import concurrently, float64, for_threads, on_cpu
from sdebf_jax.studies.stream import segments, total
from sdebf_jax.threads import cores, in_threads

NAMES = ["z1", "z2", "z3"]
# The paper's Section 7.
WALK = sb.CovariateSDE(drift=(0.0, 0.0), sigma=1.0, z0=0.0, shared=True, standardise=True)
DESIGN = sb.Design(steps=499, sigma=list(range(10, 85, 5)), covariates=dict.fromkeys(NAMES, WALK))
TRUTH = sb.Truth("linear", [0.6, 1.3], {"intercept": 0.9, "z1": -0.8, "z2": -0.5, "z3": -1.1})


def columns(panel: sb.Panel, names: list[str]) -> tuple[np.ndarray, ...]:
    """x, dx / sigma^2, dt / sigma^2 and (1, z) for every increment."""
    increments = panel.increments(names)
    x, dx, dt, g, sigma, _ = increments.sample(increments.count)
    return x, dx / sigma**2, dt / sigma**2, np.vstack([np.ones(len(x)), g])


def power_statistics(panel: sb.Panel, size: int) -> Statistics:
    x, dx, dt, g = columns(panel, NAMES)
    f = (g[:, None] * x ** np.arange(size)[:, None]).reshape(-1, len(x))
    return Statistics((f @ dx).reshape(4, size), ((f * dt) @ f.T).reshape(4, size, 4, size))


def bilinear(stats: Statistics) -> Callable[[Any], Any]:
    """The log likelihood of (xi, beta), for NumPy, Numba and JAX alike."""
    u, V = stats.u.ravel(), stats.V.reshape(stats.u.size, -1)

    def log_likelihood(theta: Any) -> Any:
        w = (theta[:4].reshape(4, 1) * theta[4:].reshape(1, -1)).ravel()
        return w @ (u - V @ w / 2)

    return log_likelihood


def sampler_peers(
    log_likelihood: Callable[[Any], Any],
    size: int,
    ours: Callable[[], Any],
    error: float,
    target: float,
    scale: Scale,
    particles: int = 2000,
    count: int = 1,
) -> dict[str, Peer]:
    """Both samplers, with N(0, 1) priors. Their times are scaled to the same error.

    With a `count` of evidences, they compute the first, and their times are multiplied.
    """
    peers, smc = {}, functools.partial(samplers.tempered, particles)

    def first(found: Any) -> float:
        return float(found if count == 1 else found[0])

    for label, build in [("BlackJAX SMC", smc), ("dynesty", samplers.nested)]:
        peers[f"{label}, error {error}"] = Peer(
            lambda build=build: build(log_likelihood, size, first(ours()), scale.quick),
            agree=lambda mine, theirs: abs(first(mine) - theirs.value) < 5 * theirs.error,
            target=target,
            repeats=0,
            seconds=lambda theirs: count * theirs.seconds * (theirs.error / error) ** 2,
        )
    return peers


@job("evidence")
def evidences(scale: Scale) -> Contest:
    count, n = cores() * scale(1000 // cores(), quick=2), 2 if scale.quick else 1000
    with float64():
        basis = sb.drifts.linear().place(np.array([-1.0, 1.0]))  # (1, x)
        (stats,) = total(DESIGN, TRUTH, [basis], segments(range(count), [n]), seed=0).statistics
    kernel = jax.jit(jax.vmap(log_evidence))

    @for_threads
    def part(rows: np.ndarray) -> np.ndarray:
        found = jax.device_get(kernel(Statistics(stats.u[rows], stats.V[rows])))
        return np.where(found.reliable, found.value, np.nan)

    def ours() -> np.ndarray:
        parts = np.split(np.arange(count), cores() if on_cpu() else 1)
        return np.concatenate(list(in_threads(part, parts)))

    first = bilinear(Statistics(stats.u[0], stats.V[0]))
    peers = sampler_peers(first, 6, ours, 0.05, 5000, scale, count=count)
    description = f"{count:,} evidences of the paper's model from (u, V), n = {n:,}"
    return Contest(description, ours, peers, work=count, unit="evidences")


def own_panel(n: int, truth: sb.Truth) -> sb.Panel:
    walk = sb.CovariateSDE(drift=(0.0, -1.0), sigma=1.0, z0=0.0, shared=False)
    design = sb.Design(steps=100, x0=sb.Uniform(-2, 2), covariates=dict.fromkeys(NAMES, walk))
    return sb.simulate(design, truth, n, seed=0)


@job("evidence-cubic")
def cubic(scale: Scale) -> Contest:
    n = scale(1000, quick=5)
    panel = own_panel(n, sb.Truth("poly:3", [0.2, 1, 0, -1], {"z1": 0.3, "z2": -0.2}))
    stats, model = power_statistics(panel, 4), sb.Model("poly:3", NAMES, prior="normal:0,1")
    ours = functools.partial(sb.evidence, stats, model)
    peers = sampler_peers(bilinear(stats), 8, ours, 0.01, 10, scale)
    return Contest(f"a cubic drift with 3 covariates from (u, V), n = {n:,}", ours, peers)


@job("evidence-nonlinear")
def nonlinear(scale: Scale) -> Contest:
    n = scale(10, quick=2)
    panel = own_panel(n, sb.Truth("tanh(b0 + b1*x)", [0.5, -1.5], {"intercept": 2, "z1": 1}))
    x, dx, dt, g = columns(panel, NAMES)

    def log_likelihood(theta: Any) -> Any:
        tanh = np.tanh if isinstance(theta, np.ndarray) else jnp.tanh
        drift = theta[:4] @ g * tanh(theta[4] + theta[5] * x)
        return drift @ (dx - drift * dt / 2)

    ours = functools.partial(
        sb.evidence, panel, sb.Model("tanh(b0 + b1*x)", NAMES, prior="normal:0,1")
    )
    peers = sampler_peers(log_likelihood, 6, ours, 0.01, 10, scale, particles=300)
    return Contest(f"tanh(b0 + b1 x) with 3 covariates from {len(x):,} increments", ours, peers)


@job("prior-draws")
def prior_draws(scale: Scale) -> Contest:
    panel, draws = (
        sb.simulate(DESIGN, TRUTH, 2 if scale.quick else 15, seed=0),
        scale(2**24, quick=2**17),
    )
    stats, model = power_statistics(panel, 2), sb.Model("linear", NAMES, prior="normal:0,1")
    few = max(draws // 64, 2**15)  # the raw paths' time is scaled up from these

    def estimate(logs: np.ndarray) -> tuple[float, float]:
        weights = special.softmax(logs)
        return special.logsumexp(logs) - math.log(len(logs)), math.sqrt(weights @ weights)

    def raw_paths() -> Callable[[], Any]:
        data = columns(panel, NAMES)

        @jax.jit
        def batch(number: int, x: Any, dx: Any, dt: Any, g: Any) -> jax.Array:
            def one(theta: jax.Array) -> jax.Array:
                drift = theta[:4] @ g * (theta[4] + theta[5] * x)
                return jnp.sum(drift * (dx - drift * dt / 2))

            theta = jax.random.normal(jax.random.fold_in(jax.random.key(0), number), (2**12, 6))
            return jax.lax.map(one, theta, batch_size=16)

        parts = range(few // 2**12)
        return lambda: estimate(
            np.concatenate(list(concurrently(lambda j: batch(j, *data), parts)))
        )

    def compiled_loop() -> Callable[[], Any]:
        loop = _numba_loop()
        u, V = stats.u, stats.V + stats.V.transpose(0, 3, 2, 1)

        def call() -> tuple[float, float]:
            share = draws // cores()
            parts = list(
                in_threads(lambda j: loop(np.random.default_rng(j), share, u, V), range(cores()))
            )
            top, first, second = np.array(parts).T
            fade = np.exp(top - top.max())
            total = fade @ first
            return top.max() + math.log(total / share / cores()), math.sqrt(
                fade**2 @ second
            ) / total

        return call

    def agree(ours: sb.Evidence, theirs: tuple[float, float]) -> bool:
        return abs(ours.log_evidence - theirs[0]) < 5 * math.hypot(ours.error, theirs[1])

    return Contest(
        f"{draws:,} prior draws of the paper's model, n = {len(panel)}",
        lambda: sb.evidence(panel, model, method="prior", draws=draws),
        {
            "vmap over the raw paths": Peer(raw_paths, agree, 100, 1, work=few / draws),
            "Numba loop on (u, V)": Peer(compiled_loop, agree, 2),
        },
        work=draws,
        unit="draws",
    )


def _numba_loop() -> Callable[..., tuple[float, float, float]]:
    import numba

    @numba.njit(nogil=True, fastmath=True)
    def loop(rng: Any, draws: int, u: Any, V: Any) -> tuple[float, float, float]:
        top, first, second, xi = -1e300, 0.0, 0.0, np.empty(4)
        for _ in range(draws):
            for a in range(4):
                xi[a] = rng.standard_normal()
            b0, b1, value = rng.standard_normal(), rng.standard_normal(), 0.0
            for a in range(4):
                row = u[a, 0] * b0 + u[a, 1] * b1
                for b in range(a, 4):
                    pair = (V[a, 0, b, 0] * b0 * b0 + V[a, 1, b, 1] * b1 * b1) / 2
                    row -= (pair + V[a, 0, b, 1] * b0 * b1) * xi[b] * (0.5 if a == b else 1.0)
                value += row * xi[a]
            if value > top:
                fade = math.exp(top - value)
                top, first, second = value, first * fade, second * fade * fade
            if value > top - 40:
                weight = math.exp(value - top)
                first, second = first + weight, second + weight * weight
        return top, first, second

    return loop
