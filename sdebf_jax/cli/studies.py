"""The commands that simulate: `paper`, `sweep` and `simulate`."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sdebf_jax.cli.flags import DEVICES, Device, Force, JsonFlag, Seed, flag, running_on
from sdebf_jax.cli.output import emit
from sdebf_jax.output_files import check_not_input

StudyFile = Annotated[
    str,
    typer.Argument(
        help="A study file, or an example such as theorem5, theorem12, power or horizon.",
        metavar="STUDY.toml",
    ),
]
Quiet = Annotated[bool, flag("Show no progress.", "--quiet")]
REPLICATES = "Draws of the whole design, to count how often its conclusions hold. Default: 1."
_process_flag = functools.partial(flag, panel="Several processes")


def paper(
    seed: Seed = 0, replicates: Annotated[int, flag(REPLICATES, "R")] = 1, as_json: JsonFlag = False
) -> None:
    """Run the paper's simulation study, beside its published tables."""
    from sdebf_jax.studies import paper as study

    emit(study.paper(seed, replicates), as_json)


def sweep(
    study: StudyFile,
    out: Annotated[
        Path | None, flag("Folder for results. The same command resumes it.", "DIR")
    ] = None,
    force: Force = False,
    step_check: Annotated[
        bool, flag("Halve the time step and show how delta moves.", "--step-check")
    ] = False,
    bayes_factor: Annotated[
        float | None, flag("Give the n that reaches this. Default: 100.", "B")
    ] = None,
    probability: Annotated[
        float | None, flag("The chance of reaching it. Default: 0.8.", "P")
    ] = None,
    device: Annotated[str, flag(DEVICES, "D")] = "auto",
    chunk: Annotated[int | None, flag("Most individuals a device takes at once.", "N")] = None,
    coordinator: Annotated[str | None, _process_flag("Address of process 0.", "HOST:PORT")] = None,
    processes: Annotated[int | None, _process_flag("Number of processes.", "N")] = None,
    rank: Annotated[int | None, _process_flag("This one's number, from 0.", "K")] = None,
    cluster: Annotated[
        bool, _process_flag("Take those three from a launcher such as Slurm.", "--cluster")
    ] = False,
    quiet: Quiet = False,
    as_json: JsonFlag = False,
) -> None:
    """Follow log I_n / n to its limit -delta, and measure how fast it gets there."""
    from sdebf_jax.studies.study_file import read_study

    plan = read_study(study)
    goal = {"bayes_factor": bayes_factor, "probability": probability}
    given = {name: value for name, value in goal.items() if value is not None}
    given |= {"step_check": True} if step_check else {}
    with contextlib.ExitStack() as stack:
        if cluster or (coordinator, processes, rank) != (None, None, None):
            rank = stack.enter_context(_together(coordinator, processes, rank))
        stack.enter_context(running_on(device))
        result = plan.run(out=out, chunk=chunk, progress=not quiet, force=force, **given)
    if not rank:
        emit(result, as_json)


def simulate(
    study: StudyFile,
    n: Annotated[int, flag("Number of individuals.", "-n", "N")],
    output: Annotated[Path, flag("A .csv, .tsv or .parquet file.", "-o", "--output", "FILE")],
    force: Force = False,
    replicate: Annotated[int, flag("Which of the sweep's data sets. Default: 0.", "R")] = 0,
    seed: Annotated[int | None, flag("In place of the study's seed.", "N")] = None,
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
