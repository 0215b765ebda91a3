"""The closest member of a model with allowances: the likelihood's maximum on a large sample.

K(theta) is the mean of the truth's log likelihood less the model's. Leaving out one batch of the
sample moves the maximum by one Newton step, which gives the jackknife.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg, optimize

from sdebf_jax.inference.joint import free_terms
from sdebf_jax.mixed import quantities, refinement
from sdebf_jax.mixed.described import NATS, maximum
from sdebf_jax.mixed.evaluation import Evaluator
from sdebf_jax.mixed.framed import Framed
from sdebf_jax.mixed.mode import FRACTIONS, MAX_ROUNDS, Mode, Point, differences, pool
from sdebf_jax.mixed.stated import Stated, bare_summary
from sdebf_jax.model import priors
from sdebf_jax.runtime import float64
from sdebf_jax.studies.closest import BOUNDED_STARTS, Closest
from sdebf_jax.studies.filtering import Filtering
from sdebf_jax.studies.rates import jackknife_error, jackknife_weights
from sdebf_jax.studies.support import joined, supports

VANISHED = 1e-10  # the least variance, as a share of its prior's
NUDGE = 0.01  # conditional standard errors, by which the gradient is differenced
FLATTEST = 0.05  # the least curvature of the likelihood, as a share of Fisher's information
DAMPING = 1e-5  # of a step along a direction in which theta does not move
CLEAR = 3.0  # standard errors between a variance and zero, at a regular point


class _Chart(NamedTuple):
    """The prior's support: a box of coordinates z (k,), and the parameters at each."""

    theta: Callable[[np.ndarray], np.ndarray]  # from (count, k) to (count, D)
    starts: np.ndarray  # (count, k)
    low: np.ndarray
    high: np.ndarray
    box: bool = True  # as in `Support`

    def jacobian(self, z: np.ndarray) -> np.ndarray:
        """(D, k), with zeros for the coordinates that are fixed."""
        h = np.diag(1e-6 * np.where(z == 0, 1, np.abs(z)))
        slopes = (self.theta(z + h) - self.theta(z - h)).T / (2 * h.diagonal())
        return slopes * (self.low < self.high)

    def step(self, z: np.ndarray, J: np.ndarray, gradient: np.ndarray, H: np.ndarray) -> np.ndarray:
        """The move within the box that maximises gradient . J move - (J move)' H (J move) / 2."""
        root, move = np.linalg.cholesky(H), np.zeros(len(z))
        lengths = np.linalg.norm(root.T @ J, axis=0)
        if (moving := lengths > 0).any():
            unit, count = lengths[moving], moving.sum()
            A = np.vstack([root.T @ J[:, moving] / unit, DAMPING * np.eye(count)])
            b = np.append(linalg.solve_triangular(root, gradient, lower=True), np.zeros(count))
            ends = [(end - z)[moving] * unit for end in (self.low, self.high)]
            move[moving] = optimize.lsq_linear(A, b, ends, "bvls").x / unit
        return move


@float64()
@np.errstate(all="ignore")
def closest(
    filtering: Filtering, replicate: int, size: int, halved: bool, log_truth: np.ndarray
) -> Closest:
    """Minimise K over the support of the model's prior.

    Args:
        filtering: The model.
        replicate: The data set whose individuals are the sample.
        size: The individuals in each batch.
        halved: Whether they are simulated at half the time step.
        log_truth: (batches,): the truth's log likelihood of each, against zero drift.
    """
    framed, count = filtering.framed, len(log_truth)
    panel, zero_drift = filtering.data_set(replicate, count * size, halved=halved)
    mode = maximum(framed.scorer(panel, filtering.seed).mode(framed.subset))
    chart, family, free = _chart(framed, mode), mode.family, mode.free
    scales = family.scales ** np.where(family.squared, 2, 1)
    evaluator, z, fisher, settled = _climbed(chart, mode, scales)

    theta, J = chart.theta(z[None])[0], chart.jacobian(z)
    H = _curvature(evaluator, theta, fisher + np.diag(scales**-2.0), np.abs(J).sum(axis=1) > 0)
    evaluator, error = _refined(evaluator, theta)
    values, scores = differences(evaluator, theta, fisher)
    kept = jackknife_weights(count)
    shares = kept.mean(axis=1)
    gradients = kept @ scores.reshape(count, size, -1).sum(axis=1) / shares[:, None]
    moves = np.array([J @ chart.step(z, J, gradient, H) for gradient in gradients])
    gains = np.sum(moves * (gradients - moves @ H / 2), axis=1)
    log_ratios = log_truth - (values - zero_drift).reshape(count, size).sum(axis=1)

    thetas = theta + moves
    blocks: dict[str, dict[str, np.ndarray]] = {"xi": {}, "shift": {}, "": {}}
    for name, found in quantities.coefficients(family, free, thetas).items():
        block, _, rest = name.partition(":") if ":" in name else ("", "", name)
        blocks[block][rest] = found
    others = quantities.quantities(family, free, thetas).items()
    # A direction is identified if the sample says more of it than the prior does.
    tangents = linalg.orth(J / scales[:, None] * np.abs(np.where(z == 0, 1, z)), DAMPING**2)
    seen = np.linalg.eigvalsh(tangents.T @ (fisher * np.outer(scales, scales)) @ tangents)
    spreads = free & family.squared
    variances, least = thetas[:, spreads], 2 * VANISHED * scales[spreads]
    return Closest(
        (kept @ log_ratios / shares - gains) / (count * size),
        blocks["xi"],
        blocks["shift"],
        np.reshape(list(blocks[""].values()), (-1, 1 + count)).T,
        {name: found for name, found in others if name.startswith(("sd:", "sigma:", "measure"))},
        numerical_error=error / (count * size),
        dimension=int(np.sum(seen > 1)),
        regular=bool(np.all(variances[0] > least + CLEAR * jackknife_error(variances[1:]))),
        settled=settled,
        box=chart.box,
        paths=count * size,
    )


