"""Read CSV and its relatives: DuckDB finds the dialect, and pyarrow reads the rows."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from sdebf_jax.data import cells
from sdebf_jax.data.columns import fold
from sdebf_jax.data.table import MAX_TITLE_ROWS, Request, Table
from sdebf_jax.data.times import ISO_TYPES

BLOCK_BYTES = 1 << 20  # also the longest line
SAMPLE_ROWS = 500
LABEL = pa.dictionary(pa.int32(), pa.string())


@dataclasses.dataclass(frozen=True)
class _Layout:
    path: Path
    encoding: str
    separator: str
    lines_above: int  # titles and header
    first_row: int
    width: int

    def read(self, types: dict[int, pa.DataType], mark: str, odd_rows: list | None) -> pa.Table:
        """Read the columns in `types`. Rows of another width go to `odd_rows`, if it is given."""

        def set_aside(row: pa.csv.InvalidRow) -> str:
            if odd_rows is not None:
                odd_rows.append((row.number - self.lines_above - 1, row.text))
            return "skip"

        tidy = odd_rows is None
        with pa.OSFile(str(self.path)) as file:
            return pa.csv.read_csv(
                file,
                pa.csv.ReadOptions(
                    use_threads=tidy,  # rows are numbered only without threads
                    block_size=BLOCK_BYTES,
                    skip_rows=self.lines_above,
                    column_names=[str(k) for k in range(self.width)],
                    encoding=self.encoding.removesuffix("-sig"),
                ),
                pa.csv.ParseOptions(
                    delimiter=self.separator,
                    ignore_empty_lines=False,
                    newlines_in_values=not tidy,
                    invalid_row_handler=None if tidy else set_aside,
                ),
                pa.csv.ConvertOptions(
                    include_columns=[str(k) for k in types],
                    column_types={str(k): kind for k, kind in types.items()},
                    null_values=[*cells.MISSING, *map(str.lower, cells.MISSING)],
                    decimal_point=mark,
                ),
            )


def read(path: Path, request: Request) -> Table:
    """Read the wanted columns of a text file."""
    with path.open("rb") as file:
        start = file.read(BLOCK_BYTES)
        file.seek(max(path.stat().st_size - 2 * BLOCK_BYTES, 0) // 4 * 4)
        end = file.read()
    encoding = request.encoding or json.detect_encoding(start)
    if len(start) == BLOCK_BYTES and b"\n" not in start and b"\r" not in start:
        raise ValueError(f"The first line is longer than the limit of {BLOCK_BYTES:,} bytes.")
    with path.open(encoding=encoding) as text:
        lines = text.read(BLOCK_BYTES).split("\n")
    lines = [line + "\n" for line in (lines[:-1] if len(start) == BLOCK_BYTES else lines)]
    separator = _separator(request.separator, lines)
    reader = csv.reader(lines, delimiter=separator)
    top = [(row, reader.line_num) for row in itertools.islice(reader, MAX_TITLE_ROWS + SAMPLE_ROWS)]
    header = request.header([row for row, _ in top])
    names, lines_above = top[header]
    sample = [row for row, _ in top[header + 1 :][:SAMPLE_ROWS] if row]
    if not sample:
        raise ValueError("Nothing is left to analyse: the table has no rows below its header.")
    if separator == " " and request.separator is None and any("" in row for row in sample):
        raise ValueError(
            "No separator was found. If its columns are lined up with spaces, save it as CSV."
        )
    _refuse_open_quote(end.decode(encoding, "ignore"), separator, len(names))

    positions = request.positions(names)
    seen = pa.array([row[k] for row in sample for k in positions if k < len(row)], pa.string())
    marks = cells.marks_in(seen) or "," * (
        separator == ";" and bool(cells.matches(seen, ",").any())
    )
    notation = cells.Notation(header + 2, request.decimal, marks)
    if not positions:
        return Table(names, {}, notation)

    # Rows may all end in a separator that the header lacks, or the reverse.
    usual = collections.Counter(map(len, sample)).most_common(1)[0][0]
    spare = all(
        not cell.strip() for row in (names, *sample) for cell in row[min(usual, len(names)) :]
    )
    width = usual if spare else len(names)
    layout = _Layout(path, encoding, separator, lines_above, notation.first_row, width)
    mark = request.decimal or ("," if marks == "," else ".")
    labels = {fold(name) for name in request.labels}
    types = {
        k: _type([row[k] for row in sample if k < len(row)], mark, fold(names[k]) in labels)
        for k in positions
    }
    try:
        table = layout.read(types, mark, None)
    except pa.ArrowInvalid:
        # Among numbers, a cell left out of the middle would shift the rest unnoticed.
        last = _type([row[width - 1] for row in sample if len(row) >= width], mark, False)
        keys = dataclasses.replace(request, wanted=request.key).positions(names)
        doubtful = range(max(keys, default=0) + 1, width if last == pa.float64() else 0)
        table = _read_untidy(layout, positions, doubtful)
    return Table(names, dict(zip(positions, table.columns, strict=True)), notation)


def _separator(given: str | None, lines: list[str]) -> str:
    if given is not None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
        if len(separator) != 1 or not separator.isascii() or separator in '\r\n"':
            raise ValueError(f"The separator must be one character, 'tab' or 'space': {given!r}.")
        return separator
    if not any(line.strip() for line in lines):
        raise ValueError("The table is empty.")
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # DuckDB gets a copy of the first lines, since it would take the user's path as a glob or a URL.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={**offline}) as database:
        copy = Path(folder, "sample.csv")
        copy.write_text("".join(lines[: MAX_TITLE_ROWS + SAMPLE_ROWS]), encoding="utf-8")
        try:
            [(separator, columns)] = database.execute(
                "SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar = true, "
                "null_padding = true, strict_mode = false)",
                [str(copy)],
            ).fetchall()
        except duckdb.Error:
            raise ValueError(
                "It does not look like a table. If it is one, name its separator with --separator."
            ) from None
    return separator if columns > 1 else " "


def _type(sample: list[str], mark: str, is_label: bool) -> pa.DataType:
    """The type to try for a column. It saves time, and never changes what a cell means."""
    text = cells.without(pa.array(sample, pa.large_string()), cells.MISSING).drop_null()
    as_text = LABEL if 2 * len(set(sample)) < len(sample) else pa.string()
    if is_label or not len(text):
        return as_text
    if cells.matches(cells.tidy(text), cells.number_pattern(mark, grouped=False)).all():
        return pa.float64()
    for kind in ISO_TYPES:
        try:
            return text.cast(kind).type
        except pa.ArrowInvalid:
            continue
    return as_text


def _read_untidy(layout: _Layout, positions: list[int], doubtful: range) -> pa.Table:
    """Read every cell as text, taking a line of notes as an empty row.

    A short row ends in empty cells, unless its length is in `doubtful`.
    """
    odd: list[tuple[int, str]] = []
    table = layout.read(dict.fromkeys(positions, pa.string()), ".", odd)
    if not odd:
        return table
    rows = []
    for number, text in odd:
        row = next(csv.reader(io.StringIO(text), delimiter=layout.separator), [])
        if len(row) == 1 or text.startswith("#"):
            row = []
        if len(row) in doubtful or any(cell.strip() for cell in row[layout.width :]):
            raise ValueError(
                f"Row {number + layout.first_row} has {len(row)} cells where the header has "
                f"{layout.width}: {text[:80]!r}. Give every row all its separators, and quote "
                f"any cell that contains {layout.separator!r}."
            )
        rows.append(row + [""] * (layout.width - len(row)))
    mended = pa.table({str(k): [row[k] for row in rows] for k in positions}, table.schema)
    is_odd = np.zeros(len(table) + len(odd), bool)
    is_odd[[number for number, _ in odd]] = True
    order = np.where(is_odd, len(table) + np.cumsum(is_odd), np.cumsum(~is_odd)) - 1
    return pa.concat_tables([table, mended]).take(order)


def _refuse_open_quote(end: str, separator: str, width: int) -> None:
    """pyarrow reports a quote left open, except in the last block, whose rows it would swallow."""
    if not any(line.count('"') % 2 for line in end.splitlines()[1:]):
        return
    for row in csv.reader(io.StringIO(end, newline=None), delimiter=separator):
        for first, *others in (cell.split("\n") for cell in row if "\n" in cell):
            if any(line.count(separator) >= max(width - 1, 1) for line in others):
                raise ValueError(
                    f"The quotation mark before {first[:40]!r} is not closed, so the rows below "
                    "it would be lost. Close or remove it."
                )
