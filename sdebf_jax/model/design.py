"""What is simulated: the design of an experiment, and the true drift."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.model import allowances, diffusions, drifts
from sdebf_jax.wording import find, fold

INTERCEPT = "intercept"
MAX_STEPS = 10**8


@dataclasses.dataclass(frozen=True)
class Uniform:
    """A constant drawn afresh for each individual and replicate, uniformly on [low, high].

    >>> Design(horizon=Uniform(0.5, 2.0)).horizon.high
    2.0
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        low, high = _numbers([self.low, self.high], "Uniform's limits", ndim=1)
        if low > high:
            raise ValueError(f"Uniform needs low <= high, got {low} and {high}.")


Constant: TypeAlias = float | Sequence[float] | np.ndarray | Uniform
"""One number for all, a list repeated over individuals, or a draw for each."""


@dataclasses.dataclass(frozen=True)
class CovariateSDE:
    """A covariate dz = (drift[0] + drift[1] z) dt + sigma dW from z0, as in the paper's (7.2).

    Attributes:
        drift: Intercept and slope.
        sigma: Diffusion coefficient. With 0 and no drift, the covariate stays at z0.
        z0: The start: a number, or if not shared a list or `Uniform`.
        shared: Whether all individuals see one path in real time, the same in every replicate of
            a seed. Otherwise each individual of each replicate has its own.
        standardise: Whether each path is shifted and scaled to mean 0 and variance 1 over time.
        correlation: That of its dW with other covariates', by name. Both must be shared, or
            neither.

    >>> CovariateSDE(drift=(0, -1), shared=True).sigma
    1.0
    """

    drift: Sequence[float] = (0.0, 0.0)
    sigma: float = 1.0
    z0: Constant = 0.0
    shared: bool = False
    standardise: bool = False
    correlation: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "correlation", _named_numbers(self.correlation, "correlation"))
        if _numbers(self.drift, "A covariate's drift", ndim=1).size != 2:
            raise ValueError(f"A covariate's drift is (intercept, slope), got {self.drift!r}.")
        if _numbers(self.sigma, "A covariate's sigma", ndim=0) < 0:
            raise ValueError(f"A covariate's sigma must be 0 or more, got {self.sigma}.")
        if np.ptp(_range(self.z0, "z0")) > 0 and self.shared:
            raise ValueError(f"A shared covariate has one start, so z0 cannot be {self.z0!r}.")


