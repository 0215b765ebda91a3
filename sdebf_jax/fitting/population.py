"""Posterior draws of a model with allowances: a population from which new individuals come."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.mixed import BETWEEN, Form, Mixed
from sdebf_jax.mixed import quantities
from sdebf_jax.mixed.described import Described
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.scoring import ROUGHLY
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import jax_key

if TYPE_CHECKING:
    from sdebf_jax.mixed.filtered import Filtered

MINOR = 0.1  # the share of an average, below which the draws that ranked a model will do
LONGEST = 0.05  # a step that is not exact, times the fastest rate
NOISY = (
    10  # times (d sigma / dx)^2 counts as a rate, since normal steps miss the skew that it gives
)
TIMED_PARTS = 4  # the fewest steps of a timed drift, in one of the data's
NUDGE = 1e-4  # of the states' sd, for the drift's slope
TERMS = ("effect:", "xi:", "shift:")  # which are zero in a model that lacks them
NOISE = ("sigma", "power", "measurement_error", "sd:sigma")  # which mean the same under any drift


class Population(NamedTuple):
    """Equally weighted draws of a family's parameters. It does the work of `Draws`."""

    family: Family
    thetas: np.ndarray  # (draws, D)
    ess: float  # of the weighted sample that they were taken from; NaN after SMC
    reliable: bool

    @classmethod
    def of(
        cls,
        data: "Filtered",
        model: Model,
        method: methods.Method | None,
        seed: int,
        share: float,
        count: int,
        rng: np.random.Generator,
    ) -> "Population":
        """`count` draws of a model that has this share of an average."""
        whole = Described(data, model, method, seed)
        scored = whole.scored if share >= MINOR else data.scored(model, method, seed, ROUGHLY)
        evidence = scored.evidence
        sound = evidence.reliable or (share < MINOR and evidence.error < 1)
        return cls(whole.family, scored.draws(count, rng), float(evidence.ess), bool(sound))

    @staticmethod
    def joined(parts: Sequence["Population"]) -> "Population":
        """The draws of one drift under several models."""
        return parts[0]._replace(thetas=np.vstack([part.thetas for part in parts]))

    @staticmethod
    def identified(populations: Sequence["Population"], terms: Subsets) -> dict[str, np.ndarray]:
        """The draws of each quantity, for models that have some of the `terms`.

        A rate or a level means something else under another drift, or nothing. So the drift with
        the most draws has them alone, and they are NaN under the others.
        """
        each = [_meanings(one, terms, len(populations) == 1) for one in populations]
        leading = max(range(len(each)), key=lambda j: populations[j].size)
        names = [name for found in each for name in found if name.startswith(TERMS)]

        def column(name: str, j: int) -> np.ndarray:
            shared = name.startswith((*TERMS, "sigma:")) or name in NOISE
            if name in each[j] and (shared or j == leading):
                return each[j][name] + 0.0
            return np.full(populations[j].size, 0.0 if shared else np.nan)

        return {
            name: np.concatenate([column(name, j) for j in range(len(each))])
            for name in dict.fromkeys([*names, *each[leading]])
        }

    @property
    def size(self) -> int:
        return len(self.thetas)

    def curve(self, x: np.ndarray, columns: np.ndarray, time: np.ndarray) -> np.ndarray:
        """(draws, points): the drift of an individual whose own effects are all zero."""
        family = self.family
        xi, shifts, beta, _ = family.form.params(self.thetas.T)
        b = np.asarray(_evaluate(family.placed.b, x, beta.T, time))
        origin = np.append(0, family.setting.origin)[:, None]
        return (xi.T @ columns) * b + shifts.T @ (columns + origin)

    def longest_step(self, x0: float, columns: np.ndarray, time: float, usual: float) -> float:
        """Of a path from x0, given its first columns (q, 1) and the data's `usual` step."""
        family, units = self.family, self.family.setting.units
        if not family.approximate:  # an Euler drift holds only for steps like the data's
            return math.inf if family.setting.exact else usual
        states = x0 + NUDGE * units.spread * np.arange(2)
        drifts = self.curve(states, columns.repeat(2, axis=1), np.full(2, time))
        slopes = np.nan_to_num(np.abs(np.diff(drifts) / np.diff(states)[0]), posinf=0)
        rest = family.form.params(self.thetas.T).nuisance
        effects = columns[1 : 1 + len(rest.sigma_effects), 0] @ rest.sigma_effects
        growth = rest.variance * np.exp(2 * effects) * (rest.power / family.setting.typical) ** 2
        step = LONGEST / max(units.rate, *(np.quantile(v, 0.9) for v in (slopes, NOISY * growth)))
        return min(step, usual / TIMED_PARTS) if family.drift.timed else step

    def simulator(
        self,
        x0: float,
        times: np.ndarray,
        columns: np.ndarray,
        kept: np.ndarray,
        sigma: float | None,
        with_error: bool,
        reflect: bool,
        seed: int,
    ) -> Callable[[np.ndarray, np.ndarray], Any]:
        """From the numbers of some paths and of their draws, to the paths and their reflections.

        Args:
            x0: The starting state.
            times: (points,), of which those at the positions `kept` are returned.
            columns: (q, points): the standardised (1, g).
            kept: Increasing, from 0.
            sigma: The diffusion's scale, in place of each individual's own.
            with_error: Add measurement error to every state but the first.
            reflect: Keep the states above zero.
            seed: Fixes the individuals and their noise.
        """
        family, setting, at = self.family, self.family.setting, self.family.at.nuisance
        thetas, dt = self.thetas.copy(), np.diff(times)
        if sigma is not None:
            thetas[:, at.variance] = (sigma * setting.typical ** thetas[:, at.power]) ** 2
            thetas[:, at.spreads[[spread.name == "sigma" for spread in family.spreads]]] = 0
        elif setting.diffusion.name == "column":
            known = np.random.default_rng(seed).choice(family.readings.block.sigma, len(thetas))
            thetas[:, at.variance] *= known**2
        when, one = times[:-1] + (dt / 2 if setting.exact else 0), np.ones(len(dt))
        steps = np.column_stack([dt, when, one, x0 * one, BETWEEN * one, *columns[1:, :-1]])
        functions, key = (family.placed.b, setting.shape, setting.origin), jax_key(seed)

        def run(numbers: np.ndarray, draws: np.ndarray) -> Any:
            switches = float(with_error), reflect
            return _paths(
                family.form, functions, steps, kept, *switches, key, numbers, thetas[draws]
            )

        return run


