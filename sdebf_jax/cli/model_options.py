"""Flags that `select` and `fit` share."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sdebf_jax.cli.flags import Seed, flag, names_in
from sdebf_jax.cli.table_options import TableOptions

if TYPE_CHECKING:
    from sdebf_jax.data.panel import Panel
    from sdebf_jax.model.diffusions import Diffusion


DRIFTS = (
    "constant, linear, poly:K, piecewise:K, piecewise:K:free, spline:K, logistic, gompertz, "
    "double-well, michaelis-menten, zero, or a formula in x and t such as 'tanh(b0 + b1*x)'."
)
COVARIATES = (
    "Covariates that multiply the drift. In select they may also add to it, unless the model is "
    "plain."
)
DIFFUSIONS = (
    "constant, individual, sqrt, proportional, power or auto. Default: auto; plain: constant."
)
PRIORS = "default, normal:MEAN,SD, uniform:LO,HI, truncated:MEAN,SD,LO,HI or paper:SD."
METHODS = "auto (the default), quadrature, importance, prior or smc."
ALLOWANCES = "Allowances (the model is plain with --plain or a known sigma)"
RANDOM = (
    "What differs between individuals: level, rate, sigma, a covariate's name (the response to "
    "it), auto or none. level=0.5 fixes a standard deviation. Default: auto; plain: none."
)
ERROR = "A known standard deviation, auto or none. Default: auto; plain: none."
TRANSITION = "exact or euler, from one reading to the next. Default: exact; plain: euler."
START = "free for a normal X(0), or first to condition on it. Default: free; plain: first."
PLAIN = "Take the paper's model even though sigma is unknown. Other flags override its parts."

File = Annotated[
    Path | None,
    typer.Argument(help="A table with one row per observation. Default: the weather example."),
]
Report = Annotated[Path | None, flag("Write a self-contained web page.", "FILE.html")]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The flags that state models and how to score them, as they were typed."""

    covariates: Annotated[str | None, flag(COVARIATES, "A,B,C")] = None
    multipliers: Annotated[str | None, flag("Covariates that only multiply it.", "A,B,C")] = None
    shifts: Annotated[str | None, flag("Covariates that add to it.", "A,B,C")] = None
    always: Annotated[str | None, flag("Terms in every model: NAME or shift:NAME.", "A,B")] = None
    sigma: Annotated[
        float | None, flag("The known diffusion coefficient. Default: estimated.", "V")
    ] = None
    diffusion: Annotated[str | None, flag(DIFFUSIONS, "FAMILY")] = None
    prior: Annotated[str, flag(PRIORS, "P")] = "default"
    method: Annotated[str, flag(METHODS, "M")] = "auto"
    draws: Annotated[int | None, flag("The most draws for one model's evidence.", "N")] = None
    seed: Seed = 0
    plain: Annotated[bool, flag(PLAIN, "--plain", panel=ALLOWANCES)] = False
    random: Annotated[str | None, flag(RANDOM, "A,B", panel=ALLOWANCES)] = None
    measurement_error: Annotated[str | None, flag(ERROR, "V", panel=ALLOWANCES)] = None
    transition: Annotated[str | None, flag(TRANSITION, "KIND", panel=ALLOWANCES)] = None
    start: Annotated[str | None, flag(START, "KIND", panel=ALLOWANCES)] = None
    sigma_covariates: Annotated[
        str | None, flag("Covariates on which log sigma depends.", "A,B", panel=ALLOWANCES)
    ] = None

    def terms(self, file: Path | None) -> dict[str, list[str]]:
        """The terms, as keywords of `select`. The example brings its own when none are named."""
        from sdebf_jax.data.example import CANDIDATES

        bare = file is self.covariates is self.multipliers is self.shifts is None
        named = {
            role: names_in(getattr(self, role)) for role in ("multipliers", "shifts", "always")
        }
        return {"covariates": list(CANDIDATES) if bare else names_in(self.covariates), **named}

    def shared(self, table: TableOptions) -> dict[str, Any]:
        """The keywords that `Model` and `select` both take, the terms aside."""
        as_typed = ("prior", "plain", "random", "measurement_error", "transition", "start")
        return {name: getattr(self, name) for name in as_typed} | {
            "diffusion": self._diffusion(table.sigma_column),
            "sigma_covariates": names_in(self.sigma_covariates),
        }

    @property
    def scoring(self) -> dict[str, Any]:
        """The keywords of `select` that say how evidences are computed."""
        return {"method": self.method, "draws": self.draws, "seed": self.seed, "progress": True}

    def read(self, file: Path | None, table: TableOptions) -> "Panel":
        """The panel, with every column that these flags name."""
        from sdebf_jax.model.allowances import random_effects, responses

        terms = [name for group in self.terms(file).values() for name in group]
        columns = [name.removeprefix("shift:") for name in terms] + names_in(self.sigma_covariates)
        columns += responses(random_effects(self.random or ()))
        return table.read(file, list(dict.fromkeys(columns)))

    def _diffusion(self, column: str | None) -> "Diffusion | None":
        """The diffusion that --sigma, --diffusion and --sigma-column describe together."""
        from sdebf_jax.model import diffusions

        sigma, family = self.sigma, self.diffusion
        if column is not None and (sigma is not None or family not in (None, "constant")):
            raise ValueError(
                "--sigma-column gives the whole diffusion. Drop --sigma and --diffusion."
            )
        if column is not None or (sigma is None and family is None):
            return None
        diffusion = diffusions.get(family or "constant")
        if sigma is not None and diffusion.name in ("individual", "auto"):
            raise ValueError(
                f"--diffusion {family} estimates sigma. Give known ones in --sigma-column."
            )
        return diffusion if sigma is None else dataclasses.replace(diffusion, scale=sigma)
