"""The drift in a model that is closest to the truth, from batches of expected sums.

The divergence K of (4.6) is the truth's V / 2 less the log likelihood of the expected statistics.
So the closest drift is a maximum likelihood fit to them, within the support of the prior.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from sdebf_jax.fitting.normalisation import normalised
from sdebf_jax.inference import maximum
from sdebf_jax.inference.fitted import Fitted, Quantity, Regression
from sdebf_jax.inference.least_squares import RANK_TOLERANCE, inverse_roots
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.maximise import Bounds, Ending
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.model import families, priors
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import INTERCEPT, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.rates import jackknife_weights
from sdebf_jax.studies.support import supports

ZERO_DRIFT = 1e6  # nats: the statistics are scaled so that this is the zero drift's divergence
LEAST_DIVERGENCE = 1e-9  # that the zero drift is taken to have, if it is the truth
ROUNDING = 1e-11  # a divergence below this share of the zero drift's is zero
ROUGHEST = 1e-3  # the largest share that a table's error may excuse
CAUTION = 3.0  # multiplies the estimate of a table's error
RARE = 1e-4  # share of the data in the tails, where a drift need not be defined
BOUNDED_STARTS = 96  # for a drift that is linear in beta, in a box
RANK_POINTS = 4  # of those starts, at which its dimension is counted
RUNAWAY = 30.0  # times the usual size of the coefficients, for a drift of the same size
NEARLY_FLAT = 1e-6  # an eigenvalue of the information, as a correlation matrix


def with_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    """An object read from JSON, with each list of numbers as an array. Null there is NaN."""
    return {k: np.array(v, float) if isinstance(v, list) else v for k, v in fields.items()}


class Closest(NamedTuple):
    """A model's minimum of K. Entry 0 of an array is from all batches, and entry b omits one."""

    divergence: np.ndarray  # exactly 0 if the model holds the truth
    xi: dict[str, np.ndarray]
    shifts: dict[str, np.ndarray]
    beta: np.ndarray  # (1 + batches, size)
    allowances: Mapping[str, np.ndarray] = {}  # by their names among a fit's estimates
    numerical_error: float = 0.0  # in the divergence: a table's, or that of nodes and steps
    dimension: int = 0  # the model's number of identified parameters
    regular: bool = True  # whether all of them are identified at the closest drift too
    settled: bool = True  # whether the search ended at a minimum
    box: bool = True  # whether the prior's support is the box that was searched
    paths: int = 0  # those of its own sample, if the model has allowances
    failure: str = ""  # why such a model has no divergence

    @classmethod
    def unknown(cls, model: Model, batches: int) -> "Closest":
        """NaN for every number."""
        blank = np.full(1 + batches, np.nan)
        xi, shifts = dict.fromkeys((INTERCEPT, *model.covariates), blank), model.shifts
        return cls(
            blank, xi, dict.fromkeys(shifts, blank), np.outer(blank, range(model.drift.size))
        )

    def to_text(self) -> str:
        """JSON, which keeps every number exactly."""
        return json.dumps(self._asdict(), default=np.ndarray.tolist)

    @classmethod
    def from_text(cls, text: str) -> "Closest":
        return cls(**json.loads(text, object_hook=with_arrays))


class _Search(NamedTuple):
    """A model within the support of its prior."""

    regression: Regression
    starts: Params
    bounds: Bounds | None
    box: bool = True


