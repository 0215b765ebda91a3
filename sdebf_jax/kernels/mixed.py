"""The likelihood of a panel with random effects and measurement error, by a Kalman filter.

    dX_i = [phi_i b_i(X_i) + shifts_i . g] dt + sigma_i s(X_i) dW,    phi_i = xi_i . g,

with g = (1, covariates). The filter integrates out the states and, for an affine b, the own level.
The r other effects eta_i are normal, and add to some entries of the parameters. Each individual's
log likelihood is nearly a quadratic Q_i in them. With their law p, that gives a normal posterior q:

    L_i = E_q [L_i(eta) p(eta) / q(eta)].

The ratio is nearly constant, so a few nodes give its mean.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from sdebf_jax.kernels._cpu import kept
from sdebf_jax.kernels.elementary import log
from sdebf_jax.kernels.filter import Belief, Innovation, advance, observe, restart
from sdebf_jax.kernels.interfaces import Params

BETWEEN, SEEN, RESTART, GIVEN = 0.0, 1.0, 2.0, 3.0  # how a step ends: see `FilterStep.ending`


class Nuisance(NamedTuple):
    """The parameters beside the drift's, for q = 1 + p columns and r random effects."""

    variance: Any  # sigma^2
    error: Any  # tau^2
    power: Any  # the exponent of s
    sigma_effects: Any  # (p,) or (0,): of the covariates on log sigma
    own_log_sigma: Any  # zero for the population
    own_level: Any  # zero for the population; a curved drift's m, given the first reading
    level_variance: Any  # of an affine drift's m, given X(0)
    link: Any  # the regression of m on X(0), or for a curved drift on the first reading
    start: Any  # (q,): E X(0) = start . g
    start_variance: Any
    spreads: Any  # (r,): the variances of the random effects


class FilterStep(NamedTuple):
    """One step of one individual. Its first has length zero, and so has padding."""

    dt: Any
    time: Any  # at which the drift is taken
    sigma: Any  # a known factor of sigma
    y: Any  # the reading at its end
    ending: Any  # BETWEEN readings, at one that is SEEN and scored or only GIVEN, or at a RESTART
    g: Any  # (p,): the covariates, which hold over the step


class Anchors(NamedTuple):
    """Q_i(eta) = (u - C theta) . eta - eta' C[:, own] eta / 2, for parameters theta (d,)."""

    u: Any  # (teams, W, r)
    C: Any  # (teams, W, r, d)


class NormalRule(NamedTuple):
    """A rule for a standard normal in r dimensions: +- points, turned anew for each individual."""

    points: Any  # (most, r)
    log_weights: Any  # (most,): of each of the two signs
    count: Any  # how many of them are used
    turns: Any  # (teams, W, r, r): orthogonal


class Expansion(NamedTuple):
    """Each individual's log likelihood about its own parameters, and what the filter saw."""

    value: Any  # (teams, W)
    score: Any  # (teams, W, d)
    information: Any  # (teams, W, d, d): Fisher's
    level: Any  # (teams, W): the mean of an affine drift's m, given all the readings
    innovations: Any  # (steps, 2, W): each one's value and variance


