"""Advice that several checks give, written once so that it agrees."""

import numpy as np

from sdebf_jax.checks.sample import Residuals
from sdebf_jax.model.allowances import PAPER

APART = 3.0  # usual gaps between neighbouring values, by which a code lies off the scale
PILED = 0.05  # the share of the readings at one extreme that shows an end of the scale


def allow(data: Residuals, how: str) -> str:
    """Switch on the allowance that cures a finding. `how` names its flag."""
    if data.prepared.allowances == PAPER and data.prepared.noise.scale_estimated:
        return "Leave out --plain, so that the model allows for it."
    return f"To allow for it, {how}."


def scale_end(data: Residuals) -> str | None:
    """The advice for readings that pile up at a floor or a ceiling, or None if they do not."""
    x = data.block.x
    for end in (x.min(), x.max()):
        if _piled(x, end) and not is_code(data, end):
            return (
                f"Many readings are at {end:.12g}, an end of the scale, which the model lacks. "
                "Keep them, and transform the state or average it over longer steps."
            )
    return None


def other_diffusion(data: Residuals) -> str:
    """The advice for a spread that follows the state."""
    noise = data.prepared.noise
    if noise.comparison is not None or noise.power_error is not None or data.block.x.min() <= 0:
        return "Try a transformed state."
    return "Try --diffusion auto, or a transformed state."


def is_code(data: Residuals, value: float) -> bool:
    """Whether a value lies far off the scale, as a code for a missing reading does.

    A floor or a ceiling, such as the zero of a count, has other readings close to it. Many
    zeros are a floor even where it has none.
    """
    state, others = data.increments.panel.state, data.block.x[data.block.x != value]
    spacings = np.diff(np.unique(others))
    if not len(spacings) or (value == 0 and _piled(data.block.x, value)):
        return False
    low, high = np.quantile(others, [0.25, 0.75])
    gap = np.abs(state[state != value] - value).min()
    return bool(gap > max(high - low, APART * np.median(spacings)))


def _piled(x: np.ndarray, value: float) -> bool:
    return bool(np.count_nonzero(x == value) > max(PILED * len(x), 2))
