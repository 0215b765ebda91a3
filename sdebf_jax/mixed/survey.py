"""Survey the spaces of several drifts together, spending draws where the probability is.

Every model is first screened by its approximation. Those that are listed or that matter are then
scored against the true likelihood, and each of the rest takes the correction of the nearest one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.probabilities import Settings
from sdebf_jax.inference.spaces.space import Space, Survey, log_sum, partners
from sdebf_jax.inference.spaces.survey import EXACT_AT_MOST
from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Status
from sdebf_jax.mixed.scoring import CLOSELY, LIMIT, ROUGHLY, Aim, Scorer
from sdebf_jax.mixed.screening import ENUMERATED, Pool, screen
from sdebf_jax.runtime import for_threads
from sdebf_jax.threads import in_threads

# The probability from which a model is scored closely, by the filter steps of one draw.
MATTERS = {1e4: 0.02, 5e4: 0.05}
MOST_CLOSELY, FULL_SHARES = 12, 3  # models, and budgets of `CLOSELY` between them
FEW = 4  # models in all, each of which is then scored closely
MAX_ROUNDS = 4
GLANCING = 3e5  # filter steps of one draw, beyond which improbable models are not sampled
BORROWED = 0.15  # nats: the least error of a correction that is taken from another model
ASIDE = 5.0  # nats of a term's Bayes factor, beyond which models that differ in it are far apart


@dataclasses.dataclass(eq=False)
class Surveyor:
    """One drift's space, and which models of its pool have been scored."""

    scorer: Scorer
    space: Space
    pool: Pool
    scores: dict[int, LogEvidence] = dataclasses.field(default_factory=dict)
    aims: dict[int, Aim] = dataclasses.field(default_factory=dict)
    glances: dict[int, float] = dataclasses.field(default_factory=dict)

    def score(self, aims: dict[int, Aim], method: methods.Method, done: Callable[[], None]) -> None:
        """Score these models. Where draws are costly, improbable ones get a glance instead."""
        costly = self.scorer.work > GLANCING and isinstance(method, methods.Auto)
        glanced = []
        for j, aim in aims.items():
            if costly and aim.error == ROUGHLY.error and self.scores and not self.stated:
                glanced.append(j)
            else:
                subset = self.space.subsets(self.pool.models[j])
                self.scores[j] = self.scorer.score(subset, aim, method).evidence
            self.aims[j] = aim
            done()
        if glanced:
            gaps = self.scorer.glanced(self.space.subsets(self.pool.models[glanced]))
            self.glances |= dict(zip(glanced, gaps.tolist(), strict=True))

    @property
    def stated(self) -> bool:
        """Whether the prior is the user's, of which the approximation knows nothing."""
        return self.scorer.family.setting.stated

    def corrected(self) -> tuple[Pool, np.ndarray]:
        """The pool with its scores, and the error (count,) of each model that has none."""
        pool, scored = self.pool, [j for j, one in self.scores.items() if np.isfinite(one.value)]
        values, errors = pool.log_evidence.copy(), np.zeros(len(pool.models))
        if scored:
            changes = np.array([self.scores[j].value for j in scored]) - values[scored]
            inside, outside = _masses(pool, pool.models), _masses(pool, ~pool.models)
            weights, theirs = np.abs(inside - outside).clip(1, ASIDE**2), pool.models[scored]
            apart = (pool.models * weights) @ ~theirs.T + (~pool.models * weights) @ theirs.T
            values += changes[apart.argmin(axis=1)]
            shares = np.exp(pool.log_mass[scored] - log_sum(pool.log_mass[scored]))
            errors[:] = math.sqrt(shares @ (changes - shares @ changes) ** 2 + BORROWED**2)
        for j, gap in self.glances.items():  # the truth lies between the two, or near them
            gap = gap if math.isfinite(gap) else 2 * (values[j] - values.max())
            values[j], errors[j] = values[j] + gap / 2, math.hypot(errors[j], gap / 2)
        for j, one in self.scores.items():
            values[j], errors[j] = one.value, 0.0
        return pool._replace(log_evidence=values), errors

    def survey(self, null: LogEvidence, searched: bool) -> Survey:
        """Against zero drift, whose own evidence is `null`."""
        (pool, errors), listed = self.corrected(), sorted(self.aims)
        closest = min(float(one.error) for one in self.scores.values())

        def evidence(j: int) -> LogEvidence:
            rough = pool.log_evidence[j], math.hypot(errors[j], closest), math.nan
            glance = results.estimate(*rough, Status.OK, Estimator.APPROXIMATION)
            return against(self.scores.get(j) or results.held_to(glance, LIMIT), null)

        scores = results.stack([evidence(j) for j in listed])
        pool = pool._replace(log_evidence=pool.log_evidence - null.value)
        lacking, total = ~pool.models, log_sum(pool.log_mass)
        neither = lacking & lacking[:, partners(self.space.terms)]
        unscored = float(np.exp(pool.log_mass - total) @ errors) if math.isfinite(total) else 0.0
        whole = len(listed) == 2 ** len(self.space)
        return Survey(
            pool.models[listed],
            scores,
            total,
            _masses(pool, pool.models),
            _masses(pool, lacking),
            _masses(pool, neither),
            method="exact" if whole else "search" if searched else "enumeration",
            error=math.hypot(pool.error, unscored / 4),
            total_error=math.hypot(unscored, closest),
            shared_error=math.hypot(closest, null.error),
        )


