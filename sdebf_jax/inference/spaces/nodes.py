"""Values of beta, called nodes, on which every probable model of a space can be integrated.

They are posterior draws of a few guide models whose evidences Z_m are known. Their density is then
the prior times mean_m(L_m / Z_m), so a node's weight is the inverse of that mean.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.joint import Columns, Joint
from sdebf_jax.inference.spaces.space import Space
from sdebf_jax.kernels.gaussian import integrate_out
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.polar import FIXED_SD
from sdebf_jax.kernels.subsets import Nodes
from sdebf_jax.runtime import generator, in_batches

BANDS = 16  # of the drift's size, within which draws are ordered by its shape
GUIDE_SAMPLER = methods.Importance(2**12, tolerance=0.2)


class Guide(NamedTuple):
    """A model whose posterior supplies nodes."""

    model: np.ndarray  # (terms,) bool
    log_evidence: float
    draws: Params  # beta and any nuisance, along a last axis, with similar draws side by side
    weights: np.ndarray  # (draws,)


def guide(model: np.ndarray, log_evidence: float, joint: Joint, key: jax.Array) -> Guide:
    """Draw from a model's posterior, in an order in which evenly spaced picks are stratified."""
    sample = GUIDE_SAMPLER.sample(key, joint.likelihood, joint.prior)
    assert sample.params is not None
    draws = sample.params(sample.points, generator(key))._replace(xi=None, shifts=None)
    beta, weights = draws.beta, sample.weights
    size = np.linalg.norm(beta, axis=0) if draws.nuisance is None else draws.nuisance
    by_size, band, shape = np.argsort(size), np.empty(len(size)), np.zeros(len(size))
    band[by_size] = np.floor(BANDS * np.cumsum(weights[by_size]))
    if len(beta):  # the angle in the plane of the two main axes, or the only coefficient
        along = np.linalg.eigh((beta * weights) @ beta.T)[1].T @ beta
        shape = np.arctan(along[-2] / (along[-1] + 1e-300)) if len(beta) > 1 else beta[0]
    order = np.lexsort((shape * (-1) ** band, band))
    return Guide(model, log_evidence, jax.tree.map(lambda a: a[..., order], draws), weights[order])


def shared_nodes(
    largest: Joint, columns: Columns, space: Space, guides: list[Guide], count: int
) -> Nodes:
    """`count` nodes from the guides, for a space whose largest model has these columns."""
    shares = np.diff(np.linspace(0, count, len(guides) + 1).round()).astype(int)

    def picks(guide: Guide, share: int) -> Params:
        chosen = np.searchsorted(np.cumsum(guide.weights), (np.arange(share) + 0.5) / share)
        return jax.tree.map(lambda a: a.take(chosen, axis=-1, mode="clip"), guide.draws)

    draws = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *map(picks, guides, shares))
    order, factors = _by_term(columns, space)
    optional = sum(space.sizes)
    kernel = functools.partial(
        _optional, optional, largest.likelihood, largest.prior, order, factors
    )
    base, a, A, mean = in_batches(kernel, draws)
    nodes = Nodes(base, a.T.copy(), A.T.copy(), mean[:, 0])
    parts = [
        np.log(share) + _at_nodes(nodes, space, guide.model) - guide.log_evidence
        for share, guide in zip(shares, guides, strict=True)
    ]
    return nodes._replace(log_weight=base - special.logsumexp(parts, axis=0))


def approximate(nodes: Nodes, space: Space, models: np.ndarray) -> np.ndarray:
    """The log evidence of each of `models` (count, terms), by the nodes."""
    return np.array([special.logsumexp(_at_nodes(nodes, space, model)) for model in models])


def _by_term(columns: Columns, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The positions in (xi, shifts) of the last optional term, ..., the first, and the forced ones.

    The constant gamma_0 of the default prior is a sum of one for each shift, so that terms can
    enter independently. It is listed once for each, and the second result scales its sd.
    """
    # For each coefficient, the term that owns it. Row -1 of `space.columns` is the forced ones'.
    xi, shifts = (
        space.columns[:, role, used - 1].argmax(axis=0) for role, used in enumerate(columns)
    )
    owner = np.concatenate([[len(space)], xi, shifts])
    position, factors = np.arange(len(owner)), np.ones(len(owner))
    if space.free_origins and len(shifts):
        constant = 1 + len(xi)
        position = np.append(position + (position >= constant), np.full(len(shifts), constant))
        factors = np.append(factors, np.full(len(shifts), len(shifts) ** -0.5))
        owner = np.append(owner, shifts)
    order = np.argsort(np.where(owner == len(space), 1, -owner), kind="stable")
    return position[order], factors[order]


def _at_nodes(nodes: Nodes, space: Space, model: np.ndarray) -> np.ndarray:
    """(nodes,): the log of each node's share of a model's evidence."""
    columns = np.flatnonzero(np.repeat(model, space.sizes)[::-1])
    mean = nodes.mean[columns]
    pull = nodes.a[:, columns] + mean
    precision = nodes.A[:, columns[:, None], columns] + np.eye(len(columns))
    fit = np.sum(pull * np.linalg.solve(precision, pull[:, :, None])[:, :, 0], axis=1)
    return nodes.log_weight + (fit - mean @ mean - np.linalg.slogdet(precision)[1]) / 2


@functools.partial(jax.jit, static_argnums=0)
def _optional(
    optional: int, likelihood: Any, prior: Any, order: jax.Array, factors: jax.Array, draws: Params
) -> tuple[jax.Array, ...]:
    """At each draw, integrate out the forced coefficients.

    Returns:
        A constant, and `a`, `A` and the prior mean of the optional ones, in prior sds.
    """

    def one(params: Params) -> tuple[jax.Array, ...]:
        a, A, constant = likelihood.quadratic(params.beta, params.nuisance)
        mean, sd = (values[order] * factors for values in prior.linear_part(params))
        sd = jnp.maximum(sd, FIXED_SD * abs(mean))
        mean = mean / jnp.where(sd > 0, sd, 1)
        a, A = a[order] * sd, A[order][:, order] * sd[:, None] * sd[None, :]
        gained, a, A = integrate_out(a, A, mean, len(order) - optional)
        return constant + gained, a, A, mean[:optional]

    return jax.vmap(one, -1, -1)(draws)
