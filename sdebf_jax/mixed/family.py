"""One drift under the allowances: its parameters theta, and the default prior of each."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.mixed import Form
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.mixed.placing import place
from sdebf_jax.mixed.readings import Readings, Teams
from sdebf_jax.mixed.setting import Setting
from sdebf_jax.model import priors
from sdebf_jax.model.allowances import AUTO
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.whitelist import built_in

# Scales of the logistic laws, whose standard deviations are 1.8 times as large.
EFFECT = 0.3  # of one sd of a covariate: on phi, on log sigma, and as a share of the drift's size
RESPONSE = 0.15  # the spread of that between individuals
RELATIVE = 0.25  # the spreads of phi, of log sigma and of the log size
LEVEL = 0.35  # the spread of the level, as a share of the states' sd
ERROR = 0.25  # tau, as a share of a typical increment
WHOLE = 0.7  # sigma and the sd of the start, as shares of their rough values
POWER = 0.5  # the centre and the scale of the diffusion's exponent

LONGEST = 0.5  # a step of a filter that is not exact, times the data's rough rate
MOST_PARTS = 16  # of one increment, before any halving


class Spread(NamedTuple):
    """A random effect that the nodes integrate."""

    name: str  # "rate", "sigma", "level", a column's name, or "shift:NAME" beside a multiplier's
    entry: int  # of theta, to which it adds
    scale: float  # of its sd's prior
    sd: float | None  # if it is known. Zero means that this drift lacks the effect.
    unit: float = 1.0  # from the standardised column's coefficient to the raw one's


class Family:
    """Every model with this drift, as one vector theta (D,) with some entries held fixed.

    Attributes:
        at: `Params` of the positions in theta.
        held: (D,): the values of the entries that a model does not free.
        always: (D,) bool: the entries that every model frees.
        default_laws: The default prior, at its usual scales.
        spreads: The r random effects that the nodes integrate.
    """

    def __init__(self, setting: Setting, drift: Drift) -> None:
        self.setting, self.drift, self.readings = setting, drift, setting.readings
        self.placed = place(drift, self.readings, setting.stated)
        self.affine, p = self.placed.level == "added", len(self.readings.g)
        sizes = (1 + p, len(self.placed.used), p * bool(setting.sigma_columns.any()))
        bare = Form(sizes, (), self.placed.level, setting.exact)
        self.spreads = self._spreads(bare.params(np.arange(bare.size)))
        self.form = Form(
            sizes,
            tuple(spread.entry for spread in self.spreads),
            self.placed.level,
            setting.exact,
            known_level=self.affine and self._added_level() not in (None, 0),
            known_rate=self.affine and setting.own.get("rate") is not None,
            built_in=built_in(drift.function(self.readings.states))
            and not setting.diffusion.of_state,
        )
        self.at = self.form.params(np.arange(bare.size + len(self.spreads)))
        self.held, self.always, self.default_laws = self._parameters()
        self._teams: dict[int, Teams] = {}

    def __len__(self) -> int:
        return len(self.held)

    def on(self, readings: Readings) -> "Family":
        """The same parameters and prior, for other readings that are measured alike."""
        other = copy.copy(self)
        other.readings, other._teams = readings, {}
        return other

    @property
    def multiplied(self) -> bool:
        """Whether there is a drift for covariates to multiply."""
        return bool(self.placed.used.any())

    @property
    def approximate(self) -> bool:
        """Whether shorter steps would change the likelihood."""
        return self.setting.exact and not (self.affine and self.setting.flat)

    @functools.cached_property
    def live(self) -> np.ndarray:
        """(r,) bool: the random effects that this drift has."""
        return np.array([spread.sd != 0 for spread in self.spreads], bool)

    @functools.cached_property
    def largest(self) -> Subsets:
        """The model with every term. Under a constant drift the two roles are one, the shift."""
        multipliers, shifts = self.setting.roles
        same = shifts & (self.affine and self.drift.size == 1 and not self.setting.stated)
        return Subsets(multipliers & ~same & self.multiplied, shifts)

    def free(self, subsets: Subsets) -> np.ndarray:
        """(..., D) bool: the entries that each model frees.

        Shifts are zero at the covariates' means. They also have a constant wherever the data can
        tell it from b's own, so that the covariates' origins do not matter.
        """
        multipliers, shifts = subsets
        free = np.tile(self.always, (*shifts.shape[:-1], 1))
        free[..., self.at.xi[1:]] = multipliers & self.multiplied
        free[..., self.at.shifts[1:]] = shifts
        if self.placed.constant and not self.setting.stated:
            multiplied_only = (multipliers & ~shifts).any(axis=-1)
            told = self.drift.size == 0 or multiplied_only & (self.drift.size > 1)
            free[..., self.at.shifts[0]] = shifts.any(axis=-1) & told
        return free

    @functools.cached_property
    def ever(self) -> np.ndarray:
        """(D,) bool: the entries that any model frees."""
        ever = self.free(self.setting.roles)
        ever[self.at.shifts[0]] = self.setting.roles.shifts.any()
        return ever

    @property
    def squared(self) -> np.ndarray:
        """(D,) bool: the entries that are variances."""
        return self.default_laws.squared

    @property
    def scales(self) -> np.ndarray:
        """(D,): those of the default prior."""
        return self.default_laws.scale

    def sds(self, theta: np.ndarray) -> np.ndarray:
        """(r,): the standard deviations of the random effects."""
        sd = np.sqrt(theta[self.at.nuisance.spreads])
        if self.form.known_rate and (slope := self.slope(theta)):
            sd[0] /= abs(slope)
        return sd

    def slope(self, theta: np.ndarray) -> np.ndarray:
        """(...,): b' of an affine drift, for theta (..., D)."""
        return theta[..., self.at.beta[1]] / self.readings.states.std()

    def laws(self, prior: priors.Prior) -> Logistic:
        """The default prior, with the user's scales if that is what `prior` is."""
        scale = self.default_laws.scale.copy()
        if isinstance(prior, priors.Default):
            scale[self.at.xi] *= prior.effect_scale
            scale[self.at.shifts] *= prior.effect_scale * prior.scale
            scale[self.at.beta[-1:] if self.placed.factor else self.at.beta] *= prior.scale
        return self.default_laws._replace(scale=scale)

    def teams(self, halvings: int) -> Teams:
        """The steps, after so many halvings of each."""
        if halvings not in self._teams:
            setting, dt = self.setting, self.readings.block.dt
            parts = np.ones(len(dt), int)
            if self.approximate:
                parts = np.clip(np.ceil(setting.units.rate * dt / LONGEST), 1, MOST_PARTS)
            known = setting.diffusion.name == "column"
            self._teams[halvings] = self.readings.teams(
                parts.astype(int) << halvings, setting.free_start, setting.exact, known
            )
        return self._teams[halvings]

    def _added_level(self) -> float | None:
        """The sd of an affine drift's m, which is a level or else a slope; None if unknown."""
        return self.setting.own.get({1: "rate", 2: "level"}.get(self.drift.size, ""), 0.0)

    def _spreads(self, at: Params) -> tuple[Spread, ...]:
        """The affine drifts list the same ones, so that they share their compiled code."""
        own, mix, found = self.setting.own, self.readings.mix, []
        if "rate" in own:
            sd = own["rate"] if self.drift.size > 1 or not self.affine else 0.0
            found.append(Spread("rate", at.xi[0], RELATIVE, sd))
        if "sigma" in own:
            found.append(Spread("sigma", at.nuisance.own_log_sigma, RELATIVE, own["sigma"]))
        if "level" in own and not self.affine:
            scale = RELATIVE if self.placed.level == "sized" else LEVEL * self.setting.units.spread
            found.append(Spread("level", at.nuisance.own_level, scale, own["level"]))
        for shift, column, sd in self.setting.responses:
            length = float(np.linalg.norm(mix[column]))
            sd = 0.0 if not length else sd and sd / length
            if not shift and self.setting.roles.multipliers[column]:
                sd = sd if self.largest.multipliers[column] else 0.0
            entry = (at.shifts if shift else at.xi)[1 + column]
            scale = RESPONSE * (self.placed.size if shift else 1)
            both = shift and any(one[:2] == (False, column) for one in self.setting.responses)
            name = ("shift:" if both else "") + self.readings.increments.names[column]
            found.append(
                Spread(name, entry, scale, sd if shift or self.multiplied else 0.0, length)
            )
        return tuple(spread._replace(entry=int(spread.entry)) for spread in found)

    def _parameters(self) -> tuple[np.ndarray, np.ndarray, Logistic]:
        setting, placed, units, at = self.setting, self.placed, self.setting.units, self.at
        rest, count = at.nuisance, self.form.size + len(self.spreads)
        held, always = np.zeros(count), np.zeros(count, bool)
        laws = Logistic(np.zeros(count), np.ones(count), *np.zeros((2, count), bool))

        def coefficient(index: Any, scale: Any, free: Any = True, centre: float = 0.0) -> None:
            always[index], laws.scale[index] = free, scale
            held[index] = laws.centre[index] = centre

        def variance(index: int, scale: float, sd: float | None) -> None:
            always[index], laws.scale[index], laws.squared[index] = sd is None, scale, True
            held[index] = (sd or 0.0) ** 2

        coefficient(at.xi, EFFECT, free=False)
        held[at.xi[0]] = 1.0
        coefficient(at.shifts, EFFECT * placed.size, free=False)
        # Where b lacks a constant, every model has one, so that no shift wins by bringing it.
        always[at.shifts[0]] = (
            not (placed.constant or setting.stated) and setting.roles.shifts.any()
        )
        coefficient(at.beta, placed.scale, placed.used)

        family, error = setting.diffusion, setting.allowances.measurement_error
        if family.power is None and family.scale is not None:
            raise ValueError(
                "With random effects, measurement error or exact transitions, the diffusion "
                "'power' estimates its scale too. Leave sigma out, or give the exponent."
            )
        known = family.scale and family.scale * setting.typical ** (family.power or 0.0)
        variance(rest.variance, WHOLE * setting.rough_sigma, known)
        variance(rest.error, ERROR * units.step, None if error == AUTO else float(error))
        unknown = family.power is None
        coefficient(rest.power, POWER, unknown, POWER if family.power is None else family.power)
        if len(rest.sigma_effects):
            coefficient(rest.sigma_effects, EFFECT, setting.sigma_columns)

        level = self._added_level() if self.affine else 0.0
        variance(rest.level_variance, LEVEL * placed.size, level)
        for index, spread in zip(rest.spreads, self.spreads, strict=True):
            variance(index, spread.scale, spread.sd)
            laws.spiked[index] = spread.entry == rest.own_level and spread.sd is None
        laws.spiked[rest.level_variance] = level is None

        firsts, free = self.readings.firsts, setting.free_start
        first = self.readings.block.x[firsts]
        sd = float(first.std()) if free else 1.0
        coefficient(rest.start[0], sd, free, float(first.mean()))
        coefficient(rest.start[1:], EFFECT * sd, self.readings.start_columns & free)
        variance(rest.start_variance, WHOLE * sd, None if free else 0.0)
        if self.affine:  # the part of m that goes with the start is as large as the rest
            scale = WHOLE if self.form.known_level else LEVEL * placed.size / sd
            coefficient(rest.link, scale, free and level != 0)
        else:
            scale = RELATIVE if placed.level == "sized" else LEVEL * units.spread
            coefficient(rest.link, scale / sd, free and setting.own.get("level", 0) is None)
        laws.spiked[rest.link] = always[rest.link] and laws.spiked.any()
        return held, always, laws
