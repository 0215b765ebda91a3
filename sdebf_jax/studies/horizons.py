"""Convergence as the horizon T grows at a fixed step.

If the truth is ergodic, delta(T) = delta T + constant. Then log I / (nT) -> -delta, with the rates
of a growing n, whichever of n and T grows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.studies import rates
from sdebf_jax.studies.grid import HORIZON
from sdebf_jax.studies.rates import Rates
from sdebf_jax.studies.result import Sweep


class HorizonRates(NamedTuple):
    """One model in the cells that differ only in their horizons. Limits are per unit of time."""

    at: dict[str, Any]  # the grid's other settings
    name: str
    horizon: np.ndarray  # increasing
    delta: np.ndarray  # delta(T) at each
    delta_per_time: float  # the gain in delta(T) per unit of time at large T
    delta_per_time_error: float
    in_horizon: dict[int, Rates]  # as T grows, for each n
    in_total: Rates  # as nT grows, over every n and T


def horizon_rates(cells: Sequence[Sweep]) -> list[HorizonRates]:
    """For each model of cells that have the same n and replicates, and differ only in T."""
    cells = sorted(cells, key=horizon_of)
    horizon, n = np.array([horizon_of(cell) for cell in cells]), cells[0].n
    at = {key: value for key, value in cells[0].at.items() if key != HORIZON}
    total = np.outer(n, horizon)  # (len(n), horizons)
    order = np.argsort(total, axis=None, kind="stable")
    found = []
    for models in zip(*(cell.models for cell in cells), strict=True):
        log_in = np.stack([model.trusted for model in models], axis=2)  # (replicates, *total.shape)
        delta, d = np.array([model.delta for model in models]), models[-1].limit.dimension
        gain = rates.limit(delta[None], horizon, 0).value
        # As if the two deltas behind the gain were independent. They share paths, so it is less.
        j = rates.earlier(horizon)
        error = np.hypot(models[-1].delta_error, models[j].delta_error) / (horizon[-1] - horizon[j])
        each = [
            rates.convergence(log_in[:, i], total[i], delta / horizon, error, d)
            for i in range(len(n))
        ]
        pooled = rates.convergence(
            log_in.reshape(len(log_in), -1)[:, order],
            total.ravel()[order],
            np.tile(delta / horizon, len(n))[order],
            error,
            d,
        )
        in_horizon = {
            size: one._replace(fitted_from=one.fitted_from / size)
            for size, one in zip(n.tolist(), each, strict=True)
        }
        # The limit needs both ends of a gain to share n, or delta(T)'s constant would stay in it.
        pooled = pooled._replace(limit=each[-1].limit, discrepancy=each[-1].discrepancy)
        found.append(
            HorizonRates(at, models[0].name, horizon, delta, gain, float(error), in_horizon, pooled)
        )
    return found


def horizon_of(cell: Sweep) -> float:
    """T, which may have been written as a list of one."""
    return float(np.max(cell.at[HORIZON]))
