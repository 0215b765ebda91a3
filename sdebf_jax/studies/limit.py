"""The limit delta of -log I_n / n: the least Kullback-Leibler divergence in a model, (4.7)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.counts import LARGEST, check_count
from sdebf_jax.display import Displayed
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.progress import stage
from sdebf_jax.runtime import accelerated
from sdebf_jax.studies.candidates import Candidates, as_recorded, checked_models, is_filtered
from sdebf_jax.studies.closest import Closest, closest
from sdebf_jax.studies.processes import exchange
from sdebf_jax.studies.rates import jackknife_error
from sdebf_jax.studies.simulate import count_rows
from sdebf_jax.studies.simulator import KINDS, Simulator
from sdebf_jax.studies.stream import segments, total

BATCHES = 32
STEP_TOLERANCE = 0.01  # share of delta by which halving the step may move it unremarked
_LONGEST_CYCLE = 2**15
_SAMPLE = LARGEST  # the replicate behind the deltas of models with allowances; no sweep reaches it
_SAMPLE_READINGS = 2**18  # in that sample, by default
_DISTINCT = 3.0  # standard errors, within which such a delta is taken to be 0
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
    `allowances` has such estimates of a fit as "sd:level" and "measurement_error".
    """

    xi: dict[str, float]
    shifts: dict[str, float]
    beta: np.ndarray
    allowances: Mapping[str, float] = {}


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
            For a model with allowances, it is 0 if the sample cannot tell it from 0.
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
        return {name: value for name, value in vars(self).items() if name != "jackknife"}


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

    For imperfect data, K is the divergence of the model's density of the readings from the truth's
    density of them. A model with allowances is fitted by maximum likelihood to one large sample.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        model: The candidate, or the name of its drift. A `Truth` is one theta, and then delta is
            K(truth, theta).
        seed: Fixes the paths, and with them any shared covariate.
        paths: The least number of individuals. By default 100,000, or fewer if they are long or
            the model has allowances.
        step_check: Also halve the time step, and report how far delta moves.
        chunk: Most individuals that a device takes at a time.
        devices: The local devices to use. By default they are chosen as in `sweep`.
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
    design = as_recorded(design, models := checked_models(design, model))
    candidates = Candidates.place(design, truth, models, seed)
    simulator = Simulator(
        design, truth, seed, chunk, devices, progress and jax.process_index() == 0
    )
    if candidates.filtered:
        size = sample_size(candidates, 0, design, paths)
        found = [on_sample(candidates, 0, simulator, kind, size) for kind in kinds(step_check)]
        (limit,) = limits(candidates, truth, [], size, {0: found})
    else:
        size = paths_per_batch(design, usual_paths(design) if paths is None else paths)
        spans = segments(range(BATCHES), [size])
        runs = [simulator.sums(candidates, kind, spans) for kind in kinds(step_check)]
        (limit,) = limits(candidates, truth, runs, size, {})
    if math.isnan(limit.delta):
        raise ValueError(limit.warnings[0].message)
    return limit


