"""Nodes in the drift's coefficients on which every probable model of a space can be integrated.

They are posterior draws of a few guide models whose evidences Z_m are known. Their density is then
the prior times mean_m(L_m / Z_m), so a node's weight is the inverse of that mean.
"""

import functools

import jax
import numpy as np
from scipy import special

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import Target, in_batches, target
from sdebf_jax.inference.spaces.space import Space
from sdebf_jax.kernels.gaussian import integrate_out
from sdebf_jax.kernels.subsets import Nodes

BANDS = 16  # of the drift's size, within which draws are ordered by its shape


def guide_draws(problem: Problems, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighted draws (rows, draws) of what follows the inner block in a target's coefficients.

    Neighbours are alike, so that evenly spaced picks from them are stratified.
    """
    rng, T = methods.generator(problem, seed), problem.slots.shape[1]
    sample, general = methods.Importance(2**12, tolerance=0.2).sample(problem, rng)
    if general is None:
        outer = sample.kept[:, T:].T
        size = np.linalg.norm(outer, axis=0)
        if problem.default:
            outer = np.vstack([outer / problem.typical_size()[0], np.ones(len(size))])
    else:
        density = target(general)
        outer = np.asarray(density.coordinates.coefficients(density.embed(sample.kept)))[T:]
        size = outer[-1] if problem.default else np.linalg.norm(outer, axis=0)
    if not len(outer):
        return outer, sample.weights
    axes = np.linalg.eigh((outer * sample.weights) @ outer.T)[1]
    along = axes.T @ outer
    shape = np.arctan(along[max(len(along) - 2, 0)] / (along[-1] + 1e-300))
    by_size = np.argsort(size)
    band = np.empty(len(size))
    band[by_size] = np.floor(BANDS * np.cumsum(sample.weights[by_size]))
    order = np.lexsort((shape * (-1) ** band, band))
    return outer[:, order], sample.weights[order]


def shared_nodes(
    largest: Problems,
    space: Space,
    guides: list[tuple[np.ndarray, float, tuple[np.ndarray, np.ndarray]]],
    count: int,
) -> Nodes:
    """`count` nodes from guides, each a model, its log evidence and its `guide_draws`."""
    shares = np.diff(np.linspace(0, count, len(guides) + 1).round()).astype(int)
    picks = []
    for share, (_, _, (outer, weights)) in zip(shares, guides, strict=True):
        chosen = np.searchsorted(np.cumsum(weights), (np.arange(share) + 0.5) / share)
        picks.append(outer[:, np.minimum(chosen, len(weights) - 1)])
    density = target(largest)
    theta = np.vstack([np.zeros((density.slots, count)), np.hstack(picks)])

    # The optional terms from last to first, and then the slots that every model has.
    used = largest.slots[0]
    role = (np.arange(len(used)) >= largest.multipliers).astype(int)
    used = np.where((used == 0) & (role == 1), np.roll(used, 1), used)  # origins follow shifts
    owner = np.where(
        used > 0, space.columns[:, role, np.maximum(used - 1, 0)].argmax(axis=0), len(space)
    )
    order = np.argsort(np.where(owner == len(space), 1, -owner), kind="stable")
    optional = int(np.sum(owner < len(space)))
    base, a, A = in_batches(functools.partial(_optional, optional, density, order), theta)
    mean = np.asarray(density.inner_mean())[order[:optional]]
    nodes = Nodes(base, a.T.copy(), A.T.copy(), mean)  # type: ignore[arg-type]

    parts = [
        np.log(share) + _at_nodes(nodes, space, model) - log_evidence
        for share, (model, log_evidence, _) in zip(shares, guides, strict=True)
    ]
    return nodes._replace(log_weight=base - special.logsumexp(parts, axis=0))


def approximate(nodes: Nodes, space: Space, models: np.ndarray) -> np.ndarray:
    """The log evidence of each of `models` (count, terms), by the nodes."""
    return np.array([special.logsumexp(_at_nodes(nodes, space, model)) for model in models])


def _at_nodes(nodes: Nodes, space: Space, model: np.ndarray) -> np.ndarray:
    columns = np.flatnonzero(np.repeat(model, space.sizes)[::-1])
    mean = nodes.mean[columns]
    pull = nodes.a[:, columns] + mean
    precision = nodes.A[:, columns[:, None], columns] + np.eye(len(columns))
    fit = np.sum(pull * np.linalg.solve(precision, pull[:, :, None])[:, :, 0], axis=1)
    return nodes.log_weight + (fit - mean @ mean - np.linalg.slogdet(precision)[1]) / 2


@functools.partial(jax.jit, static_argnums=0)
def _optional(
    optional: int, density: Target, order: jax.Array, theta: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    a, A, _, _ = density.quadratic(theta)
    mean = density.inner_mean()[order, None]
    return integrate_out(a[order], A[order][:, order], mean, len(order) - optional)
