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
from sdebf_jax.runtime import cores


def run(name: str, scale: Scale) -> bool:
    """Print one job's figures, and return whether every peer gave our answer."""
    contest = JOBS[name](scale)
    ours = measure(contest.ours, 0 if scale.quick else contest.repeats)
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ) / (2**20 if sys.platform == "darwin" else 2**10)
    rate = f", {contest.work / ours.warm:.3g} {contest.unit}/s" if contest.work else ""
    print(f"{name}: {contest.description}")
    print(
        f"  {'sdebf_jax':<28}{ours.warm:>10.4g} s   "
        f"compile {max(ours.first - ours.warm, 0):.2f} s, peak {peak:.0f} MiB{rate}",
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
    parser.add_argument("--quick", action="store_true", help="check answers on tiny inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown job {', '.join(sorted(unknown))}")
    if len(arguments.jobs) == 1:
        return 0 if run(arguments.jobs[0], Scale(arguments.size, arguments.quick)) else 1

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the jobs need the card too
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, {device}, {cores()} cores, {platform.machine()}", flush=True)
    options = [f"--size={arguments.size}", *(["--quick"] if arguments.quick else [])]
    commands = [
        [sys.executable, "-m", "benchmarks", name, *options] for name in arguments.jobs or JOBS
    ]
    statuses = [subprocess.run(command, check=False).returncode for command in commands]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
