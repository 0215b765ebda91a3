"""The maximum of one model's likelihood: where searches start, and which of their ends to keep.

`fit`, sigma's residuals, a ranking's effects, the checks and delta all come through here.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.inference.fitted import Fitted, Regression
from sdebf_jax.inference.least_squares import maximise_bilinear
from sdebf_jax.inference.origins import typical_states
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.likelihoods import Tabulated
from sdebf_jax.kernels.maximise import Bounds, Optimum, maximise, with_best_linear
from sdebf_jax.model import priors
from sdebf_jax.runtime import float64

STARTS = 16
CANDIDATES = 4096  # random values of a non-linear drift's beta, from which the starts are taken
BATCH = 512  # of them in one call
FEW_COLUMNS = 8  # up to which all of a drift's models are padded to one shape, to compile once
TIE = 1e-8  # nats between peaks that count as equal
ROUNDING = 1e-13  # of a log likelihood, as a share of it
DEFAULT_PRIOR = priors.default()


class UndefinedDrift(ValueError):
    """No start gives a drift that is finite on the data."""


@float64()
def fit_model(
    summary: Summary, subset: Subsets, prior: priors.Prior = DEFAULT_PRIOR, seed: int = 0
) -> Fitted:
    """The maximum likelihood drift of one model. The prior says only where its shifts are zero."""
    regression = Regression.of(summary, subset, prior)
    return highest(regression, starts_for(regression, seed))


def starts_for(regression: Regression, seed: int, bounds: Bounds | None = None) -> Params:
    """Random points from which to search."""
    rng, layout = np.random.default_rng(seed), regression.layout
    size = regression.summary.drift.size
    if regression.b is None:
        # Only beta's direction matters, and without covariates to multiply there is one peak.
        single = size <= 1 or len(layout.multipliers) == 1
        beta = rng.standard_normal((1 if single else STARTS, size))
    else:
        centre, scale = regression.frame
        beta = _random_betas(size, (typical_states(regression.summary) - centre) / scale, rng)
    xi, shifts = (np.zeros((len(beta), len(rows))) for rows in (layout.multipliers, layout.shifts))
    return promising(regression, Params(xi, shifts, beta), bounds)


def promising(regression: Regression, candidates: Params, bounds: Bounds | None) -> Params:
    """`STARTS` of many candidates, if b is not linear in beta. Otherwise all are cheap to try."""
    if regression.b is None:
        return candidates
    likelihood, padded = _padded(regression, candidates, bounds)
    parts = [
        _profiles(likelihood, _rows(padded, slice(first, first + BATCH)), bounds)
        for first in range(0, len(padded.beta), BATCH)
    ]
    candidates, heights = jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)
    valid = np.flatnonzero(np.isfinite(heights))
    if not len(valid):
        raise UndefinedDrift(
            f"The drift {regression.summary.drift.name!r} is undefined on these states for every "
            "start tried. Choose another family, or shift the state."
        )
    # The best candidates crowd round one peak, so take some from further down the order too.
    ranks = np.geomspace(1, len(valid) / 4 + 1, STARTS // 2).astype(int) + STARTS // 2
    ranks = np.minimum(np.append(np.arange(STARTS // 2), ranks), len(valid) - 1)
    chosen = valid[np.argsort(-heights[valid], kind="stable")[ranks]]
    return _rows(_unpadded(regression, candidates), chosen)


def climb(regression: Regression, starts: Params, bounds: Bounds | None) -> Optimum:
    """Search from each start."""
    if regression.b is None:
        return maximise_bilinear(regression.layout.bilinear(regression.summary), starts, bounds)
    likelihood, padded = _padded(regression, starts, bounds)
    ends = jax.device_get(maximise(likelihood, padded, bounds))
    return ends._replace(params=_unpadded(regression, ends.params))


def climb_from(regression: Regression, start: Params, bounds: Bounds | None = None) -> Optimum:
    """Search from one point, repeated to the shape that is already compiled."""
    return climb(regression, _repeated(start, STARTS), bounds).best()


def climb_on_each(
    regression: Regression, summaries: Summary, start: Params, bounds: Bounds | None
) -> Optimum:
    """Search from one point on each data set of `summaries`, in place of the regression's own."""
    if regression.b is None:
        likelihoods = regression.layout.bilinear(summaries)
        return maximise_bilinear(likelihoods, _repeated(start, len(summaries.individuals)), bounds)
    ends = [
        climb_from(regression._replace(summary=summaries.take(j)), start, bounds)
        for j in range(len(summaries.individuals))
    ]
    return jax.tree.map(lambda *fields: np.stack(fields), *ends)