class _Derived(int):
    """A number of steps that follows from other fields, and is found anew if they are replaced."""


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """How individuals are observed, and their covariates and noise.

    Attributes:
        steps: Euler steps per individual, of equal length.
        horizon: Length of time T_i. This and the next two are each a number, a list repeated over
            individuals, or a `Uniform`.
        x0: X_i(0).
        sigma: Individual i has the diffusion coefficient `sigma_i * shape(x)`.
        diffusion: The shape, by name or as a `Diffusion` (whose own scale multiplies sigma).
            Under a power of the state, a step that ends below zero is reflected and counted.
        covariates: By name, each a `CovariateSDE` or given values: `steps + 1` of them for one
            path in real time, or a list of rows repeated over individuals, each with a value for
            every time of that individual, or one value for all its times.
        transforms: Functions g_l by covariate, elementwise and written with `jax.numpy`.
        times: One increasing grid, or a list of grids of any lengths repeated over individuals.
            It takes the place of `steps` and `horizon`.
        observe_every: The data keep the first state, and then one in this many.
        measurement_error: The standard deviation of a normal error in each state that they keep.
        step: The length of a step, in place of `steps`. The paths of a longer horizon then begin
            with those of a shorter one.
        recorded: Functions by covariate that the data hold in place of `transforms`, which then
            serve only the truth. A model's own transforms reach a simulation in this way.

    >>> Design(steps=100, x0=Uniform(-1, 1), covariates={"z": CovariateSDE()}).names
    ('z',)
    """

    steps: int = 500
    horizon: Constant = 1.0
    x0: Constant = 0.0
    sigma: Constant = 1.0
    diffusion: Any = "constant"
    covariates: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    transforms: Mapping[str, Callable[[jax.Array], jax.Array]] = dataclasses.field(
        default_factory=dict
    )
    times: Any = None
    observe_every: int = 1
    measurement_error: float = 0.0
    step: float | None = None
    recorded: Mapping[str, Callable[[jax.Array], jax.Array]] = dataclasses.field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if isinstance(self.steps, _Derived):
            settle("steps", Design.steps)
        if self.step is not None:
            settle("steps", _Derived(self._steps_in_horizon()))
        check_count(self.steps, "steps", 1, MAX_STEPS)
        for name in ("horizon", "sigma"):
            if _range(getattr(self, name), name)[0] <= 0:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)!r}.")
        settle("diffusion", diffusions.get(self.diffusion))
        if _range(self.x0, "x0")[0] <= 0 and self.reflects:
            raise ValueError(f"This diffusion needs a positive x0, got {self.x0!r}.")
        _check_elementwise(self.diffusion.shape, "The diffusion")
        if self.times is not None:
            settle("times", _grids(self.times))
            longest = max(self.path_steps)
            if self.steps not in (Design.steps, longest) or np.any(self.horizon != Design.horizon):
                raise ValueError("Give either times, or steps and horizon, but not both.")
            settle("steps", _Derived(longest))
        shortest = min(self.path_steps)
        check_count(self.observe_every, "observe_every (at most a path's steps)", 1, shortest)
        if _numbers(self.measurement_error, "measurement_error", ndim=0) < 0:
            raise ValueError(f"measurement_error must be 0 or more, got {self.measurement_error}.")
        settle("measurement_error", float(self.measurement_error))
        settle("covariates", {n: self._covariate(n, c) for n, c in self.covariates.items()})
        if len({fold(name) for name in self.names}) < len(self.names):
            raise ValueError(f"Two covariates' names are too like each other: {self.names}.")
        self.mixing()
        for field in ("transforms", "recorded"):
            settle(field, _by_covariate(getattr(self, field), self.names))
        for name, transform in (*self.transforms.items(), *self.recorded.items()):
            _check_elementwise(transform, f"The transform of {name!r}")

    @property
    def names(self) -> tuple[str, ...]:
        """The covariates' names, in the order that statistics use."""
        return tuple(self.covariates)

    @property
    def path_steps(self) -> list[int]:
        """The steps of each time grid, which are repeated over individuals."""
        return [len(grid) - 1 for grid in self.times] if self.times else [self.steps]

    @property
    def reflects(self) -> bool:
        """Whether the diffusion is a power of the state, which must then stay positive."""
        return self.diffusion.of_state is None and self.diffusion.power != 0

    def mixing(self) -> np.ndarray:
        """(p, p): the lower Cholesky factor of the correlation of the covariates' dW."""
        sdes = {n: c for n, c in self.covariates.items() if isinstance(c, CovariateSDE)}
        matrix = np.eye(len(self.names))
        for name, sde in sdes.items():
            for other, value in _by_covariate(sde.correlation, self.names).items():
                if other == name or other not in sdes or sdes[other].shared != sde.shared:
                    raise ValueError(
                        f"{name!r} cannot be correlated with {other!r}. That takes two covariate "
                        "processes, of which both are shared or neither is."
                    )
                i, j = map(self.names.index, (name, other))
                if _by_covariate(sdes[other].correlation, self.names).get(name, value) != value:
                    raise ValueError(f"{name!r} and {other!r} have two correlations. Keep one.")
                matrix[i, j] = matrix[j, i] = value
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            raise ValueError(
                "The covariates' correlations are not those of a positive definite matrix. Each "
                "must lie strictly between -1 and 1, and a pair that is left out has 0."
            ) from None

    def span(self) -> tuple[float, float]:
        """The earliest and the latest time of any individual."""
        if self.times is None:
            return 0.0, _range(self.horizon, "horizon")[1]
        return min(grid[0] for grid in self.times), max(grid[-1] for grid in self.times)

    def _steps_in_horizon(self) -> int:
        if self.steps != Design.steps or self.times is not None:
            raise ValueError("Give only one of step, steps and times.")
        if (step := float(_numbers(self.step, "step", ndim=0))) <= 0:
            raise ValueError(f"step must be positive, got {self.step!r}.")
        shortest, horizon = _range(self.horizon, "horizon")
        if shortest != horizon:
            raise ValueError("step needs one horizon for all individuals. Give steps or times.")
        steps = round(min(horizon / step, MAX_STEPS))
        if steps < 1 or not np.isclose(steps * step, horizon, rtol=1e-9, atol=0):
            raise ValueError(
                f"The horizon must be a whole number of steps, from 1 to {MAX_STEPS:,}. "
                f"{horizon:g} is {horizon / step:g} steps of {step:g}."
            )
        return steps

    def _covariate(self, name: str, given: Any) -> CovariateSDE | np.ndarray | list[np.ndarray]:
        if not isinstance(name, str) or fold(name) == INTERCEPT:
            raise ValueError(f"A covariate cannot be named {name!r}.")
        if isinstance(given, CovariateSDE):
            return given
        label = f"Covariate {name!r}"
        if not _is_nested(given):
            path = _numbers(given, label, ndim=1)
            if len(path) != self.steps + 1:
                raise ValueError(
                    f"{label} has {len(path)} values, and a shared path needs {self.steps + 1}. "
                    "For one constant per individual, write [[a], [b], ...]."
                )
            return path
        rows = [_numbers(row, label, ndim=1) for row in given]
        points = [steps + 1 for steps in self.path_steps]
        if {len(row) for row in rows} != {1}:
            if len(set(points)) > 1 and len(rows) % len(points):
                raise ValueError(f"{label} has {len(rows)} rows for {len(points)} time grids.")
            for i, row in enumerate(rows):
                if len(row) not in (1, needed := points[i % len(points)]):
                    raise ValueError(f"{label} has {len(row)} values in row {i}, not {needed}.")
        return rows


