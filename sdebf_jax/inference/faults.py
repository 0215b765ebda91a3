"""Find the observations that made a sum over a panel infinite or NaN."""

from collections.abc import Sequence

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.drifts import Drift
from sdebf_jax.wording import some

_BLOCK = 2**16  # increments examined at a time
_NAMED = 20  # most individuals that a message lists


def explain(
    increments: Increments,
    drifts: Sequence[Drift],
    placed: Sequence[Basis | Curve],
    diffusion: FittedDiffusion,
) -> None:
    """Raise the error that says why a sum is not finite."""
    panel = increments.panel
    found: dict[str, list[np.ndarray]] = {}
    for index, block in enumerate(increments.blocks(_BLOCK)):
        shape = np.asarray(diffusion.shape(block.x))
        faults = {
            f"The diffusion {diffusion.family!r} is not positive": ~((shape > 0) & (shape < np.inf))
        }
        for drift, one in zip(drifts, placed, strict=True):
            if isinstance(one, Basis):
                finite = np.isfinite(one.psi(block.x)).all(axis=0)
                faults[f"The drift {drift.name!r} is undefined"] = ~finite
        for fault, where in faults.items():
            if (where := where & (block.dt > 0)).any():
                found.setdefault(fault, []).append(index * _BLOCK + np.flatnonzero(where))
    for fault, parts in found.items():
        rows = np.concatenate(parts)
        owners = panel.ids[np.unique(panel.owner(rows))]
        extent = ""
        if len(rows) > 1:
            noun = "individuals" if len(owners) > 1 else "individual"
            extent = (
                f" That holds at {len(rows):,} observations, of {len(owners):,} {noun}: "
                f"{some(owners[: _NAMED + 1], _NAMED)}."
            )
        raise ValueError(
            f"{fault} at the state {panel.state[rows[0]]:g}, in {panel.describe(rows[0])}."
            f"{extent} Choose another family, or shift the state."
        )
    raise ValueError("The data overflow float64. Rescale the state, the time or the covariates.")
