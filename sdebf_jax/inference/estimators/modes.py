"""Find the modes of a log density from many starts at once.

Newton's method runs on finite differences, taken in each start's own metric. That needs only the
compiled density, steps over kinks and keeps its accuracy however sharp the mode.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LogDensity = Callable[[np.ndarray], np.ndarray]  # (points, d) -> (points,)

MAX_STEPS = 80
NEGLIGIBLE = 14.0  # nats of mass below the best mode
SPACING = 0.3  # of the differences, in standard deviations
SETTLED_GAIN = 0.02  # nats in one step
WARM_UP, PATIENCE = 4, 12  # steps before a start may be given up, and may stop with a moving metric
MAX_GROWTH = 16  # of a variance in one step, and its shrinkage beside a wall of zero density
STEP_LENGTHS = np.array([4, 2, 1, 0.5, 0.15, 0.03])


class Modes(NamedTuple):
    """Laplace approximations, heaviest first."""

    point: np.ndarray  # (modes, d)
    root: np.ndarray  # (modes, d, d): covariance = root @ root'
    log_mass: np.ndarray  # (modes,), up to a constant


def find_modes(log_density: LogDensity, starts: np.ndarray, antipodal: bool = False) -> Modes:
    """Climb from `starts` (count, d) in a space where the prior has about unit scale.

    Args:
        log_density: May be -inf, but not at every start.
        starts: Where to begin.
        antipodal: Opposite points are the same.
    """
    count, d = starts.shape
    first, second = np.triu_indices(d, 1)
    eye = np.eye(d)
    stencil = SPACING * np.vstack([eye, -eye, eye[first] + eye[second]])

    def values(points: np.ndarray) -> np.ndarray:
        return log_density(points.reshape(-1, d)).reshape(points.shape[:2])

    point, root = starts.copy(), np.tile(0.1 * eye, (count, 1, 1))
    height = log_density(point)
    distinct, moving = np.isfinite(height), np.isfinite(height)
    for step in range(MAX_STEPS):
        at = np.flatnonzero(moving)
        if not len(at):
            break
        rise = values(point[at, None] + stencil @ root[at].mT) - height[at, None]
        walled = ~np.isfinite(rise).all(axis=1)
        rise[walled] = 0
        up, down, both = rise[:, :d], rise[:, d : 2 * d], rise[:, 2 * d :]
        bend = -(up + down)[:, :, None] * eye
        bend[:, first, second] = bend[:, second, first] = up[:, first] + up[:, second] - both
        curvature, axes = np.linalg.eigh(bend / SPACING**2)
        frame = root[at] @ axes
        # No direction may grow fast, or become much wider than the prior.
        floor = np.maximum(0.5 * np.sum(frame**2, axis=1), 1 / MAX_GROWTH)
        curvature = np.where(walled[:, None], MAX_GROWTH, np.maximum(np.abs(curvature), floor))
        slope = np.einsum("sij,si->sj", axes, (up - down) / (2 * SPACING))
        newton = np.einsum("sij,sj->si", frame, slope / curvature)
        trials = point[at, None] + STEP_LENGTHS[:, None] * newton[:, None]
        reached = values(trials)
        best = reached.argmax(axis=1)
        gain = np.maximum(reached.max(axis=1) - height[at], 0)
        point[at[gain > 0]] = trials[gain > 0, best[gain > 0]]
        height[at] += gain
        root[at] = frame / np.sqrt(curvature)[:, None]

        settled = (np.abs(np.log(curvature)).max(axis=1) < 1) | (step > PATIENCE)
        hopeless = (step > WARM_UP) & (height[at] + 30 * gain < height.max() - 4 * NEGLIGIBLE)
        moving[at] = ~(((gain < SETTLED_GAIN) & settled) | hopeless)
        live = np.flatnonzero(distinct)[np.argsort(-height[distinct])]
        distinct[live] = ~_repeats(point[live], root[live], antipodal)
        moving &= distinct

    log_mass = np.where(distinct, height + np.linalg.slogdet(root)[1], -np.inf)
    order = np.argsort(-log_mass)[: np.count_nonzero(log_mass > log_mass.max() - NEGLIGIBLE)]
    return Modes(point[order], root[order], log_mass[order])


def _repeats(point: np.ndarray, root: np.ndarray, antipodal: bool) -> np.ndarray:
    """Whether each point lies within a standard deviation of an earlier one."""
    signs = np.where(antipodal & (point @ point.T < 0), -1, 1)
    offsets = signs[:, :, None] * point[None] - point[:, None]
    distance = np.sum((offsets @ np.linalg.inv(root).mT) ** 2, axis=2)
    return np.tril(np.maximum(distance, distance.T) < 1, -1).any(axis=1)
