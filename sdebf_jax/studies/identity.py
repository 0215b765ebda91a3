"""A study as plain data, by which a folder tells its own study from another.

Functions and users' priors cannot be stored, so their values at fixed points stand for them.
`functions` adds formulas, and values at points that suit the study.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sdebf_jax.model import priors
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.spelling import canonical

_POINTS = np.outer([-1, 1], np.geomspace(0.0013, 1300, 25)).ravel()
_LONGEST = 64  # numbers that are listed; more are hashed
_PROBED = "values at fixed points"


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
    described["design"]["covariate order"] = list(design.names)
    return {"seed": int(seed), **described}


def difference(stored: Any, given: Any, key: str = "") -> str | None:
    """The first place where two descriptions differ, in words."""
    if isinstance(stored, dict) and isinstance(given, dict):
        if _PROBED in stored and _PROBED in given:
            a, b = (np.array(side[_PROBED], float) for side in (stored, given))
            same = a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-12, equal_nan=True)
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
        return {"name": value.name, "function": _drift_values(value)}
    if isinstance(value, priors.Distribution):
        return _probed(lambda: value.sample(jax.random.key(0, impl="threefry2x32"), (16,)))
    if callable(value):
        return _probed(lambda: jax.vmap(value)(_POINTS))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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


def _drift_values(drift: Drift) -> dict[str, Any]:
    beta = 0.3 + np.sqrt(np.arange(drift.size) + 2.0) % 1
    return _probed(lambda: drift.function(_POINTS)(jax.numpy.asarray(_POINTS), beta))


def _probed(values: Callable[[], Any]) -> dict[str, Any]:
    with jax.numpy_rank_promotion("allow"):
        found = np.ravel(np.asarray(values(), float)).tolist()
    return {_PROBED: [value if math.isfinite(value) else None for value in found]}
