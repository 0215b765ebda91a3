"""Read CSV and its relatives. Every cell comes as text, and is converted when it is used."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from sdebf_jax.data import cells
from sdebf_jax.data.columns import fold
from sdebf_jax.data.header import MAX_STACKED_ROWS, MAX_TITLE_ROWS, Request
from sdebf_jax.data.raw_columns import RawColumns

BLOCK_BYTES = 1 << 20  # also the longest line
SAMPLE_ROWS = 500
LABEL = pa.dictionary(pa.int32(), pa.string())


def read(path: Path, request: Request) -> RawColumns:
    """Read the wanted columns of a text file."""
    with path.open("rb") as file:
        encoding = request.encoding or json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as text:
        start = text.read(BLOCK_BYTES).removeprefix("\ufeff")
    if len(start) == BLOCK_BYTES and "\n" not in start:
        raise ValueError(f"The first line is longer than the limit of {BLOCK_BYTES:,} bytes.")

    def top(separator: str) -> list[list[str]]:
        rows = csv.reader(io.StringIO(start), delimiter=separator)
        return list(itertools.islice(rows, request.skip_rows + MAX_TITLE_ROWS + SAMPLE_ROWS))

    # The separator is the one that sets the key columns' names apart.
    candidates = _separators(request.separator, start)
    separator = max(candidates, key=lambda mark: _fit(request, top(mark), mark))
    rows = top(separator)
    header, names = request.header(rows)
    sample = [row for row in rows[header + 1 :][:SAMPLE_ROWS] if row]
    if not sample:
        raise ValueError("Nothing is left to analyse: the table has no rows below its header.")
    if separator == " " and request.separator is None and any("" in row for row in sample):
        raise ValueError(
            "No separator was found. If its columns are lined up with spaces, save it as CSV."
        )
    labels = {k for k, name in enumerate(names) if request.is_label(name)}
    seen = [cell for row in sample for k, cell in enumerate(row) if k not in labels]
    # Semicolons go with decimal commas, so "1.234" is in doubt unless another number shows a point.
    marks = cells.marks_in(seen) or ("," if separator == ";" else "")
    notation = cells.Notation(header + 2, request.decimal, marks)

    width = max((k + 1 for k, name in enumerate(names) if name.strip()), default=1)
    usual = int(np.bincount([len(row) for row in sample]).argmax())
    if not any(cell.strip() for row in sample for cell in row[width:]):
        width = max(width, usual)  # rows may all end in a separator
    else:
        width = len(names)
    fetched = sorted({*request.positions(names[:width]), width - 1})
    types = {str(k): LABEL if k in labels else pa.string() for k in fetched}
    lines = sum(1 + "".join(row).count("\n") for row in rows[: header + 1])
    parse = functools.partial(_parse, path, encoding, separator, lines, width, types)
    try:
        table = parse(None)
    except pa.ArrowInvalid:
        ragged: list[pa.csv.InvalidRow] = []
        table = parse(ragged)
        keys = [k for k, name in enumerate(names) if fold(name) in map(fold, request.key)]
        shiftable = range(max(keys, default=0) + 1, width)
        odd = {row.number - lines - 1: row.text for row in ragged}
        table = _with_ragged_rows(table, odd, separator, width, shiftable, notation.first_row)
    quoted = csv.reader(io.StringIO(start if '"' in start else ""), delimiter=separator)
    below = itertools.islice(quoted, header + 1, None)
    _refuse_open_quote([*below, *map(dict.values, table[-1:].to_pylist())], separator, width)
    return RawColumns(names, {k: table[str(k)] for k in request.positions(names[:width])}, notation)


def _parse(
    path: Path,
    encoding: str,
    separator: str,
    skip: int,
    width: int,
    types: dict,
    ragged: list | None,
) -> pa.Table:
    """Read the columns in `types`. Rows of another width go to `ragged`, if it is given."""

    def set_aside(row: pa.csv.InvalidRow) -> str:
        if ragged is not None:
            ragged.append(row)
        return "skip"

    with pa.OSFile(str(path)) as file:
        return pa.csv.read_csv(
            file,
            pa.csv.ReadOptions(
                use_threads=ragged is None,  # rows are numbered only without threads
                block_size=BLOCK_BYTES,
                skip_rows=skip,
                column_names=[str(k) for k in range(width)],
                encoding=encoding.removesuffix("-sig"),
            ),
            pa.csv.ParseOptions(
                delimiter=separator,
                ignore_empty_lines=False,
                newlines_in_values=ragged is not None,
                invalid_row_handler=None if ragged is None else set_aside,
            ),
            pa.csv.ConvertOptions(
                include_columns=list(types),
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _separators(given: str | None, start: str) -> list[str]:
    if given is None:
        return [mark for mark in ",;\t| " if mark in start] or [","]
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
    if len(separator) != 1 or not separator.isascii() or separator in '\r\n"':
        raise ValueError(f"The separator must be one character, 'tab' or 'space': {given!r}.")
    return [separator]


def _fit(request: Request, rows: list[list[str]], separator: str) -> tuple[int, int]:
    if separator == " ":  # spaces separate words, too
        rows = [[] if re.search("[,;\t|]", "".join(row)) else row for row in rows]
    keys, filled = max(request.scores(rows))
    return (keys if filled > 1 else 0), (min(filled, 1) if separator == " " else filled)


def _with_ragged_rows(
    table: pa.Table,
    odd: dict[int, str],
    separator: str,
    width: int,
    shiftable: range,
    first_row: int,
) -> pa.Table:
    """Put back the rows of another width: a note as an empty row, a short row with empty cells.

    Among numbers, a cell left out of the middle would shift the rest unnoticed. So a row whose
    length is in `shiftable` is refused if the last column holds numbers.
    """
    last = [cell for cell in cells.first_cells(table.columns[-1], SAMPLE_ROWS) if cell]
    numeric = 2 * sum(bool(re.match(cells.NUMBER, cell)) for cell in last) > len(last)
    rows = []
    for number, text in odd.items():
        row = next(csv.reader(io.StringIO(text), delimiter=separator), [])
        _refuse_open_quote([row], separator, width)
        is_units = number < MAX_STACKED_ROWS and not any(
            re.match(cells.NUMBER, cell.strip()) for cell in row
        )
        if len(row) == 1 or text.startswith("#"):
            row = []
        if (numeric and len(row) in shiftable and not is_units) or "".join(row[width:]).strip():
            raise ValueError(
                f"Row {number + first_row} has {len(row)} cells where the header has {width}: "
                f"{text[:80]!r}. Give every row all its separators, and quote any cell that "
                f"contains {separator!r}."
            )
        rows.append({str(k): cell or None for k, cell in enumerate(row)})
    is_odd = np.zeros(len(table) + len(odd), bool)
    is_odd[list(odd)] = True
    order = np.where(is_odd, len(table) + np.cumsum(is_odd), np.cumsum(~is_odd)) - 1
    return pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)]).take(order)


def _refuse_open_quote(rows: Iterable[Iterable[str | None]], separator: str, width: int) -> None:
    """A cell that holds whole rows began with a quotation mark that was not closed."""
    for first, *others in (
        cell.split("\n") for row in rows for cell in row if cell and "\n" in cell
    ):
        if any(line.count(separator) >= max(width - 1, 1) for line in others):
            raise ValueError(
                f"The quotation mark before {first[:40]!r} is not closed, so the rows below "
                "it would be lost. Close or remove it."
            )