@float64()
def closest(
    candidates: Candidates, model: Model, truth: Truth, sums: Sums, individuals: int
) -> Closest:
    """Minimise K over the support of the model's prior.

    Args:
        candidates: The placed drifts, the model's among them.
        model: The model.
        truth: Its beta is one of the starts.
        sums: Expected sums, one row for each independent batch.
        individuals: The size of every batch.
    """
    count = len(sums.log_likelihood)
    kept = jackknife_weights(count)
    unit = max(abs(float(sums.log_likelihood.mean())) / individuals, LEAST_DIVERGENCE) / ZERO_DRIFT
    weights = kept / kept.sum(axis=1, keepdims=True) / (individuals * unit)
    summaries = candidates.summary(model, sums, np.ones(count + 1))
    means = jax.tree.map(lambda field: np.tensordot(weights, field, 1), summaries.statistics)
    summaries = dataclasses.replace(summaries, statistics=means)
    subset = candidates.subsets([candidates.models.index(model)]).take(0)
    whole = _defined_in_tails(Regression.of(summaries.take(0), subset, model.prior))
    try:
        search = _search(whole, model.prior, truth)
    except maximum.UndefinedDrift:
        return Closest.unknown(model, count)

    whole, starts, bounds, _ = search
    top = maximum.highest(whole, starts, bounds).params
    ends = maximum.climb_on_each(whole, summaries, top, bounds)
    best, *_ = fits = [
        Fitted(whole._replace(summary=summaries.take(j)), ends.take(j).params)
        for j in range(count + 1)
    ]
    divergence = weights @ sums.log_likelihood - [fitted.log_likelihood for fitted in fits]
    error = CAUTION * float(np.abs(best.table_errors()).sum())
    tolerance = ROUNDING * ZERO_DRIFT + min(error, ROUGHEST * ZERO_DRIFT)
    if (rest := abs(divergence[0])) <= tolerance:
        divergence, error = np.zeros(count + 1), rest if rest > ROUNDING * ZERO_DRIFT else 0.0

    generic = _generic_points(search)
    dimension = max(_rank(point, bounds) for point in generic)
    # Where the infimum lies at infinity, the coefficients run away along a nearly flat valley.
    usual = np.median([_coefficient_size(point) for point in generic])
    runaway = (
        _coefficient_size(best) > RUNAWAY * usual and _rank(best, bounds, NEARLY_FLAT) < dimension
    )
    settled = not runaway and ends.status[0] != Ending.STILL_RISING
    moves = np.array([fitted.theta for fitted in fits]) - best.theta
    return Closest(
        divergence * unit,
        *_coefficients(candidates, model, best, moves),
        numerical_error=error * unit,
        dimension=dimension,
        regular=bool(settled and _rank(_with_zeros(best, bounds, tolerance), bounds) >= dimension),
        settled=bool(settled),
        box=search.box,
    )


def _search(regression: Regression, prior: priors.Prior, truth: Truth) -> _Search:
    """Where to search. A block of coefficients that has bounds is kept in the user's units."""
    summary, subset, layout = regression.summary, regression.subset, regression.layout
    placed, size = summary.placed, summary.drift.size
    if not isinstance(prior, priors.Each):
        bounds = _default_bounds(regression)
        return _Search(regression, maximum.starts_for(regression, 0, bounds), bounds)

    count = BOUNDED_STARTS if isinstance(placed, Basis) else maximum.CANDIDATES
    xi, _, beta = blocks = supports(prior, summary, subset, np.ones(size, bool), count)
    box, bounds = all(block.box for block in blocks), None
    if not all(block.unbounded for block in blocks):
        bounds = Bounds(Params(*(b.low for b in blocks)), Params(*(b.high for b in blocks)))
    elif isinstance(placed, Basis):
        return _Search(regression, maximum.starts_for(regression, 0), None, box)
    if len(truth.beta) == size:
        beta.points[0] = np.clip(truth.beta, beta.low, beta.high)
    if not xi.unbounded:
        layout = layout._replace(
            multipliers=summary.loadings()[np.append(True, subset.multipliers)]
        )
    if not isinstance(placed, Basis):
        regression = _defined_in_tails(regression.in_frame(0.0, 1.0))
    elif not beta.unbounded:
        layout = layout._replace(basis=placed.mixing)
    regression, points = regression._replace(layout=layout), Params(*(b.points for b in blocks))
    return _Search(regression, maximum.promising(regression, points, bounds), bounds, box)