def highest(regression: Regression, starts: Params, bounds: Bounds | None = None) -> Fitted:
    """The best end of the searches from `starts`."""
    ends = climb(regression, starts, bounds)
    if regression.b is None:
        return Fitted(regression, ends.best().params)
    # A drift that is too rough for its table can seem to gain what it does not. So each point
    # pays for its error, and the starts compete too.
    points = [
        Fitted(regression, _rows(batch, j))
        for batch in (ends.params, starts)
        for j in range(len(starts.beta))
    ]
    heights = np.array([point.log_likelihood for point in points])
    errors = np.array([np.abs(point.table_errors()).sum() for point in points])
    trusted = np.nan_to_num(heights - errors, nan=-np.inf)
    trusted[: len(ends.status)][~np.isfinite(ends.log_likelihood)] = -np.inf
    # A start wins only if it beats every end by more than its own error.
    trusted[len(ends.status) :] -= errors[len(ends.status) :]
    # Of equal peaks, as a periodic or odd drift has, prefer xi_0 > 0 and then small coefficients.
    best = trusted.argmax()
    tolerance = TIE + ROUNDING * abs(heights[best])
    tied = (np.abs(heights - heights[best]) <= tolerance) & (errors <= 2 * errors[best] + tolerance)
    return min(
        (points[j] for j in {best, *np.flatnonzero(tied)}),
        key=lambda point: (point.params.xi[0] < 0, np.linalg.norm(point.params.beta)),
    )


def _random_betas(size: int, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Coefficients that are each a pure number, a state, or of the size of a power of the state."""
    shape = (CANDIDATES, size)
    lengths = np.array([states.std() or 1.0, np.sqrt(np.mean(states**2)) or 1.0])
    powers = rng.choice([0, 0, 0, -1, -1, 1, -2], shape)
    powers[: CANDIDATES // 4] = 0
    numbers = rng.standard_normal(shape) * rng.choice([0.5, 2.0, 2.0, 6.0], shape)
    is_state = rng.random(shape) < np.linspace(-0.2, 0.6, CANDIDATES)[:, None]
    return np.where(
        is_state, rng.choice(states, shape), numbers * rng.choice(lengths, shape) ** powers
    )


@jax.jit
def _profiles(
    likelihood: Tabulated, candidates: Params, bounds: Bounds | None
) -> tuple[Params, jax.Array]:
    """Each candidate with good values of xi and the shifts, and its log likelihood."""

    def profile(params: Params) -> tuple[Params, jax.Array]:
        moving = jnp.ones(len(params.xi) + len(params.shifts), bool)
        if bounds:
            low, high = (jnp.concatenate([end.xi, end.shifts]) for end in bounds)
            moving = low < high
        params = with_best_linear(likelihood, params, moving)
        params = jax.tree.map(jnp.clip, params, *bounds) if bounds else params
        return params, likelihood(params)

    return jax.vmap(profile)(candidates)


def _padded(
    regression: Regression, points: Params, bounds: Bounds | None
) -> tuple[Tabulated, Params]:
    """The likelihood and the points, with regressors of zero added if there are few columns."""
    layout, q = regression.layout, 1 + len(regression.summary.names)
    if q <= FEW_COLUMNS and not bounds:
        more_xi, more_shifts = q - len(layout.multipliers), -len(layout.shifts) % q
        layout = layout._replace(
            multipliers=np.pad(layout.multipliers, ((0, more_xi), (0, 0))),
            shifts=np.pad(layout.shifts, ((0, more_shifts), (0, 0))),
        )
        points = points._replace(
            xi=np.pad(points.xi, ((0, 0), (0, more_xi))),
            shifts=np.pad(points.shifts, ((0, 0), (0, more_shifts))),
        )
    assert regression.b is not None
    return layout.tabulated(regression.summary, regression.b), points


def _repeated(point: Params, count: int) -> Params:
    return jax.tree.map(lambda block: np.tile(block, (count, 1)), point)


def _rows(points: Params, index: Any) -> Params:
    return jax.tree.map(lambda block: block[index], points)


def _unpadded(regression: Regression, points: Params) -> Params:
    M, S = len(regression.layout.multipliers), len(regression.layout.shifts)
    return points._replace(xi=points.xi[:, :M], shifts=points.shifts[:, :S])