def against(found: LogEvidence, null: LogEvidence) -> LogEvidence:
    """A model's evidence as a ratio to that of zero drift."""
    error = 0.0 if found is null else math.hypot(found.error, null.error)
    return results.estimate(found.value - null.value, error, *found[2:])


def survey(
    scorers: Sequence[Scorer],
    spaces: Sequence[Space],
    null: Callable[[], LogEvidence],
    settings: Settings,
    advance: Callable[[float], None],
) -> list[Survey]:
    """One survey for each drift. `advance` is given each share of the work as it is done."""
    strategy, most = settings.strategy, max(map(len, spaces))
    if scorers[0].family.setting.stated or not isinstance(
        settings.method, methods.Auto | methods.Importance
    ):
        strategy = "exact"
    if strategy == "exact" and most > EXACT_AT_MOST:
        raise ValueError(
            f"Scoring all models of {most} optional terms one by one would take too long; the "
            f"limit is {EXACT_AT_MOST}. With allowances, larger spaces are screened only under the "
            "default prior and method."
        )

    def begin(pair: tuple[Scorer, Space]) -> Surveyor:
        pool = screen(pair[0].screened, pair[1], strategy, settings.seed)
        advance(0.3 / len(spaces))
        return Surveyor(*pair, pool)

    surveyors = list(in_threads(for_threads(begin), zip(scorers, spaces, strict=True)))
    left = 0.7
    for _ in range(MAX_ROUNDS):
        wanted = _wanted(surveyors, settings.top, strategy == "exact")
        if not (count := sum(map(len, wanted))):
            break

        done = functools.partial(advance, 0.8 * left / count)
        jobs: list[Callable[[], object]] = [
            functools.partial(one.score, aims, settings.method, done)
            for one, aims in zip(surveyors, wanted, strict=True)
        ]
        list(in_threads(for_threads(_run), [null, *jobs]))
        left *= 0.2
    advance(left)
    limit = {"auto": ENUMERATED, "search": 0}.get(strategy, math.inf)
    return [one.survey(null(), len(one.space) > limit) for one in surveyors]


def _run(job: Callable[[], object]) -> object:
    return job()


def _wanted(surveyors: Sequence[Surveyor], top: int, every: bool) -> list[dict[int, Aim]]:
    """For each drift, the models that are yet to be scored as well as they should, best first."""
    pools = [one.corrected()[0] for one in surveyors]
    masses = np.sort(np.concatenate([pool.log_mass for pool in pools]))[::-1]
    listed = -np.inf if every else masses[min(top, len(masses)) - 1]
    work = max(one.scorer.work for one in surveyors)
    matters = np.interp(work, list(MATTERS), list(MATTERS.values()))
    closely = max(log_sum(masses) + math.log(matters), masses[min(MOST_CLOSELY, len(masses)) - 1])
    closely = -np.inf if len(masses) <= FEW else min(closely, masses[0])
    # The models that matter share a budget, beside that of each drift's best.
    shared = CLOSELY._replace(work=CLOSELY.work * min(FULL_SHARES / np.sum(masses >= closely), 1))
    found = []
    for surveyor, pool in zip(surveyors, pools, strict=True):
        mass, chosen = pool.log_mass, pool.log_mass >= listed
        chosen[mass.argmax()] = True
        if mass.max() == masses[0]:  # the best model that lacks each covariate sets its odds
            for lacking in (~pool.models & ~pool.models[:, partners(surveyor.space.terms)]).T:
                chosen[np.where(lacking, mass, -np.inf).argmax()] = True
        order = np.flatnonzero(chosen)[np.argsort(-mass[chosen], kind="stable")].tolist()
        aims = {j: shared if mass[j] >= closely else ROUGHLY for j in order}
        if mass.max() >= closely:
            aims[order[0]] = (
                CLOSELY if mass.max() == masses[0] else CLOSELY._replace(work=CLOSELY.work / 2)
            )
        had = {j: aim.error for j, aim in surveyor.aims.items()}
        found.append({j: aim for j, aim in aims.items() if aim.error < had.get(j, math.inf)})
    return found


def _masses(pool: Pool, which: np.ndarray) -> np.ndarray:
    """(terms,): the log mass of the models that each column of `which` (count, terms) marks."""
    mass = pool.log_mass
    return np.array([log_sum(mass[column]) for column in which.T])
