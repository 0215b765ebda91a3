"""The limit delta of -log I_n / n: the least Kullback-Leibler divergence in a model, (4.7)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.display import Displayed
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.studies.candidates import Candidates, as_recorded, checked
from sdebf_jax.studies.closest import Closest, closest
from sdebf_jax.studies.rates import jackknife_error
from sdebf_jax.studies.simulator import Simulator
from sdebf_jax.studies.stream import segments

BATCHES = 32
STEP_TOLERANCE = 0.01  # share of delta by which halving the step may move it unremarked
_LONGEST_CYCLE = 2**15
_APPROXIMATE = Notice(
    "approximate-truth",
    "The truth's density of these readings has no closed form, so a filter's approximation to it "
    "divides I_n. log I_n / n still tends to -delta, and Bayes factors, differences of delta and "
    "the closest coefficients are unaffected. But every delta falls short of the Kullback-Leibler "
    "divergence by one amount, and may be negative.",
)


class Coefficients(NamedTuple):
    """A drift's coefficients, in the units of the design.

    The shift "intercept" is the constant that the default prior gives to a model with shifts.
    """

    xi: dict[str, float]
    shifts: dict[str, float]
    beta: np.ndarray


class StepCheck(NamedTuple):
    """How far delta moves when the time step is halved on the same Brownian paths."""

    change: float
    error: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Limit(Displayed):
    """A model's delta, with log I_n / n -> -delta.

    Attributes:
        name: The model's name.
        delta: In nats per individual. It is exactly 0 if the prior's support holds the truth.
        delta_error: Its Monte Carlo standard error, at the design's time step.
        closest: Where the minimum lies, scaled so that the intercept is 1 if that gives the same
            drift. This scaling may leave the prior's support.
        closest_error: The standard errors of those coefficients.
        dimension: d, the number of identified parameters.
        regular: Whether all d are identified at `closest`. If so and delta is 0, log I_n falls
            like -(d/2) log n; if not, more slowly.
        paths: The number of simulated individuals behind the expectation.
        step_check: The effect of halving the time step, if it was asked for.
        warnings: What limits the result.
        jackknife: Delta without each batch of paths in turn, for the error of a difference.
    """

    name: str
    delta: float
    delta_error: float
    closest: Coefficients
    closest_error: Coefficients
    dimension: int
    regular: bool
    paths: int
    step_check: StepCheck | None
    warnings: tuple[Notice, ...]
    jackknife: np.ndarray = dataclasses.field(repr=False)

    @classmethod
    def unknown(cls, name: str) -> "Limit":
        """For a stored model that cannot be read back."""
        none, blank = Coefficients({}, {}, np.zeros(0)), np.full(BATCHES, np.nan)
        message = f"The delta of model {name!r} needs Python objects that a folder cannot hold."
        notice = Notice("no-delta", message)
        return cls(name, math.nan, math.nan, none, none, 0, False, 0, None, (notice,), blank)

    def to_dict(self) -> dict[str, Any]:
        """The fields, for JSON."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[:-1]}


def kl_rate(
    design: Design,
    truth: Truth,
    model: Model | Truth | str,
    *,
    seed: int = 0,
    paths: int | None = None,
    step_check: bool = False,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = False,
) -> Limit:
    """delta = min K(truth, theta) over the prior's support, and the theta that attains it.

    K = E int (true drift - model's drift)^2 / sigma^2 dt / 2, averaged over the design's
    individuals (4.6). The expectation is over paths of its own, and no evidence is computed.
    A jackknife over 32 batches of paths gives the error, and removes the bias of order 1 / paths
    that the minimum of an average has.

    For imperfect data, K is the divergence of the model's Euler density of the readings from the
    truth's density of them.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        model: The candidate, or the name of its drift. A `Truth` is one theta, and then delta is
            K(truth, theta).
        seed: Fixes the paths, and with them any shared covariate.
        paths: The least number of individuals. By default 100,000, or fewer if they are long.
        step_check: Also halve the time step, and report how far delta moves.
        chunk: Most individuals that a device takes at a time.
        devices: The local devices to use, by default all.
        progress: Show progress on standard error.

    Raises:
        ValueError: If a path explodes.

    >>> from sdebf_jax.model.design import Design, Truth
    >>> bounded = Model("constant", prior="uniform:-1,1; intercept=fixed:1")
    >>> limit = kl_rate(Design(steps=4), Truth("constant", [3.0]), bounded)
    >>> round(limit.delta, 9), limit.closest.beta.tolist()
    (2.0, [1.0])
    >>> round(kl_rate(Design(steps=4), Truth("constant", [3.0]), Truth("constant", [2.0])).delta, 9)
    0.5
    """
    if isinstance(model, list | tuple):
        raise ValueError("kl_rate takes one model. Call it for each, or use sweep.")
    design = as_recorded(design, models := checked(design, model))
    candidates = Candidates.place(design, truth, models, seed)
    simulator = Simulator(design, truth, seed, chunk, devices, progress)
    size = batch_size(design, usual_paths(design) if paths is None else paths)
    spans = segments(range(BATCHES), [size])
    runs = [simulator.sums(candidates, kind, spans) for kind in kinds(step_check)]
    (limit,) = limits(candidates, truth, runs, size)
    if math.isnan(limit.delta):
        raise ValueError(limit.warnings[0].message)
    return limit


