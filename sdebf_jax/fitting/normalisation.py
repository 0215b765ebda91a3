"""From the optimiser's coordinates to the coefficients of the drift as the user wrote it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.fitting import continuation
from sdebf_jax.fitting.optimum import Optimum, basis_optimum, curve_optimum
from sdebf_jax.fitting.units import raw_terms
from sdebf_jax.inference.least_squares import with_tangents
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import families
from sdebf_jax.model.bases import Basis

PROBES = 256  # quantiles of the states, at which two forms of a curve are matched


class Rewritten(NamedTuple):
    """A weight times the optimum's curve, written as size x b(x; beta)."""

    beta: np.ndarray
    size: float
    free: bool  # beta cannot take the size, which is then a parameter and not 1
    gradient: np.ndarray  # of (size, beta) in (weight, outer); NaN where the curve leaves one open


def optimum(
    summary: Summary, subset: Subsets, states: np.ndarray, seed: int
) -> tuple[Optimum, Callable[[float], Rewritten]]:
    """A model's maximum, and the function that rewrites its curve times a weight."""
    placed = summary.placed
    if isinstance(placed, Basis):
        best = basis_optimum(summary, subset, seed)
        return best, functools.partial(_from_basis, placed, best)
    probes = np.quantile(states, np.linspace(0, 1, PROBES))
    # A family that absorbs the state's origin or unit is searched on the standardised state.
    frames = [(0.0, 1.0)]
    if placed.standard.func is families.standardised:
        frames.insert(0, (float(placed.standard.args[1]), float(placed.standard.args[2])))
    for centre, scale in frames:
        framed = Partial(_in_frame, placed.b, centre, scale)
        best = curve_optimum(summary, subset, framed, (probes - centre) / scale, seed)
        if raw := continuation.unstandardised(placed.b, best.outer, probes, centre, scale):
            rows = np.asarray(with_tangents(placed.b, best.outer, (probes - centre) / scale))
            return best, functools.partial(_from_curve, placed.b, probes, rows, *raw)
    raise ValueError(f"The drift {summary.drift.name!r} is not differentiable at its best fit.")


def _in_frame(b: Partial, centre: float, scale: float, x: jax.Array, beta: jax.Array) -> jax.Array:
    return b((x - centre) / scale, beta)


def _from_basis(basis: Basis, best: Optimum, weight: float) -> Rewritten:
    terms = raw_terms(basis, best.layout.outer_map()[0].T).T
    slopes = np.column_stack([terms @ best.outer, weight * terms])
    return Rewritten(weight * slopes[:, 0], 1.0, False, np.pad(slopes, ((1, 0), (0, 0))))


def _from_curve(
    b: Partial, probes: np.ndarray, rows: np.ndarray, beta: np.ndarray, factor: float, weight: float
) -> Rewritten:
    """`rows` are the optimum's curve, which is `factor` b(x; beta), and its tangents."""
    absorbed = continuation.multiplied(b, beta, probes, weight * factor)
    free = absorbed is None
    beta, size = (beta, weight * factor) if absorbed is None else (absorbed, 1.0)
    curve, *slopes = np.asarray(with_tangents(b, beta, probes))
    jacobian = np.column_stack([curve * free, *(size * slope for slope in slopes)])
    gradient = continuation.solve(jacobian, np.column_stack([rows[0], weight * rows[1:].T]))
    lengths = np.linalg.norm(jacobian, axis=0)
    unit = jacobian / np.where(lengths > 0, lengths, 1)
    open_ = np.diagonal(continuation.solve(unit, unit)) < 1 - 1e-3
    open_[0] &= free
    gradient[open_] = np.nan
    return Rewritten(np.array(beta), size, free, gradient)
