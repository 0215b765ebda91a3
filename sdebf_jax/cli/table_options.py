"""The flags that say how to read a table, shared by every command that takes one."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from sdebf_jax.data.panel import Panel


def _flag(help: str, metavar: str, panel: str = "Table") -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


_form_flag = functools.partial(_flag, panel="Form of the file (seldom needed)")

Id = Annotated[str | None, _flag("Column of individuals. Default: id, else one individual.", "COL")]
Time = Annotated[str | None, _flag("Column of times, or two: DATE,CLOCK. Default: time.", "COL")]
State = Annotated[str | None, _flag("Column of states. Default: x.", "COL")]
SigmaColumn = Annotated[str | None, _flag("Column of known diffusion coefficients.", "COL")]
Categorical = Annotated[str | None, _flag("Covariates to take as categories.", "A,B")]
Missing = Annotated[
    list[str] | None,
    _flag("A value that means missing, such as -200, or COL=VALUE. Repeatable.", "VALUE"),
]
MaxGap = Annotated[
    float | None,
    _flag("Longest step to use. Default: 10 times each individual's median step.", "TIME"),
]
TimeUnit = Annotated[
    str | None, _flag("Unit to convert dates to, such as hours, or that numbers are in.", "UNIT")
]
TimeFormat = Annotated[
    str | None, _flag("A strptime pattern such as %Y%m%d%H, or number for plain numbers.", "FORMAT")
]
Timezone = Annotated[str | None, _flag("Zone of dates without one, such as Europe/Paris.", "ZONE")]
CovariateTable = Annotated[
    Path | None, _flag("Second table of covariates, joined without looking ahead.", "FILE")
]
CovariateTime = Annotated[str | None, _flag("Its column of times. Default: as --time.", "COL")]
HoldCovariates = Annotated[
    bool,
    typer.Option(
        "--hold-covariates",
        help="Use its rows however old. Default: for 10 of its steps, if they are regular.",
        rich_help_panel="Table",
    ),
]
CovariateTimeFormat = Annotated[
    str | None, _form_flag("Time format of the covariate table.", "FORMAT")
]
SkipRows = Annotated[int | None, _form_flag("Rows at the top that are not the header.", "N")]
Comment = Annotated[
    str | None, _form_flag("Mark that starts a row to leave out, or none. Default: #.", "MARK")
]
CovariateSheet = Annotated[str | None, _form_flag("Sheet of the covariate table.", "SHEET")]
DateOrder = Annotated[str | None, _form_flag("dmy, mdy or ymd, for ambiguous dates.", "ORDER")]
Sheet = Annotated[str | None, _form_flag("Sheet of a workbook, by name or number.", "SHEET")]
Separator = Annotated[str | None, _form_flag("A character, tab or space.", "CHAR")]
Decimal = Annotated[str | None, _form_flag("Decimal mark: . or ,", "CHAR")]
Encoding = Annotated[str | None, _form_flag("Encoding, if not UTF-8, such as cp1252.", "NAME")]


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The reading flags as they were typed, with None or False for each that was not."""

    id: Id = None
    time: Time = None
    state: State = None
    sigma_column: SigmaColumn = None
    categorical: Categorical = None
    missing: Missing = None
    max_gap: MaxGap = None
    time_unit: TimeUnit = None
    time_format: TimeFormat = None
    timezone: Timezone = None
    covariate_table: CovariateTable = None
    covariate_time: CovariateTime = None
    hold_covariates: HoldCovariates = False
    date_order: DateOrder = None
    covariate_time_format: CovariateTimeFormat = None
    skip_rows: SkipRows = None
    comment: Comment = None
    sheet: Sheet = None
    covariate_sheet: CovariateSheet = None
    separator: Separator = None
    decimal: Decimal = None
    encoding: Encoding = None

    def read(self, file: Path | None, covariates: Sequence[str]) -> "Panel":
        """Read these covariates, with id, time and state, from a file or the bundled example."""
        from sdebf_jax.data import example
        from sdebf_jax.data.reading import read_panel

        options = {name: value for name, value in vars(self).items() if value is not None}
        if file is None:
            names = {"id": example.ID, "time": example.TIME, "state": example.STATE}
            options = {**names, "time_unit": example.TIME_UNIT, **options}
        for name in {"time", "covariate_time", "categorical"} & set(options):
            options[name] = [part.strip() for part in options[name].split(",")]
        options["sigma"] = options.pop("sigma_column", None)
        options["missing"] = _sentinels(self.missing or [])
        return read_panel(file or example.FILE, covariates=covariates, **options)


def _sentinels(typed: list[str]) -> list[str | tuple[str, str]]:
    parts = (text.rpartition("=") for text in typed)
    return [(column, value) if column else value for column, _, value in parts]
