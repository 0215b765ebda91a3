"""`sdebf fit`."""

from typing import Annotated

from sdebf_jax.cli.flags import Device, Force, JsonFlag, flag, with_flag_groups
from sdebf_jax.cli.model_options import DRIFTS, File, ModelOptions, Report
from sdebf_jax.cli.output import check_report, emit, write_report
from sdebf_jax.cli.table_options import TableOptions


@with_flag_groups
def fit(
    *,
    file: File = None,
    drift: Annotated[list[str] | None, flag(f"{DRIFTS} Default: linear.", "D")] = None,
    options: ModelOptions,
    report: Report = None,
    force: Force = False,
    device: Device = "auto",
    as_json: JsonFlag = False,
    table: TableOptions,
) -> None:
    """Estimate one model by maximum likelihood, with standard errors.

    --prior, --method and --draws apply to the evidence and the posterior in --report.
    """
    check_report(report, [file, table.covariate_table], force)

    from sdebf_jax.analysis import fit as fitting
    from sdebf_jax.analysis import selection
    from sdebf_jax.inference.spaces.space import Term, by_role
    from sdebf_jax.model.model import Model

    if drift and len(drift) > 1:
        raise ValueError("fit takes one --drift. To compare several, use sdebf select.")
    terms, shared = options.terms(file), options.shared(table)
    multipliers, shifts = by_role([Term.named(name) for name in terms["always"]])
    model = Model(
        drift[0] if drift else "linear",
        [*multipliers, *terms["covariates"], *terms["multipliers"]],
        shifts=[*shifts, *terms["shifts"]],
        **shared,
    )
    found = fitting.fit(options.read(file, table), model, seed=options.seed)
    emit(found, as_json)
    if report is not None:
        ranking = selection.select(
            found.prepared, drifts=model.drift, always=model.terms, **shared, **options.scoring
        )
        write_report(ranking, report, force)
