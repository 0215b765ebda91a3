"""One mixed model's estimates, from draws of its posterior and perhaps its maximum."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.fitted import Effect
from sdebf_jax.mixed import quantities
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.filtered import Filtered
from sdebf_jax.mixed.mode import Mode, find_mode
from sdebf_jax.mixed.scoring import CLOSELY, Scored
from sdebf_jax.mixed.tracks import Tracks
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64

DRAWS = 4000  # resampled, for quantiles
FEWEST_WEIGHTED = 1024  # draws behind them, where the data are small enough for that
PLAUSIBLE = 0.05  # a posterior probability
LEAST = 0.25  # of the draws with next to no own levels: those that stand for none at all
FAINT = 1e-5  # the power of the prior that keeps a maximum of the likelihood finite
NATS = 1e-5  # that one more round may promise at a maximum

Meanings = Callable[[Family, np.ndarray, np.ndarray], dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Described:
    """A model on its data. Each part is computed when it is first read.

    Attributes:
        data: The prepared panel.
        model: The model.
        method: The estimator whose draws give the intervals.
        seed: Fixes them.
        maximised: Whether values are at the maximum of the likelihood, and not posterior medians.
    """

    data: Filtered
    model: Model
    method: methods.Method | None = None
    seed: int = 0
    maximised: bool = False

    @property
    def family(self) -> Family:
        return self.data.scorer_of(self.model, self.seed).family

    @functools.cached_property
    @float64()
    def scored(self) -> Scored:
        """The evidence, with enough weighted draws for intervals."""
        affordable = int(CLOSELY.work / self.data.scorer_of(self.model, self.seed).work)
        least = min(FEWEST_WEIGHTED, getattr(self.method, "draws", FEWEST_WEIGHTED), affordable)
        aim = CLOSELY._replace(least=max(least, CLOSELY.least))
        return self.data.scored(self.model, self.method, self.seed, aim)

    @functools.cached_property
    def draws(self) -> np.ndarray:
        """(DRAWS, D) of theta."""
        return self.scored.draws(DRAWS, np.random.default_rng(self.seed))

    @functools.cached_property
    @float64()
    def mode(self) -> Mode:
        """The posterior's, or else the likelihood's."""
        mode = self.data.scorer_of(self.model, self.seed).mode(self.data.subset(self.model))
        return maximum(mode) if self.maximised else mode

    @functools.cached_property
    @float64()
    def tracks(self) -> Tracks:
        return Tracks(self.mode)

    @functools.cached_property
    def quantities(self) -> dict[str, Estimate]:
        """Each interval also spans those given own levels, next to none, and none.

        Short paths leave that open, and the rate depends on it. So where they are plausible, the
        interval does not rest on the prior's odds between them.
        """
        odds = self.family.default_laws.spike_odds(self.draws)
        alike = np.random.default_rng(self.seed).logistic(size=len(odds)) < odds.sum(axis=1)
        least = odds.sum(axis=1) >= np.quantile(odds.sum(axis=1), 1 - LEAST * alike.mean())
        cases = [case for case in (least, alike, ~alike) if odds.size and case.mean() >= PLAUSIBLE]
        found = {}
        for name, (draws, value) in self.estimated(quantities.quantities).items():
            parts = [draws, *(draws[case] for case in cases)]
            _, low, high = np.transpose(
                [quantities.summarised(name, part, value) for part in parts]
            )
            found[name] = Estimate(value, float(low.min()), float(high.max()))
        return found

    @functools.cached_property
    def effects(self) -> list[Effect]:
        found = self.estimated(quantities.effects).items()
        return [Effect(name, value, quantities.spread(draws)) for name, (draws, value) in found]

    @float64()
    def drift_at(self, x: np.ndarray) -> list[Estimate]:
        """The population's drift at states (m,) and the covariates' means, if it is not timed."""
        family = self.family
        _, shifts, beta, _ = family.form.params(self.draws.T)
        b = jax.jit(jax.vmap(family.placed.b, (None, 1, None), 1))(x, beta, np.zeros_like(x))
        constant = shifts[0] + family.setting.origin @ shifts[1:]
        return [quantities.summarised("drift", row + constant) for row in np.asarray(b)]

    def estimated(self, meanings: Meanings) -> dict[str, tuple[np.ndarray, float]]:
        """The posterior draws of some functions of theta, each with its estimate."""
        free = self.family.free(self.data.subset(self.model))
        draws = meanings(self.family, free, self.draws)
        if self.maximised:
            values = meanings(self.family, free, self.mode.point.theta[None])
            return {name: (draws[name], float(value[0])) for name, value in values.items()}
        middle = functools.partial(np.nanquantile, q=0.5, method="nearest")
        return {name: (values, float(middle(values))) for name, values in draws.items()}


def maximum(mode: Mode) -> Mode:
    """The maximum of the likelihood, from the posterior's mode."""
    family, powers = mode.family, np.full(len(mode.free), FAINT)
    # Only the multipliers tell the shifts' constant from b's own, so it keeps its prior.
    powers[family.at.shifts[0]] = 1.0 if family.placed.constant else FAINT
    found = find_mode(mode.evaluator, mode.point, mode.free, family.default_laws, powers, NATS)
    return found or dataclasses.replace(mode, converged=False)
