"""A study as plain data, by which a folder tells its own study from another.

`describe` lists the study, with values at fixed points in place of functions and users' priors.
`portray` adds formulas, which are compared as formulas, and each function's values where a pilot
simulation puts its argument, round about there, and far and wide.
"""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sdebf_jax.model import priors
from sdebf_jax.model.bases import Curve
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.formula import Formula
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.recording import pilot_paths
from sdebf_jax.studies.spelling import canonical
from sdebf_jax.wording import find

_POINTS = np.outer([-1, 1], np.geomspace(0.0013, 1300, 25)).ravel()
_LONGEST = 64  # numbers that are listed; more are hashed
_PROBED = "values at fixed points"
_WIDE = np.outer([-1, 1], np.geomspace(1.1e-6, 1.1e6, 48)).ravel()
_QUANTILES = 160
_TOLERANCE = 1e-9  # relative, for rounding on another machine
# Fields that a description holds only if they have other values than these.
_UNSTATED = {"observe_every": 1, "measurement_error": 0.0, "correlation": {}, "recorded": {}}


@float64()
def describe(design: Design, truth: Truth, models: Sequence[Model], seed: int) -> dict[str, Any]:
    """Everything that fixes log I_n for a given replicate and n, as JSON values."""
    xi, shifts = truth.coefficients(design.names)
    described = _plain(
        {
            "design": design,
            "truth": {"drift": truth.drift, "beta": truth.beta, "xi": xi, "shifts": shifts},
            "models": models,
        }
    )
    if spreads := truth.spreads(design.names):
        described["truth"]["random"] = {" ".join(key).strip(): sd for key, sd in spreads.items()}
    if (slopes := truth.sigma_slopes(design.names)).any():
        described["truth"]["sigma_covariates"] = slopes.tolist()
    described["design"].pop("step", None)  # steps and the horizon say the same
    for model in described["models"]:  # evidences are kept by method
        model.pop("method", None), model.pop("draws", None)
    described["design"]["covariate order"] = list(design.names)
    return {"seed": int(seed), **described}


def difference(stored: Any, given: Any, key: str = "") -> str | None:
    """The first place where two descriptions differ, in words."""
    if isinstance(stored, dict) and isinstance(given, dict):
        if _PROBED in stored and _PROBED in given:
            a, b = (np.array(side[_PROBED], float) for side in (stored, given))
            same = a.shape == b.shape and np.allclose(a, b, _TOLERANCE, 1e-12, equal_nan=True)
            return None if same else f"{key} is another function"
        given = _spelled_like(stored, given)
        places = [(f"{key}.{k}", stored.get(k), given.get(k)) for k in stored | given]
    elif isinstance(stored, list) and isinstance(given, list):
        if len(stored) != len(given):
            return f"{key} has {len(stored)} entries there and {len(given)} here"
        places = [(f"{key}[{i}]", *pair) for i, pair in enumerate(zip(stored, given, strict=True))]
    else:
        return None if stored == given else f"{key} is {stored!r:.60} there and {given!r:.60} here"
    found = (difference(a, b, place.lstrip(".")) for place, a, b in places)
    return next(filter(None, found), None)


def _spelled_like(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with the stored spelling of its drift's formula if it is the same formula."""
    match stored, given:
        case {"drift": {"name": str(old)}}, {"drift": {"name": str(new)}} if old != new:
            if canonical(old) != canonical(new):
                return given
            given = given | {"drift": given["drift"] | {"name": old}}
            if (name := given.get("name", "")) != stored.get("name") and name.startswith(new):
                given["name"] = old + name.removeprefix(new)  # a model's default name
    return given


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Drift):
        values = _probed(lambda: _at(value, jax.numpy.asarray(_POINTS), _some_beta(value)))
        return {"name": value.name, "function": values}
    if isinstance(value, priors.Distribution):
        return _probed(lambda: value.sample(jax.random.key(0, impl="threefry2x32"), (16,)))
    if callable(value):
        return _probed(lambda: jax.vmap(value)(_POINTS))
    if isinstance(value, Model):  # an allowance that is left to its default is not recorded
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        value = {field.name: item for field, item in fields if item != field.default}
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {k: item for k, item in value.items() if k not in _UNSTATED or item != _UNSTATED[k]}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, int | float | np.number) or getattr(value, "ndim", 1) == 0:
        return float(value) if math.isfinite(value) else str(float(value))
    if len(value) > _LONGEST and isinstance(value[0], np.ndarray | np.number | int | float):
        rows = value if np.ndim(value[0]) else [value]
        digest = hashlib.sha256()
        for row in rows:
            digest.update(np.append(len(row), row).astype("<f8").tobytes())
        return f"sha256 {digest.hexdigest()}"
    return [_plain(item) for item in value]


def _at(drift: Drift, x: Any, beta: np.ndarray, span: tuple[float, float] = (0.1, 10.0)) -> Any:
    """b at the states x. A timed drift meets them at times scattered over `span`."""
    t = span[0] + (span[1] - span[0]) * (np.arange(len(x)) * math.sqrt(2) % 1)
    return drift.function(_POINTS)(x, beta, *([t] if drift.timed else []))


