"""Importance sampling of a basis drift's direction, with the radius and the inner block exact.

A prior that is not Gaussian is replaced by one that is, and each draw is then weighted by the ratio
of the two, summed along the ridge (c xi, beta / c). That stays efficient however thin the ridge.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.inference.estimators import coordinates, importance
from sdebf_jax.inference.estimators.coordinates import Coordinates
from sdebf_jax.inference.estimators.importance import Sample
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.modes import find_modes
from sdebf_jax.inference.estimators.polar import FINE, Arrays, Polar, polar
from sdebf_jax.inference.estimators.problems import Laws, Problems
from sdebf_jax.inference.estimators.target import in_batches

STARTS = 8
STRIDES = np.sqrt([2, 5]) / 2  # irrational, so that successive draws' radii spread evenly
RIDGE = np.outer([1, -1], np.exp(0.35 * np.arange(-20, 21))).ravel()  # values of c


def sample_direction(form: Polar, rng: np.random.Generator, goal: float, most: int) -> Sample:
    """Estimate the evidence of the only problem."""
    mixture = _proposal(form, rng)

    def labelled(omega: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, log_error = _axes(form, omega)
        return value, np.exp(np.minimum(log_error - value, 50))

    sample = importance.integrate(labelled, mixture, rng, goal, most)
    radial_error = float(sample.weights @ sample.kept)
    if radial_error > goal / 2 and form.kind.rule != FINE:
        return sample_direction(form.refined(), rng, goal, most)
    return sample._replace(error=float(np.hypot(sample.error, radial_error)))


def sample_coefficients(
    problem: Problems, rng: np.random.Generator, goal: float, most: int, least: int = 2048
) -> Sample:
    """Estimate the evidence of the only problem, keeping draws of its inner and outer blocks."""
    T = problem.slots.shape[1]
    laws = Laws(*(field[0] for field in problem.marginals()))
    reweight = None
    if not problem.gaussian()[0]:
        true = Coordinates.of(problem, len(laws.mean))
        laws = _stand_in(true)
        rows = (laws.sd > 0) & np.append(problem.slots[0] >= 0, np.ones(len(laws.sd) - T, bool))
        sides = np.repeat([1, 0, -1], [problem.multipliers, problem.shifts, len(rows) - T])
        pinned = ((laws.sd == 0) & (laws.mean != 0) & (sides != 0)).any()
        ridge = np.ones(1) if pinned else RIDGE
        stand_in = Coordinates(laws, False, ())
        reweight = functools.partial(_along_ridge, true, stand_in, rows, sides, ridge)
    form = polar(problem, Laws(*(field[None] for field in laws)))
    shift_unit = (
        problem.typical_size() * problem.shift_unit() if problem.default and problem.shifts else 1
    )

    def labelled(omega: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(omega)
        signed = np.concatenate([omega, -omega])
        value, radius = in_batches(
            form.draw_radii,
            signed.T,
            (rng.random((2, 1)) + STRIDES[:, None] * np.arange(2 * count)) % 1,
        )
        both = np.logaddexp(value[:count], value[count:])
        chosen = np.arange(count) + count * (np.log(rng.random(count)) > value[:count] - both)
        y = radius[chosen, None] * signed[chosen]
        whitened = y @ form.arrays.W[0].T
        length = np.linalg.norm(whitened, axis=1) if form.kind.cauchy else np.ones(count)
        extended = np.column_stack([y, length]) if problem.shifts else y
        u, V, mean = (field[0] for field in form.arrays[:3])
        A = np.einsum("nk,lkmj,nj->nlm", extended, V, extended, optimize=True)
        inner = conditional_draws(extended @ u.T, A, mean, rng) * form.inner_sd
        inner[:, problem.multipliers :] *= (length * shift_unit)[:, None]
        theta = np.hstack([inner, whitened @ form.outer_sd[0].T])
        if reweight is None:
            return both, theta
        log_ratio, moved = in_batches(reweight, theta.T, rng.random(count))
        return both + log_ratio, moved.T

    mixture = _proposal(form, rng)
    if reweight is not None:
        mixture = importance.adapt(lambda omega: labelled(omega)[0], mixture, rng)
    return importance.integrate(labelled, mixture, rng, goal, most, least)


def conditional_draws(
    a: np.ndarray, A: np.ndarray, mean: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws (points, T) from N(mean, I) times the likelihoods a.eta - eta'A eta / 2."""
    # Rounding can leave a huge, singular A slightly indefinite.
    root = np.linalg.cholesky(A * (1 + 1e-14 * np.eye(len(mean))) + np.eye(len(mean)))
    half = np.linalg.solve(root, (a + mean)[:, :, None]) + rng.standard_normal((*a.shape, 1))
    return np.linalg.solve(root.mT, half)[:, :, 0]