def _meanings(population: Population, terms: Subsets, with_beta: bool) -> dict[str, np.ndarray]:
    """One drift's effects, coefficients and quantities, by their names in `Posterior.draws`."""
    family = population.family
    model = family, family.free(terms), population.thetas
    found = {
        name if name.startswith("shift:") else f"effect:{name}": values
        for name, values in quantities.effects(*model).items()
    }
    coefficients = quantities.coefficients(*model)
    intercept = coefficients.pop("xi:intercept")
    found |= {name: xi / intercept for name, xi in coefficients.items() if name.startswith("xi:")}
    if with_beta and not (family.placed.factor or family.placed.origin):
        found = found | coefficients
    found |= quantities.quantities(*model)
    found.pop("half_life", None)  # it may be infinite, and is only the rate over again
    return found


@jax.jit
def _evaluate(b: Partial, x: jax.Array, beta: jax.Array, time: jax.Array) -> jax.Array:
    return jax.vmap(b, (None, 0, None))(x, beta, time)


@jax.jit(static_argnums=0)
def _paths(
    form: Form,
    functions: tuple[Partial, Partial, jax.Array],
    steps: jax.Array,
    kept: jax.Array,
    with_error: jax.Array,
    reflect: jax.Array,
    key: jax.Array,
    numbers: jax.Array,
    thetas: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    no_data: Any = None
    model = Mixed(*functions, steps, jax.numpy.zeros(1, int), 0, no_data, no_data, form)

    def one(number: jax.Array, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, errors = jax.random.split(jax.random.fold_in(key, number))
        states, reflections = model.simulate(own, theta, reflect)
        tau = with_error * form.params(theta).nuisance.error ** 0.5 * (kept > 0)
        return states[kept] + tau * jax.random.normal(errors, kept.shape), reflections

    return jax.vmap(one)(numbers, thetas)
