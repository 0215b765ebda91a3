"""What every model of one comparison shares: the data, the allowances and the diffusion."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.faults import explain
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.elementary import log
from sdebf_jax.mixed.placing import FLOOR
from sdebf_jax.mixed.readings import Readings, Units
from sdebf_jax.model import diffusions
from sdebf_jax.model.allowances import AUTO, OWN, Allowances
from sdebf_jax.model.diffusions import Diffusion
from sdebf_jax.wording import find


class Response(NamedTuple):
    """One coefficient of a covariate that differs between individuals."""

    shift: bool  # its role
    column: int
    sd: float | None  # for one unit of the column, if it is known


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """The allowances as they apply to these data.

    Attributes:
        readings: The data.
        allowances: As the user stated them, or left them.
        roles: The columns that any model may have in each role.
        diffusion: The family, which is not "auto".
        units: The sizes on which the default prior rests.
        stated: Whether the user states the coefficients' prior. It takes the columns as they are.
        omitted: The `implied_responses` for which there is no room.
    """

    readings: Readings
    allowances: Allowances
    roles: Subsets
    diffusion: Diffusion
    units: Units
    stated: bool = False
    omitted: frozenset[tuple[bool, int]] = frozenset()

    @property
    def origin(self) -> np.ndarray:
        """(p,): what is added to the standardised columns before they shift the drift."""
        readings = self.readings
        return readings.mix @ readings.centre if self.stated else np.zeros(len(readings.g))

    @functools.cached_property
    def own(self) -> dict[str, float | None]:
        """Which of the level, the rate and sigma differ between individuals, with any known sd."""
        stated = dict(self.allowances.random)
        implied: tuple[str, ...] = OWN if AUTO in stated and len(self.readings) > 1 else ()
        if self.diffusion.scale is not None or self.diffusion.name == "column":
            implied = implied[:2]  # a known sigma is everybody's
        found = dict.fromkeys([*implied, *["sigma"] * (self.diffusion.name == "individual")])
        found |= {name: sd for name, sd in stated.items() if name in OWN}
        return {name: sd for name, sd in found.items() if sd != 0}

    @functools.cached_property
    def implied_responses(self) -> set[tuple[bool, int]]:
        """The role and the column of each that "auto" stands for, and that is not also named."""
        if AUTO not in dict(self.allowances.random) or len(self.readings) < 2:
            return set()
        varying = np.array(self.roles) & self.readings.varies_in_time[None]
        return {(bool(role), int(j)) for role, j in np.argwhere(varying) if j not in self._named}

    @functools.cached_property
    def responses(self) -> tuple[Response, ...]:
        """Each is in the roles that its covariate has, or in both if that is no candidate."""
        roles = np.array(self.roles)
        named = [
            Response(shift, column, sd)
            for shift in (False, True)
            for column, sd in self._named.items()
            if sd != 0 and (roles[int(shift), column] or not roles[:, column].any())
        ]
        implied = [Response(*pair, None) for pair in self.implied_responses - self.omitted]
        return tuple(sorted(named + implied, key=lambda one: (one.shift, one.column)))

    @functools.cached_property
    def _named(self) -> dict[int, float | None]:
        """The columns whose responses the user names, with any known sd."""
        groups = self.readings.increments.groups
        return {
            column: sd
            for name, sd in self.allowances.random
            if name not in (AUTO, *OWN)
            for column in groups[find(name, groups, "covariate")]
        }

    @functools.cached_property
    def sigma_columns(self) -> np.ndarray:
        """(p,) bool: those on which sigma depends."""
        groups = self.readings.increments.groups
        names = [find(name, groups, "covariate") for name in self.allowances.sigma_covariates]
        return np.isin(range(len(self.readings.g)), [j for name in names for j in groups[name]])

    @property
    def free_start(self) -> bool:
        return self.allowances.start == "free" and not self.readings.start_is_known

    @property
    def exact(self) -> bool:
        return self.allowances.transition == "exact"

    @property
    def flat(self) -> bool:
        """Whether sigma does not depend on the state."""
        return self.diffusion.power == 0 and self.diffusion.of_state is None

    @functools.cached_property
    def typical(self) -> float:
        """The state at which a power of it is taken to be 1, so that sigma is well determined."""
        return 1.0 if self._no_power else float(np.exp(np.log(self.readings.block.x).mean()))

    @functools.cached_property
    def shape(self) -> Partial:
        """(x, power) -> s(x)^2."""
        if self.flat:
            return Partial(_one)
        family, x = self.diffusion, self.readings.block.x
        own = family.shape if self._no_power else diffusions.sqrt().shape
        if not (np.asarray(own(x)) > 0).all():
            explain(self.readings.increments, (), (), FittedDiffusion(family.name, own))
        floor = FLOOR * x.min() if x.min() > 0 else -np.inf
        return (
            Partial(_squared, own, floor)
            if self._no_power
            else Partial(_raised, self.typical, floor)
        )

    @functools.cached_property
    def rough_sigma(self) -> float:
        """`units.sigma` for the factor of sigma that is estimated."""
        if self.flat:
            return self.units.sigma
        block, power = self.readings.block, self.diffusion.power or 0.0
        return self.units.sigma / float(np.sqrt(np.mean(self.shape(block.x, power))))

    @property
    def _no_power(self) -> bool:
        return self.flat or self.diffusion.of_state is not None


def _one(x: jax.Array, power: jax.Array) -> jax.Array:
    return jnp.ones_like(x)


def _raised(typical: jax.Array, floor: jax.Array, x: jax.Array, power: jax.Array) -> jax.Array:
    return jnp.exp(2 * power * log(jnp.maximum(x, floor) / typical))


def _squared(shape: Partial, floor: jax.Array, x: jax.Array, power: jax.Array) -> jax.Array:
    return shape(jnp.maximum(x, floor)) ** 2
