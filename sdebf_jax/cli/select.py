"""`sdebf select`."""

from typing import TYPE_CHECKING, Annotated, Any

from sdebf_jax.cli.flags import Device, Force, JsonFlag, flag, with_flag_groups
from sdebf_jax.cli.model_options import DRIFTS, File, ModelOptions, Report
from sdebf_jax.cli.output import check_report, emit, write_report
from sdebf_jax.cli.table_options import TableOptions

if TYPE_CHECKING:
    from sdebf_jax.analysis.ranking import Ranking

CANDIDATE_DRIFTS = f"{DRIFTS} Repeatable. Default: constant, linear and poly:3; plain: linear."
MODEL_PRIORS = "beta-binomial (the default), uniform or bernoulli:P."
STRATEGIES = "How to cover the models: auto (the default), exact, enumeration or search."


class _WithExtras:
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


@with_flag_groups
def select(
    *,
    file: File = None,
    drift: Annotated[list[str] | None, flag(CANDIDATE_DRIFTS, "D")] = None,
    options: ModelOptions,
    model_prior: Annotated[str, flag(MODEL_PRIORS, "P")] = "beta-binomial",
    strategy: Annotated[str, flag(STRATEGIES, "S")] = "auto",
    top: Annotated[int, flag("Models to list. Default: 20.", "N")] = 20,
    report: Report = None,
    force: Force = False,
    stability: Annotated[bool, flag("Resample the individuals.", "--stability")] = False,
    sensitivity: Annotated[bool, flag("Vary the prior's scale.", "--sensitivity")] = False,
    posterior: Annotated[bool, flag("Give model-averaged intervals.", "--posterior")] = False,
    device: Device = "auto",
    as_json: JsonFlag = False,
    table: TableOptions,
) -> None:
    """Rank drifts and covariate subsets by Bayes factor."""
    check_report(report, [file, table.covariate_table], force)

    from sdebf_jax.analysis import selection

    keywords: dict[str, Any] = options.terms(file) | options.shared(table) | options.scoring
    ranking = selection.select(
        options.read(file, table),
        drifts=drift or None,
        model_prior=model_prior,
        top=top,
        strategy=strategy,
        **keywords,
    )
    extras: dict[str, Any] = {}
    if stability:
        extras["stability"] = ranking.follow_ups.stability
    if sensitivity:
        extras["sensitivity"] = ranking.sensitivity()
    if posterior:
        extras["posterior"] = ranking.follow_ups.posterior
    emit(_WithExtras(ranking, extras), as_json)
    write_report(ranking, report, force)