def _default_bounds(regression: Regression) -> Bounds | None:
    """The default prior's support: free knots lie between two quantiles. None for other drifts."""
    placed, layout = regression.summary.placed, regression.layout
    if isinstance(placed, Basis) or placed.standard.func is not families.standard_free_hinges:
        return None
    size, (least, _, most) = regression.summary.drift.size, placed.standard.args[0]

    def corner(endless: float, knot: float) -> Params:
        xi, shifts = (np.full(len(rows), endless) for rows in (layout.multipliers, layout.shifts))
        return Params(xi, shifts, np.where(np.arange(size) > size // 2, knot, endless))

    return Bounds(corner(-np.inf, least), corner(np.inf, most))


def _defined_in_tails(regression: Regression) -> Regression:
    """With b zero where it is undefined in the tails, since a table's cells reach past the data."""
    if regression.b is None:
        return regression
    weight = regression.summary.statistics.V[:, 0, 0, 0]  # (cells,): the time spent in each
    edges = regression.summary.curve.grid.edges
    common = np.flatnonzero(weight >= RARE * weight.sum())
    ends = edges[common[0]], edges[common[-1] + 1]
    return regression._replace(b=Partial(_zero_if_undefined, regression.b, *ends))


def _zero_if_undefined(
    b: Partial, low: float, high: float, x: jax.Array, beta: jax.Array
) -> jax.Array:
    excused = ((x < low) | (x > high)) & ~jnp.isfinite(b(x, lax.stop_gradient(beta)))
    # Evaluate b elsewhere too, or its derivative would be NaN.
    return jnp.where(excused, 0, b(jnp.where(excused, (low + high) / 2, x), beta))


def _generic_points(search: _Search) -> list[Fitted]:
    """The starts' shapes with arbitrary linear coefficients, at which no rank is lost by chance."""
    rng, points = np.random.default_rng(0), []
    for beta in search.starts.beta[: RANK_POINTS if search.regression.b is None else None]:
        xi, shifts = (
            rng.standard_normal(b.shape[1]) for b in (search.starts.xi, search.starts.shifts)
        )
        params = Params(xi, shifts, beta)
        if search.bounds:
            params = jax.tree.map(
                lambda a, low, high: np.where(low < high, a, low), params, *search.bounds
            )
        points.append(Fitted(search.regression, params))
    return points


def _rank(point: Fitted, bounds: Bounds | None, tolerance: float = RANK_TOLERANCE) -> int:
    """The rank of the information, in the coefficients that are not fixed."""
    moving = np.ones(len(point.theta), bool)
    if bounds:
        low, high = (Fitted(point.regression, end).theta for end in bounds)
        moving = low < high
    return int(inverse_roots(point.information[np.ix_(moving, moving)], tolerance)[1].sum())


def _coefficient_size(point: Fitted) -> float:
    """The size of the coefficients, for each unit of the size of the drift that they give."""
    xi, shifts, beta, _ = point.params
    linear = np.concatenate([xi, shifts, 0 * beta])
    size = np.sqrt(abs(linear @ point.information @ linear))
    return float(np.linalg.norm(xi) * (1 + np.linalg.norm(beta)) / size) if size else 0.0


def _with_zeros(best: Fitted, bounds: Bounds | None, tolerance: float) -> Fitted:
    """`best`, with zeros wherever they cost no likelihood: there the rank is least."""
    height, M, S = best.log_likelihood, len(best.params.xi), len(best.params.shifts)
    for index in (slice(M), *range(M, len(best.theta))):
        theta = best.theta
        theta[index] = 0
        params = Params(*np.split(theta, [M, M + S]))
        trial = Fitted(
            best.regression, jax.tree.map(np.clip, params, *bounds) if bounds else params
        )
        if abs(trial.log_likelihood - height) <= tolerance:
            best = trial
    return best


def _coefficients(
    candidates: Candidates, model: Model, best: Fitted, moves: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], np.ndarray]:
    """The user's xi, shifts and beta at `best`, and to first order after each of `moves`."""
    found = normalised(best)
    if found is None:
        unknown = Closest.unknown(model, len(moves) - 1)
        return unknown.xi, unknown.shifts, unknown.beta

    def moved(quantity: Quantity) -> np.ndarray:
        return quantity.value + np.append(0, moves[1:] @ quantity.gradient)

    def named(block: dict[str, Quantity], names: tuple[str, ...]) -> dict[str, np.ndarray]:
        columns = zip(names, candidates.columns(names), strict=True)
        return {name: moved(block[candidates.names[j]]) for name, j in columns}

    xi = {INTERCEPT: moved(found.xi[INTERCEPT])} | named(found.xi, model.covariates)
    shifts = named(found.shifts, model.shifts)
    if INTERCEPT in found.shifts:
        shifts[INTERCEPT] = moved(found.shifts[INTERCEPT])
    return xi, shifts, np.reshape([moved(one) for one in found.beta], (-1, len(moves))).T