def usual_paths(design: Design) -> int:
    return min(max(50_000_000 // design.steps, 2 * BATCHES), 100_000)


def paths_per_batch(design: Design, paths: int) -> int:
    """The individuals in each of the jackknife's batches, for `paths` or more in all."""
    cycle = _cycle(design)
    return cycle * -(-check_count(paths, "paths", 1) // (BATCHES * cycle))


def kinds(step_check: bool) -> tuple[str, ...]:
    """The simulations that `limits` needs."""
    return ("expected", "halved") if step_check else ("expected",)


def sample_size(candidates: Candidates, model: int, design: Design, paths: int | None) -> int:
    """`paths_per_batch` for the model with allowances at this position, if memory allows it."""
    filtering, readings = candidates.filtered[model], count_rows(design, BATCHES) // BATCHES
    usual = max(min(_SAMPLE_READINGS // readings, filtering.most_individuals // 2), 1)
    size = paths_per_batch(design, usual if paths is None else paths)
    filtering.refuse_if_too_large(BATCHES * size, "the number of paths for delta")
    return size


def sample_key(model: int, kind: str, size: int | str = "") -> str:
    """The name under which a checkpoint keeps the result of `on_sample`."""
    return f"of model {model}, {kind}, in batches of {size}"


def on_sample(
    candidates: Candidates, model: int, simulator: Simulator, kind: str, size: int
) -> str:
    """The text of the `Closest` of a model with allowances. Process 0's serves every process."""
    from sdebf_jax.studies import sample_closest  # plain studies need not import the filter

    halved, spans = kind == "halved", segments([_SAMPLE], size * np.arange(1, BATCHES + 1))
    design, truth, seed, text = simulator.design, simulator.truth, simulator.seed, ""
    options = {"seed": seed, "halved": halved, "devices": simulator.devices}
    frame = {"centre": candidates.centre, "scale": candidates.scale}
    log_truth = total(design, truth, candidates.placed, spans, **options, **frame).log_likelihood
    if jax.process_index() == 0:
        filtering = candidates.filtered[model]
        try:
            with stage(KINDS[kind], 1, None, simulator.progress), accelerated(False):
                found = sample_closest.closest(filtering, _SAMPLE, size, halved, log_truth)
        except ValueError as error:
            found = Closest.unknown(candidates.models[model], BATCHES)._replace(failure=str(error))
        text = found.to_text()
    return exchange(text.encode())[0].decode()


def limits(
    candidates: Candidates, truth: Truth, runs: list[Sums], size: int, sampled: dict[int, list[str]]
) -> list[Limit]:
    """The limit of each candidate.

    Args:
        candidates: The models.
        truth: Its beta is a start for the searches.
        runs: Each kind's sums (BATCHES,).
        size: The individuals in each of those batches.
        sampled: By position, each kind's result of `on_sample` for the models with allowances.
    """
    exploded, found = max((int(sums.exploded.sum()) for sums in runs), default=0), []
    for i, model in enumerate(candidates.models):
        if is_filtered(model):
            each = list(map(Closest.from_text, sampled[i]))
        elif exploded:
            each = [Closest.unknown(model, BATCHES)]
        else:
            each = [closest(candidates, model, truth, sums, size) for sums in runs]
        paths = each[0].paths or BATCHES * size
        found.append(_limit(model, each, exploded, paths, candidates.exact))
    return found


def _cycle(design: Design) -> int:
    """The number of individuals after which the design's lists repeat, so each counts equally."""
    lists = [design.horizon, design.x0, design.sigma, design.times]
    for given in design.covariates.values():
        if isinstance(given, CovariateSDE | list):
            lists.append(given.z0 if isinstance(given, CovariateSDE) else given)
    lengths = [len(values) for values in lists if np.iterable(values)]  # type: ignore[arg-type]
    common = math.lcm(*lengths)
    return common if common <= _LONGEST_CYCLE else max(lengths)


def _limit(model: Model, found: list[Closest], exploded: int, paths: int, exact: bool) -> Limit:
    best = found[0]
    delta, error = _corrected(best.divergence)
    error = math.hypot(error, best.numerical_error, 1e-13 * delta)
    if is_filtered(model) and min(abs(delta), abs(best.divergence[0])) <= _DISTINCT * error:
        delta, error = 0.0, math.hypot(error, delta)
    delta = float(best.divergence[0]) if delta < 0 else delta
    check = StepCheck(*_corrected(found[1].divergence - best.divergence)) if found[1:] else None
    notices = _warnings(model.name, best, delta, check, exploded, paths)

    def coefficients(summarise: Any) -> Coefficients:
        xi, shifts, allowances = (
            {name: float(summarise(values)) for name, values in block.items()}
            for block in (best.xi, best.shifts, best.allowances)
        )
        return Coefficients(xi, shifts, summarise(best.beta), allowances)

    return Limit(
        name=model.name,
        delta=delta,
        delta_error=error,
        closest=coefficients(lambda block: block[0]),
        closest_error=coefficients(lambda block: jackknife_error(block[1:])),
        dimension=best.dimension,
        regular=best.regular,
        paths=paths,
        step_check=check,
        warnings=tuple(notices if exact else [*notices, _APPROXIMATE]),
        jackknife=best.divergence[1:],
    )


def _corrected(values: np.ndarray) -> tuple[float, float]:
    """The jackknife's estimate and error, from (1 + batches,) values laid out as in `Closest`."""
    bias = (len(values) - 2) * (values[1:].mean() - values[0])
    return float(values[0] - bias), float(jackknife_error(values[1:]))


def _warnings(
    name: str, found: Closest, delta: float, check: StepCheck | None, exploded: int, paths: int
) -> list[Notice]:
    if found.failure:
        return [Notice("no-delta", f"Model {name!r} has no delta. {found.failure}")]
    if exploded and np.isnan(delta):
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
