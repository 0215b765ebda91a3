"""One model at its mode, followed through the data: innovations and each individual's effects."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.mixed.mode import Mode, pool

if TYPE_CHECKING:
    import pandas as pd


class Tracks:
    """The filter's pass over m increments, with each individual at its own most probable effects.

    Attributes:
        mode: The parameters.
        pooled: The expansion there.
        innovation: (m,): the reading at the end of each increment, less its prediction.
        sd: (m,): the standard deviation of that.
        z: (m,): their ratio, which is independent N(0, 1) under the model.
    """

    def __init__(self, mode: Mode) -> None:
        self.mode, self.family, self.readings = mode, mode.family, mode.family.readings
        self.pooled = pool(mode.evaluator, mode.point)
        self.innovation, variance = self.pooled.expansion.innovations
        self.sd = np.sqrt(variance)
        self.z = self.innovation / self.sd

    @property
    def predicted(self) -> np.ndarray:
        """(m,): the reading at the end of each increment, as the earlier ones predict it."""
        block = self.readings.block
        return block.x + block.dx - self.innovation

    @functools.cached_property
    def own(self) -> dict[str, np.ndarray]:
        """(n,) for each random effect: each individual's departure from the population.

        They have the names and the units of the estimates "sd:NAME".
        """
        family, theta, readings = self.family, self.mode.point.theta, self.readings
        rest, found = family.form.params(theta).nuisance, {}
        rate = -family.slope(theta) if family.affine and family.drift.size == 2 else None
        if rest.level_variance:
            level = self.pooled.expansion.level
            found = {"rate": level} if rate is None else {"level": level / rate}
        for spread, eta in zip(family.spreads, self.pooled.eta.T, strict=True):
            if spread.name == "level":
                start = rest.start[0] + rest.start[1:] @ readings.g[:, readings.firsts]
                eta = eta + rest.link * (readings.block.x[readings.firsts] - start)
            unit = rate if spread.name == "rate" and rate is not None else spread.unit
            found |= {spread.name: eta * unit} if spread.sd != 0 else {}
        return found

    def to_frame(self) -> "pd.DataFrame":
        """The table of `Ranking.residuals`, with the prediction written as a drift and a sigma."""
        import pandas as pd

        block, rows, panel = self.readings.block, self.readings.rows, self.readings.increments.panel
        columns = {
            "id": panel.ids[block.individual],
            "time": panel.time[rows],
            "state": block.x,
            "dt": block.dt,
            "drift": (block.dx - self.innovation) / block.dt,
            "sigma": self.sd / np.sqrt(block.dt),
            "residual": self.z,
        }
        return pd.DataFrame(columns, index=pd.Index(rows, name="row"))
