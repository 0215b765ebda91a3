"""Rewrite a non-linear drift's coefficients for another origin, unit or factor.

Nothing is known of the family but its derivatives, so the coefficients are followed through small
changes, with Gauss-Newton steps that keep the curve where it is.
"""

from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.origins import with_tangents

MAX_TRIES = 600
CORRECTIONS = 8
MISFIT = 1e-9  # relative to the curve, if rounding allows


def unstandardised(
    b: Partial, beta: np.ndarray, states: np.ndarray, centre: float, scale: float
) -> tuple[np.ndarray, float] | None:
    """(beta', factor) with factor b(x, beta') = b((x - centre) / scale, beta), if there are any."""
    z = (states - centre) / scale
    wanted = np.asarray(with_tangents(b, beta, z))[0]

    def at(x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.asarray(with_tangents(b, theta[:-1], x))
        return theta[-1] * rows[0] - wanted, np.vstack([theta[-1] * rows[1:], rows[0]]).T

    size = float(np.linalg.norm(wanted))
    found = _follow(lambda t, theta: at(z * scale**t, theta), np.append(beta, 1.0), size)
    if found is not None:
        found = _follow(lambda t, theta: at(states - (1 - t) * centre, theta), found, size)
    return None if found is None else (found[:-1], float(found[-1]))


def multiplied(
    b: Partial, beta: np.ndarray, states: np.ndarray, factor: float
) -> np.ndarray | None:
    """beta' with b(x, beta') = factor b(x, beta), if the family has one."""
    curve, *slopes = np.asarray(with_tangents(b, beta, states))
    if not slopes:
        return None
    growth = solve(np.transpose(slopes), curve)
    if not np.linalg.norm(growth @ slopes - curve) <= MISFIT * np.linalg.norm(curve):
        return None

    def at(t: float, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, now = np.asarray(with_tangents(b, beta, states)), abs(factor) ** t
        return rows[0] / now - curve, rows[1:].T / now

    # Most often some coefficients simply take the factor, which may then be negative too.
    direct = np.where(np.isclose(growth, beta, rtol=1e-3, atol=0), factor * beta, beta)
    reached = np.asarray(with_tangents(b, direct, states))[0] / factor
    if np.linalg.norm(reached - curve) <= MISFIT * np.linalg.norm(curve):
        return direct
    return _follow(at, beta, float(np.linalg.norm(curve))) if factor > 0 else None


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Least squares that ignores the units of the matrix's columns."""
    lengths = np.linalg.norm(matrix, axis=0)
    lengths[lengths == 0] = 1
    return (np.linalg.lstsq(matrix / lengths, right, rcond=1e-12)[0].T / lengths).T


def _follow(
    equations: Callable[[float, np.ndarray], tuple[np.ndarray, np.ndarray]],
    theta: np.ndarray,
    size: float,
) -> np.ndarray | None:
    """Carry a root of `equations(t, theta)` -> (misfit, Jacobian) from t = 0 to t = 1."""

    def corrected(t: float, theta: np.ndarray) -> np.ndarray | None:
        limit = 0.5 * size  # a guess that is further off may slide to another branch
        for _ in range(CORRECTIONS):
            misfit, jacobian = equations(t, theta)
            distance = float(np.linalg.norm(misfit))
            if not (distance <= limit and np.isfinite(jacobian).all()):
                return None
            if distance <= MISFIT * size + 1e-15 * np.linalg.norm(jacobian * theta):
                return theta
            theta, limit = theta - solve(jacobian, misfit), distance
        return None

    t, step, velocity = 0.0, 1.0, np.zeros_like(theta)
    with np.errstate(all="ignore"):
        for _ in range(MAX_TRIES):
            step = min(step, 1 - t)
            found = corrected(t + step, theta + step * velocity)
            if found is None:
                step /= 2
            elif step == 1 - t:
                return found
            else:
                t, step, velocity, theta = t + step, 2 * step, (found - theta) / step, found
            if step < 1e-14:
                break
    return None
