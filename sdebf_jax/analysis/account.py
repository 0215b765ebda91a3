"""What a `Fit` and a `Ranking` both tell of their model, in the user's terms."""

import abc
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from sdebf_jax.analysis.allowed import allowed
from sdebf_jax.analysis.equation import DriftPoint, equation
from sdebf_jax.fitting.quantities import quantities
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.prepared import Comparable, as_plain
from sdebf_jax.inference.residuals import pieces, sigma
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd


class Account(abc.ABC):
    """One model at its maximum, which for a ranking is the best one. Allowances override parts."""

    if TYPE_CHECKING:  # a field of each subclass
        prepared: Comparable

    @property
    @abc.abstractmethod
    def _fitted(self) -> Fitted:
        """The plain model, in the coordinates of the search."""

    @abc.abstractmethod
    def _coefficients(self) -> DriftPoint | None:
        """Those that the equation shows, or None if the drift has none in the data's units."""

    @functools.cached_property
    @float64()
    def quantities(self) -> dict[str, Estimate]:
        """The model in the user's terms, with 95% intervals.

        A linear drift has "rate", "level" and "half_life" at the covariates' means, and with shifts
        "level:NAME" for one unit of each column. "sigma" is the diffusion's constant factor.
        """
        return quantities(as_plain(self.prepared), self._fitted)

    @functools.cached_property
    @float64()
    def equation(self) -> str:
        """The model in the data's own names and units, as a few lines of text."""
        if (point := self._coefficients()) is None:
            name = self._fitted.summary.drift.name
            return f"The drift {name!r} needs `fit` to be written in these units."
        return equation(self.prepared, point, self.quantities)

    @property
    def allowances(self) -> dict[str, Any]:
        """What was allowed for, as each option turned out on these data, and as "text"."""
        return allowed(self.prepared)

    @float64()
    def residuals(self) -> "pd.DataFrame":
        """A row for each increment used, under the model's maximum likelihood drift.

        The columns are id, time, state, dt, drift, sigma and residual, which is
        (dx - drift dt) / (sigma sqrt(dt)). The index is the row of the panel's `to_frame()`.
        With allowances, drift and sigma restate the filter's prediction of the next reading.
        """
        import pandas as pd

        increments, noise, fitted = self.prepared.increments, self.prepared.noise, self._fitted
        panel, rows, blocks = increments.panel, np.flatnonzero(increments.used), pieces(increments)
        drift, spread = np.hstack([[fitted.drift(b.x, b.g), sigma(noise, b)] for b in blocks])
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

    def individuals(self) -> "pd.DataFrame":
        """A row for each individual: its increments, and its own departure in each random effect.

        Each effect's column has the name and the units of the estimate "sd:NAME". The departures
        are the most probable ones, so they are shrunk towards zero.
        """
        import pandas as pd

        increments = self.prepared.increments
        panel, active = increments.panel, increments.active
        counts = np.add.reduceat(increments.used, panel.offsets[:-1], dtype=int)[active]
        index = pd.Index(panel.ids[active], name="id")
        return pd.DataFrame({"increments": counts, **self.own_effects}, index)

    @property
    def own_effects(self) -> dict[str, np.ndarray]:
        """The columns of `individuals` that hold effects, as arrays."""
        factors, active = self.prepared.noise.factors, self.prepared.increments.active
        return {} if factors is None else {"sigma": np.log(factors[active])}

    def _shared_json(self) -> dict[str, Any]:
        return {
            "equation": self.equation,
            "allowances": self.allowances,
            "estimates": {name: one._asdict() for name, one in self.quantities.items()},
            "device": self.prepared.device,
            "data": self.prepared.increments.counts(),
            "diffusion": self.prepared.noise.at(self.quantities).to_dict(),
        }
