"""The evidence and the posterior of any model of one drift, against the true likelihood."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.estimators.modes import LogDensity
from sdebf_jax.inference.joint import Columns
from sdebf_jax.inference.spaces.space import log_sum
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.interfaces import LogEvidence, Status
from sdebf_jax.mixed import refinement, sampling
from sdebf_jax.mixed.anchoring import matched
from sdebf_jax.mixed.approximation import Approximation, approximate
from sdebf_jax.mixed.evaluation import Effort, Evaluator
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.mixed.linking import MOST_SHARED, Pivot, link
from sdebf_jax.mixed.mode import Mode, Point, find_mode, warm_start
from sdebf_jax.mixed.refinement import (
    MINOR,
    Correction,
    Gains,
    Refiner,
    Remembered,
    Stopping,
    Weighted,
)
from sdebf_jax.mixed.sampling import Proposal
from sdebf_jax.mixed.starts import SAME, starts
from sdebf_jax.mixed.stated import MixedPrior, Stated
from sdebf_jax.model import priors
from sdebf_jax.runtime import generator

LIMIT = 0.5  # nats: the largest error of a reliable evidence
MOST_DRAWS = 2**16
PARTICLES = 2**12  # of SMC, where importance sampling fails under a stated prior
KEPT = 4096  # posterior draws from another method
SCATTER = 0.27  # nats over the posterior, that justify a finer likelihood of each multiple in cost
UNBEARABLE = 1.3  # nats of that scatter, which justify any cost
CORRECTION = 0.8  # the error that a correction or a link aims at, as a share of the sampling's
LINKED = 1.5  # times the aim, or else the pivot's error: the most that a link may add
NEGLIGIBLE = 12.0  # nats below the highest peak
CLEAR = 36.0  # squared standard errors from zero, beyond which there is clearly a drift
VANISHED = 1e-14  # of its prior's, a variance that shows an exact fit


class Aim(NamedTuple):
    """How well an evidence is to be computed."""

    error: float  # of its sampling, in nats
    work: float  # the filter steps that the sampling, and each correction, may take
    draws: int = MOST_DRAWS  # the most
    least: int = sampling.FEWEST

    def within(self, draws: int) -> "Aim":
        """With no more draws than these, and so perhaps a more modest error."""
        return self._replace(error=max(self.error, draws**-0.5), draws=min(self.draws, draws))

    def most(self, evaluator: Evaluator) -> int:
        """The draws that it allows."""
        return min(max(int(self.work / evaluator.work), self.least), max(self.draws, self.least))

    def budget(self, evaluator: Evaluator) -> float:
        """The filter steps that it allows a correction."""
        return min(self.work, self.draws * evaluator.work)


CLOSELY, ROUGHLY = Aim(0.025, 1e9), Aim(0.15, 5e6, 1024)


class Scored(NamedTuple):
    """One model's evidence, as a density of the readings, and weighted posterior draws."""

    evidence: LogEvidence
    thetas: np.ndarray  # (count, D)
    weights: np.ndarray  # (count,), summing to 1
    aim: Aim

    def meets(self, aim: Aim) -> bool:
        """Whether scoring it again with this aim would gain little."""
        enough = self.aim.least >= aim.least or self.evidence.ess >= aim.least / 3
        return bool(self.aim.error <= aim.error and enough)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, D), equally weighted and in random order."""
        return self.thetas[results.resampled(self.weights, count, rng)]


@dataclasses.dataclass(eq=False)
class Peak:
    """One peak of a drift's posterior, and what its models have learnt of it so far.

    Attributes:
        largest: The approximation about the largest model's mode.
        nearest: That about the mode of the first model that was scored closely, once there is one.
        proposal: The latest proposal.
        refiner: What finer likelihoods add.
        pivot: The first model that was scored as closely as any.
    """

    largest: Approximation
    nearest: Approximation
    proposal: Proposal
    refiner: Refiner = dataclasses.field(default_factory=Refiner)
    pivot: Pivot | None = None


class Scorer:
    """Scores the models of one family under one prior, and keeps the results."""

    def __init__(self, family: Family, prior: priors.Prior, seed: int) -> None:
        self.family, self.prior, self.seed = family, prior, seed
        self.laws: Logistic = family.laws(prior)
        self._scored: dict[tuple[bytes, methods.Method | None], Scored] = {}
        self._modes: dict[bytes, Mode] = {}

    @functools.cached_property
    def peaks(self) -> list[Peak]:
        """Those of the largest model that matter, the highest first."""
        family, laws = self.family, self.laws
        free, evaluator = family.free(family.largest), Evaluator(family, Effort())
        modes = [self._from(start, evaluator, free) for start in starts(family, laws, self.seed)]
        found = [approximate(mode, laws) for mode in modes if mode is not None]
        if not found:
            raise ValueError(
                f"The filter overflows under the drift {family.drift.name!r}. Choose a drift that "
                "grows less fast, or leave out long gaps with a max gap."
            )
        theta, noise = found[0].mode.point.theta, [*family.at.nuisance[:2]]
        if family.always[noise[0]] and (theta < VANISHED * laws.scale**2)[noise].all():
            raise ValueError(
                f"The drift {family.drift.name!r} fits these readings exactly, so sigma cannot be "
                "estimated. Give sigma, or use fewer terms."
            )
        heights = np.array([one.log_evidence(free[None])[0] for one in found])
        kept: list[Approximation] = []
        for j in np.argsort(-heights)[: max(np.sum(heights > heights.max() - NEGLIGIBLE), 1)]:
            if all(one.distance(found[j].mode.point.theta[None]) > SAME for one in kept):
                kept.append(found[j])
        return [Peak(one, one, Proposal.standard(free)) for one in kept]

    @property
    def work(self) -> int:
        """The filter steps of one draw."""
        return self.peaks[0].nearest.mode.evaluator.work

    def screened(self, subsets: Subsets) -> np.ndarray:
        """(models,): their log evidences under the approximations, and the default prior."""
        free = np.atleast_2d(self.family.free(subsets))
        return np.logaddexp.reduce([peak.largest.log_evidence(free) for peak in self.peaks])

    def glanced(self, subsets: Subsets) -> np.ndarray:
        """(models,): how far the likelihood is above its approximation at each foreseen mode."""
        largest = self.peaks[0].largest
        modes = [largest.moved(free) for free in self.family.free(subsets)]
        thetas = np.array([mode.point.theta for mode in modes])
        return largest.mode.evaluator(thetas) - [mode.value for mode in modes]

    def mode(self, subset: Subsets) -> Mode:
        """One model's posterior mode, on the highest peak."""
        free, near = self.family.free(subset), self.peaks[0].nearest
        if (key := free.tobytes()) not in self._modes:
            self._modes[key] = self._refitted(near, free).mode
        return self._modes[key]

    def score(self, subset: Subsets, aim: Aim, method: methods.Method | None = None) -> Scored:
        """One model, by importance sampling about its approximation unless `method` is another."""
        free, stated = self.family.free(subset), None
        if isinstance(self.prior, priors.Each):
            stated = Stated.of(self.family, subset, self.prior)
        if isinstance(method, methods.Auto | methods.Importance):
            aim, method = aim.within(method.draws), None
        if method is None and stated is not None and not self._suits(stated, subset):
            method = methods.Importance(MOST_DRAWS, 4 * aim.error)
        known = self._scored.get(name := (free.tobytes(), method))
        if known is None or not known.meets(aim):
            key = Columns.of(subset).key(self.seed)
            if method is not None:
                known = self._by_method(method, key, free, stated, aim)
            else:
                rng = generator(key)
                known = _joined([self._about(peak, free, stated, aim, rng) for peak in self.peaks])
            known = self._scored[name] = known._replace(
                evidence=results.held_to(known.evidence, LIMIT)
            )
        return known

    def _suits(self, stated: Stated, subset: Subsets) -> bool:
        """Whether the approximations, made under the default prior, cover a stated one's posterior.

        They miss a formula's other peaks. And their multipliers are shares of the drift at the
        covariates' means, which have no bound unless the prior or the data keep that from zero.
        """
        if not (self.family.drift.linear and stated.has_density(self.family.free(subset))):
            return False
        if not (subset.multipliers.any() and self.family.multiplied) or stated.distance() > CLEAR:
            return True
        alone = self.mode(subset._replace(multipliers=np.zeros_like(subset.multipliers)))
        return approximate(alone, self.laws).distance(np.zeros((1, len(self.family))))[0] > CLEAR

    def _from(self, start: Point, evaluator: Evaluator, free: np.ndarray) -> Mode | None:
        """The mode from a start, or from one with less drift where the filter overflows there."""
        for share in (1.0, 0.3, 0.0):
            theta = start.theta.copy()
            theta[self.family.at.beta] *= share
            near = warm_start(evaluator, start._replace(theta=theta), free, self.laws)
            if mode := find_mode(evaluator, near, free, self.laws):
                return mode
        return None

    def _refitted(
        self, near: Approximation, free: np.ndarray, evaluator: Evaluator | None = None
    ) -> Approximation:
        """The approximation about a model's own mode."""
        if evaluator is None and np.array_equal(free, near.mode.free):
            return near
        guess, evaluator = near.moved(free), evaluator or near.mode.evaluator
        mode = find_mode(evaluator, guess.point, free, self.laws)
        mode = mode or find_mode(evaluator, near.mode.point, free, self.laws)
        return approximate(mode or guess, self.laws)

    def _about(
        self,
        peak: Peak,
        free: np.ndarray,
        stated: Stated | None,
        aim: Aim,
        rng: np.random.Generator,
    ) -> Scored:
        """The part of a model's evidence that lies nearer to this peak than to the others."""
        pivot, closely = peak.pivot, aim.error < ROUGHLY.error
        leads = pivot is None or aim.error < pivot.goal
        follows = not leads and aim.least == sampling.FEWEST  # intervals need draws of their own
        if pivot and follows and (linked := self._linked(peak, pivot, free, stated, aim, rng)):
            return linked
        own = self._refitted(peak.nearest if closely else peak.largest, free)
        while closely and aim.most(own.mode.evaluator) >= sampling.FIRST:
            own = dataclasses.replace(own, mode=matched(own.mode))
            if not (leads and (finer := self._needed(own, aim, rng))):
                break
            own = self._refitted(own, free, finer)
        density, evaluator = self._density(peak, own, stated, rng), own.mode.evaluator
        limits = aim.error, aim.most(evaluator), aim.least
        drawn, proposal = sampling.sample(
            density, peak.proposal.on(free), own.ridges(), rng, *limits
        )
        found = Scored(drawn.evidence, own.transport(drawn.points)[0], drawn.weights, aim)
        found, correction = self._corrected(found, evaluator, peak, rng)
        if closely:
            self._modes.setdefault(free.tobytes(), own.mode)
            peak.nearest, peak.proposal = own if leads else peak.nearest, proposal
        if leads and np.isfinite(found.evidence.error):
            shared = results.resampled(found.weights, MOST_SHARED, rng)
            logs = Remembered(density, drawn.points[shared])
            gains = Remembered(Gains(evaluator), found.thetas[shared])
            tilt = np.log(found.weights[shared] / drawn.weights[shared])
            peak.pivot = Pivot(
                own, found.evidence, aim.error, logs, gains, tilt, correction.scatter
            )
        return found

    def _linked(
        self,
        peak: Peak,
        pivot: Pivot,
        free: np.ndarray,
        stated: Stated | None,
        aim: Aim,
        rng: np.random.Generator,
    ) -> Scored | None:
        """By its ratio to the pivot, if that is accurate enough."""
        own = approximate(pivot.approximation.moved(free), self.laws)
        density, had = self._density(peak, own, stated, rng), float(pivot.evidence.error)
        # Sampled alone it would have about the pivot's error, for much more work.
        goal, worst = max(CORRECTION * aim.error, MINOR * had), max(LINKED * aim.error, had)
        found = link(
            pivot, own, density, Stopping(goal, aim.budget(own.mode.evaluator), worst), self.seed
        )
        return found and Scored(*found, aim)

    def _needed(self, own: Approximation, aim: Aim, rng: np.random.Generator) -> Evaluator | None:
        """A finer likelihood, if the present one has too different a shape over the posterior."""
        evaluator, count = own.mode.evaluator, own.mode.evaluator.batch
        thetas = own.transport(rng.standard_normal((count, own.mode.free.sum())))[0]
        probes, once = Weighted(thetas, np.full(count, 1 / count)), Stopping(math.inf, 0)
        for axis in refinement.AXES:
            rung = refinement.first_rung(evaluator, axis)
            if rung and (finer := evaluator.finer(axis)) and aim.most(rung) >= sampling.FIRST:
                scatter = refinement.compare(evaluator, rung, probes, once, rng)[0].scatter
                # What the finer one would cost in sampling, it must save in its correction.
                worth = max(SCATTER * finer.work / evaluator.work, 1.7 * aim.most(rung) ** -0.25)
                if min(worth, UNBEARABLE) < scatter < math.inf:
                    return finer
        return None

    def _density(
        self, peak: Peak, own: Approximation, stated: Stated | None, rng: np.random.Generator
    ) -> LogDensity:
        """Prior times likelihood, on the normals of `own.transport`."""
        free, evaluator = own.mode.free, own.mode.evaluator
        governed = MixedPrior.of(self.family, free, self.laws, stated).governed

        @np.errstate(all="ignore")
        def log_density(normals: np.ndarray) -> np.ndarray:
            thetas, logs = own.transport(normals)
            logs += self.laws.take(governed).log_density_in_logs(thetas[:, governed])
            if stated is not None:
                logs += stated.log_density(thetas, free, rng)
            if len(self.peaks) > 1:
                nearest = np.argmin([one.largest.distance(thetas) for one in self.peaks], axis=0)
                logs[nearest != self.peaks.index(peak)] = -np.inf
            return np.nan_to_num(logs + evaluator(thetas), nan=-np.inf, neginf=-np.inf)

        return log_density

    def _by_method(
        self, method: Any, key: jax.Array, free: np.ndarray, stated: Stated | None, aim: Aim
    ) -> Scored:
        """By an estimator that knows nothing of the filter."""
        peak = self.peaks[0]
        own = self._refitted(peak.nearest, free)
        prior = MixedPrior.of(self.family, free, self.laws, stated)
        likelihood, rng = own.mode.evaluator.likelihood, generator(jax.random.fold_in(key, 2))
        if isinstance(method, methods.Quadrature):
            raise ValueError(
                "Quadrature cannot score a model with allowances. Use the method 'auto'."
            )
        if hasattr(method, "sample"):
            drawn = method.sample(key, likelihood, prior)
            if isinstance(method, methods.Importance) and not drawn.sound:
                drawn = methods.SMC(PARTICLES).sample(key, likelihood, prior)
            results.refuse_failures(drawn.evidence, self.family.drift.name)
            evidence, draws = drawn.evidence, drawn.draws(max(KEPT, aim.least), rng)
            thetas = np.vstack(jax.tree.leaves(draws)).T
            # Sobol points seem to gain more than they do here, as the tails are hard to reach.
            plain = math.sqrt(max(drawn.weights @ drawn.weights - 1 / len(drawn.weights), 0))
            evidence = evidence._replace(error=max(evidence.error, plain))
        else:
            evidence = method(key, likelihood, prior)
            thetas = self._about(peak, free, None, aim, rng).draws(KEPT, rng)
        found = Scored(
            results.estimate(*evidence), thetas, np.full(len(thetas), 1 / len(thetas)), aim
        )
        return self._corrected(found, own.mode.evaluator, peak, rng)[0]

    def _corrected(
        self, found: Scored, evaluator: Evaluator, peak: Peak, rng: np.random.Generator
    ) -> tuple[Scored, Correction]:
        """With what finer nodes and steps add."""
        evidence, thetas, weights, aim = found
        if not np.isfinite(evidence.value):
            return found, Correction()
        limits = Stopping(CORRECTION * aim.error, aim.budget(evaluator), float(evidence.error))
        total, draws = peak.refiner.corrected(evaluator, Weighted(thetas, weights), limits, rng)
        value, error = evidence.value + total.value, math.hypot(evidence.error, total.error)
        return Scored(evidence._replace(value=value, error=error), *draws, aim), total


def _joined(parts: list[Scored]) -> Scored:
    """The sum over a posterior's peaks."""
    if len(parts) == 1:
        return parts[0]
    each = results.stack([part.evidence for part in parts])
    value = log_sum(each.value)
    shares = np.exp(each.value - value)
    matter = shares > CLOSELY.error
    error = np.linalg.norm(shares * np.minimum(each.error, 1))
    status = each.status[matter].max(initial=Status.OK)
    total = results.estimate(value, error, shares @ each.ess, status, each.estimator[0])
    weights = np.concatenate(
        [part.weights * share for part, share in zip(parts, shares, strict=True)]
    )
    return Scored(total, np.vstack([part.thetas for part in parts]), weights, parts[0].aim)