@dataclasses.dataclass(frozen=True, eq=False)
class Truth:
    """The drift that generates the data: (xi . (1, g)) b(x; beta) + shifts . g.

    Attributes:
        drift: A name, a formula or a `Drift`.
        beta: Its coefficients.
        xi: By covariate. Those left out are 0, and "intercept" is 1 unless given.
        shifts: Additive effects by covariate.
        random: The standard deviations of what differs between individuals, by name. "level" is
            that of m_i in b(x - m_i), or of log c_i in c_i b(x / c_i) if the drift is `sized`.
            "rate" is that of xi's intercept, and "sigma" that of log sigma_i. A covariate's is
            that of its entries in `xi` and in `shifts`, or of its multiplier if it is in neither.
        sigma_covariates: By covariate, its coefficient in log sigma.

    >>> Truth("linear", beta=[0.5, -1.0], xi={"z": 0.5}).xi
    {'intercept': 1.0, 'z': 0.5}
    """

    drift: Any
    beta: Any = ()
    xi: Mapping[str, float] = dataclasses.field(default_factory=dict)
    shifts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    random: Any = dataclasses.field(default_factory=dict)
    sigma_covariates: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        drift = drifts.get(self.drift)
        beta = _numbers(np.atleast_1d(self.beta), "beta", ndim=1, smallest=0)
        if len(beta) != drift.size:
            raise ValueError(
                f"The drift {drift.name!r} has {drift.size} coefficients, and beta has {len(beta)}."
            )
        object.__setattr__(self, "drift", drift)
        object.__setattr__(self, "beta", beta)
        for field in ("xi", "shifts", "sigma_covariates"):
            object.__setattr__(self, field, _named_numbers(getattr(self, field), field))
        object.__setattr__(self, "xi", {INTERCEPT: 1.0, **self.xi})
        listed = isinstance(self.random, str | Mapping | Sequence)
        random = dict(allowances.random_effects(self.random)) if listed else None
        if random is None or None in random.values():
            raise ValueError(
                "A truth's random effects each need a standard deviation, as in "
                f"random={{'level': 0.5}}, got {self.random!r}."
            )
        object.__setattr__(self, "random", random)

    def coefficients(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """xi (1 + p,) and shifts (p,) for the covariates of a design."""
        xi, shifts = _by_covariate(self.xi, [INTERCEPT, *names]), _by_covariate(self.shifts, names)
        return (
            np.array([xi.get(name, 0.0) for name in (INTERCEPT, *names)]),
            np.array([shifts.get(name, 0.0) for name in names]),
        )

    def spreads(self, names: Sequence[str]) -> dict[tuple[str, str], float]:
        """The positive standard deviations of the random effects, by role and coefficient.

        >>> Truth("constant", 1.0, shifts={"z": 0.0}, random="rate=0.3, z=0.1").spreads(["z"])
        {('shifts', 'z'): 0.1, ('xi', 'intercept'): 0.3}
        """
        stated = {
            "xi": _by_covariate(self.xi, [INTERCEPT, *names]),
            "shifts": _by_covariate(self.shifts, names),
        }
        own = {
            "level": ("size" if self.drift.sized else "level", ""),
            "rate": ("xi", INTERCEPT),
            "sigma": ("sigma", ""),
        }
        found = {}
        for name, sd in self.random.items():
            if name in own:
                found[own[name]] = sd
                continue
            name = find(name, dict.fromkeys([*own, *names]), "random effect")
            for role in [role for role in stated if name in stated[role]] or ["xi"]:
                found[role, name] = sd
        return {effect: sd for effect, sd in sorted(found.items()) if sd > 0}

    def sigma_slopes(self, names: Sequence[str]) -> np.ndarray:
        """(p,): the coefficients in log sigma of the covariates of a design."""
        slopes = _by_covariate(self.sigma_covariates, names)
        return np.array([slopes.get(name, 0.0) for name in names])


def _named_numbers(given: Any, field: str) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise ValueError(f"{field} must map covariates' names to numbers, got {given!r}.")
    return {n: float(_numbers(v, f"{field}[{n!r}]", ndim=0)) for n, v in given.items()}


def _check_elementwise(function: Any, name: str) -> None:
    try:
        shape = jax.eval_shape(lambda z: function(z), np.ones(2, np.float32)).shape
    except (TypeError, AttributeError):
        shape = None
    if shape != (2,):
        raise ValueError(f"{name} must be an elementwise function, written with jax.numpy.")


def _by_covariate(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {find(name, names, "covariate"): value for name, value in values.items()}


def _numbers(values: Any, name: str, ndim: int, smallest: int = 1) -> np.ndarray:
    """`values` as finite float64 numbers with `ndim` axes."""
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        array = np.array(np.nan)
    if array.ndim != ndim or array.size < smallest or not np.isfinite(array).all():
        wanted = "a list of finite numbers" if ndim else "a finite number"
        raise ValueError(f"{name} must be {wanted}, got {values!r:.80}.")
    return array


def _range(constant: Constant, name: str) -> tuple[float, float]:
    if isinstance(constant, Uniform):
        return constant.low, constant.high
    values = _numbers(constant, name, ndim=int(np.iterable(constant)))
    return float(values.min()), float(values.max())


def _is_nested(values: Any) -> bool:
    return bool(np.iterable(values) and np.iterable(next(iter(values), None)))


def _grids(times: Any) -> list[np.ndarray]:
    grids = [_numbers(grid, "times", ndim=1) for grid in (times if _is_nested(times) else [times])]
    for i, grid in enumerate(grids):
        if len(grid) < 2 or not (np.diff(grid) > 0).all():
            raise ValueError(f"Time grid {i} must hold two or more increasing times.")
    return grids
