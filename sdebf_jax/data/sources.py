"""Fetch a table from a file or a data frame."""

import contextlib
import csv
import datetime
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sdebf_jax.data import cells, delimited
from sdebf_jax.data.header import MAX_TITLE_ROWS, Request
from sdebf_jax.data.raw_columns import RawColumns
from sdebf_jax.wording import find, fold, some

MAX_BYTES = 32 << 30
MAX_WORKBOOK_BYTES = 512 << 20
MAX_EXPANSION, ALWAYS_UNPACKED = 200, 256 << 20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
ARCHIVE_ERRORS = (lzma.LZMAError, zipfile.BadZipFile, zlib.error, pa.ArrowException)
STATISTICAL = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def load(source: Any, request: Request) -> RawColumns:
    """The wanted columns of a local file, a pandas or Polars frame, or an Arrow table."""
    if not isinstance(source, str | os.PathLike):
        return _frame(source, request)
    path = Path(source).expanduser()
    try:
        with _unpacked(path) as plain:
            with plain.open("rb") as file:
                signature = file.read(4)
            if plain.suffix.lower() in STATISTICAL:
                return _statistical(plain, request)
            if signature == b"PAR1":
                return _parquet(plain, request)
            if signature in WORKBOOK_SIGNATURES:
                return _workbook(plain, request)
            return delimited.read(plain, request)
    except FileNotFoundError:
        raise ValueError(f"There is no file {str(source)!r}.") from None
    except (ValueError, OSError, EOFError, LookupError, csv.Error, *ARCHIVE_ERRORS) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in reason:
            reason = (
                f"It is not {request.encoding or 'UTF-8'} text. Name its encoding, such as "
                "--encoding cp1252 for Excel on Windows, or save it as CSV UTF-8."
            )
        elif "straddl" in reason or "field limit" in reason:
            reason = "A row is longer than the limit. Look for a quotation mark that is not closed."
        raise ValueError(f"Cannot read {str(source)!r}. {reason}") from None


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy of what an archive or a pipe holds."""
    suffix, size, inner = path.suffix.lower(), path.stat().st_size, path.stem
    _check_size(size, MAX_BYTES, "It is larger than")
    packed: Any
    if suffix in CODECS:
        packed = pa.input_stream(path, CODECS[suffix])
    elif suffix == ".xz":
        packed = lzma.open(path)  # noqa: SIM115
    elif suffix == ".zip":
        packed = _only_member(path)
        inner = packed.name
    elif path.is_fifo():
        packed, size = path.open("rb"), MAX_BYTES
    else:
        yield path
        return
    limit = min(MAX_BYTES, max(MAX_EXPANSION * size, ALWAYS_UNPACKED))
    with packed, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"table{Path(inner).suffix}")
        with copy.open("wb") as plain:
            while piece := packed.read(1 << 22):
                plain.write(piece)
                _check_size(plain.tell(), limit, "It unpacks to more than")
        yield copy


def _check_size(size: int, limit: int, fault: str) -> None:
    if size > limit:
        raise ValueError(f"{fault} the limit of {limit >> 20:,} MiB.")


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX"))]
        if len(names) != 1:
            raise ValueError(f"It must hold one file, and holds {len(names)}: {some(names)}.")
        try:
            return archive.open(names[0])
        except RuntimeError:
            raise ValueError(
                "It has a password, or a kind of compression such as Deflate64 that cannot be "
                "read. Unpack it, and give the file that it holds."
            ) from None


def _parquet(path: Path, request: Request) -> RawColumns:
    import pyarrow.parquet

    pa.array(pd.PeriodIndex([], freq="D"))  # teaches Arrow pandas' types; periods are else integers
    with pa.OSFile(str(path)) as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        names = parquet.schema_arrow.names
        positions = request.positions(names)
        _check_size(8 * parquet.metadata.num_rows * len(positions), MAX_BYTES, "It unpacks past")
        table = parquet.read([names[k] for k in positions])
    return _named(names, dict(zip(positions, table.columns, strict=True)), request, first_row=1)


def _statistical(path: Path, request: Request) -> RawColumns:
    """A file of Stata, SPSS or SAS. A covariate whose values all have labels is a category."""
    import pyreadstat

    try:
        read = getattr(pyreadstat, STATISTICAL[path.suffix.lower()])
        frame, about = read(
            str(path), **({"encoding": request.encoding} if request.encoding else {})
        )
    except pyreadstat.ReadstatError as error:
        raise ValueError(f"{error}. Save it again, or as CSV.") from None
    for name, labels in about.variable_value_labels.items():
        if request.is_label(name):  # two ids that share a label must stay two
            wanted = len(set(labels.values())) == len(labels)
        else:
            wanted = not request.is_key(name) and frame[name].dropna().isin(list(labels)).all()
        if wanted:
            frame[name] = pd.Categorical([_labelled(value, labels) for value in frame[name]])
    return _named(list(frame), [column for _, column in frame.items()], request, first_row=1)


def _labelled(value: Any, labels: dict[Any, str]) -> str | None:
    return None if pd.isna(value) else labels.get(value, str(_typed(value)))


def _workbook(path: Path, request: Request) -> RawColumns:
    """The named sheet, or else the one whose header has the key columns."""
    import python_calamine

    _check_size(path.stat().st_size, MAX_WORKBOOK_BYTES, "As a workbook it is larger than")

    def rows_of(name: str) -> list[list[Any]]:
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges or []
        except python_calamine.MergedCellsNotSupported:
            sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
        rows = [[_typed(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
        # A cell merged downward, as ids often are, belongs to each of its rows.
        for (top, column), (bottom, _) in merged:
            for row in rows[top + 1 : bottom + 1]:
                row[column : column + 1] = rows[top][column : column + 1]
        return rows

    def top(rows: list[list[Any]]) -> list[list[str]]:
        first = rows[: request.skip_rows + 2 * MAX_TITLE_ROWS]
        return [["" if cell is None else str(cell) for cell in row] for row in first]

    try:
        with path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        sheets = book.sheet_names
        if request.sheet is not None:
            numbered = {str(k + 1): name for k, name in enumerate(sheets)}
            asked = str(request.sheet)
            sheets = [
                find(asked if asked in sheets else numbered.get(asked, asked), sheets, "sheet")
            ]
        contents = {sheet: rows_of(sheet) for sheet in sheets}
    except python_calamine.CalamineError as error:
        raise ValueError(f"It is not a workbook that can be opened: {error}") from None
    scores = {sheet: max(request.scores(top(rows))) for sheet, rows in contents.items()}
    best = max(scores, key=scores.__getitem__)
    fitting = [sheet for sheet, (keys, _) in scores.items() if keys == scores[best][0] > 0]
    if len(fitting) > 1:
        raise ValueError(f"Several sheets fit: {some(fitting)}. Choose one with --sheet.")
    header, names = request.header(top(contents[best]))
    columns = np.array(contents[best][header + 1 :], object).reshape(-1, len(names)).T
    fetched = {
        k: pd.array(columns[k], "string") if request.is_label(names[k]) else columns[k]
        for k in request.positions(names)
    }
    return RawColumns(names, fetched, cells.Notation(header + 2, request.decimal))


def _typed(cell: Any) -> Any:
    """A workbook's cell, with one type for all dates and one for all clocks."""
    if type(cell) is datetime.date:
        return datetime.datetime.combine(cell, datetime.time())
    if isinstance(cell, datetime.time):
        return datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    is_missing = isinstance(cell, str) and not cell.strip()
    return None if is_missing else cell


