"""A study's transforms, diffusion and Python drifts, in a form that can be stored and compared.

Formulas are compared as formulas. A Python function cannot be stored, so it is compared by its
values: where a trial simulation puts its argument, round about there, and far and wide.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.model.bases import Curve
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.formula import Formula
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.recording import record
from sdebf_jax.studies.spelling import canonical
from sdebf_jax.studies.stream import pilot_size
from sdebf_jax.studies.system import build_system

_WIDE = np.outer([-1, 1], np.geomspace(1.1e-6, 1.1e6, 48)).ravel()
_QUANTILES = 160
_TOLERANCE = 1e-9  # relative, for rounding on another machine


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
        found["truth.drift"] = Function(lambda x: truth.drift.function()(x, truth.beta), None)
    for i, model in enumerate(models):
        if model.drift._source is not None:
            found[f"models[{i}].drift"] = Function(_family(model.drift), None)
    return found


@float64()
def portray(
    functions: dict[str, Function], design: Design, truth: Truth, seed: int
) -> dict[str, Any]:
    """Each function's formula, if it has one, and its values at some points, as JSON values."""
    if not functions:
        return {}
    arguments: dict[str | None, np.ndarray] = {None: _trial(design, truth, seed).state}
    if design.transforms:
        drawn = _trial(dataclasses.replace(design, transforms={}), truth, seed).g
        for (name, given), z in zip(design.covariates.items(), drawn, strict=True):
            arguments[name] = z if isinstance(given, CovariateSDE) else np.hstack(given)
    portrait = {}
    for place, function in functions.items():
        points = _points(arguments[function.covariate])
        values = [v if math.isfinite(v) else None for v in _values(function, points).tolist()]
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


def _family(drift: Drift) -> Callable[[Any], Any]:
    """b(x; beta) for coefficients of either sign, and as the default prior sees it."""

    def evaluate(x: Any) -> Any:
        beta = 0.3 + np.sqrt(np.arange(drift.size) + 2.0) % 1
        values = [drift.function()(x, beta), drift.function()(x, -2 * beta[::-1])]
        if not drift.linear and isinstance(curve := drift.place(np.asarray(x)), Curve):
            values.append(curve.standard(x, beta))
        return np.concatenate(values)

    return evaluate


def _trial(design: Design, truth: Truth, seed: int) -> Any:
    system = build_system(design, truth, seed, purpose="pilot")
    return record(system, 0, pilot_size(design, system))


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
