"""A drift family in the coordinates of the filter, with the scales of its default prior."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.faults import explain
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.reduction import PILOT
from sdebf_jax.mixed.readings import Readings
from sdebf_jax.model import diffusions, drifts, families
from sdebf_jax.model.bases import Basis, evaluate
from sdebf_jax.model.drifts import Drift

FLOOR = 0.01  # of the least positive reading: where a filtered state is held within a domain
FAR = 3.0  # standard deviations from zero, beyond which a formula may get its own origin
EXACT = 1e-6  # relative misfit, below which one function is a combination of others


class Placed(NamedTuple):
    """b(x, beta, t) for k coefficients beta.

    Attributes:
        b: The function.
        level: How an individual's own level enters, as in `kernels.mixed.Form`.
        used: (k,) bool: the coefficients that the family has. The others are zero.
        scale: (k,): the scale of each one's default prior.
        size: That of the whole drift, in state per unit of time.
        mixing: (k, drift.size): beta from the user's coefficients.
        degrees: (k,): c b is b with each beta_k times c to this power.
        constant: Whether b can hold a constant.
        factor: Whether the last coefficient is a factor that the user's formula lacks.
        origin: The state from which a formula measures x.
    """

    b: Partial
    level: Literal["added", "shifted", "sized"]
    used: np.ndarray
    scale: np.ndarray
    size: float
    mixing: np.ndarray
    degrees: np.ndarray
    constant: bool = True
    factor: bool = False
    origin: float = 0.0


def place(drift: Drift, readings: Readings, keep_origin: bool) -> Placed:
    """Fit a family's scaling, any knots and, unless told not to, a formula's origin to the data."""
    units, states = readings.units, readings.states
    if not drift.linear:
        return _formula(drift, readings, keep_origin)
    size = units.rate * (units.spread if drift.size > 1 or not drift.polynomial else units.within)
    affine = drift.polynomial and drift.size <= 2  # these three share their compiled code
    basis = (drifts.linear() if affine else drift).place(states)
    assert isinstance(basis, Basis)
    k, b = len(basis.mixing), Partial(_in_basis, basis.psi)
    used, mixing = np.arange(k) < drift.size, basis.mixing[:, : drift.size]
    placed = Placed(b, "added", used, np.full(k, size), size, mixing, np.ones(k))
    if drift.polynomial:
        return placed if affine else placed._replace(level="shifted")
    psi = np.asarray(evaluate(basis.psi, np.append(states, -np.abs(states).max())))
    if not np.isfinite(psi[:, :-1]).all():
        flat = FittedDiffusion("constant", diffusions.constant().shape)
        explain(readings.increments, [drift], [basis], flat)
    placed = placed._replace(constant=_fitted(psi[:, :-1].T, np.ones(len(states)))[1])
    return _in_domain(placed, drift, states, np.isfinite(psi[:, -1]).all())


def _formula(drift: Drift, readings: Readings, keep_origin: bool) -> Placed:
    """Each coefficient's scale follows from its units, which the formula itself implies.

    With the state in units 1 / c, beta_k becomes beta_k c^a_k and b becomes c b. So
    b - x b_x = sum_k a_k beta_k db/dbeta_k, which gives a. The unit of time is treated alike.
    """
    units, block = readings.units, readings.increments.sample(PILOT)
    states, own, k = readings.states, drift.function(), drift.size
    far = abs(states.mean()) > FAR * units.spread and not keep_origin
    shifts = far and not drift.timed and families.symmetries(own, k, states)[0]
    origin = float(states.mean()) if shifts else 0.0
    unit = float(np.sqrt(np.mean((states - origin) ** 2)))

    rng = np.random.default_rng(0)
    x, t = rng.uniform(0.3, 1.3, (2, 256))
    timed = Partial(_Written(drift.timed, False), own, 0.0)
    terms = np.asarray(_unit_terms(timed, x, rng.uniform(0.3, 1.3, (256, k)), t))
    terms = terms[np.isfinite(terms).all(axis=1)]
    (b, of_x, of_t), of_beta = terms[:, :3].T, terms[:, 3:]
    factor = not _fitted(of_beta, b)[1]
    of_beta = np.column_stack([of_beta, b]) if factor else of_beta
    scale = unit ** _fitted(of_beta, b - of_x)[0] * units.rate ** _fitted(of_beta, b + of_t)[0]

    function = Partial(_Written(drift.timed, factor), own, origin)
    used, size = np.ones(len(scale), bool), units.rate * units.spread
    mixing, degrees = np.eye(len(scale), k), _fitted(of_beta, b)[0].round(6)
    placed = Placed(function, "shifted", used, scale, size, mixing, degrees, False, factor, origin)
    below = function(-np.abs(block.x[:1]).max(keepdims=True), scale, np.ones(1))
    return _in_domain(placed, drift, states, bool(np.isfinite(below).all()))


def _in_domain(placed: Placed, drift: Drift, states: np.ndarray, below_zero: bool) -> Placed:
    """A drift that is tied to zero, or undefined below it, has sizes in place of levels."""
    if below_zero and not drift.sized:
        return placed._replace(level="shifted")
    if states.min() < 0:
        return placed._replace(level="sized")
    floor = FLOOR * states[states > 0].min()
    return placed._replace(level="sized", b=Partial(_above, placed.b, floor))


def _fitted(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
    """The least squares coefficients of least norm, and whether they fit exactly."""
    coefficients = np.linalg.lstsq(columns, target, rcond=EXACT**2)[0]
    misfit = np.linalg.norm(target - columns @ coefficients)
    return coefficients, bool(misfit <= EXACT * np.linalg.norm(target))


@jax.jit
def _unit_terms(b: Partial, x: jax.Array, beta: jax.Array, t: jax.Array) -> jax.Array:
    """(points, 3 + k): b, x db/dx, t db/dt and each beta_k db/dbeta_k."""

    def one(x: jax.Array, beta: jax.Array, t: jax.Array) -> jax.Array:
        value, (of_x, of_beta, of_t) = b(x, beta, t), jax.jacfwd(b, (0, 1, 2))(x, beta, t)
        return jnp.concatenate([jnp.stack([value, x * of_x, t * of_t]), beta * of_beta])

    return jax.vmap(one)(x, beta, t)


def _in_basis(psi: Callable[..., jax.Array], x: jax.Array, beta: jax.Array, t: Any) -> jax.Array:
    return families.combine(psi, x, beta)


def _above(b: Partial, floor: jax.Array, x: jax.Array, beta: jax.Array, t: Any) -> jax.Array:
    return b(jnp.maximum(x, floor), beta, t)


@dataclasses.dataclass(frozen=True)
class _Written:
    """A drift as the user wrote it, measured from `origin`, and perhaps with one more factor."""

    timed: bool
    factor: bool

    def __call__(self, b: Partial, origin: Any, x: jax.Array, beta: jax.Array, t: Any) -> jax.Array:
        own = beta[:-1] if self.factor else beta
        value = b(x - origin, own, t) if self.timed else b(x - origin, own)
        return beta[-1] * value if self.factor else value
