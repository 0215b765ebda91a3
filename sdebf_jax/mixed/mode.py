"""The posterior mode of one model, by Fisher scoring.

Each round expands every individual's likelihood about its own effects. That gives the anchors and,
with the effects integrated out, the pooled information. The gradient is the true likelihood's.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from sdebf_jax.kernels.mixed import Anchors, Expansion
from sdebf_jax.mixed.evaluation import Evaluator
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.laws import Logistic

MAX_ROUNDS = 60
SETTLED = 0.1  # nats that one more round may promise
STALLED = 10  # times less than the tolerance: a gain that ends the search all the same
DIFFERENCE = 1e-5  # the step of a derivative, in conditional standard errors
FRACTIONS = 2.0 ** np.arange(1, -7, -0.5)  # of a scoring step, which the line search tries
REACH = 2.0  # prior scales, by which an individual's effects may move in one round
IN_PLACE = 0.05  # of that reach
TO_BOUND = 0.9  # of the way to zero, that a variance may go in one step
NEWTON_STEPS = 40
WARMING, WARMING_PASSES = 8e4, 2  # filter steps of one draw, and passes over the whole panel
WIDEST_BLUR = 5.0  # prior scales
FINER, MOMENT = 3, 5e7  # rungs, and filter steps


class Point(NamedTuple):
    """Where a search stands."""

    theta: np.ndarray  # (D,)
    eta: np.ndarray  # (n, r): each individual's effects


@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """The likelihood near the mode: value + gradient . delta - delta' information delta / 2.

    Attributes:
        evaluator: The likelihood, anchored here.
        point: The mode.
        free: (D,) bool: the entries of theta that the model frees.
        value: The log likelihood.
        gradient: (D,), with the tilt of `dependence` at a posterior's mode.
        information: (D, D).
        erosion: `Pooled.erosion`.
        converged: Whether another round would gain little.
    """

    evaluator: Evaluator
    point: Point
    free: np.ndarray
    value: float
    gradient: np.ndarray
    information: np.ndarray
    erosion: np.ndarray
    converged: bool

    @property
    def family(self) -> Family:
        return self.evaluator.family

    def finest_value(self) -> float:
        """`value`, by the finest nodes and steps that a moment's work allows."""
        evaluator = self.evaluator
        for axis in ("rule", "halvings") * FINER:
            finer = evaluator.finer(axis)
            evaluator = finer if finer and finer.work * finer.batch < MOMENT else evaluator
        return float(evaluator(self.point.theta[None])[0])


class Pooled(NamedTuple):
    """An expansion with each individual's random effects integrated out."""

    anchors: Anchors
    eta: np.ndarray  # (n, r): their posterior means
    covariance: np.ndarray  # (n, r, r): and covariances
    expansion: Expansion

    def information(self, family: Family, weights: np.ndarray | None = None) -> np.ndarray:
        """(D, D): sum_i w_i (V_i - C_i' cov_i C_i), and beside it that of the variances."""
        C, own, d = self.anchors.C, list(family.form.own), family.form.size
        weights = np.ones(len(C)) if weights is None else weights
        pulled = self.covariance @ C
        found = np.zeros((len(family), len(family)))
        found[:d, :d] = np.tensordot(weights, self.expansion.information, 1)
        found[:d, :d] -= np.tensordot(C * weights[:, None, None], pulled, ([0, 1], [0, 1]))
        left = C[:, :, own] - C[:, :, own] @ pulled[:, :, own]
        found[d:, d:] = np.tensordot(weights, left**2, 1) / 2
        return (found + found.T) / 2

    def erosion(self, family: Family) -> np.ndarray:
        """(r, d, d): minus the derivative of that information in each effect's variance."""
        C = self.anchors.C
        left = (C - C[:, :, list(family.form.own)] @ self.covariance @ C).swapaxes(0, 1)
        return left.mT @ left


def pool(evaluator: Evaluator, point: Point) -> Pooled:
    """One pass of the filter, with each individual at its own effects."""
    family, (theta, eta) = evaluator.family, point
    own, shared = list(family.form.own), theta[: family.form.size]
    thetas = np.tile(shared, (len(eta), 1))
    thetas[:, own] += eta
    expansion = evaluator.expand(thetas)
    C = expansion.information[:, own]
    anchors = Anchors(expansion.score[:, own] + np.einsum("nrd,nd->nr", C, thetas), C)
    return Pooled(anchors, *effects(family, anchors, theta), expansion)


