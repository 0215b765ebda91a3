"""A fitted model's residuals and individuals, as tables for users."""

from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import pieces, sigma
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd


@float64()
def residual_table(prepared: Prepared, fitted: Fitted) -> "pd.DataFrame":
    """Each increment that was used, by the row of the panel at which it starts."""
    import pandas as pd

    increments, panel = prepared.increments, prepared.increments.panel
    rows, blocks = np.flatnonzero(increments.used), pieces(increments)
    drift, spread = np.hstack([[fitted.drift(b.x, b.g), sigma(prepared.noise, b)] for b in blocks])
    dx, dt = (values[rows + 1] - values[rows] for values in (panel.state, panel.time))
    columns = {
        "id": np.repeat(panel.ids, np.diff(panel.offsets))[rows],
        "time": panel.time[rows],
        "state": panel.state[rows],
        "dt": dt,
        "drift": drift,
        "sigma": spread,
        "residual": (dx - drift * dt) / (spread * np.sqrt(dt)),
    }
    return pd.DataFrame(columns, index=pd.Index(rows, name="row"))


def own_sigmas(prepared: Prepared) -> dict[str, np.ndarray]:
    """The one effect in which a plain model's individuals may differ: log sigma."""
    factors = prepared.noise.factors
    return {} if factors is None else {"sigma": np.log(factors[prepared.increments.active])}


def individual_table(increments: Increments, own: dict[str, np.ndarray]) -> "pd.DataFrame":
    """Each individual that has an increment, with its effects `own`."""
    import pandas as pd

    panel, active = increments.panel, increments.active
    counts = np.add.reduceat(increments.used, panel.offsets[:-1], dtype=int)[active]
    return pd.DataFrame({"increments": counts, **own}, pd.Index(panel.ids[active], name="id"))
