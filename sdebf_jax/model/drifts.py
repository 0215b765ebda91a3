"""Drift families b(x; beta), or b(x, t; beta) for those that are timed.

Anywhere that a drift is asked for, its name or a formula will do:

>>> get("poly:3").size, get("tanh(b0 + b1*x)").linear, get("b0*x + b1*sin(x)").linear
(4, False, True)
"""

import dataclasses
import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.counts import check_count
from sdebf_jax.model import bases, families
from sdebf_jax.model import formula as formulas
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.runtime import float64

__all__ = [
    "Drift",
    "basis",
    "constant",
    "double_well",
    "expand",
    "formula",
    "function",
    "get",
    "gompertz",
    "linear",
    "logistic",
    "michaelis_menten",
    "piecewise",
    "polynomial",
    "spline",
    "zero",
]

MAX_SIZE = 24
PILOT = 4096  # quantiles that stand for the states when a basis is whitened
FORMULAS = {
    "logistic": "b0*x + b1*x**2",
    "gompertz": "b0*x + b1*x*log(x)",
    "double-well": "b0*x + b1*x**3",
    "michaelis-menten": "b0*x/(abs(b1) + x)",
}


@dataclasses.dataclass(frozen=True)
class Drift:
    """A family of drifts. Build one with the functions of this module."""

    name: str
    size: int  # number of coefficients
    _function: Partial | None = dataclasses.field(default=None, repr=False, compare=False)
    # A linear drift has features, given the states; another has its default prior's form.
    _features: Callable[[np.ndarray | None], Partial] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    _standard: Callable[[np.ndarray], tuple[Partial, int]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    _source: Any = dataclasses.field(default=None, repr=False)  # tells users' functions apart
    timed: bool = False  # whether b also takes the time

    @property
    def linear(self) -> bool:
        """Whether b is linear in beta and untimed, so that the statistics (u, V) are sufficient."""
        return self._standard is None and not self.timed

    @property
    def polynomial(self) -> bool:
        """Whether b is a polynomial, whose basis then begins with that of any lower degree."""
        return self.linear and self._features is None

    @property
    def sized(self) -> bool:
        """Whether b is tied to zero, so that an individual has its own size in place of a level.

        Its drift is then c_i b(x / c_i) with log c_i normal, and not b(x - m_i).
        """
        return self.name in ("logistic", "gompertz", "michaelis-menten")

    @property
    def formula(self) -> str | None:
        """b in x, t, b0, b1, ..., if it was written so or is a named curve with no knots."""
        if self._function is not None and isinstance(self._function.func, formulas.Formula):
            return self.name
        return FORMULAS.get(self.name) if self._source is None else None

    def function(self, states: np.ndarray | None = None) -> Partial:
        """b(x, beta), or b(x, beta, t) if it is timed, elementwise in x and t.

        Families whose knots follow the data need `states`.
        """
        if self._features is not None and self._function is None:
            return Partial(families.combine, self._features(states))
        return self._function or Partial(families.polynomial)

    @float64()
    def place(
        self, states: np.ndarray, shifts: bool = False, cells: int = 32, margin: float = 0.0
    ) -> Basis | Curve:
        """Fit the family's knots and scaling to a sample of states.

        Args:
            states: A sample of the states. For a non-linear drift it must include the extremes.
            shifts: Keep what is needed for covariates that shift the drift.
            cells: Cells in a non-linear drift's grid.
            margin: Room beyond the sample in that grid, on a logarithmic scale.
        """
        if self.timed:
            raise ValueError(
                f"The drift {self.name!r} depends on the time t, but statistics that are summed in "
                "one pass need a function of the state alone. Pass the panel itself to select, "
                "fit or evidence, or make the time a covariate."
            )
        states = np.ravel(np.asarray(states, float))
        if self._standard is not None:
            standard, size = self._standard(states)
            return Curve(
                self.function(), standard, np.zeros(size), bases.grid(states, cells, margin)
            )
        if self._features is None:  # a polynomial
            full = bases.polynomial_basis(states, max(self.size, 1))
            return full._replace(mixing=full.mixing[:, : self.size])
        pilot = np.quantile(states, np.linspace(0, 1, PILOT), method="nearest")
        return bases.whitened_basis(self._features(states), pilot, shifts)


def zero() -> Drift:
    """No drift: the process against which every evidence is measured."""
    return Drift("zero", 0)


def constant() -> Drift:
    """b0."""
    return Drift("constant", 1)


def linear() -> Drift:
    """b0 + b1 x."""
    return Drift("linear", 2)


def polynomial(degree: int) -> Drift:
    """b0 + b1 x + ... + b_degree x^degree."""
    return Drift(f"poly:{degree}", check_count(degree, "The degree", 0, MAX_SIZE - 1) + 1)


def logistic() -> Drift:
    """b0 x + b1 x^2: growth at rate b0 to the capacity -b0 / b1."""
    return _from_features("logistic", 2, Partial(families.logistic))


def gompertz() -> Drift:
    """b0 x + b1 x log x, for non-negative states."""
    return _from_features("gompertz", 2, Partial(families.gompertz))


def double_well() -> Drift:
    """b0 x + b1 x^3, with wells at +-sqrt(-b0 / b1)."""
    return _from_features("double-well", 2, Partial(families.double_well))


def michaelis_menten() -> Drift:
    """b0 x / (|b1| + x), for non-negative states."""

    def standard(states: np.ndarray) -> tuple[Partial, int]:
        if states.min() < 0:
            raise ValueError(
                f"The Michaelis-Menten drift needs states of at least 0, not {states.min():g}."
            )
        return Partial(families.standard_michaelis_menten, states.mean()), 1

    return Drift("michaelis-menten", 2, Partial(families.michaelis_menten), _standard=standard)


def piecewise(
    pieces: int = 2, *, knots: Sequence[float] | None = None, free: bool = False
) -> Drift:
    """Continuous and piecewise linear: b0 + b1 x + sum_j b_(j+1) max(x - knot_j, 0).

    Args:
        pieces: Number of pieces, each with an equal share of the states.
        knots: Where the pieces meet, in place of `pieces`.
        free: Make the knots parameters. They follow the other coefficients in beta.
    """
    if knots is not None:
        if free:
            raise ValueError("Give either knots or free=True, not both.")
        return _with_knots("piecewise", families.hinges, knots, fewest=1, extra=2)
    check_count(pieces, "The number of pieces", 1, 5 if free else MAX_SIZE - 1)
    if free and pieces > 1:

        def standard(states: np.ndarray) -> tuple[Partial, int]:
            quantiles = _knots("piecewise", np.array([0.025, 0.5, 0.975]), states)
            return Partial(families.standard_free_hinges, quantiles), 2 * pieces

        name = f"piecewise:{pieces}:free"
        return Drift(name, 2 * pieces, Partial(families.free_hinges), _standard=standard)
    return _at_quantiles(
        f"piecewise:{pieces}", pieces + 1, families.hinges, np.arange(1, pieces) / pieces
    )


def spline(size: int = 4, *, knots: Sequence[float] | None = None) -> Drift:
    """A natural cubic spline with `size` coefficients and as many knots.

    The knots are `knots`, or quantiles of the states spaced evenly from 5% to 95%.
    """
    if knots is not None:
        return _with_knots("spline", families.natural_spline, knots, fewest=3, extra=0)
    levels = np.linspace(0.05, 0.95, check_count(size, "The spline size", 3, MAX_SIZE))
    return _at_quantiles(f"spline:{size}", size, families.natural_spline, levels)


def basis(functions: Sequence[Callable[[jax.Array], Any]], name: str = "basis") -> Drift:
    """sum_k beta_k f_k(x), where the `functions` f_k are JAX functions of one state."""
    check_count(len(functions), "The number of basis functions", 1, MAX_SIZE)
    stacked = families.Stacked(tuple(functions))
    return _from_features(name, len(functions), Partial(stacked), stacked)


def function(
    b: Callable[..., Any],
    size: int,
    name: str | None = None,
    standardise: bool = False,
    *,
    timed: bool = False,
) -> Drift:
    """Any JAX function b(x, beta) of one state and `size` coefficients.

    With `timed` it is b(x, beta, t), at one time of the panel.

    The default prior puts N(0, 2^2) on each coefficient. With `standardise` it applies b to the
    centred and scaled state, which frees it of units; that suits a family that absorbs both
    changes, as tanh(b0 + b1 x) does.
    """
    check_count(size, "The number of coefficients", 0, MAX_SIZE)
    name = name or str(getattr(b, "__name__", "function"))
    elementwise = Partial(families.Elementwise(b))
    if timed:
        if standardise:
            raise ValueError("A timed drift cannot be standardised. Leave standardise out.")
        return Drift(name, size, elementwise, _source=b, timed=True)
    return _curve(name, size, elementwise, lambda _: (standardise, standardise), (b, standardise))


def formula(text: str) -> Drift:
    """A formula in x, b0, b1, ... and the time t.

    One that is linear in its coefficients, and has no t, takes the fast path.
    """
    parsed = formulas.parse(text)
    b, name = Partial(parsed), text.strip()
    if parsed.timed:
        return Drift(name, parsed.size, b, timed=True)
    if parsed.linear:
        features = Partial(families.unit_responses, b, np.eye(parsed.size))
        return Drift(name, parsed.size, b, lambda _: features)
    return _curve(name, parsed.size, b, lambda states: families.symmetries(b, parsed.size, states))


_PLAIN: dict[str, Callable[[], Drift]] = {
    "zero": zero,
    "constant": constant,
    "linear": linear,
    "logistic": logistic,
    "gompertz": gompertz,
    "double-well": double_well,
    "michaelis-menten": michaelis_menten,
    "piecewise": piecewise,
    "spline": spline,
}
_RANGE = re.compile(r"(\w+:)(\d\d?)-(\d\d?)(:free)?")  # of sizes, as in "piecewise:2-4"
_USAGE = (
    f"Choose from {', '.join(_PLAIN)}, poly:K, piecewise:K, piecewise:K:free, spline:K, "
    "piecewise:knots=A,B, spline:knots=A,B,C, or write a formula such as 'tanh(b0 + b1*x)'."
)


def get(drift: Drift | str) -> Drift:
    """The drift with this name or formula."""
    if isinstance(drift, Drift):
        return drift
    if not isinstance(drift, str):
        raise ValueError(
            f"A drift must be a name, a formula or a Drift, not {drift!r}. "
            "Wrap a function with drifts.function(b, size)."
        )
    word = re.sub(r"[_ ]", "-", drift.strip().lower())
    if word in _PLAIN:
        return _PLAIN[word]()
    match drift.lower().replace(" ", "").split(":"):
        case ["poly" | "polynomial", degree] if degree.isdecimal():
            return polynomial(int(degree))
        case ["spline", size] if size.isdecimal():
            return spline(int(size))
        case ["piecewise", pieces, *rest] if pieces.isdecimal() and rest in ([], ["free"]):
            return piecewise(int(pieces), free=bool(rest))
        case ["piecewise" | "spline" as family, knots] if re.fullmatch(r"knots=[-+.,e\d]+", knots):
            build = piecewise if family == "piecewise" else spline
            return build(knots=[float(knot) for knot in knots.removeprefix("knots=").split(",")])
    if ":" in word or re.fullmatch(r"[a-z][a-z-]{2,}|", word):
        nearest = difflib.get_close_matches(word, _PLAIN, 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"Unknown drift {drift[:80]!r}.{hint} {_USAGE}")
    return formula(drift)


def expand(drifts: Drift | str | Sequence[Drift | str]) -> tuple[Drift, ...]:
    """Distinct drifts from a list, in which a name may hold a range of sizes.

    >>> [drift.name for drift in expand(["linear", "piecewise:2-3"])]
    ['linear', 'piecewise:2', 'piecewise:3']
    """
    found: list[Drift] = []
    for item in [drifts] if isinstance(drifts, str) or not isinstance(drifts, Sequence) else drifts:
        if isinstance(item, str) and (span := _RANGE.fullmatch(item.strip())):
            sizes = range(int(span[2]), int(span[3]) + 1)
            found += [get(f"{span[1]}{size}{span[4] or ''}") for size in sizes]
        else:
            found.append(get(item))
    if not found:
        raise ValueError("No drift was given. " + _USAGE)
    distinct = tuple(dict.fromkeys(found))
    if len({drift.name for drift in distinct}) < len(distinct):
        raise ValueError("Two different drifts have the same name. Give each its own name=.")
    return distinct


def _from_features(name: str, size: int, features: Partial, source: Any = None) -> Drift:
    return Drift(name, size, _features=lambda _: features, _source=source)


def _with_knots(
    family: str, features: Callable[..., jax.Array], knots: Sequence[float], fewest: int, extra: int
) -> Drift:
    ordered = np.sort(np.asarray(knots, float))
    check_count(len(ordered), "The number of knots", fewest, MAX_SIZE - extra)
    if not (np.isfinite(ordered).all() and (np.diff(ordered) > 0).all()):
        raise ValueError(f"Knots must be finite and distinct, not {list(knots)}.")
    name = f"{family}:knots={','.join(f'{knot:.15g}' for knot in ordered)}"
    return _from_features(name, len(ordered) + extra, Partial(features, ordered))


def _at_quantiles(
    name: str, size: int, features: Callable[..., jax.Array], levels: np.ndarray
) -> Drift:
    return Drift(
        name, size, _features=lambda states: Partial(features, _knots(name, levels, states))
    )


def _knots(name: str, levels: np.ndarray, states: np.ndarray | None) -> np.ndarray:
    if states is None:
        family = name.partition(":")[0]
        raise ValueError(
            f"The drift {name!r} takes its knots from data. Give them here: '{family}:knots=A,B,C'."
        )
    knots = np.quantile(states, levels)
    if not (np.diff(knots) > 0).all():
        raise ValueError(f"The states have too few distinct values for the drift {name!r}.")
    return knots


def _curve(
    name: str,
    size: int,
    b: Partial,
    absorbs: Callable[[np.ndarray], tuple[bool, bool]],
    source: Any = None,
) -> Drift:
    def standard(states: np.ndarray) -> tuple[Partial, int]:
        shift, unit = absorbs(states)
        centre = states.mean() if shift else 0.0
        scale = (np.sqrt(np.mean((states - centre) ** 2)) or 1.0) if unit else 1.0
        return Partial(families.standardised, b, np.float64(centre), np.float64(scale)), size

    return Drift(name, size, b, _standard=standard, _source=source)
