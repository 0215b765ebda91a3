"""The simulation jobs as someone would write them without this package."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sdebf_jax.runtime import concurrently
from sdebf_jax.threads import cores, in_threads


def on_all_cores(loop: Callable[[np.random.Generator, int, int], Any], n: int) -> list[Any]:
    """Run `loop(generator, start, stop)` on a thread for each core. SFC64 is NumPy's fastest."""
    edges = np.linspace(0, n, cores() + 1).astype(int)
    generators = [np.random.Generator(np.random.SFC64(seed)) for seed in range(cores())]
    return list(in_threads(lambda j: loop(generators[j], *edges[j : j + 2]), range(cores())))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba

    return numba.njit(function, nogil=True, fastmath=True, error_model="numpy")


def _assemble(first: np.ndarray, second: np.ndarray, truth: float) -> tuple[Any, ...]:
    """u (4, 2), V (4, 2, 4, 2) and the truth's sum from moments (2, 4) and (3, 4, 4) in x."""
    return first.T, second[np.array([[0, 1], [1, 2]])].transpose(2, 0, 3, 1), truth


def shared_statistics(n: int, g: np.ndarray, moments: np.ndarray, truth: float) -> tuple[Any, ...]:
    """Contract each step's sums of dx, x dx, x and x^2 with the covariates g (4, steps)."""
    powers = np.vstack([np.full(len(moments), n), moments.T[2:]]) / len(moments)
    return _assemble(moments.T[:2] @ g.T, np.einsum("mt,at,bt->mab", powers, g, g), truth)


def own_statistics(first: np.ndarray, second: np.ndarray, truth: float) -> tuple[Any, ...]:
    """From moments (2, 4), and (3, 10) with the distinct products of (1, g)."""
    pairs = np.array([[0, 1, 2, 3], [1, 4, 5, 6], [2, 5, 7, 8], [3, 6, 8, 9]])
    return _assemble(first, second[:, pairs], truth)


def numba_shared(n: int, g: np.ndarray, xi: np.ndarray, beta: np.ndarray) -> Callable[[], Any]:
    """Sums for the basis (1, x) under covariates g (4, steps), contracted once for all paths."""
    steps = g.shape[1]

    @_compiled
    def loop(generator: Any, count: int, phi: np.ndarray, b0: float, b1: float) -> Any:
        dt = 1 / steps
        root, moments, truth = np.sqrt(dt), np.zeros((steps, 4)), 0.0
        for _ in range(count):
            x = 0.0
            for t in range(steps):
                drift = phi[t] * (b0 + b1 * x)
                dx = drift * dt + root * generator.standard_normal()
                moments[t, 0] += dx
                moments[t, 1] += x * dx
                moments[t, 2] += x
                moments[t, 3] += x * x
                truth += drift * (dx - drift * dt / 2)
                x += dx
        return moments, truth

    def run() -> Any:
        parts = on_all_cores(lambda rng, start, stop: loop(rng, stop - start, xi @ g, *beta), n)
        moments, truth = (sum(values) for values in zip(*parts, strict=True))
        return shared_statistics(n, g, moments, truth)

    return run


def numba_own(n: int, steps: int, xi: np.ndarray, beta: np.ndarray) -> Callable[[], Any]:
    """The same sums when each individual has three covariates dz = -z dt + dW of its own."""

    @_compiled
    def loop(generator: Any, count: int, xi: np.ndarray, b0: float, b1: float) -> Any:
        dt = 1 / steps
        root, truth = np.sqrt(dt), 0.0
        first, second = np.zeros((2, 4)), np.zeros((3, 10))
        for _ in range(count):
            x = a = b = c = 0.0
            for _ in range(steps):
                drift = (xi[0] + xi[1] * a + xi[2] * b + xi[3] * c) * (b0 + b1 * x)
                dx = drift * dt + root * generator.standard_normal()
                products = (1.0, a, b, c, a * a, a * b, a * c, b * b, b * c, c * c)
                for j in range(4):
                    first[0, j] += products[j] * dx
                    first[1, j] += products[j] * (x * dx)
                for j in range(10):
                    second[0, j] += products[j]
                    second[1, j] += products[j] * x
                    second[2, j] += products[j] * (x * x)
                truth += drift * (dx - drift * dt / 2)
                x += dx
                a += root * generator.standard_normal() - a * dt
                b += root * generator.standard_normal() - b * dt
                c += root * generator.standard_normal() - c * dt
        return first, second * dt, truth

    def run() -> Any:
        parts = on_all_cores(lambda rng, start, stop: loop(rng, stop - start, xi, *beta), n)
        return own_statistics(*(sum(values) for values in zip(*parts, strict=True)))

    return run


def numba_paths(n: int, steps: int, beta: np.ndarray) -> Callable[[], np.ndarray]:
    """States (n, steps + 1) of dX = (b0 + b1 X) dt + dW."""

    @_compiled
    def loop(generator: Any, out: np.ndarray, b0: float, b1: float) -> None:
        dt = 1 / steps
        root = np.sqrt(dt)
        for path in out:
            x = path[0] = 0.0
            for t in range(steps):
                x += (b0 + b1 * x) * dt + root * generator.standard_normal()
                path[t + 1] = x

    def run() -> np.ndarray:
        out = np.empty((n, steps + 1))
        on_all_cores(lambda rng, start, stop: loop(rng, out[start:stop], *beta), n)
        return out

    return run


def diffrax_paths(n: int, steps: int, beta: np.ndarray) -> Callable[[], np.ndarray]:
    """The same states by diffrax's Euler under vmap, with its cheapest Brownian motion."""
    import diffrax
    import jax

    def solve(key: jax.Array) -> jax.Array:
        brownian = diffrax.UnsafeBrownianPath((), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, x, _: beta[0] + beta[1] * x),
            diffrax.ControlTerm(lambda t, x, _: jax.numpy.ones(()), brownian),
        )
        return diffrax.diffeqsolve(
            terms,
            diffrax.Euler(),
            t0=0.0,
            t1=1.0,
            dt0=1 / steps,
            y0=0.0,
            saveat=diffrax.SaveAt(t0=True, steps=True),
            max_steps=steps,
            adjoint=diffrax.ForwardMode(),
            throw=False,
        ).ys

    # One call on an accelerator; on a CPU, batches in flight on every core.
    batch = min(n, 2000) if jax.default_backend() == "cpu" else n
    solve_batch = jax.jit(
        lambda seed: jax.vmap(solve)(jax.random.split(jax.random.key(seed), batch))
    )

    def run() -> np.ndarray:
        return np.concatenate(list(concurrently(solve_batch, range(-(-n // batch)))))[:n]

    return run