def effects(family: Family, anchors: Anchors, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean (n, r) and the covariance (n, r, r) of each individual's effects, under Q_i."""
    sd, (u, C) = family.sds(theta), anchors
    scaled = C[:, :, list(family.form.own)] * sd[None, :, None] * sd[None, None]
    covariance = np.linalg.inv(np.eye(len(sd)) + scaled) * sd[None, :, None] * sd[None, None]
    return np.einsum("nab,nb->na", covariance, u - C @ theta[: C.shape[2]]), covariance


@np.errstate(all="ignore")
def find_mode(
    evaluator: Evaluator,
    start: Point,
    free: np.ndarray,
    laws: Logistic,
    powers: np.ndarray | None = None,
    tolerance: float = SETTLED,
) -> Mode | None:
    """Maximise the likelihood times the prior; None if that is not finite.

    Each parameter's law is raised to its entry of `powers` (D,), which is by default 1.

    Standard deviations are taken in logarithms, so the mode keeps away from zero.
    """
    family, laws = evaluator.family, laws.take(free).smooth()
    weight = np.ones(free.sum()) if powers is None else powers[free]
    theta, eta = np.where(free, start.theta, family.held), start.eta
    damping, moved, found, reach = np.ones((len(eta), 1)), np.zeros_like(eta), None, _reach(family)
    for _ in range(MAX_ROUNDS):
        pooled = pool(evaluator, Point(theta, eta))
        evaluator, information = evaluator.anchored(pooled.anchors), pooled.information(family)
        if not np.isfinite(information).all():
            if not eta.any():
                return found
            eta = np.where(np.isfinite(pooled.eta) & np.isfinite(pooled.eta).all(), eta / 2, 0)
            continue
        values, scores = differences(evaluator, theta, information)
        if not np.isfinite(scores).all():
            return found
        v0, erosion = blur(family, theta, information), pooled.erosion(family)
        lost = dependence(family, theta, free, information, erosion).sum(axis=0) * (powers is None)
        value = float(values.sum())
        gradient = scores.sum(axis=0) + np.where(lost > 0, lost / (2 * (theta + v0)), 0)
        curvature = information[np.ix_(free, free)]
        step, gain = _scoring_step(theta[free], gradient[free], curvature, laws, weight)
        # What the individuals' own effects have yet to gain, for a typical one.
        lag = pooled.eta - eta
        lagging = np.einsum("na,nab,nb->", lag, pooled.anchors.C[:, :, list(family.form.own)], lag)
        in_place = lagging / len(eta) < max(tolerance, SETTLED / STALLED)
        settled = gain < tolerance and in_place
        here = Point(theta, eta)
        found = Mode(evaluator, here, free, value, gradient, information, erosion, settled)
        if settled:
            break

        trials = np.tile(theta, (len(FRACTIONS), 1))
        trials[:, free] += FRACTIONS[:, None] * step
        heights = evaluator(trials) + laws.log_density_in_logs(trials[:, free], weight)
        heights += np.log(np.where(lost > 0, (trials + v0) / (theta + v0), 1)) @ lost / 2
        heights[(trials[:, family.squared & free] <= 0).any(axis=1) | np.isnan(heights)] = -np.inf
        rise = heights.max() - found.value - laws.log_density_in_logs(theta[free], weight)
        if not rise > tolerance / STALLED and in_place:  # at a bound, at a kink, or by rounding
            return dataclasses.replace(found, converged=gain < STALLED * SETTLED)
        theta = trials[heights.argmax()] if rise > 0 else theta

        move = _within(effects(family, pooled.anchors, theta)[0] - eta, reach)
        back = np.sum(move * moved / reach**2, axis=1, keepdims=True) < 0
        damping = np.where(back, damping / 1.5, np.minimum(1.5 * damping, 1))
        moved = damping * move
        eta = eta + moved
    return found


@np.errstate(all="ignore")
def warm_start(evaluator: Evaluator, start: Point, free: np.ndarray, laws: Logistic) -> Point:
    """A better start, for a panel that is large or that a few individuals outweigh.

    A large one takes the mode of a part of it. In both, everybody's own effects are then fitted,
    or else their misfit would decide the first step.
    """
    share = max(WARMING / evaluator.work, 1 / evaluator.teams.count)
    mode = find_mode(evaluator.sampled(share), start, free, laws) if share < 1 / 3 else None
    (theta, eta), reach = mode.point if mode else start, _reach(evaluator.family)
    passes = MAX_ROUNDS if evaluator.family.readings.outweighed else WARMING_PASSES * bool(mode)
    for _ in range(passes if eta.size else 0):
        move = np.nan_to_num(pool(evaluator, Point(theta, eta)).eta - eta, posinf=0, neginf=0)
        eta = eta + _within(move, reach)
        if (np.abs(move) < IN_PLACE * reach).all():
            break
    return Point(theta, eta)


def _reach(family: Family) -> np.ndarray:
    """(r,): how far an individual's effects may move in one round."""
    return REACH * np.array([spread.scale for spread in family.spreads])


def _within(move: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Each individual's move (n, r), shortened to be within reach."""
    return move / np.abs(move / reach).max(axis=1, keepdims=True, initial=1)


def blur(family: Family, theta: np.ndarray, information: np.ndarray) -> np.ndarray:
    """(D,): for each variance v, the sampling variance v_0 that blurs it.

    N draws of variance v + v_0 have the information N / (2 (v + v_0)^2).
    """
    draws = np.full(len(theta), len(family.readings))
    draws[[family.at.nuisance.variance, family.at.nuisance.error]] = len(family.readings.rows)
    whole = np.sqrt(draws / (2 * np.diagonal(information).clip(1e-300)))
    widest = (WIDEST_BLUR * family.scales) ** 2
    return np.where(family.squared, np.clip(whole - theta, 1e-3 * theta, widest), 0)


def dependence(
    family: Family,
    theta: np.ndarray,
    free: np.ndarray,
    information: np.ndarray,
    erosion: np.ndarray,
) -> np.ndarray:
    """(D, D): about the power of (v + v_0) of variance j in the variance of coefficient i.

    A column's sum is the degrees of freedom that v loses. Integrating the coefficients out tilts
    its likelihood by (v + v_0)^(lost / 2), as in restricted maximum likelihood. Without that, a few
    readings would put the mode at a perfect fit.
    """
    at, rest, fitted = family.at, family.at.nuisance, free & ~family.squared
    own = information[np.ix_(fitted, fitted)]
    precision = family.default_laws.take(fitted).slope_and_precision(theta[fitted])[1]
    source = np.full(len(theta), -1)  # the variance that limits what is known of each coefficient
    source[: at.beta[-1] + 1] = rest.variance if free[rest.variance] else rest.error
    if free[rest.level_variance]:
        source[[at.beta[0], *at.shifts[1:][~family.readings.varies_in_time]]] = rest.level_variance
    source[rest.start] = rest.start_variance
    covariance, index = solve(own + np.diag(precision), np.eye(len(own))), np.flatnonzero(fitted)
    # The random effects' part is exact. What the data leave beyond it goes to that one variance.
    slopes = np.einsum("ij,aji->ia", covariance, erosion[:, index][:, :, index])
    left = np.sum(covariance * own, axis=1) - slopes @ theta[rest.spreads]
    found = np.zeros((len(theta), len(theta)))
    found[index] = left[:, None] * np.equal.outer(source[index], np.arange(len(theta)))
    blurred = (theta + blur(family, theta, information))[rest.spreads]
    found[np.ix_(index, rest.spreads)] = slopes * blurred
    return found.clip(0, 1) * free[None]


def differences(
    evaluator: Evaluator, theta: np.ndarray, information: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each individual's log likelihood (n,), and its gradient (n, D) in what any model frees."""
    family = evaluator.family
    wanted = np.flatnonzero(family.ever)
    scale = family.scales[wanted] ** np.where(family.squared[wanted], 2, 1)
    steps = DIFFERENCE / np.sqrt(np.diagonal(information)[wanted].clip(0) + scale**-2.0)
    points = np.tile(theta, (1 + len(wanted), 1))
    points[1 + np.arange(len(wanted)), wanted] += steps
    values = evaluator.by_individual(points)
    scores = np.zeros((values.shape[1], len(theta)))
    scores[:, wanted] = (values[1:] - values[:1]).T / steps
    return values[0], scores


def _scoring_step(
    theta: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
    laws: Logistic,
    weight: np.ndarray,
) -> tuple[np.ndarray, float]:
    """The step to the maximum of the quadratic and the exact prior, and what it gains."""
    delta = np.zeros_like(theta)
    for _ in range(NEWTON_STEPS):
        slope, precision = laws.slope_and_precision(theta + delta)
        rise = gradient - information @ delta + weight * slope
        move = solve(information + np.diag(weight * precision), rise)
        shrinking = np.where(laws.squared, -move / (theta + delta), 0).max(initial=0)
        delta += move / max(shrinking / TO_BOUND, 1)
        if not move @ rise > 1e-6 * weight.min(initial=1):
            break
    prior = np.subtract(*laws.log_density_in_logs(np.array([theta + delta, theta]), weight))
    return delta, float(gradient @ delta - delta @ information @ delta / 2 + prior)


def solve(precision: np.ndarray, right: np.ndarray) -> np.ndarray:
    """precision^-1 right, for a positive definite matrix whose entries differ in their units."""
    unit = np.diagonal(precision) ** -0.5
    scaled = precision * np.outer(unit, unit) + 1e-13 * np.eye(len(unit))
    return (np.linalg.solve(scaled, (right.T * unit).T).T * unit).T
