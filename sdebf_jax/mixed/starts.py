"""Where the search for a mode begins: the drift by least squares on the increments."""

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.mixed.mode import Point, solve

CANDIDATES, SEARCHES = 2048, 64  # for a drift that is not linear in its coefficients
STEPS = 60  # of Levenberg and Marquardt's method
MOST_STARTS = 6
WITHIN = 8.0  # nats of the best start
SAME = 25.0  # squared standard errors between two ends of one peak


def starts(family: Family, laws: Logistic, seed: int) -> list[Point]:
    """One for each peak of the Euler posterior of beta that could matter, the highest first."""
    theta = np.where(family.always & laws.squared, (laws.scale / 2) ** 2, family.held)
    if family.always[index := family.at.nuisance.variance]:
        theta[index] = laws.scale[index] ** 2
    # One individual who runs away can turn the pooled drift round, so try without it too.
    ordinary, found = family.readings.ordinary, []
    counted = [np.ones(len(ordinary)), *[ordinary] * family.readings.outweighed]
    for beta in np.vstack(
        [_peaks(family, laws.take(family.at.beta), one, seed) for one in counted]
    ):
        theta[family.at.beta] = beta
        found.append(Point(theta.copy(), np.zeros((len(family.readings), len(family.spreads)))))
    return found


@np.errstate(all="ignore")
def _peaks(family: Family, laws: Logistic, counted: np.ndarray, seed: int) -> np.ndarray:
    """(peaks, k), under normal laws with the prior's variances. `counted` (n,) scales residuals."""
    readings, placed, k = family.readings, family.placed, len(laws.scale)
    x, dx, dt, time, owner = readings.spaced()
    time = time + dt / 2
    weights = np.sqrt(dt * min(len(readings.rows) / len(dt), 1)) / family.setting.units.sigma
    weights *= counted[owner]
    prior = np.diag(3 / (np.pi * laws.scale) ** 2)

    def quadratics(beta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log posterior, its gradient and its information, at each row of beta."""
        b, slopes = jax.device_get(_with_slopes(placed.b, x, time, beta))
        misfit, slopes = (dx / dt - b) * weights, slopes * weights[:, None] * placed.used
        height = -(np.sum(misfit**2, axis=1) + np.sum(beta @ prior * beta, axis=1)) / 2
        usable = np.isfinite(height) & np.isfinite(slopes).all(axis=(1, 2))
        misfit, slopes = misfit[:, None], np.where(usable[:, None, None], slopes, 0)
        gradient = np.nan_to_num(misfit @ slopes)[:, 0] - beta @ prior
        return np.where(usable, height, -np.inf), gradient, slopes.mT @ slopes + prior

    if family.drift.linear:
        _, gradient, information = quadratics(np.zeros((1, k)))
        return solve(information[0], gradient[0])[None]

    beta = np.random.default_rng(seed).logistic(0, laws.scale, (CANDIDATES, k))
    heights = np.concatenate([quadratics(part)[0] for part in beta.reshape(-1, SEARCHES, k)])
    if not np.isfinite(heights).any():
        raise ValueError("The drift is undefined on these states for every draw from the prior.")
    beta, damping = beta[np.argsort(-heights)[:SEARCHES]], np.ones((SEARCHES, 1, 1))
    now = quadratics(beta)
    for _ in range(STEPS):
        height, gradient, information = now
        damped = information * (1 + damping * np.eye(k))
        trial = beta + np.linalg.solve(damped, gradient[:, :, None])[:, :, 0]
        better = (new := quadratics(trial))[0] > height
        for kept, offered in zip((beta, *now), (trial, *new), strict=True):
            kept[better] = offered[better]
        damping = np.maximum(damping * np.where(better, 0.3, 4)[:, None, None], 1e-9)
    height, _, information = now
    peaks: list[int] = []
    for j in np.argsort(-height)[: np.sum(height > height.max() - WITHIN)]:
        if all((beta[j] - beta[i]) @ information[i] @ (beta[j] - beta[i]) > SAME for i in peaks):
            peaks.append(j)
    return beta[peaks[:MOST_STARTS]]


@jax.jit
def _with_slopes(b: Partial, x: jax.Array, t: jax.Array, beta: jax.Array) -> tuple[jax.Array, ...]:
    """b (rows of beta, points), and its gradient in beta along a last axis."""
    return jax.vmap(lambda beta: (b(x, beta, t), jax.jacfwd(b, 1)(x, beta, t)))(beta)
