"""Least squares in NumPy: generalised inverses, and the maximum of a `Bilinear` likelihood."""

from typing import NamedTuple

import numpy as np

from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.kernels.maximise import Bounds, Ending, Optimum

MAX_STEPS = 200
RANK_TOLERANCE = 1e-12  # eigenvalues of a correlation matrix below this are rounding
COLLINEAR = 1e-11  # and below this, its variables do not count as independent
ROUNDING = 1e-14  # of a log likelihood, as a share of it
LEAST_CURVATURE = 1e-3  # that a step assumes, as a share of the Fisher information


def generalised_inverse(matrix: np.ndarray) -> np.ndarray:
    """A generalised inverse of semidefinite matrices, which ignores their units."""
    root = inverse_roots(matrix)[0]
    return root @ root.mT


def inverse_roots(
    matrix: np.ndarray, tolerance: float = RANK_TOLERANCE, diagonal: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """R with R' matrix R = I, and which of its columns are kept. The singular ones are zero.

    Eigenvalues are compared with `tolerance` in units that make `diagonal` 1. By default that is
    the matrix's own.
    """
    diagonal = np.diagonal(matrix, 0, -2, -1) if diagonal is None else diagonal
    scale = np.where(diagonal > 0, np.abs(diagonal), np.inf)[..., None] ** -0.5
    values, vectors = np.linalg.eigh(matrix * scale * scale.mT)
    kept = values > tolerance
    return scale * vectors / np.sqrt(np.where(kept, values, np.inf))[..., None, :], kept


def maximise_bilinear(
    likelihood: Bilinear, starts: Params, bounds: Bounds | None = None
) -> Optimum:
    """`kernels.maximise` for a drift that is linear in beta, by Newton's method in NumPy.

    Every ranking fits such drifts, for sigma, the effects and the checks, and each fit takes
    milliseconds. Importing Optax, and tracing and compiling a search for each size of model, would
    take longer than all the rest of the command.

    The likelihood may have a first axis, with a data set for each start.
    """
    theta = np.hstack([starts.xi, starts.shifts, starts.beta])  # (starts, d)
    endless = np.full(theta.shape[1], np.inf)
    low, high = -endless, endless
    if bounds:
        low, high = (np.hstack([end.xi, end.shifts, end.beta]) for end in bounds)
    M, linear = starts.xi.shape[1], starts.xi.shape[1] + starts.shifts.shape[1]
    solved = np.isinf(low) & np.isinf(high) & (np.arange(len(low)) < linear)

    shared = likelihood.u.ndim == 2
    likelihood = Bilinear(*(field[None] for field in likelihood)) if shared else likelihood
    here = _expand(likelihood, np.clip(theta, low, high), solved, low, high)
    length, rising = np.ones(len(theta)), here.gain > 0
    for _ in range(MAX_STEPS):
        if not len(rows := np.flatnonzero(rising)):
            break
        trial = np.clip(here.theta[rows] + length[rows, None] * here.step[rows], low, high)
        own = likelihood if shared else Bilinear(*(field[rows] for field in likelihood))
        there = _expand(own, trial, solved, low, high)
        noise = ROUNDING * np.maximum(np.abs(here.value[rows]), 1)
        # The step that gains only rounding is still taken, since it doubles the correct digits.
        rising[rows] = length[rows] * here.gain[rows] > noise
        taken = there.value > here.value[rows] - noise * ~rising[rows]
        length[rows] = np.where(taken, np.minimum(4 * length[rows], 1), length[rows] / 4)
        for mine, theirs in zip(here, there, strict=True):
            mine[rows[taken]] = theirs[taken]
    status = np.where(rising, Ending.STILL_RISING, Ending.CONVERGED)
    return Optimum(Params(*np.split(here.theta, [M, linear], axis=1)), here.value, status)


class _Expansion(NamedTuple):
    theta: np.ndarray  # (starts, d): (xi, shifts, beta)
    value: np.ndarray  # (starts,)
    step: np.ndarray  # (starts, d): Newton's, in the entries that are not solved for
    gain: np.ndarray  # (starts,): what the step would gain, were the likelihood quadratic


def _expand(
    likelihood: Bilinear, theta: np.ndarray, solved: np.ndarray, low: np.ndarray, high: np.ndarray
) -> _Expansion:
    """Move the `solved` entries of each theta to their maximum, and find the next step.

    The likelihood has a first axis, of length 1 if the starts share it.
    """
    u, V, shift_u, cross, shift_V = likelihood
    (M, k), S, count = u.shape[1:], shift_u.shape[1], len(theta)
    of_xi, of_shifts, of_beta, linear = slice(M), slice(M, M + S), slice(M + S, None), slice(M + S)
    xi, shifts, beta = theta[:, of_xi], theta[:, of_shifts], theta[:, of_beta]  # views

    # Fisher's information, filled in its upper blocks and then mirrored.
    information = np.zeros((count, M + S + k, M + S + k))
    V_beta = _matvec(V.reshape(len(V), M * k * M, k), beta).reshape(count, M, k, M)
    information[:, of_xi, of_xi] = np.einsum("sk,slkm->slm", beta, V_beta)
    information[:, of_xi, of_shifts] = np.einsum("sk,slkt->slt", beta, cross)
    information[:, of_shifts, of_xi] = information[:, of_xi, of_shifts].mT
    information[:, of_shifts, of_shifts] = shift_V
    A, a = (
        information[:, linear, linear],
        np.hstack([_matvec(u, beta), np.broadcast_to(shift_u, (count, S))]),
    )
    free, searched = np.flatnonzero(solved), np.flatnonzero(~solved)
    root = inverse_roots(A[:, free[:, None], free])[0]
    theta[:, free] = 0
    theta[:, free] = _matvec(root, _matvec(root.mT, (a - _matvec(A, theta[:, linear]))[:, free]))
    linear_slope = a - _matvec(A, theta[:, linear])
    value = np.sum(theta[:, linear] * (a + linear_slope), axis=1) / 2
    # Terms that cancel leave rounding errors. Charge for those, or the search would seek them out.
    value -= np.finfo(float).eps * np.sum(theta[:, linear] ** 2 * np.diagonal(A, 0, 1, 2), axis=1)

    V_xi = _matvec(V.reshape(len(V), M, k * M * k).mT, xi).reshape(count, k, M, k)
    information[:, of_beta, of_beta] = np.einsum("sm,skmj->skj", xi, V_xi)
    information[:, of_xi, of_beta] = np.einsum("sl,slkm->smk", xi, V_beta)
    information[:, of_shifts, of_beta] = np.einsum("sl,slkt->stk", xi, cross)
    information[:, of_beta, linear] = information[:, linear, of_beta].mT
    residual = u - np.einsum("slkm,sm->slk", V_beta, xi) - np.einsum("slkt,st->slk", cross, shifts)
    slope = np.hstack([linear_slope, _matvec(residual.mT, xi)])
    curvature = information.copy()
    curvature[:, of_xi, of_beta] -= residual
    curvature[:, of_beta, of_xi] -= residual.mT

    def profiled(matrix: np.ndarray) -> np.ndarray:
        coupling = root.mT @ matrix[:, free[:, None], searched]
        return matrix[:, searched[:, None], searched] - coupling.mT @ coupling

    # Step only where the information is not zero, and so never along the ridge (c xi, beta / c).
    blocked = np.where(slope > 0, theta >= high, theta <= low)
    diagonal = np.where(blocked, 0, np.diagonal(information, 0, 1, 2))[:, searched]
    axes = inverse_roots(profiled(information), diagonal=diagonal)[0]
    bends, rotation = np.linalg.eigh(axes.mT @ profiled(curvature) @ axes)
    axes = axes @ rotation / np.sqrt(np.maximum(np.abs(bends), LEAST_CURVATURE))[:, None]
    pull, step = _matvec(axes.mT, slope[:, searched]), np.zeros_like(theta)
    step[:, searched] = _matvec(axes, pull)
    return _Expansion(theta, value, step, np.sum(pull**2, axis=1) / 2)


def _matvec(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
