"""`sdebf fit`."""

from typing import Annotated

from sdebf_jax.cli import model_options as options
from sdebf_jax.cli.model_options import flag, listed
from sdebf_jax.cli.output import Force, JsonFlag, check_report, emit, write_report
from sdebf_jax.cli.table_options import TableOptions, with_table_options


@with_table_options
def fit(
    table: TableOptions,
    file: options.File = None,
    covariates: options.Covariates = None,
    shifts: options.Shifts = None,
    always: Annotated[
        str | None, flag("More terms, as for select: NAME or shift:NAME.", "A,B")
    ] = None,
    drift: Annotated[list[str] | None, flag(options.DRIFTS, "D")] = None,
    sigma: options.Sigma = None,
    diffusion: options.DiffusionFamily = None,
    seed: options.Seed = 0,
    report: options.Report = None,
    force: Force = False,
    prior: options.Prior = "default",
    method: options.Method = "auto",
    draws: options.Draws = None,
    as_json: JsonFlag = False,
) -> None:
    """Estimate one model by maximum likelihood, with standard errors.

    --prior, --method and --draws apply to the evidence and the posterior in --report.
    """
    check_report(report, [file, table.covariate_table], force)

    from sdebf_jax.analysis import fit as fitting
    from sdebf_jax.analysis import selection
    from sdebf_jax.model.model import Model

    if drift and len(drift) > 1:
        raise ValueError("fit takes one --drift. To compare several, use sdebf select.")
    forced = listed(always)
    added = [name.removeprefix("shift:") for name in forced if name.startswith("shift:")]
    multipliers = [name for name in forced if not name.startswith("shift:")]
    model = Model(
        drift[0] if drift else "linear",
        multipliers + options.candidates(file, covariates, shifts),
        shifts=added + listed(shifts),
        prior=prior,
        diffusion=options.diffusion_from(sigma, diffusion, table.sigma_column),
    )
    result = fitting.fit(table.read(file, list(model.columns)), model, seed=seed)
    emit(result, as_json)
    if report is not None:
        ranking = selection.select(
            result.prepared,
            drifts=model.drift,
            always=model.terms,
            prior=prior,
            method=method,
            draws=draws,
            seed=seed,
        )
        write_report(ranking, report, force)
