"""Run every job beside its peers, each in a process of its own so that memory is its own."""

import argparse
import importlib
import os
import pkgutil
import platform
import resource
import subprocess
import sys

import jax

import benchmarks
from benchmarks.harness import JOBS, SLOW, Peer, Scale, Timing, measure
from benchmarks.wide import CASES
from sdebf_jax.runtime import DEVICES, device
from sdebf_jax.threads import cores

SIZES = (0.1, 1.0, 10.0)
HEADER = ("Job", "Input", "Ours", "Compile", "Peak MiB", "Peer", "Its time", "Ratio", "Target")
WIDE_HEADER = ("Case", "A tenth", "Usual", "Ten times", "Peak MiB")


def peak_memory() -> float:
    """In MiB, of this process or of its largest child."""
    both = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in both)
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def figure(value: float) -> str:
    """To three digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,.12g}"


def duration(seconds: float) -> str:
    return f"{figure(1000 * seconds)} ms" if seconds < 0.1 else f"{figure(seconds)} s"


def cells(*texts: str, last: bool = False) -> None:
    """Print part of a row of a Markdown table, so that a run that is cut short loses nothing."""
    print(*(f"| {text} " for text in texts), sep="", end="|\n" if last else "", flush=True)


def run_case(name: str, scale: Scale) -> bool:
    """Print a case's times at growing sizes. Each size is a data set of a new shape."""
    cells(f"`{name}`")
    for size in SIZES:
        timing = measure(CASES[name](size * scale.size), 1)
        cells(f"{figure(timing.first)} ({figure(timing.warm)})")
    cells(f"{peak_memory():,.0f}", last=True)
    return True


def run_job(name: str, scale: Scale) -> bool:
    """Print a row for each of a job's peers, and return whether all of them gave our answer."""
    contest = JOBS[name](scale)
    repeats = 0 if scale.quick else contest.repeats
    ours = measure(contest.ours, repeats)
    rate = f"; {contest.work / ours.warm:.3g} {contest.unit}/s" if contest.work and repeats else ""
    compiling = f"{max(ours.first - ours.warm, 0):.1f} s" if repeats else ""
    cells(f"`{name}`", contest.description + rate, duration(ours.warm), compiling)
    cells(f"{peak_memory():,.0f}")
    if not contest.peers:
        cells("", "", "", "", last=True)
    agreed = []
    for label, peer in contest.peers.items():
        if agreed:
            own = ("The first run", duration(ours.first)) if peer.against_first else ("", "")
            cells("", *own, "", "")
        cells(label)
        agreed.append(run_peer(peer, ours, scale))
    return all(agreed)


def run_peer(peer: Peer, ours: Timing, scale: Scale) -> bool:
    """End a row with the peer's time, the ratio and the target. False if its answer differs."""
    try:
        call = peer.prepare()
    except ImportError as error:
        cells(f"skipped: {error.name} is not installed", "", "", last=True)
        return True
    theirs = measure(call, 0 if scale.quick else peer.repeats)
    same = bool(peer.agree(ours.answer, theirs.answer))
    seconds = peer.seconds(theirs.answer) if peer.seconds else theirs.warm / peer.work
    ratio = seconds / (ours.first if peer.against_first else ours.warm)
    shown, target = (
        figure(value) if peer.target >= 1 else f"1/{figure(1 / value)}"
        for value in (ratio, peer.target)
    )
    if scale.quick or not same:
        shown = "same answer" if same else "DIFFERENT ANSWER"
    elif not ratio >= peer.target:
        shown = f"**{shown}**"
    cells(duration(seconds), shown, target, last=True)
    return same


def main() -> int:
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name != "__main__" and not module.ispkg:
            importlib.import_module(f"benchmarks.{module.name}")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--size", type=float, default=1.0, help="multiply the inputs' sizes")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="check answers on tiny inputs")
    mode.add_argument(
        "--wide", action="store_true", help=f"time cases without peers: {', '.join(CASES)}"
    )
    arguments = parser.parse_args()
    known, run = (CASES, run_case) if arguments.wide else (JOBS, run_job)
    if unknown := set(arguments.jobs) - set(known):
        parser.error(f"unknown job {', '.join(sorted(unknown))}")
    if len(arguments.jobs) == 1:
        with device(arguments.device):
            return 0 if run(arguments.jobs[0], Scale(arguments.size, arguments.quick)) else 1

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the jobs need the card too
    kind = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, {kind}, {cores()} cores, {platform.machine()}\n")
    header = WIDE_HEADER if arguments.wide else HEADER
    cells(*header, last=True)
    print("|---" * len(header) + "|", flush=True)
    flags = [f"--{flag}" for flag in ("quick", "wide") if getattr(arguments, flag)]
    flags.append(f"--device={arguments.device}")
    start = [sys.executable, "-m", "benchmarks", f"--size={arguments.size}", *flags]
    names = arguments.jobs or [name for name in known if not (arguments.quick and name in SLOW)]
    runs = [subprocess.run([*start, name], check=False) for name in names]
    return int(any(done.returncode for done in runs))


if __name__ == "__main__":
    sys.exit(main())
