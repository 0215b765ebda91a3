"""Write a simulated panel as the long table that `read_panel` reads.

A table has no room for a mark of ours, so its checksum lies beside it in a hidden file. By that
the same command can replace its own table, and no other.
"""

import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from sdebf_jax import output_files as files
from sdebf_jax.data.panel import Panel
from sdebf_jax.progress import stage

_COMPRESSED = (".gz", ".bz2", ".zst")
_FORMULA = re.compile(r"\s*[=+\-@]")  # how a cell begins that a spreadsheet would compute


def write_panel(
    pieces: Iterator[Panel], rows: int, path: Path, *, force: bool = False, progress: bool = False
) -> None:
    """Write one row for each observation. An older file stays until the new one is complete.

    Args:
        pieces: Consecutive parts of the panel, of which one at a time is held.
        rows: The observations in all of them.
        path: Its ending gives the kind of table.
        force: Replace a file that is read-only, changed or not ours.
        progress: Show progress on standard error.
    """
    kind = _kind(path)
    files.check_destination(path, _is_ours, force)
    tables = (_table(piece, kind) for piece in pieces)
    first, written = next(tables), 0
    with files.replacing(path) as partial:
        with (
            pa.output_stream(partial) as sink,
            _writer(sink, first.schema, kind) as writer,
            stage("writing", rows, "rows", progress) as advance,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                written += len(table)
                _check_room(partial, written / rows, path)
                advance(len(table))
        checksum = files.digest(partial)
    with files.replacing(_checksum_file(path)) as partial:
        partial.write_text(checksum)


def _kind(path: Path) -> str:
    """The kind of table that `path` asks for: ".csv", ".tsv" or ".parquet"."""
    compressed = path.suffix in _COMPRESSED
    kind = (path.with_suffix("") if compressed else path).suffix.lower()
    if kind not in (".csv", ".tsv") and (compressed or kind != ".parquet"):
        raise ValueError(
            f"Cannot tell how to write {path}. End its name in .csv, .tsv or .parquet; "
            f"the first two may go on with {', '.join(_COMPRESSED)}."
        )
    return kind


def _table(panel: Panel, kind: str) -> pa.Table:
    frame = panel.to_frame()
    if kind != ".parquet":
        frame.columns = [f"'{name}" if _FORMULA.match(name) else name for name in frame.columns]
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"The table has a column {twice[0]!r} of its own. Rename that covariate.")
    return pa.Table.from_pandas(frame, preserve_index=False)


def _writer(sink: pa.NativeFile, schema: pa.Schema, kind: str) -> csv.CSVWriter:
    if kind == ".parquet":
        return parquet.ParquetWriter(sink, schema)
    options = csv.WriteOptions(delimiter="\t" if kind == ".tsv" else ",")
    return csv.CSVWriter(sink, schema, write_options=options)


def _check_room(partial: Path, share: float, path: Path) -> None:
    """Refuse as soon as the `share` that is written shows that the rest will not fit."""
    size, free = partial.stat().st_size, shutil.disk_usage(partial).free
    if size / share > size + free:
        raise ValueError(
            f"{path} would take about {size / share / 1e9:,.1f} GB, and its disk has "
            f"{(size + free) / 1e9:,.1f} GB free. Take a smaller -n, or another disk. "
            "A sweep keeps no paths."
        )


def _checksum_file(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.sdebf")


def _is_ours(path: Path) -> bool:
    checksum = _checksum_file(path)
    return checksum.is_file() and checksum.read_bytes() == files.digest(path).encode()
