"""Passes over the increments on the host, for residuals: a piece at a time, with their sigma."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sdebf_jax.data.increments import Block, Increments
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.model import bases
from sdebf_jax.model.drifts import PILOT
from sdebf_jax.runtime import float64

ELEMENTS = 2**19  # of working space for one piece of a pass


def sigma(diffusion: FittedDiffusion, block: Block) -> np.ndarray:
    """The diffusion coefficient of each increment."""
    return diffusion.base(block) * shape(diffusion, block.x)


def shape(diffusion: FittedDiffusion, x: np.ndarray) -> np.ndarray | float:
    """The factor of sigma that depends on the state."""
    if diffusion.family == "function":
        return in_pieces(functools.partial(bases.evaluate, diffusion.shape), x)
    return x**diffusion.power if diffusion.power else 1.0


def pieces(increments: Increments, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    """The used increments that start at rows `start:stop`, in order and without padding."""
    stop = len(increments.used) if stop is None else stop
    step = ELEMENTS // (8 + len(increments.names))
    for first in range(start, stop, step):
        rows = first + np.flatnonzero(increments.used[first : min(first + step, stop)])
        if len(rows):
            yield increments.at(rows)


@float64()
def in_pieces(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    """Call a compiled function of the state on arrays of one length only."""
    padded = np.pad(x, (0, -len(x) % PILOT), "edge").reshape(-1, PILOT)
    return np.concatenate([np.asarray(function(part)) for part in padded], axis=-1)[..., : len(x)]
