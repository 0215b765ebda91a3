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
from benchmarks.harness import JOBS, Scale, measure
from benchmarks.wide import CASES
from sdebf_jax.runtime import DEVICES, device
from sdebf_jax.threads import cores

SIZES = (0.1, 1.0, 10.0)
WIDE_HEADER = f"{'seconds: first (warm)':<24}{'small':>18}{'usual':>18}{'ten times':>18}  peak MiB"


def peak_memory() -> float:
    """In MiB, of this process or of its largest child."""
    both = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in both)
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def run_case(name: str, scale: Scale) -> bool:
    """Print a case's times at growing sizes. Each size is a data set of a new shape."""
    print(f"{name:<24}", end="")
    for size in SIZES:
        timing = measure(CASES[name](size * scale.size), 1)
        print(f"{f'{timing.first:.3g} ({timing.warm:.3g})':>18}", end="", flush=True)
    print(f"{peak_memory():>10.0f}")
    return True


def run_job(name: str, scale: Scale) -> bool:
    """Print one job's figures, and return whether every peer gave our answer."""
    contest = JOBS[name](scale)
    ours = measure(contest.ours, 0 if scale.quick else contest.repeats)
    rate = f", {contest.work / ours.warm:.3g} {contest.unit}/s" if contest.work else ""
    print(f"{name}: {contest.description}")
    print(
        f"  {'sdebf_jax':<28}{ours.warm:>10.4g} s   "
        f"compile {max(ours.first - ours.warm, 0):.2f} s, peak {peak_memory():.0f} MiB{rate}",
        flush=True,
    )
    agreed = True
    for label, peer in contest.peers.items():
        try:
            call = peer.prepare()
        except ImportError as error:
            print(f"  {label:<28}skipped: {error.name} is not installed")
            continue
        theirs = measure(call, 0 if scale.quick else peer.repeats)
        same = bool(peer.agree(ours.answer, theirs.answer))
        seconds = peer.seconds(theirs.answer) if peer.seconds else theirs.warm / peer.work
        ratio = seconds / ours.warm
        verdict = "met" if ratio >= peer.target else "MISSED"
        speed = "" if scale.quick else f"{ratio:,.2f}x, target {peer.target:,.4g}x {verdict}, "
        answer = "same answer" if same else "DIFFERENT ANSWER"
        print(f"  {label:<28}{seconds:>10.4g} s   {speed}{answer}", flush=True)
        agreed &= same
    return agreed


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
    print(f"jax {jax.__version__}, {kind}, {cores()} cores, {platform.machine()}", flush=True)
    if arguments.wide:
        print(WIDE_HEADER, flush=True)
    flags = [f"--{flag}" for flag in ("quick", "wide") if getattr(arguments, flag)]
    flags.append(f"--device={arguments.device}")
    start = [sys.executable, "-m", "benchmarks", f"--size={arguments.size}", *flags]
    runs = [subprocess.run([*start, name], check=False) for name in arguments.jobs or known]
    return int(any(done.returncode for done in runs))


if __name__ == "__main__":
    sys.exit(main())
