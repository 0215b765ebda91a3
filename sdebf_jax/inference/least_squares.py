"""A quick maximum of the likelihood from the statistics, by alternating least squares.

It compiles nothing for a basis drift, so it serves wherever an estimate is a means to something
else: residuals for the diffusion, the effects in a ranking, and starts for `fit`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators.polar import in_slots, restrict
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model import families, priors
from sdebf_jax.model.bases import Basis

MAX_STEPS = 200
RANK_TOLERANCE = 1e-12


class Estimate(NamedTuple):
    """The drift (multipliers . c) function(x, outer) + shifts . c.

    Here c = (1, (g - centre) / scale) are the summary's standardised columns.
    """

    multipliers: np.ndarray  # (q,)
    shifts: np.ndarray  # (q,)
    outer: np.ndarray
    function: Partial
    log_likelihood: float
    parameters: int  # that the data identify
    covariance: np.ndarray  # (2 q, 2 q) of (multipliers, shifts); good for identified quantities


def least_squares(summary: Summary, subset: Subsets) -> Estimate:
    """Fit the only model of `subset` to the only data set of `summary`, ignoring any prior."""
    problem = Problems.cross(summary, subset, priors.default())
    placed, S = summary.placed, problem.shifts
    if isinstance(placed, Basis):
        stats, constant = problem.statistics(), placed.constant
        span = np.linalg.qr(placed.mixing)[0]
        function = Partial(families.combine, placed.psi)
    else:
        stats, function = _linearised(problem)
        span, constant = np.hsplit(np.eye(stats.u.shape[2]), [stats.u.shape[2] - 1])
        constant = constant[:, 0]
    columns = problem.columns()
    u, V = (x[0] for x in restrict(in_slots(stats, columns), span[None], constant[None], S))
    inner, outer, value = alternate(u, V, span.shape[1])

    # The drift is linear in w = inner (x) outer, so the information is J'VJ with J = dw / dtheta.
    T, K = len(inner), span.shape[1]
    jacobian = np.hstack(
        [np.kron(np.eye(T), outer[:, None]), np.kron(inner[:, None], np.eye(len(outer), K))]
    )
    covariance, rank = generalised_inverse(jacobian.T @ V.reshape(u.size, u.size) @ jacobian)
    is_shift = np.arange(T) >= problem.multipliers
    spread = np.hstack([columns[0] * ~is_shift[:, None], columns[0] * is_shift[:, None]])
    multipliers, shifts = np.split(inner @ spread, 2)
    covariance = spread.T @ covariance[:T, :T] @ spread
    return Estimate(multipliers, shifts, span @ outer[:K], function, value, int(rank), covariance)


def alternate(u: np.ndarray, V: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Maximise w.u - w'Vw / 2 over w = inner (x) outer, from a start along each outer axis.

    Only the first `size` entries of the outer block are free; any other is 1.
    """
    T, K = u.shape
    outer = np.vstack([np.eye(size, K), np.ones(K), np.resize([1.0, -1.0], K)])
    outer[:, size:] = 1
    pairs, value = V.transpose(1, 3, 0, 2).reshape(K * K, T * T), np.full(len(outer), -np.inf)
    for _ in range(MAX_STEPS):
        a = outer @ u.T
        A = ((outer[:, :, None] * outer[:, None]).reshape(len(a), K * K) @ pairs).reshape(-1, T, T)
        inner = np.einsum("slm,sm->sl", generalised_inverse(A)[0], a)
        before, value = value, np.sum(inner * a, axis=1) / 2
        if size == 0 or np.all(value - before <= 1e-10 + 1e-14 * value):
            break
        B = ((inner[:, :, None] * inner[:, None]).reshape(len(a), T * T) @ pairs.T).reshape(
            -1, K, K
        )
        b = (inner @ u - B[:, :, size:].sum(axis=2))[:, :size]
        moved = np.einsum("skj,sj->sk", generalised_inverse(B[:, :size, :size])[0], b)
        outer[:, :size] = moved / np.maximum(np.linalg.norm(moved, axis=1, keepdims=True), 1e-300)
    best = value.argmax()
    outer = outer[best]
    inner = generalised_inverse(np.einsum("k,lkmj,j->lm", outer, V, outer))[0] @ u @ outer
    return inner, outer, float(inner @ u @ outer / 2)


def generalised_inverse(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A generalised inverse of semidefinite matrices that ignores their units, and their ranks."""
    root, kept = inverse_roots(matrix, RANK_TOLERANCE)
    return root @ root.mT, kept.sum(axis=-1)


def inverse_roots(matrix: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """R with R' matrix R = I, and which of its columns are kept. The singular ones are zero."""
    diagonal = np.diagonal(matrix, 0, -2, -1)
    scale = np.where(diagonal > 0, np.abs(diagonal), np.inf)[..., None] ** -0.5
    values, vectors = np.linalg.eigh(matrix * scale * scale.mT)
    kept = values > tolerance
    return scale * vectors / np.sqrt(np.where(kept, values, np.inf))[..., None, :], kept


@jax.jit
def with_tangents(standard: Partial, mode: jax.Array, x: jax.Array) -> jax.Array:
    """The drift at `mode`, and its derivatives in its coefficients."""
    slopes = jnp.moveaxis(jax.jacfwd(standard, 1)(x, mode), -1, 0)
    return jnp.concatenate([standard(x, mode)[None], slopes])


def _first_order(features: Partial, mix: jax.Array, x: jax.Array, outer: jax.Array) -> jax.Array:
    return families.combine(features, x, mix @ outer[:-1])


def _linearised(problem: Problems) -> tuple[Statistics, Partial]:
    """A non-linear drift's statistics about its posterior mode, for its tangents and a constant."""
    from sdebf_jax.inference.estimators.general import search
    from sdebf_jax.inference.estimators.target import target

    placed = problem.summary.placed
    assert not isinstance(placed, Basis)
    mode = search(target(problem), np.random.default_rng(0))[0].point[0, :-1]
    features = Partial(with_tangents, placed.standard, mode)
    u, V = table.node_weights(jax.tree.map(lambda x: x[0], problem.summary.statistics))
    psi = np.asarray(with_tangents(placed.standard, mode, table.nodes(placed.grid).ravel()))
    psi = np.where((V[:, 0, 0] != 0) & np.isfinite(psi), psi, 0)
    # Keep the tangents that the data can tell apart, orthonormal.
    values, vectors = np.linalg.eigh((psi * V[:, 0, 0]) @ psi.T)
    kept = values > 1e-6 * values.max()
    mix = vectors[:, kept] / np.sqrt(values[kept])
    psi = np.vstack([mix.T @ psi, np.ones(len(u))])
    V = np.einsum("kn,jn,nlm->lkmj", psi, psi, V, optimize=True)
    return Statistics((psi @ u).T[None], V[None]), Partial(_first_order, features, mix)  # type: ignore[arg-type]
