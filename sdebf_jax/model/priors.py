"""Priors on the coefficients.

Coefficients are named `intercept` and by covariate (xi), `shift:NAME` (additive shifts) and `b0`,
`b1`, ... (beta). Every prior is proper, since evidence has no meaning otherwise.

>>> each(xi=normal(0, 1), beta=uniform(-2, 2), intercept=fixed(1)).law("intercept", "xi")
Marginal(mean=1.0, sd=0.0, low=-inf, high=inf)
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

__all__ = [
    "Default",
    "Distribution",
    "Each",
    "Marginal",
    "Paper",
    "default",
    "each",
    "fixed",
    "get",
    "normal",
    "paper",
    "truncated_normal",
    "uniform",
]


@runtime_checkable
class Distribution(Protocol):
    """Any normalised distribution, such as NumPyro's. A `support(value)` method is respected."""

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any: ...

    def log_prob(self, value: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Marginal:
    """N(mean, sd^2) cut to [low, high]: uniform if sd is infinite, fixed if sd is zero."""

    mean: float
    sd: float
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if self.sd == math.inf and not math.isfinite(self.high - self.low):
            raise ValueError(
                "This prior is improper, and evidence needs a proper one. "
                "Give a finite sd or finite bounds."
            )
        if not self.low < self.high:
            raise ValueError(f"A prior's bounds must have low < high, not {self.low}, {self.high}.")
        if not (math.isfinite(self.mean) and self.sd >= 0):
            raise ValueError(
                f"A prior needs a finite mean and a positive sd, not {self.mean}, {self.sd}."
            )

    @property
    def gaussian(self) -> bool:
        return self.low == -math.inf and self.high == math.inf

    def widened(self, factor: float) -> "Marginal":
        """The same prior with its spread multiplied by `factor`; a normal keeps its bounds."""
        if self.sd < math.inf:
            return dataclasses.replace(self, sd=self.sd * factor)
        reach = factor * (self.high - self.low) / 2
        return uniform(self.mean - reach, self.mean + reach)


Law = Marginal | Distribution


@dataclasses.dataclass(frozen=True)
class Default:
    """The unit-free default prior, which docs/mathematics.md defines."""

    scale: float = 1.0  # multiplies the prior size of the drift
    effect_scale: float = 1.0  # multiplies that of covariates' effects, relative to the intercept

    def __post_init__(self) -> None:
        if not (0 < self.scale < math.inf and 0 < self.effect_scale < math.inf):
            raise ValueError(f"The default prior's scales must be positive and finite: {self}.")

    def widened(self, factor: float) -> "Default":
        return Default(self.scale * factor, self.effect_scale * factor)


@dataclasses.dataclass(frozen=True)
class Paper:
    """Normal about the largest model's maximum likelihood estimate, with |xi| = |beta|."""

    sd: float

    def widened(self, factor: float) -> "Paper":
        return Paper(self.sd * factor)


@dataclasses.dataclass(frozen=True)
class Each:
    """Independent laws: one for each block of coefficients, and exceptions by name."""

    xi: Law
    beta: Law
    shift: Law
    named: tuple[tuple[str, Law], ...] = ()

    def law(self, name: str, block: str) -> Law:
        """The law of one coefficient of the block "xi", "shift" or "beta"."""
        named = dict(self.named)
        return named.get(name, named.get(name.partition("=")[0], getattr(self, block)))

    def widened(self, factor: float) -> "Each":
        def widen(law: Law) -> Law:
            if not isinstance(law, Marginal):
                raise ValueError("Only the built-in priors have a scale that can be multiplied.")
            return law.widened(factor)

        named = tuple((name, widen(law)) for name, law in self.named)
        return Each(widen(self.xi), widen(self.beta), widen(self.shift), named)


Prior = Default | Paper | Each
PriorLike = Prior | Law | str


def default(scale: float = 1.0, effect_scale: float = 1.0) -> Default:
    """Proper, not centred on the estimate, and free of the units of time, state and covariates."""
    return Default(scale, effect_scale)


def normal(mean: float = 0.0, sd: float = 1.0) -> Marginal:
    """N(mean, sd^2), with columns taken as they are."""
    return truncated_normal(mean, sd)


def truncated_normal(
    mean: float = 0.0, sd: float = 1.0, low: float = -math.inf, high: float = math.inf
) -> Marginal:
    """N(mean, sd^2) cut to [low, high] and normalised."""
    if not sd > 0:
        raise ValueError(f"A normal prior's sd must be positive, not {sd}.")
    return Marginal(float(mean), float(sd), float(low), float(high))


def uniform(low: float, high: float) -> Marginal:
    """Uniform on [low, high]."""
    return Marginal((low + high) / 2, math.inf, float(low), float(high))


def fixed(value: float) -> Marginal:
    """A known coefficient."""
    return Marginal(float(value), 0.0)


def paper(sd: float = 0.8) -> Paper:
    """The paper's prior. It uses the data twice, so keep it for reproducing the paper."""
    return Paper(normal(0, sd).sd)


def each(
    named: Mapping[str, Law | str] | None = None,
    /,
    *,
    xi: Law | str = "normal:0,1",
    beta: Law | str | Sequence[Law | str] = "normal:0,1",
    shift: Law | str | None = None,
    **more: Law | str,
) -> Each:
    """Set laws by block and by name.

    Args:
        named: Laws by coefficient name, for names that cannot be keywords.
        xi: The law of the intercept and of each multiplier.
        beta: The law of each drift coefficient, a list of laws, or one law on the whole vector.
        shift: The law of each additive shift; by default that of `xi`.
        **more: Laws by coefficient name.
    """
    exceptions = {**(named or {}), **more}
    if isinstance(beta, Sequence) and not isinstance(beta, str):
        exceptions |= {f"b{k}": law for k, law in enumerate(beta)}
        beta = normal()
    laws = tuple((name, _law(law)) for name, law in exceptions.items())
    return Each(_law(xi), _law(beta), _law(xi if shift is None else shift), laws)


_BUILDERS: dict[str, tuple[Any, str]] = {
    "default": (default, "default[:SCALE]"),
    "normal": (normal, "normal:MEAN,SD"),
    "uniform": (uniform, "uniform:LO,HI"),
    "truncated": (truncated_normal, "truncated:MEAN,SD,LO,HI"),
    "fixed": (fixed, "fixed:VALUE"),
    "paper": (paper, "paper:SD"),
}


def get(prior: PriorLike) -> Prior:
    """A prior from its text form, or from one law for every coefficient.

    The text form may go on with exceptions: "normal:0,1; intercept=fixed:1; beta=uniform:-2,2".
    """
    if isinstance(prior, str) and "=" in prior:
        parts = [part.strip().rpartition("=") for part in prior.split(";") if part.strip()]
        laws = {name.strip(): law for name, _, law in parts}
        rest = laws.pop("", "normal:0,1")
        xi, beta = laws.pop("xi", rest), laws.pop("beta", rest)
        return each(laws, xi=xi, beta=beta, shift=laws.pop("shift", rest))
    found = _parse(prior) if isinstance(prior, str) else prior
    if isinstance(found, Default | Paper | Each):
        return found
    return each(xi=found, beta=found)


def _parse(text: str) -> Prior | Marginal:
    name, _, arguments = text.strip().lower().partition(":")
    name = name.removesuffix("-normal").removesuffix("_normal")
    usage = ", ".join(form for _, form in _BUILDERS.values())
    if name not in _BUILDERS:
        raise ValueError(f"Unknown prior {text!r}. Choose a proper one from {usage}.")
    build, form = _BUILDERS[name]
    try:
        values = [float(value) for value in arguments.split(",")] if arguments else []
    except ValueError:
        values = None
    if values is None or (len(values) != form.count(",") + 1 and (values or name != "default")):
        raise ValueError(f"The prior {text!r} should be written {form}.")
    return build(*values)


def _law(law: Law | str) -> Law:
    found = _parse(law) if isinstance(law, str) else law
    if not isinstance(found, Marginal | Distribution):
        raise ValueError(
            f"{law!r} is not a law for a coefficient. Use normal, uniform, truncated_normal, "
            "fixed, or an object with sample and log_prob."
        )
    return found
