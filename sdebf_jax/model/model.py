"""A model: a drift family, the covariates that act on it, a diffusion and a prior."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sdebf_jax.model import allowances, diffusions, drifts, priors
from sdebf_jax.model.allowances import STARTS, TRANSITIONS, Allowances, one_of


def names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Distinct covariate names from one name or a list."""
    found = tuple(
        dict.fromkeys([value] if isinstance(value, str) else () if value is None else value)
    )
    if "intercept" in found:
        raise ValueError("Every model has an intercept. Rename the covariate called 'intercept'.")
    return found


@dataclasses.dataclass(frozen=True, init=False)
class Model:
    """dX = [(xi_0 + sum_l xi_l g_l(z_l)) b(X; beta) + sum_j gamma_j g_j(z_j)] dt + sigma(X) dW.

    Args:
        drift: The family b: a name, a formula or a `drifts.Drift`.
        covariates: Columns that multiply the drift.
        shifts: Columns that add to the drift. Under the default prior they bring a free constant,
            so that it does not matter where their zeros lie.
        prior: A text form such as "normal:0,1", anything from `priors`, or an object with
            `sample` and `log_prob`.
        diffusion: A known number or function of x, a family's name, or a `diffusions.Diffusion`.
            By default the panel's sigma, or else "auto", or in a plain model "constant".
        transforms: The function g_l for each covariate that has one.
        name: A label for tables.
        random: What differs between individuals: "level", "rate", "sigma", a covariate's name
            (the response to it), "auto" or "none". "level=0.5" fixes a standard deviation.
        measurement_error: A known standard deviation, "auto" or "none".
        transition: "exact" or "euler".
        start: "free" for a normal X(0), or "first" for the density given the first reading.
        sigma_covariates: Columns on which log sigma depends.
        plain: Take the paper's model even though sigma is unknown.
        method: Its own estimator, in place of the one given to `sweep` or `evidence`.
        draws: Likewise, the most draws that the estimator may use.

    The four allowances from `random` on default to "auto", "auto", "exact" and "free". With
    `plain`, a known sigma or the paper's prior, they are "none", "none", "euler" and "first".

    >>> Model("poly:3", ["rain"], prior="normal:0,1").name
    'poly:3 [rain]'
    """

    drift: drifts.Drift
    covariates: tuple[str, ...]
    shifts: tuple[str, ...]
    prior: priors.Prior
    diffusion: diffusions.Diffusion | None
    transforms: Mapping[str, Callable[[Any], Any]] = dataclasses.field(hash=False)
    name: str
    random: allowances.RandomEffects | None = None
    measurement_error: float | str | None = None
    transition: str | None = None
    start: str | None = None
    sigma_covariates: tuple[str, ...] = ()
    plain: bool = False
    method: Any = None
    draws: int | None = None

    def __init__(
        self,
        drift: drifts.Drift | str = "linear",
        covariates: str | Sequence[str] = (),
        *,
        shifts: str | Sequence[str] = (),
        prior: priors.PriorLike = "default",
        diffusion: diffusions.DiffusionLike | None = None,
        transforms: Mapping[str, Callable[[Any], Any]] | None = None,
        name: str | None = None,
        random: allowances.RandomLike | None = None,
        measurement_error: float | str | None = None,
        transition: str | None = None,
        start: str | None = None,
        sigma_covariates: str | Sequence[str] = (),
        plain: bool = False,
        method: Any = None,
        draws: int | None = None,
    ) -> None:
        family = drifts.get(drift)
        fields: dict[str, Any] = {
            "drift": family,
            "covariates": names(covariates),
            "shifts": names(shifts),
            "prior": priors.get(prior),
            "diffusion": None if diffusion is None else diffusions.get(diffusion),
            "transforms": dict(transforms or {}),
            "sigma_covariates": names(sigma_covariates),
            "plain": bool(plain),
            "method": method,
            "draws": draws,
        }
        if random is not None:
            fields["random"] = allowances.random_effects(random)
        if measurement_error is not None:
            fields["measurement_error"] = allowances.error_sd(measurement_error)
        if transition is not None:
            fields["transition"] = one_of(transition, TRANSITIONS, "transition")
        if start is not None:
            fields["start"] = one_of(start, STARTS, "start")
        for field, value in fields.items():
            object.__setattr__(self, field, value)
        label = f"{family.name} [{', '.join(self.terms)}]" if self.terms else family.name
        if method is not None:
            label += f" by {method}"
        if draws is not None:
            label += (
                f", {draws:.12g} draws" if isinstance(draws, int | float) else f", {draws} draws"
            )
        object.__setattr__(self, "name", name or label)

    def restricted(self, covariates: Sequence[str], shifts: Sequence[str] = ()) -> "Model":
        """The same drift, prior and diffusion with other terms."""
        return dataclasses.replace(
            self, covariates=tuple(covariates), shifts=tuple(shifts), name=""
        )

    @property
    def stated_allowances(self) -> dict[str, Any]:
        """The fields of `Allowances` that this model does not leave to the defaults."""
        own = {name: getattr(self, name) for name in allowances.SETTINGS}
        return {name: value for name, value in own.items() if value != getattr(Model, name)}

    def allowances(self, sigma_column: bool = False) -> Allowances:
        """Its allowances on a panel that has, or lacks, a known sigma of its own."""
        known = sigma_column if self.diffusion is None else self.diffusion.scale is not None
        plain = self.plain or known or isinstance(self.prior, priors.Paper)
        defaults = allowances.PAPER if plain else allowances.REAL
        return dataclasses.replace(defaults, **self.stated_allowances)

    @property
    def terms(self) -> tuple[str, ...]:
        """The covariates that multiply the drift, then "shift:NAME" for each that adds to it."""
        return (*self.covariates, *(f"shift:{name}" for name in self.shifts))

    @property
    def columns(self) -> tuple[str, ...]:
        """Every covariate that the model reads, in either role."""
        return tuple(dict.fromkeys(self.covariates + self.shifts))
