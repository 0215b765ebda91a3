"""Time and peak memory from a CSV file to increments, beside pyarrow reading the same file.

    python benchmarks/reading.py [--rows 10000000] [--forms sorted,shuffled]

Each figure comes from a fresh process, after a small read that takes the imports out of it.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sdebf_jax.data.reading import read_panel

POINTS = 500
COVARIATES = ["a", "b"]
FORMS = ("sorted", "timestamps", "time-major", "shuffled")
COLUMNS = 3 + len(COVARIATES)


def write(path: Path, rows: int, form: str) -> None:
    """A file of id, time, x and the covariates, in one of `FORMS`."""
    generator = np.random.default_rng(0)
    order = generator.permutation(rows) if form == "shuffled" else np.arange(rows)
    individual, step = np.divmod(order, POINTS)
    if form == "time-major":
        step, individual = np.divmod(order, rows // POINTS)
    columns: dict[str, Any] = {"id": individual, "time": step / POINTS}
    if form == "timestamps":
        columns["id"] = pc.binary_join_element_wise("site", pc.cast(individual, pa.string()), "-")
        columns["time"] = np.datetime64("2024-01-01", "s") + 60 * step
    columns |= {name: generator.normal(size=rows).round(5) for name in ("x", *COVARIATES)}
    pa.csv.write_csv(pa.table(columns), path, pa.csv.WriteOptions(quoting_style="none"))


def peer(path: Path) -> int:
    """The number of increments that the file must give."""
    return len(pa.csv.read_csv(path)) // POINTS * (POINTS - 1)


def ours(path: Path) -> int:
    """The number of increments found."""
    return read_panel(path).increments(COVARIATES).count


def measure(read: Callable[[Path], int], small: Path, path: Path) -> tuple[int, float, float]:
    """The count, the seconds taken and the growth of peak memory in bytes."""
    read(small)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    count = read(path)
    seconds = time.perf_counter() - start
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return count, seconds, growth * (1 if sys.platform == "darwin" else 1024)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--forms", default=",".join(FORMS))
    options = parser.parse_args()
    rows = max(options.rows // POINTS, 1) * POINTS
    print(f"{'form':12}{'pyarrow':>9}{'ours':>9}{'ratio':>7}  peak memory / numeric columns")
    with tempfile.TemporaryDirectory() as folder:
        small, path = Path(folder, "small.csv"), Path(folder, "panel.csv")
        for form in options.forms.split(","):
            write(small, 2 * POINTS, form)
            apart(write, path, rows, form)
            expected, baseline, _ = apart(measure, peer, small, path)
            count, seconds, memory = apart(measure, ours, small, path)
            if count != expected:
                raise SystemExit(f"{form}: {count} increments, expected {expected}")
            print(
                f"{form:12}{baseline:8.2f}s{seconds:8.2f}s{seconds / baseline:7.2f}"
                f"  {memory / (8 * COLUMNS * rows):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
