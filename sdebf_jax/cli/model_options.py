"""Flags that `select` and `fit` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from sdebf_jax.model.diffusions import Diffusion


def flag(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


DRIFTS = (
    "constant, linear, poly:K, piecewise:K, piecewise:K:free, spline:K, logistic, gompertz, "
    "double-well, michaelis-menten, zero, or a formula such as 'tanh(b0 + b1*x)'. Default: linear."
)
PRIORS = "default, normal:MEAN,SD, uniform:LO,HI, truncated:MEAN,SD,LO,HI or paper:SD."
METHODS = "auto (the default), quadrature, importance, prior or smc."
File = Annotated[
    Path | None,
    typer.Argument(help="A table with one row per observation. Default: the weather example."),
]
Covariates = Annotated[str | None, flag("Covariates that multiply the drift.", "A,B,C")]
Shifts = Annotated[str | None, flag("Covariates that add to the drift.", "A,B,C")]
Sigma = Annotated[float | None, flag("The known diffusion coefficient. Default: estimated.", "V")]
DiffusionFamily = Annotated[
    str | None,
    flag("constant, individual, sqrt, proportional, power or auto. Default: constant.", "FAMILY"),
]
Prior = Annotated[str, flag(PRIORS, "P")]
Method = Annotated[str, flag(METHODS, "M")]
Draws = Annotated[int | None, flag("The most draws for one model's evidence.", "N")]
Report = Annotated[Path | None, flag("Write a self-contained web page.", "FILE.html")]
Seed = Annotated[int, flag("Fixes all random draws. Default: 0.", "N")]


def listed(text: str | None) -> list[str]:
    """The names in a comma-separated flag."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def candidates(file: Path | None, covariates: str | None, shifts: str | None) -> list[str]:
    """The covariates asked for. The bundled example brings its own when none are."""
    from sdebf_jax.data.example import CANDIDATES

    return list(CANDIDATES) if file is covariates is shifts is None else listed(covariates)


def diffusion_from(
    sigma: float | None, family: str | None, column: str | None
) -> "Diffusion | None":
    """The diffusion that --sigma, --diffusion and --sigma-column describe together."""
    import dataclasses

    from sdebf_jax.model import diffusions

    if column is not None and (sigma is not None or family not in (None, "constant")):
        raise ValueError("--sigma-column gives the whole diffusion. Drop --sigma and --diffusion.")
    if column is not None or (sigma is None and family is None):
        return None
    diffusion = diffusions.get(family or "constant")
    if sigma is not None and diffusion.name in ("individual", "auto"):
        raise ValueError(
            f"--diffusion {family} estimates sigma. Give known ones in --sigma-column."
        )
    return diffusion if sigma is None else dataclasses.replace(diffusion, scale=sigma)