def _axes(form: Polar, omega: np.ndarray) -> np.ndarray:
    """`Polar.rays` of the only problem, summed over both signs."""

    def rays(omega: np.ndarray) -> np.ndarray:
        return in_batches(form.rays, omega.T)

    if form.kind.centred:
        return rays(omega) + np.log(2)
    return np.logaddexp(*np.split(rays(np.concatenate([omega, -omega])), 2, axis=1))


def _proposal(form: Polar, rng: np.random.Generator) -> Mixture:
    K = form.dimension
    if K == 1:
        return Mixture(
            np.ones(1), np.zeros((1, 0)), np.zeros((1, 0, 0)), np.ones(1), np.ones((1, 1, 1))
        )

    def height(points: np.ndarray) -> np.ndarray:
        """Of the direction, with a well in the length so that modes are points."""
        length = np.linalg.norm(points, axis=1)
        return _axes(form, points / length[:, None])[0] - 8 * np.log(length) ** 2

    arrays = Arrays(*(field[0] for field in form.arrays))
    from_prior = np.linalg.solve(arrays.W, (arrays.outer_mean + rng.standard_normal((128, K))).T).T
    candidates = np.vstack([rng.standard_normal((384, K)), from_prior])
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    heights = height(candidates)
    # The best candidates, but only one from each neighbourhood, and the best that the prior offers.
    starts = [384 + heights[384:].argmax()]
    for _ in range(STARTS - 1):
        starts.append(heights.argmax())
        heights[np.abs(candidates @ candidates[starts[-1]]) > (0.9 if K < 4 else 0.7)] = -np.inf
    mixture = Mixture.about(find_modes(height, candidates[starts], antipodal=True), axes=True)
    return importance.adapt(lambda omega: _axes(form, omega)[0], mixture, rng)


def _stand_in(true: Coordinates) -> Laws:
    """Normal laws that cover the true ones."""
    theta = np.asarray(coordinates.draw(true, np.zeros(2, np.uint32), coordinates.PILOT_DRAWS)[1])
    centre, spread = coordinates.centre_and_spread(theta)
    replaced = np.isfinite(true.laws.low) | np.isfinite(true.laws.high)
    replaced[[row for foreign in true.foreign for row in foreign.rows]] = True
    # An exactly symmetric stand-in lets opposite rays share their work.
    centre = np.where(np.abs(centre) < 0.2 * spread, 0, centre)
    infinite = np.full(len(centre), np.inf)
    mean, sd = np.where(replaced, [centre, 1.2 * spread], true.laws[:2])
    return Laws(mean, sd, -infinite, infinite)


@jax.jit
def _along_ridge(
    true: Coordinates,
    stand_in: Coordinates,
    rows: jax.Array,
    sides: jax.Array,
    ridge: jax.Array,
    theta: jax.Array,
    uniform: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The log ratio of the priors' masses on each draw's ridge, and a draw from the true one's."""
    stretch = ridge[None, :] ** sides[:, None]
    moved = stretch[:, :, None] * theta[:, None, :]
    log_jacobian = jnp.sum(jnp.where(rows[:, None], jnp.log(jnp.abs(stretch)), 0), axis=0)[:, None]
    wanted, drawn = (
        prior.log_density(moved.reshape(len(rows), -1), rows).reshape(moved.shape[1:])
        + log_jacobian
        for prior in (true, stand_in)
    )
    total = jax.nn.logsumexp(wanted, axis=0)
    chosen = jnp.argmax(jnp.cumsum(jnp.exp(wanted - total[None]), axis=0) > uniform[None], axis=0)
    return total - jax.nn.logsumexp(drawn, axis=0), stretch[:, chosen] * theta
