"""One mixed model's estimates, from draws of its posterior and perhaps its maximum."""

import dataclasses
import functools
import math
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
EXTREME = 0.25  # the share of some draws that stands for no own levels, or for very unlike rates
FEWEST_EFFECTIVE = 10  # draws, for any interval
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
        """Each interval also spans those of the `_cases`. With too few draws there is none."""
        found, cases = {}, self._cases()
        for name, (draws, value) in self.estimated(quantities.quantities).items():
            parts = [quantities.summarised(name, draws[case], value) for case in cases]
            found[name] = Estimate(value, min(p.low for p in parts), max(p.high for p in parts))
            if self.scored.evidence.ess < FEWEST_EFFECTIVE:
                found[name] = Estimate(value, math.nan, math.nan)
        return found

    def _cases(self) -> list[np.ndarray]:
        """Masks (DRAWS,): all the draws, and those of each plausible way that individuals differ.

        Short paths leave open whether they have own levels, and few individuals how much their
        rates differ. The rate depends on both, and its interval should not rest on their priors.
        """
        family, cases = self.family, [np.ones(DRAWS, bool)]
        if family.default_laws.spiked.any():
            odds = family.default_laws.spike_odds(self.draws).sum(axis=1)
            alike = np.random.default_rng(self.seed).logistic(size=DRAWS) < odds
            cases += [~alike, alike, odds >= np.quantile(odds, 1 - EXTREME * alike.mean())]
        for spread, variances in zip(
            family.spreads, self.draws.T[family.at.nuisance.spreads], strict=True
        ):
            if spread.name == "rate":
                cases.append(variances > np.quantile(variances, 1 - EXTREME))
        return [case for case in cases if case.mean() >= PLAUSIBLE]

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
