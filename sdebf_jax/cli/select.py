"""`sdebf select`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from sdebf_jax.cli import model_options as options
from sdebf_jax.cli.model_options import flag, listed
from sdebf_jax.cli.output import Force, JsonFlag, check_report, emit, write_report
from sdebf_jax.cli.table_options import TableOptions, with_table_options

if TYPE_CHECKING:
    from sdebf_jax.analysis.ranking import Ranking

MODEL_PRIORS = "beta-binomial (the default), uniform or bernoulli:P."
STRATEGIES = "How to cover the models: auto (the default), exact, enumeration or search."


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


class Output:
    """A ranking and the extras that were asked for, as one result."""

    def __init__(self, ranking: "Ranking", extras: dict[str, Any]) -> None:
        self.ranking, self.extras = ranking, extras
        every = [notice for part in (ranking, *extras.values()) for notice in part.warnings]
        self.diagnosis, self.warnings = ranking.diagnosis, list(dict.fromkeys(every))

    def to_dict(self) -> dict[str, Any]:
        extras = {name: part.to_dict() for name, part in self.extras.items()}
        return self.ranking.to_dict() | extras | {"warnings": self.warnings}

    def __str__(self) -> str:
        return "\n\n".join(map(str, [self.ranking, *self.extras.values()]))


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
    prior: options.Prior = "default",
    model_prior: Annotated[str, flag(MODEL_PRIORS, "P")] = "beta-binomial",
    method: options.Method = "auto",
    draws: options.Draws = None,
    strategy: Annotated[str, flag(STRATEGIES, "S")] = "auto",
    seed: options.Seed = 0,
    top: Annotated[int, flag("Models to list. Default: 20.", "N")] = 20,
    report: options.Report = None,
    force: Force = False,
    stability: Annotated[bool, switch("--stability", "Resample the individuals.")] = False,
    sensitivity: Annotated[bool, switch("--sensitivity", "Vary the prior's scale.")] = False,
    posterior: Annotated[bool, switch("--posterior", "Give model-averaged intervals.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank drifts and covariate subsets by Bayes factor."""
    check_report(report, [file, table.covariate_table], force)

    from sdebf_jax.analysis import selection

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
    extras: dict[str, Any] = {}
    if stability:
        extras["stability"] = ranking.follow_ups.stability
    if sensitivity:
        extras["sensitivity"] = ranking.sensitivity()
    if posterior:
        extras["posterior"] = ranking.follow_ups.posterior
    emit(Output(ranking, extras), as_json)
    write_report(ranking, report, force)
