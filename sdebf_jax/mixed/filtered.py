"""A panel made ready for models with allowances, which keeps what is learnt of each."""

import dataclasses
import functools
import math
import threading
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logit

from sdebf_jax.data.increments import Increments, Transform
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.fitted_diffusion import DiffusionComparison, FamilyScore, FittedDiffusion
from sdebf_jax.inference.joint import check_names
from sdebf_jax.inference.prepared import Comparable, redundancy
from sdebf_jax.inference.probabilities import Probabilities, Settings, Tolerances, combined, spaces
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.mixed import skewness
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.responses import thinned
from sdebf_jax.mixed.scoring import CLOSELY, Aim, Scored, Scorer
from sdebf_jax.mixed.setting import Setting
from sdebf_jax.mixed.stated import bare_summary
from sdebf_jax.mixed.survey import against, survey
from sdebf_jax.model import diffusions, drifts, priors
from sdebf_jax.model.allowances import Allowances
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.progress import stage
from sdebf_jax.runtime import float64

POWERS = {"constant": 0.0, "sqrt": 0.5, "proportional": 1.0}
SIMPLER = 2.0  # nats by which a diffusion must beat the constant one
NULL_ERROR = 0.015  # nats, which every evidence inherits
COSTLY = 1.0  # nats of a curved drift's evidence
FEW_READINGS = 30
TOLERANCES = Tolerances(matters=0.1, enumeration=0.1, search=0.1, harmless=0.1)


