"""Many maximum likelihood fits of the paper's model, beside SciPy's L-BFGS-B in a loop."""

from collections.abc import Callable

import jax
import numpy as np

from benchmarks.harness import Contest, Peer, Scale, job
from sdebf_jax.kernels.newton import maximum_likelihood
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.runtime import concurrently

INDIVIDUALS, STEPS, COVARIATES = 15, 100, 3
BATCH = 125
NATS = 1e-3  # two maxima this close are the same


def statistics(count: int) -> Statistics:
    """`(u, V)` of `count` panels, each with its own truth and covariates, as in Section 7."""
    rng, dt = np.random.default_rng(0), 1 / STEPS
    z = rng.standard_normal((STEPS, count, COVARIATES)).cumsum(axis=0)
    g = np.insert((z - z.mean(axis=0)) / z.std(axis=0), 0, 1, axis=2)
    xi, beta = rng.standard_normal((count, 1 + COVARIATES)), rng.standard_normal((count, 1, 2))
    sigma, x = 10.0 + 5 * np.arange(INDIVIDUALS), np.zeros((count, INDIVIDUALS))
    u, V = np.zeros((count, 4, 2)), np.zeros((count, 4, 2, 4, 2))
    for now in g:
        psi = np.stack([np.ones_like(x), x], axis=2)
        drift = np.sum(now * xi, axis=1)[:, None] * np.sum(psi * beta, axis=2)
        dx = drift * dt + sigma * np.sqrt(dt) * rng.standard_normal(x.shape)
        weighted = psi / sigma[:, None] ** 2
        u += np.einsum("rl,rk->rlk", now, np.einsum("rik,ri->rk", weighted, dx))
        V += np.einsum("rl,rm,rkj->rlkmj", now, now, weighted.mT @ psi * dt)
        x = x + dx
    return Statistics(u, V)


@job("mle")
def many_fits(scale: Scale) -> Contest:
    count = scale(1000, quick=8)
    stats, size = statistics(count), min(BATCH, count)
    fit_all = jax.jit(jax.vmap(maximum_likelihood))

    def batch(start: int) -> jax.Array:
        rows = np.arange(start, start + size) % count
        return fit_all(Statistics(stats.u[rows], stats.V[rows])).log_likelihood

    def ours() -> np.ndarray:
        return np.concatenate(list(concurrently(batch, range(0, count, size))))[:count]

    def scipy_loop(starts: int) -> Callable[[], np.ndarray]:
        from scipy.optimize import minimize

        def fit(u: np.ndarray, V: np.ndarray) -> float:
            # Scaling the basis is the peer's best setting: it halves the iterations.
            unit = np.diagonal(V[0, :, 0]) ** -0.5
            u, V = u * unit, (V * unit[:, None, None] * unit).reshape(8, 8)

            def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
                xi, beta = theta[:4], theta[4:]
                w = xi[:, None] * beta
                slope = (V @ w.ravel()).reshape(4, 2) - u
                return np.vdot(w, slope - u) / 2, np.concatenate([slope @ beta, xi @ slope])

            left, singular, right = np.linalg.svd(u)
            points = [np.append(left[:, 0], right[0]) * np.sqrt(singular[0])]
            points += [np.append(u @ axis, axis) for axis in np.eye(2)]
            return -min(minimize(loss, p, jac=True, method="L-BFGS-B").fun for p in points[:starts])

        return lambda: np.array([fit(u, V) for u, V in zip(*stats, strict=True)])

    def agree(mine: np.ndarray, theirs: np.ndarray) -> bool:
        """We are never lower, and the peer seldom stops short."""
        slack = NATS + 1e-8 * mine
        return bool(np.all(mine > theirs - slack) and np.mean(theirs > mine - slack) > 0.85)

    peers = {
        "SciPy L-BFGS-B, 3 starts": Peer(lambda: scipy_loop(3), agree, 20, repeats=1),
        "SciPy L-BFGS-B, 1 start": Peer(lambda: scipy_loop(1), agree, 20, repeats=1),
    }
    description = f"{count:,} fits of 3 covariates and a linear drift from (u, V), 3 starts each"
    return Contest(description, ours, peers, work=count, unit="fits")