def usual_paths(design: Design) -> int:
    return min(max(50_000_000 // design.steps, 2 * BATCHES), 100_000)


def batch_size(design: Design, paths: int) -> int:
    """The individuals in each of the jackknife's batches, for `paths` or more in all."""
    cycle = _cycle(design)
    return cycle * -(-check_count(paths, "paths", 1) // (BATCHES * cycle))


def kinds(step_check: bool) -> tuple[str, ...]:
    """The simulations that `limits` needs."""
    return ("expected", "halved") if step_check else ("expected",)


def limits(candidates: Candidates, truth: Truth, runs: list[Sums], size: int) -> list[Limit]:
    """The limit of each candidate, from each kind's sums (BATCHES,) over `size` individuals."""
    return [_limit(candidates, truth, model, runs, size) for model in candidates.models]


def _cycle(design: Design) -> int:
    """The number of individuals after which the design's lists repeat, so each counts equally."""
    lists = [design.horizon, design.x0, design.sigma, design.times]
    for given in design.covariates.values():
        if isinstance(given, CovariateSDE | list):
            lists.append(given.z0 if isinstance(given, CovariateSDE) else given)
    lengths = [len(values) for values in lists if np.iterable(values)]  # type: ignore[arg-type]
    common = math.lcm(*lengths)
    return common if common <= _LONGEST_CYCLE else max(lengths)


def _limit(
    candidates: Candidates, truth: Truth, model: Model, runs: list[Sums], size: int
) -> Limit:
    exploded = max(int(sums.exploded.sum()) for sums in runs)
    if exploded:
        found = [Closest.unknown(model, BATCHES)]
    else:
        found = [closest(candidates, model, truth, sums, size) for sums in runs]
    best = found[0]
    delta, error = _corrected(best.divergence)
    delta = float(best.divergence[0]) if delta < 0 else delta
    check = StepCheck(*_corrected(found[1].divergence - best.divergence)) if found[1:] else None

    notices = _warnings(model.name, best, check, exploded, BATCHES * size)

    def coefficients(summarise: Any) -> Coefficients:
        xi, shifts = (
            {name: float(summarise(values)) for name, values in block.items()}
            for block in (best.xi, best.shifts)
        )
        return Coefficients(xi, shifts, summarise(best.beta))

    return Limit(
        name=model.name,
        delta=delta,
        delta_error=math.hypot(error, best.table_error, 1e-13 * delta),
        closest=coefficients(lambda block: block[0]),
        closest_error=coefficients(lambda block: jackknife_error(block[1:])),
        dimension=best.dimension,
        regular=best.regular,
        paths=BATCHES * size,
        step_check=check,
        warnings=tuple(notices if candidates.exact else [*notices, _APPROXIMATE]),
        jackknife=best.divergence[1:],
    )


def _corrected(values: np.ndarray) -> tuple[float, float]:
    """The jackknife's estimate and error, from the whole sample's value and the others."""
    bias = (len(values) - 2) * (values[1:].mean() - values[0])
    return float(values[0] - bias), float(jackknife_error(values[1:]))


def _warnings(
    name: str, found: Closest, check: StepCheck | None, exploded: int, paths: int
) -> list[Notice]:
    delta = found.divergence[0]
    if exploded:
        message = (
            f"{exploded:,} of the {paths:,} paths simulated for delta exploded, so delta is not "
            "known. Take more steps or a shorter horizon, or check where each drift is finite."
        )
        return [Notice("exploded", message)]
    if np.isnan(delta):
        message = f"Model {name!r} has no delta: its drift is not finite on the truth's states."
        return [Notice("undefined-drift", message)]
    notices = []
    if not found.settled:
        message = (
            f"Model {name!r} comes ever closer to the truth as its coefficients grow, so its "
            "delta is an upper bound and the usual rates do not hold. A prior with bounds gives it "
            "a closest drift."
        )
        notices.append(Notice("no-minimum", message))
    if not found.box:
        message = (
            f"The support of the prior of model {name!r} is not a box. Its delta is the minimum "
            "over a box that approximates it, and may be too high or too low."
        )
        notices.append(Notice("support", message))
    if found.settled and not found.regular and delta == 0:
        message = (
            f"The truth is a singular point of model {name!r}: some of its {found.dimension} "
            "parameters are not identified there, so log I_n falls more slowly than -(d/2) log n."
        )
        notices.append(Notice("singular", message))
    if check and abs(check.change) > max(STEP_TOLERANCE * abs(delta), 2 * check.error):
        message = (
            f"Halving the time step moves the delta of model {name!r} from {delta:.4g} by "
            f"{check.change:+.2g}; continuous time is about twice as far. Take more steps."
        )
        notices.append(Notice("time-step", message))
    return notices
