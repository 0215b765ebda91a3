"""Write a simulated panel as the long table that `read_panel` reads."""

from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from sdebf_jax.data.panel import Panel
from sdebf_jax.output_files import replacing
from sdebf_jax.studies.progress import stage

_ROWS = 2**20  # written at a time
_COMPRESSED = (".gz", ".bz2", ".zst")


def check_destination(path: Path) -> str:
    """The kind of table that `path` asks for: ".csv", ".tsv" or ".parquet"."""
    compressed = path.suffix in _COMPRESSED
    kind = (path.with_suffix("") if compressed else path).suffix.lower()
    if kind not in (".csv", ".tsv") and (compressed or kind != ".parquet"):
        raise ValueError(
            f"Cannot tell how to write {path}. End its name in .csv, .tsv or .parquet; "
            f"the first two may go on with {', '.join(_COMPRESSED)}."
        )
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    return kind


def write_panel(panel: Panel, path: Path, progress: bool = False) -> None:
    """Write one row for each observation. An older file stays until the new one is complete."""
    kind, frame = check_destination(path), panel.to_frame()
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"The table has a column {twice[0]!r} of its own. Rename that covariate.")
    table = pa.Table.from_pandas(frame, preserve_index=False)
    options = csv.WriteOptions(delimiter="\t" if kind == ".tsv" else ",")
    with replacing(path) as partial, pa.output_stream(partial) as sink:
        if kind == ".parquet":
            writer = parquet.ParquetWriter(sink, table.schema)
        else:
            writer = csv.CSVWriter(sink, table.schema, write_options=options)
        with writer, stage("writing", len(table), "rows", progress) as advance:
            for batch in table.to_batches(_ROWS):
                writer.write_batch(batch)
                advance(len(batch))