@dataclasses.dataclass(frozen=True, eq=False)
class Filtered(Comparable):
    """What `prepare` gives for models with allowances.

    Attributes:
        setting: The allowances as they apply to these data.
        drifts: Those of the models.
        comparison: The scores of the diffusions, if "auto" chose among them.
    """

    setting: Setting
    drifts: tuple[Drift, ...]
    comparison: DiffusionComparison | None = None
    _scorers: dict[tuple[Drift, priors.Prior, int], Scorer] = dataclasses.field(
        default_factory=dict, repr=False
    )
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)

    @classmethod
    def of(
        cls,
        increments: Increments,
        transforms: Mapping[str, Transform],
        setting: Setting,
        drifts: Sequence[Drift],
    ) -> "Filtered":
        """With the diffusion chosen, if the setting's is "auto"."""

        def under(name: str) -> "Filtered":
            chosen = dataclasses.replace(setting, diffusion=diffusions.get(name))
            return cls(increments, setting.roles, transforms, chosen, tuple(drifts))

        # The responses are chosen first, under a constant sigma if the diffusion is yet open.
        first = diffusions.constant() if setting.diffusion.name == "auto" else setting.diffusion
        drift = next((one for one in drifts if one.size > 1), drifts[0])
        omitted = thinned(dataclasses.replace(setting, diffusion=first), drift).omitted
        setting = dataclasses.replace(setting, omitted=omitted)
        if setting.diffusion.name != "auto":
            return cls(increments, setting.roles, transforms, setting, tuple(drifts))
        if setting.readings.states.min() <= 0:
            return under("constant")
        free = under("power")
        comparison = free._compare_powers()
        name = comparison.best.name
        return dataclasses.replace(free if name == "power" else under(name), comparison=comparison)

    @property
    def allowances(self) -> Allowances:
        return self.setting.allowances

    def scorer(self, drift: Drift, prior: priors.Prior, seed: int = 0) -> Scorer:
        """That of every model with this drift and prior."""
        if drift not in (*self.drifts, drifts.zero()):
            raise ValueError(f"These data were not prepared for the drift {drift.name!r}.")
        with self._lock:
            if (drift, prior, seed) not in self._scorers:
                known = (one.family for one in self._scorers.values() if one.family.drift == drift)
                family = next(known, None) or Family(self.setting, drift)
                self._scorers[drift, prior, seed] = Scorer(family, prior, seed)
            return self._scorers[drift, prior, seed]

    def scorer_of(self, model: Model, seed: int = 0) -> Scorer:
        """That of a model's drift and prior."""
        if isinstance(model.prior, priors.Each) != self.setting.stated:
            raise ValueError(
                "With allowances, the default prior and stated ones cannot share their prepared "
                "data, since they measure shifts from different origins. Give all one kind."
            )
        scorer = self.scorer(model.drift, model.prior, seed)
        if self.setting.stated:
            every = (self.scorer(drift, model.prior, seed).family for drift in self.drifts)
            check_names(model.prior, [bare_summary(family) for family in every])
        return scorer

    @float64()
    def scored(
        self, model: Model, method: methods.Method | None = None, seed: int = 0, aim: Aim = CLOSELY
    ) -> Scored:
        """A model's evidence as a density of the readings, with draws from its posterior."""
        return self.scorer_of(model, seed).score(self.subset(model), aim, method)

    @float64()
    def null(self, method: methods.Method | None = None, seed: int = 0) -> LogEvidence:
        """The evidence of zero drift, with the same allowances."""
        aim = CLOSELY._replace(error=NULL_ERROR).within(getattr(method, "draws", CLOSELY.draws))
        none = Subsets.of(np.zeros(len(self.increments.names)))
        return self.scorer(drifts.zero(), priors.default(), seed).score(none, aim).evidence

    def evidence(self, model: Model, method: methods.Method, seed: int) -> LogEvidence:
        """A model's evidence against zero drift."""
        return against(self.scored(model, method, seed).evidence, self.null(method, seed))

    @float64()
    def rank(self, settings: Settings, progress: bool = False) -> Probabilities:
        """`select`, once the arguments are checked."""
        scorers = [self.scorer_of(model, settings.seed) for model in settings.largest]
        every = spaces(self, settings, [scorer.family.largest for scorer in scorers])
        null = functools.partial(self.null, settings.method, settings.seed)
        with stage("Scoring", 1, None, progress) as advance:
            surveys = survey(scorers, every, null, settings, advance)
        found = combined(self, settings, every, surveys, TOLERANCES)
        more = [_long_steps(one, found.drift_probability[one.family.drift.name]) for one in scorers]
        return dataclasses.replace(found, notices=(*found.notices, *filter(None, more)))

    @functools.cached_property
    @float64()
    def noise(self) -> FittedDiffusion:
        """The diffusion at the mode of the best of the largest models that have been fitted."""
        fitted = [one for one in self._scorers.values() if one.family.drift in self.drifts]
        fitted = fitted or [self.scorer(self.drifts[0], priors.default())]
        best = max(fitted, key=lambda one: one.screened(one.family.largest)[0])
        return dataclasses.replace(_diffusion(best), comparison=self.comparison)

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """Equal, to rounding, for evidences that are against the same zero drift."""
        setting, names = self.setting, np.array(self.increments.names, str)
        shifting = [(names[one.column], one.sd) for one in setting.responses if one.shift]
        terms = (
            setting.own.get("sigma", 0),
            dataclasses.replace(self.allowances, random=()),
            setting.diffusion,
            sorted(shifting),
            sorted(names) if setting.free_start else None,
        )
        return (self.increments.count, *setting.units, zlib.crc32(repr(terms).encode()))

    def notices(self) -> list[Notice]:
        """What was left out, and what weakens the comparison."""
        found, g = self.increments.notices(), self.setting.readings.g
        if (count := len(self.setting.readings.states)) < FEW_READINGS:
            message = f"With only {count} readings, the prior has much to do with every result."
            found.append(Notice("few_increments", message))
        if omitted := len(self.setting.omitted):
            message = (
                f"To bound the work, the {omitted} responses that differ least between individuals "
                "are taken to be the same for all. Add a covariate's with random='auto,NAME'."
            )
            found.append(Notice("shared_responses", message))
        columns = np.vstack([np.ones(g.shape[1]), g])
        return found + redundancy(columns @ columns.T, self.increments.names)

    def _compare_powers(self) -> DiffusionComparison:
        """The Bayes factor of each named exponent against a free one, by Savage and Dickey's ratio.

        It is the exponent's posterior density over its prior's, in the most flexible model.
        """
        scorer = self.scorer(max(self.drifts, key=lambda drift: drift.size), priors.default())
        free, near = _diffusion(scorer), scorer.peaks[0].largest
        law, error = near.laws.take(scorer.family.at.nuisance.power), free.power_error or math.inf
        rows = [FamilyScore(diffusions.power(), free, near.mode.value, 2, 0.0)]
        for name, power in POWERS.items():
            family, loss = diffusions.get(name), ((power - free.power) / error) ** 2 / 2
            scale = free.scale * self.setting.typical ** (free.power - power)
            score = -loss - math.log(2 * math.pi * error**2) / 2 - law.log_density(np.array(power))
            fitted = FittedDiffusion(name, family.shape, scale, power, scale_estimated=True)
            score += SIMPLER * (not power)
            rows.append(FamilyScore(family, fitted, near.mode.value - loss, 1, float(score)))
        return DiffusionComparison(tuple(sorted(rows, key=lambda row: -row.score)), {}, True)


def _long_steps(scorer: Scorer, probability: float) -> Notice | None:
    """If a curved drift has lost to another by less than the filter may have cost it."""
    if not 0 < probability < 1 / 2:
        return None
    cost = skewness.lost(scorer.peaks[0].nearest.mode)
    if not (cost > COSTLY and logit(probability) + cost > 0):
        return None
    message = (
        f"The steps are long for so curved a drift as {scorer.family.drift.name!r}. The filter may "
        f"understate its log evidence by about {cost:.0f}, which is enough for it to win. Do not "
        "conclude that the drift is straight; readings that are closer together would tell."
    )
    return Notice("long_steps", message)


def _diffusion(scorer: Scorer) -> FittedDiffusion:
    """The population's, at the mode of the largest model."""
    near, family = scorer.peaks[0].largest, scorer.family
    given, at, free = family.setting.diffusion, family.at.nuisance, near.mode.free
    variance, power = near.mode.point.theta[[at.variance, at.power]].tolist()
    error = math.sqrt(near.normal[1].diagonal()[free[: at.power].sum()]) if free[at.power] else None
    shape = dataclasses.replace(given, power=power).shape
    scale = given.scale or math.sqrt(variance) / family.setting.typical**power
    return FittedDiffusion(given.name, shape, scale, power, bool(free[at.variance]), error)
