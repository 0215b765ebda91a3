"""The commands that run a study file: `sweep` and `simulate`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from sdebf_jax.cli.device import Device, DeviceName, running_on
from sdebf_jax.cli.output import Force, JsonFlag, emit
from sdebf_jax.output_files import check_not_input


def _shared(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Several processes")


StudyFile = Annotated[
    str,
    typer.Argument(
        help="A study file, or an example such as theorem5, theorem12, power or horizon.",
        metavar="STUDY.toml",
    ),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]


def sweep(
    study: StudyFile,
    out: Annotated[
        Path | None,
        typer.Option(help="Folder for results. The same command resumes it.", metavar="DIR"),
    ] = None,
    force: Force = False,
    step_check: Annotated[
        bool, typer.Option("--step-check", help="Halve the time step and show how delta moves.")
    ] = False,
    bayes_factor: Annotated[
        float | None, typer.Option(help="Give the n that reaches this. Default: 100.", metavar="B")
    ] = None,
    probability: Annotated[
        float | None, typer.Option(help="The chance of reaching it. Default: 0.8.", metavar="P")
    ] = None,
    device: DeviceName = "auto",
    chunk: Annotated[
        int | None, typer.Option(help="Most individuals a device takes at once.", metavar="N")
    ] = None,
    coordinator: Annotated[str | None, _shared("Address of process 0.", "HOST:PORT")] = None,
    processes: Annotated[int | None, _shared("Number of processes.", "N")] = None,
    rank: Annotated[int | None, _shared("This one's number, from 0.", "K")] = None,
    cluster: Annotated[
        bool, _shared("Take those three from a launcher such as Slurm.", None, "--cluster")
    ] = False,
    quiet: Quiet = False,
    as_json: JsonFlag = False,
) -> None:
    """Follow log I_n / n to its limit -delta, and measure how fast it gets there."""
    from sdebf_jax.studies.study_file import read_study

    plan = read_study(study)
    flags = {
        "step_check": step_check or None,
        "bayes_factor": bayes_factor,
        "probability": probability,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    with contextlib.ExitStack() as stack:
        if cluster or (coordinator, processes, rank) != (None, None, None):
            rank = stack.enter_context(_together(coordinator, processes, rank))
        stack.enter_context(running_on(device))
        result = plan.run(out=out, chunk=chunk, progress=not quiet, force=force, **given)
    if not rank:
        emit(result, as_json)


def simulate(
    study: StudyFile,
    n: Annotated[int, typer.Option("-n", help="Number of individuals.", metavar="N")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="A .csv, .tsv or .parquet file.", metavar="FILE")
    ],
    force: Force = False,
    replicate: Annotated[
        int, typer.Option(help="Which of the sweep's data sets.", metavar="R")
    ] = 0,
    seed: Annotated[
        int | None, typer.Option(help="In place of the study's seed.", metavar="N")
    ] = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Write the paths of a study's first N individuals as a table that `select` reads."""
    from sdebf_jax.studies import export, grid
    from sdebf_jax.studies.simulate import count_rows, in_pieces
    from sdebf_jax.studies.study_file import read_study

    plan = read_study(study)
    check_not_input(output := output.expanduser(), [Path(study).expanduser()])
    seed = plan.seed if seed is None else seed
    base = grid.Cell({}, plan.design, plan.truth)
    ((_, design, truth),) = grid.shrunk([base], plan.options.get("shrink", ()), [max(n, 1)])
    pieces = in_pieces(design, truth, n, seed=seed, replicate=replicate)
    export.write_panel(pieces, count_rows(design, n), output, force=force, progress=not quiet)


@contextlib.contextmanager
def _together(coordinator: str | None, processes: int | None, rank: int | None) -> Iterator[int]:
    """Join the other processes, and give this one's rank."""
    import jax

    from sdebf_jax.studies.devices import start_processes

    stdout = os.dup(1)
    os.dup2(2, 1)  # the transport library prints its connections
    try:
        start_processes(coordinator, processes, rank)
        yield jax.process_index()
    except (OSError, jax.errors.JaxRuntimeError) as error:
        # Not a ValueError: that is bad input, which every process meets together.
        cause = str(error).partition("\n")[0]
        advice = "With --out, the same commands resume the run."
        print(f"error: The processes cannot go on: {cause}\n{advice}", file=sys.stderr, flush=True)
        os._exit(2)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
