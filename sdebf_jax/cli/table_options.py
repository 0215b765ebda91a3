"""The flags that say how to read a table, shared by every command that takes one."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sdebf_jax.cli.flags import flag, names_in

if TYPE_CHECKING:
    from sdebf_jax.data.panel import Panel


_flag = functools.partial(flag, panel="Table")
_form_flag = functools.partial(flag, panel="Form of the file (seldom needed)")

Text = str | None
HOLD = "Use its rows however old. Default: for 10 of its steps, if they are regular."
ID = "Column of individuals. Default: id, else one individual."
TIME = "Column of times, or two: DATE,CLOCK. Default: time."
MISSING = "A value that means missing, such as -200, or COL=VALUE. Repeatable."
MAX_GAP = "Longest step to use. Default: 10 times each individual's median step."
TIME_UNIT = "Unit to convert dates to, such as hours, or that numbers are in."
TIME_FORMAT = "A strptime pattern such as %Y%m%d%H, or number for plain numbers."
TIMEZONE = "Zone of dates without one, such as Europe/Paris."
COVARIATE_TABLE = "Second table of covariates, joined without looking ahead."
COVARIATE_TIME_FORMAT = "Time format of the covariate table."
SKIP_ROWS = "Rows at the top that are not the header."
COMMENT = "Mark that starts a row to leave out, or none. Default: #."


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The reading flags as they were typed, with None or False for each that was not."""

    id: Annotated[Text, _flag(ID, "COL")] = None
    time: Annotated[Text, _flag(TIME, "COL")] = None
    state: Annotated[Text, _flag("Column of states. Default: x.", "COL")] = None
    sigma_column: Annotated[Text, _flag("Column of known diffusion coefficients.", "COL")] = None
    categorical: Annotated[Text, _flag("Covariates to take as categories.", "A,B")] = None
    missing: Annotated[list[str] | None, _flag(MISSING, "VALUE")] = None
    max_gap: Annotated[float | None, _flag(MAX_GAP, "TIME")] = None
    time_unit: Annotated[Text, _flag(TIME_UNIT, "UNIT")] = None
    time_format: Annotated[Text, _flag(TIME_FORMAT, "FORMAT")] = None
    timezone: Annotated[Text, _flag(TIMEZONE, "ZONE")] = None
    covariate_table: Annotated[Path | None, _flag(COVARIATE_TABLE, "FILE")] = None
    covariate_time: Annotated[Text, _flag("Its column of times. Default: as --time.", "COL")] = None
    hold_covariates: Annotated[bool, _flag(HOLD, "--hold-covariates")] = False
    date_order: Annotated[Text, _form_flag("dmy, mdy or ymd, for ambiguous dates.", "ORDER")] = None
    covariate_time_format: Annotated[Text, _form_flag(COVARIATE_TIME_FORMAT, "FORMAT")] = None
    skip_rows: Annotated[int | None, _form_flag(SKIP_ROWS, "N")] = None
    comment: Annotated[Text, _form_flag(COMMENT, "MARK")] = None
    sheet: Annotated[Text, _form_flag("Sheet of a workbook, by name or number.", "SHEET")] = None
    covariate_sheet: Annotated[Text, _form_flag("Sheet of the covariate table.", "SHEET")] = None
    separator: Annotated[Text, _form_flag("A character, tab or space.", "CHAR")] = None
    decimal: Annotated[Text, _form_flag("Decimal mark: . or ,", "CHAR")] = None
    encoding: Annotated[Text, _form_flag("Encoding, if not UTF-8, such as cp1252.", "NAME")] = None

    def read(self, file: Path | None, covariates: Sequence[str]) -> "Panel":
        """Read these covariates, with id, time and state, from a file or the bundled example."""
        from sdebf_jax.data import example
        from sdebf_jax.data.reading import read_panel

        options = {name: value for name, value in vars(self).items() if value is not None}
        if file is None:
            names = {"id": example.ID, "time": example.TIME, "state": example.STATE}
            options = {**names, "time_unit": example.TIME_UNIT, **options}
        for name in {"time", "covariate_time", "categorical"} & set(options):
            options[name] = names_in(options[name])
        options["sigma"] = options.pop("sigma_column", None)
        options["missing"] = _sentinels(self.missing or [])
        return read_panel(file or example.FILE, covariates=covariates, **options)


def _sentinels(typed: list[str]) -> list[str | tuple[str, str]]:
    parts = (text.rpartition("=") for text in typed)
    return [(column, value) if column else value for column, _, value in parts]
