"""The residuals of a model with allowances: each reading less what the earlier ones predict."""

import functools
import math

import numpy as np

from sdebf_jax.checks.excerpt import Excerpt
from sdebf_jax.checks.sample import DIFFERENCE, Allowance, RateSteps, Residuals, earlier
from sdebf_jax.mixed.described import Described
from sdebf_jax.mixed.mode import pool
from sdebf_jax.mixed.tracks import Tracks
from sdebf_jax.runtime import float64


class Innovations(Residuals):
    """The filter's innovations on every increment, with the random effects learnt as they come.

    Attributes:
        tracks: The filter's pass.
        parameters: How many coefficients the drift has.
    """

    @float64()
    def __init__(self, described: Described) -> None:
        self.tracks = tracks = described.tracks
        at, readings, none = tracks.family.at, tracks.readings, tracks.readings.rows[:0]
        self.parameters = int(tracks.mode.free[np.concatenate([at.xi, at.shifts, at.beta])].sum())
        read = Excerpt(readings.rows, readings.block, none, none)
        super().__init__(described.data, read, *_without_hindsight(tracks))

    def allows(self, allowance: Allowance) -> bool:
        setting = self.tracks.family.setting
        others = {"error": bool(setting.allowances.measurement_error), "long steps": setting.exact}
        others["responses"] = not self._common_responses
        return others.get(allowance, allowance in setting.own)

    @functools.cached_property
    def design(self) -> np.ndarray:
        """(2, m): the regressors of a straight line in the state, which stands for any drift."""
        x = self.block.x - np.average(self.block.x, weights=self.unit**2)
        return np.array([self.unit, x * self.unit])

    @property
    def responses(self) -> tuple[list[str], np.ndarray]:
        """The names and regressors of the estimates that are the same for every individual."""
        lines = zip(("level", "rate"), self.design, strict=True)
        found = {
            f"the {name}": line
            for name, line in lines
            if name not in self.tracks.family.setting.own
        }
        found |= self._common_responses
        return list(found), np.array(list(found.values()))

    @functools.cached_property
    def _common_responses(self) -> dict[str, np.ndarray]:
        """(m,) for each term that varies in time and has no random effect: its regressor."""
        setting, readings = self.tracks.family.setting, self.tracks.readings
        own, found = {(one.shift, one.column) for one in setting.responses}, {}
        for shift, columns in zip((False, True), setting.roles, strict=True):
            for j in np.flatnonzero(columns & readings.varies_in_time):
                if (shift, j) not in own:
                    name = ("shift:" if shift else "") + self.increments.names[j]
                    found[f"the effect of {name!r}"] = (
                        readings.g[j] * self.design[0 if shift else 1]
                    )
        return found

    @property
    def chi_square(self) -> tuple[float, int]:
        return self.size**2 * len(self.z), len(self.z) - self.parameters

    @functools.cached_property
    def rate_steps(self) -> RateSteps:
        """db / dx times dt, by a finite difference, with the error of a straight line's slope."""
        tracks, dt, time = self.tracks, self.block.dt, self.increments.panel.time[self.rows]
        placed, beta = tracks.family.placed, tracks.mode.point.theta[tracks.family.at.beta]
        x, step = self.block.x, DIFFERENCE * tracks.readings.units.spread
        if placed.level != "added" and "level" in tracks.own:
            level = tracks.own["level"][tracks.readings.owner]
            x = x - level if placed.level == "shifted" else x / np.exp(level)
        slope = np.asarray(placed.b(x + step, beta, time) - placed.b(x, beta, time)) / step
        information = self.design[1] @ self.design[1]
        return RateSteps(slope * dt, dt.mean() / math.sqrt(information) if information else 0.0)


def _without_hindsight(tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """The innovations (m,) and their sds, had the drift's random effects not been fitted first.

    An effect that is fitted to a whole short path makes its innovations small and correlated.
    To first order, those at an effect of zero are y = a zeta + e, with the effect zeta and each e
    standard normal. Taking from y what its earlier values say of zeta leaves independent normals.
    """
    mode, family, readings = tracks.mode, tracks.family, tracks.readings
    (theta, eta), y, lines = mode.point, tracks.z, []
    for j, sd in enumerate(family.sds(theta)):
        if sd > 0 and family.spreads[j].entry != family.at.nuisance.own_log_sigma:
            moved = mode.point._replace(eta=eta + DIFFERENCE * sd * np.eye(eta.shape[1])[[j]])
            innovation = pool(mode.evaluator, moved).expansion.innovations[0]
            lines.append((tracks.innovation - innovation) / (DIFFERENCE * tracks.sd))
            y = y + lines[-1] * eta[readings.owner, j] / sd
    rest, sd = np.array([*lines, y]), tracks.sd
    while len(rest) > 1:  # one effect at a time, which changes the others' lines as it does y
        a, rest = rest[:1], rest[1:]
        gain = a / (1 + earlier(a * a, readings.firsts))
        wider = np.sqrt(1 + a * gain)
        rest, sd = (rest - gain * earlier(a * rest, readings.firsts)) / wider, sd * wider[0]
    return rest[0] * sd, sd
