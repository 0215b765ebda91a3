"""The drift in a model that is closest to the truth, from batches of expected sums."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.joint import coefficient_names
from sdebf_jax.inference.summary import Summary
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.table import ORDER, nodes
from sdebf_jax.model import priors
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import Truth
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.divergence import ROUNDING, Divergence, Family, descend, identified, minimise
from sdebf_jax.studies.support import Support, joined, support

STARTS = 96
_ROWS = 48  # a drift is evaluated at this many coefficients at once, so it compiles once
_RARE = 1e-4  # share of the data in a cell where a drift need not be defined


class Closest(NamedTuple):
    """Row 0 of each array comes from all batches, and row b from all but the b-th."""

    divergence: np.ndarray  # exactly 0 if the model holds the truth
    xi: np.ndarray
    shifts: np.ndarray
    beta: np.ndarray
    table_error: float
    dimension: int  # the model's number of identified parameters
    regular: bool  # whether all of them are identified at the closest drift too
    settled: bool  # whether the search ended at a minimum
    box: bool  # whether the prior's support is the box that was searched


class _Space(NamedTuple):
    """Where to search."""

    family: Family
    starts: np.ndarray
    units: list[np.ndarray]  # each block's map from the user's coefficients to the family's
    box: bool

    def blocks(self, theta: np.ndarray) -> list[np.ndarray]:
        """xi, shifts and beta at theta, with the maps undone."""
        blocks = zip(self.units, self.family.split(theta), strict=True)
        return [np.linalg.solve(unit, block.T).T for unit, block in blocks]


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
    kept = np.vstack([np.ones(count), 1 - np.eye(count)])
    weights = kept / kept.sum(axis=1, keepdims=True) / individuals
    summary = candidates.summary(model, sums)
    means = jax.tree.map(lambda a: np.tensordot(weights, a, 1), summary.statistics)
    samples = Divergence.of(means, weights @ sums.log_likelihood)
    whole = samples.take(slice(1))
    columns = [candidates.columns(names) for names in (model.covariates, model.shifts)]
    if summary.remote[columns[1]].any() and isinstance(model.prior, priors.Default):
        columns[1].append(-1)  # the constant column: this prior leaves such an origin unknown
    space_of = functools.partial(_space, summary, columns, truth)

    space = space_of(model.prior)
    best, settled = minimise(whole, space.family, space.starts)
    theta, _ = descend(samples, space.family, np.repeat(best, count + 1, axis=0), 50)
    W = space.family(theta)[0]
    dimension = max(identified(whole, space.family, at[None]) for at in space.starts[1:17])
    xi, shifts, beta = space.blocks(theta)
    if isinstance(summary.placed, Basis):
        sizes = np.append(1, np.hypot(summary.centre, summary.scale)[columns[0]])
        xi, beta = _with_unit_intercept(xi, beta, sizes)
    else:
        given = [xi, shifts, beta] if isinstance(model.prior, priors.Each) else None
        xi, shifts, beta = _restated(whole.towards(W), space_of, given)
    least_rank = identified(whole, space.family, _snapped(whole, space.family, best))
    divergence, error = samples.K(W), float(whole.error(W[:1])[0])
    if whole.vanishes(W[:1]):
        rest = abs(divergence[0])
        divergence, error = np.zeros(count + 1), rest * (rest > ROUNDING * whole.size)
    return Closest(
        divergence,
        xi,
        shifts,
        beta,
        table_error=error,
        dimension=dimension,
        regular=settled and least_rank >= dimension,
        settled=settled,
        box=space.box,
    )


def _space(summary: Summary, columns: list[list[int]], truth: Truth, prior: priors.Prior) -> _Space:
    """The model with these multipliers and shifts, within the support of `prior`."""
    placed, names, rng = summary.placed, coefficient_names(summary), np.random.default_rng(0)
    laws = prior if isinstance(prior, priors.Each) else priors.each()
    used: dict[str, Any] = {
        "xi": [0, *(1 + i for i in columns[0])],
        "shift": [1 + i for i in columns[1]],
        "beta": range(summary.drift.size),
    }
    xi, shifts, beta = (
        support([laws.law(names[block][i], block) for i in index], STARTS, rng)
        for block, index in used.items()
    )
    if len(truth.beta) == summary.drift.size:
        beta.points[0] = np.clip(truth.beta, beta.low, beta.high)
    multipliers, xi_unit = _coordinates(summary.loadings()[used["xi"]].T, xi)
    added, shift_unit = _coordinates(summary.loadings()[used["shift"]].T, shifts)
    if isinstance(placed, Basis):
        mixing, beta_unit = _coordinates(placed.mixing, beta)
        constant, shape = np.nan_to_num(placed.constant), functools.partial(_linear, mixing)
    else:
        if laws is not prior:
            beta = support([priors.normal(0, 0.3)] * len(placed.origin), STARTS, rng)
        weight = np.asarray(summary.statistics.V)[:, :, 0, 0, 0].sum(axis=0)
        rare = np.repeat(weight < _RARE * weight.sum(), ORDER)
        b = placed.b if laws is prior else placed.standard
        shape = functools.partial(_curved, b, nodes(placed.grid).ravel(), rare)
        constant, beta_unit = np.ones(len(rare)), np.eye(len(beta.low))
    low, high, points, box = joined([xi, shifts, beta])
    family = Family(multipliers, added, constant, shape, low, high)
    return _Space(family, points, [xi_unit, shift_unit, beta_unit], box)


def _coordinates(matrix: np.ndarray, within: Support) -> tuple[np.ndarray, np.ndarray]:
    """Factors (columns, unit) of a block's matrix; the search is over `unit @ coefficients`.

    Without bounds the columns are orthonormal, so states or covariates far from zero do no harm.
    """
    if within.unbounded and matrix.size:
        columns, unit = np.linalg.qr(matrix)
        return columns, unit
    return matrix, np.eye(matrix.shape[1])


def _linear(mixing: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return beta @ mixing.T, np.broadcast_to(mixing, (len(beta), *mixing.shape))


@jax.jit
def _with_slopes(b: Any, states: jax.Array, betas: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda beta: (b(states, beta), jax.jacfwd(b, 1)(states, beta)))(betas)


def _curved(
    b: Any, states: np.ndarray, rare: np.ndarray, beta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A drift on a table's nodes, some of which may lie beyond where it is defined."""
    rows = np.arange(-(-len(beta) // _ROWS) * _ROWS).reshape(-1, _ROWS) % len(beta)
    parts = zip(*(_with_slopes(b, states, beta[some]) for some in rows), strict=True)
    values, slopes = (np.concatenate(part)[: len(beta)] for part in parts)
    values[rare & ~np.isfinite(values)] = 0
    return values, np.nan_to_num(slopes, posinf=0, neginf=0)


def _snapped(whole: Divergence, family: Family, best: np.ndarray) -> np.ndarray:
    """`best`, with zeros wherever they leave its drift as it is: there the rank is least."""
    same, size = whole.towards(family(best)[0]), family.multipliers.shape[1]
    for index in (slice(size), *(slice(i, i + 1) for i in range(size, best.shape[1]))):
        trial = best.copy()
        trial[:, index] = np.clip(0, family.low[index], family.high[index])
        if same.vanishes(family(trial)[0]):
            best = trial
    return best


def _with_unit_intercept(
    xi: np.ndarray, beta: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale the intercept to 1, or if it vanishes the first xi that does not."""
    effects = np.abs(xi[0]) * sizes
    if not effects.any() or not beta.size:
        return np.broadcast_to(np.eye(1, xi.shape[1]), xi.shape), 0 * beta
    factor = xi[:, np.argmax(effects > 1e-7 * effects.max()), None]
    return xi / factor, beta * factor


def _restated(
    found: Divergence, space_of: Callable[[priors.Prior], _Space], given: list[np.ndarray] | None
) -> list[np.ndarray]:
    """Non-linear drifts in the user's coefficients, with intercept 1 if they have such a form.

    Args:
        found: The divergences from those drifts.
        space_of: The model's search space under a prior.
        given: Their coefficients, unless the search was in the default prior's own.
    """
    first = found.take(slice(1))
    for prior in (priors.each(intercept=priors.fixed(1)), priors.each())[: 1 if given else 2]:
        space = space_of(prior)
        if given:
            space.family.split(space.starts)[2][0] = given[2][0]
        best, settled = minimise(first, space.family, space.starts)
        theta, _ = descend(found, space.family, np.repeat(best, len(found.K.u), axis=0), 50)
        if first.vanishes(space.family(best)[0]) and settled:
            return space.blocks(theta)
    return given or [np.full_like(block, np.nan) for block in space.blocks(theta)]
