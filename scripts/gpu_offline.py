"""Compile the GPU kernels for an H100 on a machine with no GPU, and print what they would cost.

python3.12 scripts/gpu_offline.py [--venv FOLDER] [--memory GB] [JOB ...]

It first installs what it needs into an environment of its own. Linux only.
"""

import argparse
import os
import sys
from pathlib import Path

from run import ROOT, install


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="the start of some jobs' names (default: all)")
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-offline", metavar="FOLDER")
    parser.add_argument("--memory", default="16", metavar="GB", help="to size the batches for")
    arguments = parser.parse_args()
    if sys.version_info < (3, 12) or sys.platform != "linux":
        sys.exit("The GPU compiler needs Linux, and Python 3.12 or later.")
    python = install("[offline]", arguments.venv.resolve()) / "python"
    os.chdir(ROOT)
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.execv(python, [python, "-m", "benchmarks.offline", arguments.memory, *arguments.jobs])


if __name__ == "__main__":
    main()
