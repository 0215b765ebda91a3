"""`sdebf select`."""

from typing import Annotated

from sdebf_jax.cli import model_options as options
from sdebf_jax.cli.model_options import flag, listed
from sdebf_jax.cli.output import JsonFlag, emit
from sdebf_jax.cli.table_options import TableOptions, with_table_options

PRIORS = "default, normal:MEAN,SD, uniform:LO,HI, truncated:MEAN,SD,LO,HI or paper:SD."
MODEL_PRIORS = "beta-binomial (the default), uniform or bernoulli:P."
METHODS = "auto (the default), quadrature, importance, prior or smc."
STRATEGIES = "How to cover the models: auto (the default), exact, enumeration or search."


@with_table_options
def select(
    table: TableOptions,
    file: options.File = None,
    covariates: options.Covariates = None,
    shifts: options.Shifts = None,
    always: Annotated[str | None, flag("Terms in every model: NAME or shift:NAME.", "A,B")] = None,
    drift: Annotated[list[str] | None, flag(f"{options.DRIFTS} Repeatable.", "D")] = None,
    sigma: options.Sigma = None,
    diffusion: options.DiffusionFamily = None,
    prior: Annotated[str, flag(PRIORS, "P")] = "default",
    model_prior: Annotated[str, flag(MODEL_PRIORS, "P")] = "beta-binomial",
    method: Annotated[str, flag(METHODS, "M")] = "auto",
    draws: Annotated[int | None, flag("The most draws for one model's evidence.", "N")] = None,
    strategy: Annotated[str, flag(STRATEGIES, "S")] = "auto",
    seed: options.Seed = 0,
    top: Annotated[int, flag("Models to list. Default: 20.", "N")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Rank drifts and covariate subsets by Bayes factor."""
    from sdebf_jax.inference import selection

    multipliers, forced = options.candidates(file, covariates, shifts), listed(always)
    columns = [*multipliers, *listed(shifts), *(name.removeprefix("shift:") for name in forced)]
    ranking = selection.select(
        table.read(file, list(dict.fromkeys(columns))),
        multipliers,
        drift or "linear",
        shifts=listed(shifts),
        always=forced,
        prior=prior,
        model_prior=model_prior,
        diffusion=options.diffusion_from(sigma, diffusion, table.sigma_column),
        method=method,
        draws=draws,
        seed=seed,
        top=top,
        strategy=strategy,
    )
    emit(ranking, as_json)
