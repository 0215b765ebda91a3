"""Where a model's shifts are zero.

Under the default prior a model with shifts has a free constant gamma_0, so that it is the same
model whatever their origins:

    drift = (xi . (1, g)) b(x; beta) + gamma_0 + gamma . g

Where other coefficients can do all that gamma_0 does, a convention fixes it. Estimates, posterior
draws and the closest drift of a study all take that convention from here.
"""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.least_squares import generalised_inverse
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels import table
from sdebf_jax.model import priors
from sdebf_jax.model.bases import Basis

PROBES = 256  # states that stand for the data when two curves are compared
UNEXPLAINED = 1e-12  # share of a constant's mean square that b may miss, and still hold it


class Origin(enum.Enum):
    """What a model does about gamma_0."""

    ZERO = "It has none: shifts are measured from zero."
    FREE = "It is estimated."
    ABSORBED = "There are no multipliers and b can hold a constant, so gamma_0 = 0."
    MEANS = "The data cannot identify it, so the shifts vanish at the covariates' means."

    @property
    def reported(self) -> bool:
        """Whether results have the shift "intercept"."""
        return self in (Origin.FREE, Origin.MEANS)


def shift_origin(summary: Summary, subset: Subsets, prior: priors.Prior) -> Origin:
    """The origin of one model's shifts, on one data set."""
    unknown = subset.shifts if summary.anchored is None else subset.shifts & ~summary.anchored
    if not (isinstance(prior, priors.Default) and unknown.any()):
        return Origin.ZERO
    # Adding k to b adds k (xi . (1, g)) to the drift, which only the same shifts can take back.
    hidden = not (subset.multipliers & ~subset.shifts).any()
    may_be_constant = summary.drift.linear and summary.drift.size == 1
    if not ((hidden or may_be_constant) and _holds_constant(summary)):
        return Origin.FREE
    return Origin.MEANS if subset.multipliers.any() else Origin.ABSORBED


def constant_weights(summary: Summary) -> np.ndarray:
    """(k,): the weights on psi of the b that is nearest to 1, for a drift linear in beta."""
    span, V = summary.span[0], summary.statistics.V[0, :, 0]
    return span @ generalised_inverse(span.T @ V @ span) @ span.T @ V @ summary.basis.constant


def constant_step(b: Partial, beta: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The change in beta that comes nearest to adding 1 to b, to first order."""
    slopes = np.asarray(with_tangents(b, beta, states))[1:]
    slopes = slopes[:, np.isfinite(slopes).all(axis=0)]
    return generalised_inverse(slopes @ slopes.T) @ slopes.sum(axis=1)


def typical_states(summary: Summary) -> np.ndarray:
    """(PROBES,): the nodes of a table at evenly spaced quantiles of its data."""
    shares = np.cumsum(np.repeat(summary.statistics.V[:, 0, 0, 0], table.ORDER))
    levels = (np.arange(PROBES) + 0.5) / PROBES * shares[-1]
    return np.sort(table.nodes(summary.curve.grid), axis=None)[np.searchsorted(shares, levels)]


@jax.jit
def with_tangents(b: Partial, beta: jax.Array, x: jax.Array) -> jax.Array:
    """(1 + size, m): b(x; beta), and then its derivative in each coefficient."""
    slopes = jnp.moveaxis(jax.jacfwd(b, 1)(x, beta), -1, 0)
    return jnp.concatenate([b(x, beta)[None], slopes])


def _holds_constant(summary: Summary) -> bool:
    """Whether b + k is in b's own family, for every k."""
    placed = summary.placed
    if isinstance(placed, Basis):
        V, missed = summary.statistics.V[0, :, 0], placed.constant - constant_weights(summary)
        return bool(missed @ V @ missed <= UNEXPLAINED * placed.constant @ V @ placed.constant)
    # Try an arbitrary beta, on states that suit it or else on the data's own.
    beta = np.random.default_rng(0).uniform(0.3, 1.3, summary.drift.size)
    for states in (np.linspace(-3.05, 3.1, PROBES), typical_states(summary)):
        curve = np.asarray(with_tangents(placed.b, beta, states))[0]
        if (defined := np.isfinite(curve)).any():
            k = -10 * (1 + np.abs(curve[defined]).max())  # far enough to change every sign
            moved = beta + k * constant_step(placed.b, beta, states)
            added = np.asarray(with_tangents(placed.b, moved, states))[0, defined] - curve[defined]
            return bool(np.mean((added / k - 1) ** 2) <= UNEXPLAINED)
    return False
