"""Read CSV and its relatives. Every cell comes as text, and is converted when it is used."""

import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from sdebf_jax.data import cells
from sdebf_jax.data.header import MAX_STACKED_ROWS, MAX_TITLE_ROWS, Request
from sdebf_jax.data.raw_columns import RawColumns
from sdebf_jax.wording import fold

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
    separator = _separator(request, start)
    count = None if '"' in start else request.skip_rows + MAX_TITLE_ROWS + SAMPLE_ROWS
    rows = list(itertools.islice(csv.reader(io.StringIO(start), delimiter=separator), count))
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

    # Rows may all end in a separator that the header lacks, or the reverse.
    usual = int(np.bincount([len(row) for row in sample]).argmax())
    spare = not any("".join(row[min(usual, len(names)) :]).strip() for row in (names, *sample))
    width = usual if spare else len(names)
    positions = request.positions(names[:width])
    types = {str(k): LABEL if k in labels else pa.string() for k in sorted({*positions, width - 1})}
    lines = sum(1 + "".join(row).count("\n") for row in rows[: header + 1])
    layout = _Layout(path, encoding, separator, lines, header + 2, width)
    layout.refuse_open_quote(rows[header + 1 :])
    try:
        table = layout.parse(types, None)
    except pa.ArrowInvalid:
        last_key = max((k for k, name in enumerate(names) if request.is_key(name)), default=0)
        table = layout.parse_ragged(types, last_key, request.comment or "#")
    if layout.has_cells_of_several_lines(len(table)):
        with path.open(encoding=encoding) as text:
            below = itertools.islice(csv.reader(text, delimiter=separator), header + 1, None)
            layout.refuse_open_quote(below)
    columns = {
        k: table[str(k)].combine_chunks() if k in labels else table[str(k)] for k in positions
    }
    return RawColumns(names, columns, cells.Notation(layout.first_row, request.decimal, marks))


def _separator(request: Request, start: str) -> str:
    """The one given, or else the one that sets the key columns' names apart."""
    if (given := request.separator) is not None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
        if len(separator) != 1 or not separator.isascii() or separator in '\r\n"':
            raise ValueError(f"The separator must be one character, 'tab' or 'space': {given!r}.")
        return separator
    lines = start.replace('"', "").split("\n")[: request.skip_rows + MAX_TITLE_ROWS + 1]
    key = re.compile("|".join(re.escape(fold(name)) for name in request.key))
    if any(named := [line if key.search(fold(line)) else "" for line in lines]):
        lines = named

    def fit(mark: str) -> tuple[int, int]:
        if mark != " ":
            return max(request.scores([line.split(mark) for line in lines]))
        # Spaces separate words too, so they count only in lines that have no other separator.
        rows = [[] if re.search("[,;\t|]", line) else line.split() for line in lines]
        return max(request.scores(rows))[0], 1

    return max(" ,;\t|", key=fit)


@dataclasses.dataclass(frozen=True)
class _Layout:
    path: Path
    encoding: str
    separator: str
    lines_above: int  # titles and header
    first_row: int
    width: int

    def parse(self, types: dict[str, pa.DataType], ragged: dict[int, str] | None) -> pa.Table:
        """Read the columns in `types`. Rows of another width go to `ragged`, if it is given."""

        def set_aside(row: pa.csv.InvalidRow) -> str:
            if ragged is not None:
                ragged[row.number - self.lines_above - 1] = row.text
            return "skip"

        with pa.OSFile(str(self.path)) as file:
            return pa.csv.read_csv(
                file,
                pa.csv.ReadOptions(
                    use_threads=ragged is None,  # rows are numbered only without threads
                    block_size=BLOCK_BYTES,
                    skip_rows=self.lines_above,
                    column_names=[str(k) for k in range(self.width)],
                    encoding=self.encoding.removesuffix("-sig"),
                ),
                pa.csv.ParseOptions(
                    delimiter=self.separator,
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

    def parse_ragged(self, types: dict[str, pa.DataType], last_key: int, mark: str) -> pa.Table:
        """Take a line of notes as an empty row, and end a short row with empty cells.

        Among numbers, a cell left out of the middle would shift the rest unnoticed. So a short row
        with a cell at position `last_key` is refused if the last column holds numbers.
        """
        ragged: dict[int, str] = {}
        table, rows = self.parse(types, ragged), []
        last = [cell for cell in cells.first_cells(table.columns[-1], SAMPLE_ROWS) if cell]
        numeric = 2 * sum(map(cells.is_number, last)) > len(last)
        for number, text in ragged.items():
            row = next(csv.reader(io.StringIO(text), delimiter=self.separator), [])
            self.refuse_open_quote([row])
            if len(row) == 1 or re.match(cells.commented(mark), text):
                row = []
            is_units = number < MAX_STACKED_ROWS and not any(map(cells.is_number, row))
            shifted = numeric and last_key < len(row) < self.width and not is_units
            if shifted or "".join(row[self.width :]).strip():
                raise ValueError(
                    f"Row {number + self.first_row} has {len(row)} cells where the header has "
                    f"{self.width}: {text[:80]!r}. Give every row all its separators, and quote "
                    f"any cell that contains {self.separator!r}."
                )
            rows.append({str(k): cell or None for k, cell in enumerate(row)})
        is_odd = np.zeros(len(table) + len(ragged), bool)
        is_odd[list(ragged)] = True
        order = np.where(is_odd, len(table) + np.cumsum(is_odd), np.cumsum(~is_odd)) - 1
        return pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)]).take(order)

    def has_cells_of_several_lines(self, rows: int) -> bool:
        """Whether there are quotation marks below the sample, and more lines than rows."""

        def blocks(start: int) -> Iterator[bytes]:
            with self.path.open("rb") as file:
                file.seek(start)
                yield from iter(lambda: file.read(BLOCK_BYTES), b"")

        if not any(b'"' in block for block in blocks(BLOCK_BYTES // 2)):
            return False
        lines, unended = 0, False
        for block in blocks(0):
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            unended = not block.endswith(b"\n")
        return lines + unended != self.lines_above + rows

    def refuse_open_quote(self, rows: Iterable[Iterable[str | None]]) -> None:
        """Refuse a cell that holds whole rows, since its quotation mark was not closed."""
        long = (cell for row in rows for cell in row if cell and "\n" in cell)
        for first, *others in (cell.split("\n") for cell in long):
            if any(line.count(self.separator) >= max(self.width - 1, 1) for line in others):
                raise ValueError(
                    f"The quotation mark before {first[:40]!r} is not closed, so the rows below "
                    "it would be lost. Close or remove it."
                )
