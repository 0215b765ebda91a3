"""Fetch a table from a file or a data frame."""

import contextlib
import csv
import functools
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from sdebf_jax.data import cells, delimited
from sdebf_jax.data.columns import find, fold, some
from sdebf_jax.data.table import MAX_TITLE_ROWS, Request, Table

MAX_BYTES = 32 << 30
MAX_WORKBOOK_BYTES = 512 << 20
MAX_EXPANSION, ALWAYS_UNPACKED = 200, 256 << 20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
ARCHIVE_ERRORS = (lzma.LZMAError, zipfile.BadZipFile, zlib.error, pa.ArrowException)
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def load(source: Any, request: Request) -> Table:
    """The wanted columns of a local file, a pandas or Polars frame, or an Arrow table."""
    if not isinstance(source, str | os.PathLike):
        return _frame(source, request)
    path = Path(source).expanduser()
    try:
        with _unpacked(path) as plain:
            with plain.open("rb") as file:
                signature = file.read(4)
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
    suffix, size = path.suffix.lower(), path.stat().st_size
    _check_size(size, MAX_BYTES, "It is larger than")
    opener: Callable[[], Any]
    if suffix in CODECS:
        opener = functools.partial(pa.input_stream, path, CODECS[suffix])
    elif suffix in (".xz", ".zip"):
        opener = functools.partial(lzma.open if suffix == ".xz" else _only_member, path)
    elif path.is_fifo():
        opener, size = functools.partial(path.open, "rb"), MAX_BYTES
    else:
        yield path
        return
    limit = min(MAX_BYTES, max(MAX_EXPANSION * size, ALWAYS_UNPACKED))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "table")
        packed: Any = opener()
        with packed, copy.open("wb") as plain:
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
        return archive.open(names[0])


def _parquet(path: Path, request: Request) -> Table:
    import pyarrow.parquet

    with pa.OSFile(str(path)) as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        names = parquet.schema_arrow.names
        positions = request.positions(names)
        _check_size(8 * parquet.metadata.num_rows * len(positions), MAX_BYTES, "It unpacks past")
        table = parquet.read([names[k] for k in positions])
    notation = cells.Notation(first_row=1, decimal=request.decimal)
    return Table(names, dict(zip(positions, table.columns, strict=True)), notation)


def _workbook(path: Path, request: Request) -> Table:
    """The named sheet, or else the first whose header has the key columns."""
    import python_calamine

    _check_size(path.stat().st_size, MAX_WORKBOOK_BYTES, "As a workbook it is larger than")

    def rows_of(name: str) -> list[list[str]]:
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges or []
        except python_calamine.MergedCellsNotSupported:
            sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
        rows = [[_written(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
        # A cell merged downward, as ids often are, belongs to each of its rows.
        for (top, column), (bottom, _) in merged:
            for row in rows[top + 1 : bottom + 1]:
                row[column : column + 1] = rows[top][column : column + 1]
        return rows

    def keys_in(rows: list[list[str]]) -> int:
        return max((request.score(row)[0] for row in rows[: MAX_TITLE_ROWS + 1]), default=-1)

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
    best = max(map(keys_in, contents.values()))
    fitting = [sheet for sheet, rows in contents.items() if keys_in(rows) == best]
    if len(fitting) > 1 and best > 0:
        raise ValueError(
            f"Several sheets fit: {some(fitting)}. Choose one with --sheet, or --covariate-sheet "
            "for the covariate table."
        )
    rows = contents[fitting[0]]
    header = request.header(rows)
    columns = {
        k: pa.array([row[k] for row in rows[header + 1 :]], pa.string())
        for k in request.positions(rows[header])
    }
    return Table(rows[header], columns, cells.Notation(header + 2, request.decimal))


def _written(cell: Any) -> str:
    """A workbook's cell as text that loses nothing."""
    if hasattr(cell, "total_seconds"):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _frame(frame: Any, request: Request) -> Table:
    if hasattr(frame, "collect_schema"):  # Polars, lazy or not
        named = [(series.name, series) for series in frame.lazy().collect()]
    elif isinstance(frame, pa.Table):
        named = list(zip(frame.column_names, frame.columns, strict=True))
    elif isinstance(frame, Mapping) or hasattr(frame, "iloc"):
        import pandas as pd

        frame = pd.DataFrame(frame)
        named = [(str(name), series) for name, series in frame.items()]
        taken = {fold(name) for name, _ in named}
        for level, name in enumerate(frame.index.names):
            index = frame.index.get_level_values(level)
            name = "time" if name is None and index.dtype.kind in "mM" else name
            if name is not None and fold(name) not in taken:
                named.append((str(name), index))
    else:
        raise ValueError(
            f"Expected a path or a data frame, got {type(frame).__name__}. For arrays, use "
            "Panel.from_arrays."
        )
    names = [name for name, _ in named]
    columns = {k: named[k][1] for k in request.positions(names)}
    return Table(names, columns, cells.Notation(decimal=request.decimal))
