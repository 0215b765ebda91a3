"""About how much a curved drift's evidence loses because the filter takes each law to be normal.

Over a time t, the drift's curvature gives the state a skewness of b'' sigma t^(3/2), which
measurement error dilutes. A normal law that ignores a skewness s loses s^2 / 12 nats.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.special import exprel

from sdebf_jax.kernels.filter import derivatives
from sdebf_jax.mixed.mode import Mode


@np.errstate(all="ignore")
def lost(mode: Mode) -> float:
    """In nats, for the population's drift at a mode."""
    family, readings = mode.family, mode.family.readings
    if family.affine or not family.setting.exact:
        return 0.0
    x, _, dt, time, _ = readings.spaced()
    _, _, beta, rest = family.form.params(mode.point.theta)
    at = family.placed.b, family.setting.shape, x, time, beta, rest.power
    slope, curvature, shape = jax.device_get(_local(*at))
    t = dt * exprel(-np.abs(slope) * dt)  # the drift forgets what happened before
    variance = rest.variance * shape * t
    skewness = curvature * t * variance**2 / (variance + rest.error) ** 1.5
    return float(np.nan_to_num(skewness**2).mean() * len(readings.rows) / 12)


@jax.jit
def _local(
    b: Partial, shape: Partial, x: jax.Array, time: jax.Array, beta: jax.Array, power: jax.Array
) -> tuple[jax.Array, ...]:
    """b', b'' and s^2 at the states x."""
    _, slope, curvature = derivatives(lambda x: b(x, beta, time) + jnp.zeros_like(x), x, 2)
    return slope, curvature, shape(x, power)
