"""Diffusion coefficients sigma_i(x) = scale_i * shape(x).

What is not given is estimated from the residuals of the largest model, once, and then shared by
every model in a comparison.

>>> get("sqrt").power, get(2.0).scale
(0.5, 2.0)
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from sdebf_jax.model.families import Elementwise

__all__ = [
    "Diffusion",
    "auto",
    "column",
    "constant",
    "function",
    "get",
    "individual",
    "power",
    "proportional",
    "sqrt",
]


def flat(x: jax.Array) -> jax.Array:
    return jnp.ones_like(x)


def identity(x: jax.Array) -> jax.Array:
    return x


def raised(exponent: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.nan, x**exponent)


@dataclasses.dataclass(frozen=True)
class Diffusion:
    """A family of diffusion coefficients. Build one with the functions of this module."""

    name: str
    scale: float | None = None  # None: estimated
    power: float | None = 0.0  # the shape is x^power; None: estimated
    of_state: Callable[[jax.Array], Any] | None = None  # the shape, in place of a power

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise ValueError(f"sigma must be a positive number, not {self.scale!r}.")
        if self.power is not None and not math.isfinite(self.power):
            raise ValueError(f"The diffusion's power must be a finite number, not {self.power!r}.")

    @property
    def shape(self) -> Partial:
        """shape(x), elementwise. It is NaN or not positive where the family does not apply."""
        if self.of_state is not None:
            return Partial(Elementwise(self.of_state))
        if self.power is None:
            raise ValueError("This diffusion needs its exponent here: diffusions.power(exponent).")
        plain = {0.0: flat, 0.5: jnp.sqrt, 1.0: identity}.get(self.power)
        return Partial(plain) if plain else Partial(raised, float(self.power))


def constant(scale: float | None = None) -> Diffusion:
    """One sigma for everybody."""
    return Diffusion("constant", scale)


def column() -> Diffusion:
    """The known sigma that the panel holds for each row."""
    return Diffusion("column", 1.0)


def individual() -> Diffusion:
    """A constant sigma for each individual, estimated."""
    return Diffusion("individual")


def sqrt(scale: float | None = None) -> Diffusion:
    """scale * sqrt(x), for positive states."""
    return Diffusion("sqrt", scale, 0.5)


def proportional(scale: float | None = None) -> Diffusion:
    """scale * x, for positive states."""
    return Diffusion("proportional", scale, 1.0)


def power(exponent: float | None = None, scale: float | None = None) -> Diffusion:
    """scale * x^exponent (Chan, Karolyi, Longstaff and Sanders), for positive states."""
    return Diffusion("power", scale, exponent)


def auto() -> Diffusion:
    """The family that fits best by the full Euler likelihood, among those that apply."""
    return Diffusion("auto")


def function(sigma: Callable[[jax.Array], Any], scale: float | None = 1.0) -> Diffusion:
    """scale * sigma(x), for a JAX function of one state. With `scale=None` it is estimated."""
    return Diffusion("function", scale, of_state=sigma)


_NAMED: dict[str, Callable[[], Diffusion]] = {
    "constant": constant,
    "individual": individual,
    "sqrt": sqrt,
    "proportional": proportional,
    "power": power,
    "column": column,
    "auto": auto,
}

DiffusionLike = Diffusion | str | float | Callable[[jax.Array], Any]


def get(diffusion: DiffusionLike) -> Diffusion:
    """The diffusion with this name, this known constant value or this known function of x."""
    if isinstance(diffusion, Diffusion):
        return diffusion
    if isinstance(diffusion, numbers.Real):
        return constant(float(diffusion))
    if callable(diffusion):
        return function(diffusion)
    if isinstance(diffusion, str) and diffusion.strip().lower() in _NAMED:
        return _NAMED[diffusion.strip().lower()]()
    raise ValueError(
        f"Unknown diffusion {diffusion!r}. Choose from {', '.join(_NAMED)}, "
        "or give a number or a function of x."
    )