def _chart(framed: Framed, mode: Mode) -> _Chart:
    """The free entries of theta, but the user's own coefficients if those have bounds."""
    family, prior, top = mode.family, framed.model.prior, mode.point.theta

    def of_entries(free: np.ndarray, base: np.ndarray) -> _Chart:
        low = np.where(family.squared, VANISHED * family.scales**2, -np.inf)[free]
        rows = np.eye(len(free))[free]
        start = np.maximum(top[free], low)[None]
        return _Chart(lambda z: base * ~free + z @ rows, start, low, np.full(len(low), np.inf))

    if not isinstance(prior, priors.Each):
        return of_entries(mode.free, top)
    summary, subset = bare_summary(family), framed.subset
    subset = subset._replace(multipliers=subset.multipliers & family.multiplied)
    terms = free_terms(summary, prior)
    given = joined(supports(prior, summary, subset, terms, BOUNDED_STARTS))
    if given.unbounded and terms.all():
        return of_entries(mode.free, top)._replace(box=given.box)

    others = np.arange(len(family)) > family.at.beta[-1]
    rest, k = of_entries(mode.free & others, top * others), len(given.low)
    coefficients: Callable = jax.vmap(Stated.of(family, framed.subset, prior).coefficients)
    return _Chart(
        lambda z: np.asarray(coefficients(z[:, :k])) + rest.theta(z[:, k:]),
        np.hstack([given.points, rest.starts.repeat(BOUNDED_STARTS, axis=0)]),
        np.append(given.low, rest.low),
        np.append(given.high, rest.high),
        given.box,
    )


def _climbed(
    chart: _Chart, mode: Mode, scales: np.ndarray
) -> tuple[Evaluator, np.ndarray, np.ndarray, bool]:
    """Fisher scoring in the box: the likelihood, z, the information, and whether it settled."""
    evaluator, eta = mode.evaluator, mode.point.eta
    z = chart.starts[evaluator(chart.theta(chart.starts)).argmax()]
    for _ in range(MAX_ROUNDS):
        theta, J = chart.theta(z[None])[0], chart.jacobian(z)
        pooled = pool(evaluator, Point(theta, eta))
        evaluator, fisher = evaluator.anchored(pooled.anchors), pooled.information(mode.family)
        values, scores = differences(evaluator, theta, fisher)
        if not (np.isfinite(scores).all() and np.isfinite(fisher).all()):
            raise ValueError("The filter overflows at the best coefficients that were found.")
        gradient, eta = scores.sum(axis=0), (eta + pooled.eta) / 2
        move = chart.step(z, J, gradient, fisher + np.diag(scales**-2.0))
        if (promised := gradient @ J @ move) < 2 * NATS:
            return evaluator, z, fisher, True
        trials = np.clip(z + FRACTIONS[:, None] * move, chart.low, chart.high)
        heights = evaluator(chart.theta(trials))
        if not heights.max() > values.sum():  # rounding, or a kink
            return evaluator, z, fisher, bool(promised < 1)
        z = trials[heights.argmax()]
    return evaluator, z, fisher, False


def _curvature(
    evaluator: Evaluator, theta: np.ndarray, fisher: np.ndarray, moving: np.ndarray
) -> np.ndarray:
    """(D, D): minus the Hessian, which in a wrong model is not Fisher's information."""
    found, inner = np.diag(fisher.diagonal()), np.ix_(moving, moving)
    if moving.any():
        nudges = np.diag(NUDGE / np.sqrt(fisher.diagonal()))[moving]
        points = np.vstack([theta, theta + nudges])
        gradients = np.array([differences(evaluator, p, fisher)[1].sum(axis=0) for p in points])
        H = ((gradients[0] - gradients[1:]) / nudges.sum(axis=1, keepdims=True))[:, moving]
        ratios, vectors = linalg.eigh((H + H.T) / 2, fisher[inner])
        back = fisher[inner] @ vectors
        found[inner] = back * np.maximum(ratios, FLATTEST) @ back.T
    return found


def _refined(evaluator: Evaluator, theta: np.ndarray) -> tuple[Evaluator, float]:
    """With finer nodes and steps, and its error in nats: twice the change under finer ones yet."""
    for axis in refinement.AXES:
        evaluator = refinement.first_rung(evaluator, axis) or evaluator
    value, error = evaluator(theta[None])[0], 0.0
    for axis in refinement.AXES:
        if finer := evaluator.finer(axis):
            error += 2 * abs(finer(theta[None])[0] - value)
    return evaluator, float(error)