def _some_beta(drift: Drift) -> np.ndarray:
    """Coefficients that are unlikely to hide a difference."""
    return 0.3 + np.sqrt(np.arange(drift.size) + 2.0) % 1


def _probed(values: Callable[[], Any]) -> dict[str, Any]:
    with jax.numpy_rank_promotion("allow"):
        return {_PROBED: _with_nulls(values())}


def _with_nulls(values: Any) -> list[float | None]:
    return [v if math.isfinite(v) else None for v in np.asarray(values, float).ravel().tolist()]


class Function(NamedTuple):
    """One of a study's functions."""

    evaluate: Callable[[Any], Any]  # at an array of points
    covariate: str | None  # that it takes; None for the state
    formula: str | None = None  # in x


def functions_of(design: Design, truth: Truth, models: Sequence[Model]) -> dict[str, Function]:
    """By their places in the study. Any other drift is known by its name, which is its formula."""
    found = {
        f"design.transforms.{name}": Function(jax.vmap(g), name, _formula(g))
        for name, g in design.transforms.items()
    }
    if shape := design.diffusion.of_state:
        found["design.diffusion"] = Function(design.diffusion.shape, None, _formula(shape))
    if truth.drift._source is not None:
        found["truth.drift"] = Function(
            lambda x: _at(truth.drift, x, truth.beta, design.span()), None
        )
    for i, model in enumerate(models):
        for name, g in model.transforms.items():
            covariate = find(name, design.names, "covariate")
            found[f"models[{i}].transforms.{name}"] = Function(jax.vmap(g), covariate, _formula(g))
        if model.drift._source is not None:
            found[f"models[{i}].drift"] = Function(_family(model.drift, design.span()), None)
    return found


@float64()
def portray(
    functions: dict[str, Function], design: Design, truth: Truth, seed: int
) -> dict[str, Any]:
    """Each function's formula, if it has one, and its values at some points, as JSON values."""
    if not functions:
        return {}
    arguments: dict[str | None, np.ndarray] = {None: pilot_paths(design, truth, seed).state}
    if any(function.covariate for function in functions.values()):
        drawn = pilot_paths(dataclasses.replace(design, transforms={}, recorded={}), truth, seed).g
        for (name, given), z in zip(design.covariates.items(), drawn, strict=True):
            arguments[name] = z if isinstance(given, CovariateSDE) else np.hstack(given)
    portrait = {}
    for place, function in functions.items():
        points = _points(arguments[function.covariate])
        values = _with_nulls(_values(function, points))
        portrait[place] = {"formula": function.formula, "points": points.tolist(), "values": values}
    return portrait


@float64()
def other_function(portrait: dict[str, Any], functions: dict[str, Function]) -> str | None:
    """The first function that is not the one portrayed, in words."""
    for place, function in functions.items():
        if not (stored := portrait.get(place)):
            continue  # a drift's name or formula there, which the study's description compares
        if stored["formula"] and function.formula:
            if found := other_formula(place, stored["formula"], function):
                return found
            continue
        there = np.array(stored["values"], float)
        here = _values(function, np.array(stored["points"]))
        sizes = np.abs(there[np.abs(there) > 0])
        floor = _TOLERANCE * np.median(sizes) if len(sizes) else 0.0
        if there.shape != here.shape or not np.allclose(there, here, _TOLERANCE, floor, True):
            return f"{place} is another function"
    return None


def other_formula(place: str, stored: str | None, function: Function) -> str | None:
    """How two formulas differ, in words, if both are formulas."""
    if not (stored and function.formula) or canonical(stored) == canonical(function.formula):
        return None
    variable = "x" if function.covariate is None else "z"
    there, here = (re.sub(r"\bx\b", variable, text) for text in (stored, function.formula))
    return f"{place} is {there!r} there and {here!r} here"


def _formula(function: Any) -> str | None:
    return function.text if isinstance(function, Formula) else None


def _family(drift: Drift, span: tuple[float, float]) -> Callable[[Any], Any]:
    """b(x; beta) for coefficients of either sign, and as the default prior sees it."""

    def evaluate(x: Any) -> Any:
        beta = _some_beta(drift)
        values = [_at(drift, x, beta, span), _at(drift, x, -2 * beta[::-1], span)]
        if not (drift.linear or drift.timed):
            values.append(cast(Curve, drift.place(np.asarray(x))).standard(x, beta))
        return np.concatenate(values)

    return evaluate


def _points(sample: np.ndarray) -> np.ndarray:
    """Quantiles of the distinct values, a grid over three times their range, and wide points."""
    sample = np.unique(sample[np.abs(sample) < 1e100])  # beyond it a path is exploding
    if not len(sample):
        return _WIDE
    low, high = sample.min(), sample.max()
    quantiles = np.quantile(sample, np.linspace(0, 1, _QUANTILES), method="nearest")
    around = np.linspace(2 * low - high, 2 * high - low, _QUANTILES)
    return np.unique(np.concatenate([quantiles, around, _WIDE]))


def _values(function: Function, points: np.ndarray) -> np.ndarray:
    with jax.numpy_rank_promotion("allow"):
        values = np.asarray(function.evaluate(jax.numpy.asarray(points)), float).ravel()
    return np.where(np.isfinite(values), values, np.nan)
