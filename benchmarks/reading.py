"""From a CSV file to a checked ranking, beside pyarrow reading the same file."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import sdebf_jax as sb
from benchmarks.harness import Contest, Peer, Scale, job

POINTS = 500
COVARIATES = ("a", "b")
BATCH = 1 << 18  # the file is written in pieces, so that the peak memory is the reader's
STRIDE = 2_654_435_761  # a prime: its multiples visit every row once, in scattered order
FORMS = {
    "read": "sorted",
    "read-timestamps": "sorted, with text ids and timestamps",
    "read-by-time": "sorted by time and then id",
    "read-scattered": "in no order",
}


def batch(name: str, start: int, rows: int) -> pa.Table:
    """The file's rows from `start`."""
    row = np.arange(start, min(start + BATCH, rows))
    individual, step = np.divmod(row * STRIDE % rows if name == "read-scattered" else row, POINTS)
    if name == "read-by-time":
        step, individual = np.divmod(row, rows // POINTS)
    columns: dict[str, Any] = {"id": individual, "time": step / POINTS}
    if name == "read-timestamps":
        columns["id"] = pc.binary_join_element_wise("site", pc.cast(individual, pa.string()), "-")
        columns["time"] = np.datetime64("2024-01-01", "s") + 60 * step
    noise = np.random.default_rng(start).normal(size=(1 + len(COVARIATES), len(row))).round(5)
    return pa.table(columns | dict(zip(("x", *COVARIATES), noise, strict=True)))


def reading(name: str, scale: Scale) -> Contest:
    rows = POINTS * scale(20_000, quick=4)
    folder = tempfile.TemporaryDirectory()  # removed when the calls below are

    def path() -> Path:
        return Path(folder.name, "panel.csv")

    with path().open("wb") as file:
        for start in range(0, rows, BATCH):
            options = pa.csv.WriteOptions(include_header=not start, quoting_style="none")
            pa.csv.write_csv(batch(name, start, rows), file, options)

    def ours() -> tuple[int, float]:
        ranking = sb.select(sb.read_panel(path()), COVARIATES, plain=True)
        ranking.to_dict()
        increments = ranking.prepared.increments
        return increments.count + increments.individuals, increments.panel.state.sum()

    def agree(answer: tuple[int, float], table: pa.Table) -> bool:
        return answer[0] == len(table) and bool(np.isclose(answer[1], pc.sum(table["x"]).as_py()))

    peer = Peer(lambda: lambda: pa.csv.read_csv(path()), agree, target=0.5)
    numeric = 8 * rows * (3 + len(COVARIATES)) >> 20
    description = f"{rows:,} rows, {FORMS[name]}; the columns as float64 take {numeric} MiB"
    return Contest(description, ours, {"pyarrow.csv.read_csv": peer}, 3, rows, "rows")


for form in FORMS:
    job(form)(functools.partial(reading, form))
