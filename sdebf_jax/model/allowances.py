"""What a model allows for beyond the paper's: individuals, measurement error and long steps.

    dX_i = [phi_i(z) b(X_i - m_i) + shifts_i(z)] dt + sigma_i s(X_i) dW,    Y_ij = X_i(t_ij) + tau e

>>> random_effects("level=0.5, dose")
(('level', 0.5), ('dose', None))
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence

from sdebf_jax.wording import fold

AUTO = "auto"
OWN = ("level", "rate", "sigma")  # the random effects that are not a covariate's
SETTINGS = ("random", "measurement_error", "transition", "start", "sigma_covariates")
TRANSITIONS, STARTS = ("exact", "euler"), ("free", "first")

# Each random effect's name, with its standard deviation or None if that is to be integrated out.
RandomEffects = tuple[tuple[str, float | None], ...]
RandomLike = str | Sequence[str] | Mapping[str, float | None] | RandomEffects


@dataclasses.dataclass(frozen=True)
class Allowances:
    """The allowances that every model of one comparison shares, with no default left open.

    Attributes:
        random: The effects that differ between individuals. "auto" stands for the level, the rate,
            sigma, and the response to each covariate that varies in time.
        measurement_error: tau, or "auto" to integrate it out.
        transition: "exact", or "euler" for one Euler step between readings.
        start: "free" for a normal X(0), or "first" for the density given the first reading.
        sigma_covariates: The covariates on which log sigma depends.
        plain: Whether these started from the paper's setting, as they do when sigma is known.
    """

    random: RandomEffects = ()
    measurement_error: float | str = 0.0
    transition: str = "euler"
    start: str = "first"
    sigma_covariates: tuple[str, ...] = ()
    plain: bool = True


PAPER = Allowances()
REAL = Allowances(((AUTO, None),), AUTO, "exact", "free", plain=False)


def random_effects(given: RandomLike) -> RandomEffects:
    """From "level=0.5,rate", a list of such names, or a mapping from name to sd or None."""
    entries = given.split(",") if isinstance(given, str) else given
    pairs = entries.items() if isinstance(entries, Mapping) else map(_name_and_sd, entries)
    found: dict[str, float | None] = {}
    for name, sd in pairs:
        name = fold(name) if fold(name) in (*OWN, AUTO, "none", "") else name.strip()
        if name in (AUTO, "none", "") and sd is not None:
            raise ValueError(f"A standard deviation needs a name, as in level=0.5, not {given!r}.")
        found[name] = None if sd is None else _size(sd, f"The standard deviation of {name!r}")
    found.pop("", None)
    if "none" in found and len(found) > 1:
        raise ValueError(f"random is either 'none' or a list of effects, not {given!r}.")
    found.pop("none", None)
    return tuple(found.items())


def responses(effects: RandomEffects) -> list[str]:
    """The names among these that stand for covariates."""
    return [name for name, _ in effects if name not in (*OWN, AUTO)]


def error_sd(given: float | str) -> float | str:
    """The measurement error as a standard deviation, or "auto". "none" is 0."""
    if isinstance(given, str) and fold(given) in (AUTO, "none"):
        return AUTO if fold(given) == AUTO else 0.0
    return _size(given, "measurement_error, if it is not 'auto' or 'none',")


def one_of(given: str, choices: Sequence[str], what: str) -> str:
    """The choice that `given` names."""
    if fold(given) not in choices:
        raise ValueError(f"Unknown {what} {given!r}. Choose {' or '.join(choices)}.")
    return fold(given)


def _name_and_sd(entry: str | tuple[str, float | None]) -> tuple[str, float | str | None]:
    if not isinstance(entry, str):
        return entry
    name, equals, sd = entry.rpartition("=")
    return (name, sd) if equals else (entry, None)


def _size(value: object, what: str) -> float:
    try:
        number = value if isinstance(value, str | numbers.Real) else math.nan
        size = math.nan if isinstance(value, bool) else float(number)
    except ValueError:
        size = math.nan
    if not 0 <= size < math.inf:
        raise ValueError(f"{what} must be a number of 0 or more, not {value!r}.")
    return size