@dataclasses.dataclass(frozen=True)
class Form:
    """What shapes the compiled code.

    Attributes:
        sizes: q, and the lengths of beta and of `sigma_effects`.
        own: (r,): the entries of the flat parameters to which the random effects add.
        level: b_i is b(x) + m ("added", for an affine b), b(x - m) ("shifted"), or
            e^m b(x / e^m) ("sized").
        exact: Whether transitions are exact, and not Euler steps.
        known_level: Whether `level_variance` is the whole variance of the level, in the units of
            the state, and `link` the atanh of a correlation.
        known_rate: Whether the first of `spreads` is the variance of an affine drift's rate.
        built_in: Whether b and s are the package's own, as `_cpu.one_function` asks.
    """

    sizes: tuple[int, int, int]
    own: tuple[int, ...]
    level: Literal["added", "shifted", "sized"]
    exact: bool
    known_level: bool = False
    known_rate: bool = False
    built_in: bool = False

    def params(self, theta: Any) -> Params:
        """From flat parameters (d + r, ...), which end with the spreads."""
        q, k, effects = self.sizes
        ends = np.cumsum([q, q, k, 3, effects, 4, q, 1])
        xi, shifts, beta, noise, on_sigma, own, start, (spread,), spreads = (
            theta[first:last] for first, last in zip([0, *ends], [*ends, None], strict=True)
        )
        rest = Nuisance._make([*noise, on_sigma, *own, start, spread, spreads])
        return Params(xi, shifts, beta, rest)

    def moved(self, theta: jax.Array, eta: jax.Array) -> jax.Array:
        """An individual's parameters (d, ...), from the population's and its effects (r, ...)."""
        # A gather, since `_cpu.one_function` cannot compile a scatter.
        source = [self.own.index(j) if j in self.own else len(eta) for j in range(self.size)]
        return theta + jnp.concatenate([eta, jnp.zeros_like(theta[:1])])[np.array(source)]

    @property
    def size(self) -> int:
        """d, the number of parameters without the spreads."""
        q, k, effects = self.sizes
        return 3 * q + k + effects + 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A `Likelihood`. It is the log density of the readings, less log(2 pi) / 2 for each.

    Attributes:
        b: (x, beta, t) -> the drift's family.
        shape: (x, power) -> s(x)^2.
        origin: (p,): the shifts are measured from g = -origin.
        steps: (steps, 5 + p, W): the fields of each `FilterStep`, for teams of W individuals who
            are filtered side by side. The teams lie one after another.
        bounds: (teams + 1,): where each team's steps begin. Teams beyond `teams` are empty.
        teams: How many there are.
        anchors: The quadratics Q_i. Far from where they were made, the nodes lose accuracy.
        nodes: The rule for the random effects.
        form: What is static.
        reach: The least and the greatest state that a curved drift's filter may predict.
    """

    b: Partial
    shape: Partial
    origin: Any
    steps: jax.Array
    bounds: Any
    teams: Any
    anchors: Anchors
    nodes: NormalRule
    form: Form = dataclasses.field(metadata={"static": True})
    reach: Any = (-np.inf, np.inf)

    def __call__(self, params: Params) -> jax.Array:
        return jnp.sum(self.by_individual(ravel_pytree(params)[0]))

    def by_individual(self, theta: jax.Array) -> jax.Array:
        """(teams, W): each individual's log likelihood at the flat parameters theta (d + r,)."""
        sd, theta = self.spreads(theta), theta[: self.form.size]

        def team(index: jax.Array, found: jax.Array) -> jax.Array:
            return found.at[index].set(self._integrated(theta, sd, index))

        return lax.fori_loop(0, self.teams, team, jnp.zeros(self.anchors.u.shape[:2], theta.dtype))

    def expand(self, thetas: jax.Array) -> Expansion:
        """The score and information of each individual at its own `thetas` (teams, W, d).

        With innovations v ~ N(0, S), the information is sum dv dv' / S + dS dS' / (2 S^2).
        """
        d, zeros = self.form.size, jnp.zeros_like

        def one(index: jax.Array, theta: jax.Array, steps: jax.Array, seen: jax.Array) -> Expansion:
            start = self._start(index, steps)
            (process, belief), tangents = _with_tangents(start, (theta,), (jnp.eye(d),))

            def step(j: jax.Array, state: tuple) -> tuple:
                belief, slopes, (value, score, information, _, seen) = state
                (belief, new), (slopes, (dv, dS)) = _with_tangents(
                    lambda process, belief: self._step(process, belief, _at(steps, j)),
                    (process, belief),
                    (tangents[0], slopes),
                )
                v, S = new
                dv, dS = kept((dv / S, dS / S))
                score += dS * (v * v / S - 1) / 2 - dv * v
                information += S * jnp.outer(dv, dv) + jnp.outer(dS, dS) / 2
                value, seen = value + new.log_density(), seen.at[j].set(jnp.stack(new))
                return belief, slopes, Expansion(value, score, information, belief.m, seen)

            empty = Expansion(0.0, zeros(theta), zeros(theta, shape=(d, d)), 0.0, seen)
            state = belief, tangents[1], empty
            return lax.fori_loop(self.bounds[index], self.bounds[index + 1], step, state)[2]

        def team(index: jax.Array, found: Expansion) -> Expansion:
            each = jax.vmap(one, (None, 0, -1, 0))
            *new, seen = each(index, thetas[index], self.steps, found.innovations)
            placed = [a.at[index].set(b) for a, b in zip(found, new, strict=False)]
            return Expansion._make([*placed, seen])

        steps, _, width = self.steps.shape
        shapes = [thetas.shape[:2], thetas.shape, (*thetas.shape, d), thetas.shape[:2]]
        empty = Expansion(*(zeros(thetas, shape=shape) for shape in [*shapes, (width, steps, 2)]))
        # With the lanes last, `vmap` would transpose all the innovations for every team.
        found = lax.fori_loop(0, self.teams, team, empty)
        return found._replace(innovations=jnp.moveaxis(found.innovations, 0, -1))

    def simulate(self, key: jax.Array, theta: jax.Array, reflect: Any) -> tuple[jax.Array, ...]:
        """A new individual's states (1 + steps,), and how often they were reflected at zero.

        `steps` are its own (steps, 5 + p), with no readings. The first one's y is X(0).
        """
        own, first = self.form.own, jnp.zeros((), int)
        x0, zero = _at(self.steps, first).y, jnp.zeros((), theta.dtype)
        normals = jax.random.normal(key, (2 + len(own) + len(self.steps),), theta.dtype)
        (e, z), eta, noise = jnp.split(normals, [2, 2 + len(own)])
        rest = self.form.params(theta).nuisance
        theta = self.form.moved(theta[: self.form.size], self.spreads(theta) * eta)
        process, belief = self._start(first, self.steps)(theta)
        # A curved drift's level goes with the first reading, and an affine one's with X(0).
        level = process.nuisance.own_level + rest.link * jnp.sqrt(rest.error) * e
        process = process._replace(nuisance=process.nuisance._replace(own_level=level))
        belief = observe(belief, x0, zero, belief.xx > 0)[0]
        m = belief.m + jnp.sqrt(jnp.maximum(belief.mm, 0)) * z

        def step(x: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
            law = self._step(process, Belief(x, m, zero, zero, zero), _at(self.steps, j))[0]
            x = law.x + jnp.sqrt(law.xx) * noise[j]
            return jnp.where(reflect, jnp.abs(x), x), x

        x = jnp.append(x0, lax.scan(step, x0, jnp.arange(len(noise)))[1])
        return jnp.where(reflect, jnp.abs(x), x), jnp.sum(reflect & (x < 0))

    def spreads(self, theta: jax.Array) -> jax.Array:
        """(r,): the standard deviations of the random effects."""
        params = self.form.params(theta)
        sd = jnp.sqrt(params.nuisance.spreads)
        return jnp.append(sd[0] / self._rate(params.beta), sd[1:]) if self.form.known_rate else sd

    def _integrated(self, theta: jax.Array, sd: jax.Array, team: jax.Array) -> jax.Array:
        """(W,): one team's log L_i, by the formula at the top, with eta = sd * zeta.

        The team lies along the last axis, which is the one that a CPU vectorises.
        """
        u, C, turns = (jnp.moveaxis(a[team], 0, -1) for a in (*self.anchors, self.nodes.turns))
        filtered = jax.vmap(lambda theta, steps: self._filtered(theta, team, steps), -1)
        shared = jnp.broadcast_to(theta[:, None], C.shape[1:])
        if not self.form.own:
            return filtered(shared, self.steps)
        own, sd = np.array(self.form.own), sd[:, None]
        root, log_volume = _inverse_root(C[:, own] * sd[:, None] * sd[None])
        mean = _times(root, _times(root.swapaxes(0, 1), sd * (u - _times(C, shared))))

        def log_ratios(normal: jax.Array, offset: jax.Array) -> jax.Array:
            zeta = mean + offset
            value = filtered(self.form.moved(shared, sd * zeta), self.steps)
            value += log_volume + jnp.sum(normal**2 - zeta**2, axis=0) / 2
            return jnp.where(jnp.isnan(value), -jnp.inf, value)

        def add_pair(k: jax.Array, total: jax.Array) -> jax.Array:
            normal = _times(turns, self.nodes.points[k][:, None])
            offset = _times(root, normal)
            pair = jax.vmap(log_ratios, (None, 0))(normal, jnp.stack([offset, -offset]))
            return jnp.logaddexp(total, self.nodes.log_weights[k] + jnp.logaddexp(*pair))

        return lax.fori_loop(0, self.nodes.count, add_pair, jnp.full_like(log_volume, -np.inf))

    def _filtered(self, theta: jax.Array, team: jax.Array, steps: jax.Array) -> jax.Array:
        """One individual's log likelihood, given its random effects."""
        process, belief = self._start(team, steps)(theta)

        def step(j: jax.Array, state: tuple[Belief, jax.Array]) -> tuple[Belief, jax.Array]:
            belief, innovation = self._step(process, state[0], _at(steps, j))
            return belief, state[1] + innovation.log_density()

        state = belief, jnp.zeros_like(belief.x)
        return lax.fori_loop(self.bounds[team], self.bounds[team + 1], step, state)[1]

    def _start(
        self, team: jax.Array, steps: jax.Array
    ) -> Callable[[jax.Array], tuple[Params, Belief]]:
        """From theta (d,) to what `_step` takes, and the law of (X(0), m)."""

        def start(theta: jax.Array) -> tuple[Params, Belief]:
            xi, shifts, beta, rest = self.form.params(theta)
            first = _at(steps, self.bounds[team])
            x, xx = _dot(rest.start, first.g), rest.start_variance
            zero = jnp.zeros_like(x)
            if self.form.level != "added":
                xm, mm, level = zero, zero, rest.own_level + rest.link * (first.y - x)
                rest = rest._replace(own_level=level)
            elif self.form.known_level:
                mm = rest.level_variance * self._rate(beta) ** 2
                both = xx * mm > 0  # a square root has no derivative at zero
                xm = both * jnp.tanh(rest.link) * jnp.sqrt(jnp.where(both, xx * mm, 1))
            else:
                xm, mm = rest.link * xx, rest.link**2 * xx + rest.level_variance
            rest = rest._replace(variance=rest.variance * jnp.exp(2 * rest.own_log_sigma))
            shifts = (_dot(shifts, self.origin), *shifts[1:])
            process = Params(tuple(xi), shifts, beta, rest)
            return process, Belief(x, zero, xx + zero, xm + zero, mm + zero)

        return start

    def _step(self, process: Params, belief: Belief, step: FilterStep) -> tuple[Belief, Innovation]:
        xi, shifts, beta, rest = process
        (phi, shift), level = kept((_dot(xi, step.g), _dot(shifts, step.g))), self.form.level

        def drift(x: jax.Array) -> jax.Array:
            if level == "sized":
                size = jnp.exp(rest.own_level)
                return phi * size * self.b(x / size, beta, step.time) + shift
            moved = x - rest.own_level if level == "shifted" else x
            return phi * self.b(moved, beta, step.time) + shift

        def variance(x: jax.Array) -> jax.Array:
            value = rest.variance * step.sigma**2 * self.shape(x, rest.power)
            if len(rest.sigma_effects):
                value *= jnp.exp(2 * _dot((0, *rest.sigma_effects), step.g))
            return value

        belief = advance(belief, drift, phi, variance, step.dt, self.form.exact, level != "added")
        if level != "added":  # linearised far outside the data, a curved drift could run away
            low, high = self.reach
            x, xx = jnp.clip(belief.x, low, high), jnp.minimum(belief.xx, (high - low) ** 2)
            belief = belief._replace(x=x, xx=xx)
        scored = step.ending == SEEN
        belief, (v, S) = observe(kept(belief), step.y, rest.error, scored | (step.ending == GIVEN))
        innovation = Innovation(jnp.where(scored, v, 0), jnp.where(scored, S, 1))
        return restart(belief, step.y, rest.error, step.ending == RESTART), innovation

    def _rate(self, beta: jax.Array) -> jax.Array:
        """|b'| of an affine drift, or 1 if it is constant, where m is itself a slope."""
        zero = jnp.zeros((), beta.dtype)
        slope = jax.jvp(lambda x: self.b(x, beta, zero), (zero,), (zero + 1,))[1]
        return jnp.where(slope == 0, 1, jnp.abs(slope))


def _dot(coefficients: Any, g: jax.Array) -> jax.Array:
    """coefficients . (1, g), term by term so that it fuses with the step."""
    intercept, *slopes = coefficients
    return sum((slope * value for slope, value in zip(slopes, g, strict=True)), intercept)


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """(a, b, W) times (b, W)."""
    return jnp.sum(matrix * vector[None], axis=1)


def _inverse_root(A: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R (r, r, W) with R R' = (I + A)^-1, and log det R, by Gram and Schmidt's method."""
    identity = jnp.zeros_like(A) + jnp.eye(len(A), dtype=A.dtype)[:, :, None]

    def column(state: tuple[jax.Array, jax.Array], j: jax.Array) -> tuple[Any, Any]:
        precision, basis = state
        pivot = jnp.maximum(precision[j, j], 1)  # less than 1 only by rounding
        overlap, unit = (rows[j] * lax.rsqrt(pivot)[None] for rows in state)
        left = precision - overlap[:, None] * overlap[None], basis - overlap[:, None] * unit[None]
        return left, (unit, log(pivot))

    columns, logs = lax.scan(column, (identity + A, identity), jnp.arange(len(A)))[1]
    return columns.swapaxes(0, 1), -jnp.sum(logs, axis=0) / 2


def _at(steps: jax.Array, j: jax.Array) -> FilterStep:
    """Step j of one individual's (steps, 5 + p)."""
    dt, time, sigma, y, ending, *g = kept([steps[j, field] for field in range(steps.shape[1])])
    return FilterStep(dt, time, sigma, y, ending, g)


def _with_tangents(function: Callable[..., Any], point: tuple, tangents: tuple) -> tuple[Any, Any]:
    """The function's value, and its derivatives along the first axis of the tangents."""
    return jax.vmap(lambda one: jax.jvp(function, point, one), out_axes=(None, 0))(tangents)
