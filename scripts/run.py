"""Run one of the project's tools, first installing what it needs into .venv.

python3 scripts/run.py sdebf select
python3 scripts/run.py pytest -n 2
python3 scripts/run.py python -m benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv"
TOOLS = HOME / ("Scripts" if os.name == "nt" else "bin")
EXTRAS = {
    "sdebf": "",
    "pytest": "[test]",
    "ruff": "[lint]",
    "mypy": "[lint]",
    "lint-imports": "[lint]",
    "python": "[benchmark]",
}


def install(extra: str) -> None:
    """Install the project with an extra, unless that was done for this pyproject.toml."""
    state = f"{ROOT}{extra}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = HOME / f"installed-{hashlib.sha256(state).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing sdebf_jax{extra} into {HOME}", file=sys.stderr)
    if not any(TOOLS.glob("pip*")):
        venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    command = [TOOLS / "python", "-m", "pip", "install", "--quiet", "--editable", f".{extra}"]
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit("The installation failed; pip's message is above.")
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("sdebf_jax needs Python 3.11 or later.")
    tool, *arguments = sys.argv[1:] or [""]
    if tool not in EXTRAS:
        sys.exit(f"Usage: python3 scripts/run.py {{{','.join(EXTRAS)}}} [ARGUMENTS]")
    install(EXTRAS[tool])
    command = [str(TOOLS / tool), *arguments]
    if os.name == "nt":
        sys.exit(subprocess.run(command, check=False).returncode)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