def _frame(frame: Any, request: Request) -> RawColumns:
    if hasattr(frame, "collect_schema"):  # Polars, lazy or not
        frame = frame.lazy().collect()
        return _named(frame.columns, frame.get_columns(), request)
    if isinstance(frame, pa.Table):
        return _named(frame.column_names, frame.columns, request)
    if not isinstance(frame, Mapping | pd.DataFrame | pd.Series):
        raise ValueError(
            f"Expected a path or a data frame, got {type(frame).__name__}. For arrays, use "
            "Panel.from_arrays."
        )
    frame = pd.DataFrame(frame)
    names, columns = [str(name) for name in frame], [column for _, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if name is None and (index.dtype.kind in "mM" or isinstance(index, pd.PeriodIndex)):
            name = "time"
        if name is not None and fold(name) not in map(fold, names):
            names.append(str(name))
            columns.append(index)
    return _named(names, columns, request)


def _named(names: Sequence[str], columns: Any, request: Request, first_row: int = 0) -> RawColumns:
    """The wanted columns of a source that has no titles."""
    if request.skip_rows:
        raise ValueError("--skip-rows applies to text files and workbooks. Leave it out.")
    fetched = {k: columns[k] for k in request.positions(names)}
    return RawColumns(list(names), fetched, cells.Notation(first_row, request.decimal))
