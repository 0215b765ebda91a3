"""Fit a mixture to a density by regressing its logarithm on a quadratic.

A few hundred draws in twenty dimensions have too few large weights to give moments. But each draw
gives the density's height, which is nearly quadratic. This is the efficient importance sampling of
Richard and Zhang (2007), with tempered weights and a ridge.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sdebf_jax.inference.estimators.mixture import Mixture

# The standard deviations that the ridge allows a slope, a square and a product, and the misfit's.
SLOPE, SQUARE, PRODUCT, MISFIT = 0.6, 0.15, 0.07, 0.6
EFFECTIVE = 0.3  # the share of a component's draws that tempering leaves effective
PRECISIONS = 0.4, 4.0  # the least and the most of a fitted one, beside the last
OUTLYING = 3.0  # times the usual squared distance, beyond which a draw is left out
FARTHEST = 4.0  # standard deviations that a centre may move
NEW_SHARE, LEAST_SHARE = 0.1, 0.04  # of a component
TO_WIDEN, GAIN = 512, 1.1  # the draws for each component, and the gain in efficiency, for one more
SCOUTED = 2  # components that scouts may add
FAINT, MISSED = 6.0, 1.5  # nats: below the peak, where a scout is ignored, and of weight too much


class Heights(NamedTuple):
    """Draws from any proposals."""

    points: np.ndarray  # (count, d)
    log_density: np.ndarray  # (count,): the target's
    log_weights: np.ndarray  # (count,): that less the proposal's

    def joined(self, other: "Heights") -> "Heights":
        return Heights(*map(np.concatenate, zip(self, other, strict=True)))


@np.errstate(invalid="ignore")
def scouted(mixture: Mixture, points: np.ndarray, heights: np.ndarray) -> Mixture:
    """With components at those `points` (count, d) where it misses some of the mass.

    `heights` are the log densities there. The first point lies amid the mass.
    """
    for _ in range(SCOUTED):
        # Along a line through its centre, a t's density falls too fast to be compared.
        normal = dataclasses.replace(mixture, freedom=np.full(len(mixture.share), 1e6))
        missed = heights - normal.log_density(points)
        missed = np.where(heights > heights[0] - FAINT, missed - missed[0], 0)
        if missed.max() > MISSED:
            mixture = _widened(mixture, points[missed.argmax()])
    return mixture


def improved(mixture: Mixture, drawn: Heights) -> tuple[Mixture, float]:
    """The best of a few refitted mixtures, and the effective share that its draws would have."""
    drawn = Heights(*(field[np.isfinite(drawn.log_weights)] for field in drawn))
    if (count := len(drawn.points)) <= mixture.dimension:
        return mixture, 1 / (1 + count)
    offers = [_regressed(mixture, drawn)]
    if count >= TO_WIDEN * len(mixture.share):
        missed = drawn.log_density - offers[0].guarded().log_density(drawn.points)
        worst = drawn.points[np.argsort(-missed)[: math.isqrt(count) // 4]]
        offers.append(_regressed(_widened(offers[0], worst.mean(axis=0)), drawn))
        # So many draws also give moments. Clipping keeps a lucky one from capturing them.
        weights = softmax(drawn.log_weights)
        weights = np.minimum(weights, np.sort(weights)[-math.isqrt(count) // 8]) + 1e-100
        offers += [one.refitted(drawn.points, weights) for one in offers]
    shares = np.array([_efficiency(one, drawn) for one in offers])
    best = np.argmax(shares / GAIN ** np.array([len(one.share) for one in offers]))
    return offers[best], shares[best]


def _efficiency(mixture: Mixture, drawn: Heights) -> float:
    ratios = drawn.log_density - mixture.guarded().log_density(drawn.points)
    total = logsumexp(drawn.log_weights)
    return float(np.exp(2 * total - logsumexp(drawn.log_weights + ratios)) / len(ratios))


def _widened(mixture: Mixture, centre: np.ndarray) -> Mixture:
    """With one more component there, shaped like the heaviest."""
    index = np.append(np.arange(len(mixture.share)), mixture.share.argmax())
    share = np.append(mixture.share * (1 - NEW_SHARE), NEW_SHARE)
    centres = np.vstack([mixture.centre, centre])
    return Mixture(share, centres, mixture.root[index], mixture.freedom[index], None)


def _regressed(mixture: Mixture, drawn: Heights) -> Mixture:
    """Each component is fitted to its own share of the density."""
    owned = mixture.log_owned(drawn.points)
    centre, root = mixture.centre.copy(), mixture.root.copy()
    for j, mine in enumerate(owned):
        x = np.linalg.solve(root[j], (drawn.points - centre[j]).T).T
        near = np.sum(x**2, axis=1) < OUTLYING * (mixture.dimension + 7)
        if near.sum() > mixture.dimension:
            weights = _tempered(drawn.log_weights[near], np.exp(mine[near]))
            mean, covariance = _normal(x[near], (drawn.log_density + mine)[near], weights)
            centre[j] += root[j] @ mean
            root[j] = root[j] @ np.linalg.cholesky(covariance)
    share = np.maximum(np.exp(owned) @ softmax(drawn.log_weights), LEAST_SHARE)
    return dataclasses.replace(mixture, share=share / share.sum(), centre=centre, root=root)


def _tempered(log_weights: np.ndarray, owned: np.ndarray) -> np.ndarray:
    """`owned` times a power of the weights, scaled to sum to their effective number."""
    for power in 0.8 ** np.arange(30):
        weights = owned * np.exp(power * (log_weights - log_weights.max())) + 1e-100
        weights *= weights.sum() / (weights @ weights)
        if weights.sum() >= EFFECTIVE * owned.sum():
            break
    return weights


def _normal(x: np.ndarray, heights: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean and covariance whose log density fits `heights` at x (count, d).

    The ridge draws them towards the standard normal's.
    """
    d, share = x.shape[1], weights / weights.sum()
    i, j = np.triu_indices(d)
    sizes = np.concatenate([np.full(d, SLOPE), np.where(i == j, SQUARE, PRODUCT)])
    X, y = np.column_stack([x, x[:, i] * x[:, j]]) * sizes, heights + np.sum(x**2, axis=1) / 2
    X, y = (X - share @ X) * np.sqrt(weights)[:, None], (y - share @ y) * np.sqrt(weights)
    if X.shape[1] <= len(y):
        fitted = np.linalg.solve(X.T @ X + MISFIT**2 * np.eye(X.shape[1]), X.T @ y)
    else:  # the same ridge regression, by the smaller system
        fitted = X.T @ np.linalg.solve(X @ X.T + MISFIT**2 * np.eye(len(y)), y)
    slopes, products = np.split(fitted * sizes, [d])
    curvature = np.zeros((d, d))
    curvature[i, j] = products
    precision = np.eye(d) - curvature - curvature.T
    values, vectors = np.linalg.eigh(precision)
    covariance = vectors / values.clip(*PRECISIONS) @ vectors.T
    # Newton's step is taken from amid the draws, where the fitted slope is best known.
    step = covariance @ (slopes - precision @ (share @ x))
    return share @ x + step / max(float(np.linalg.norm(step)) / FARTHEST, 1), covariance
