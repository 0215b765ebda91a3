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
EXTRAS = {
    "sdebf": "",
    "pytest": "[test]",
    "ruff": "[lint]",
    "mypy": "[lint]",
    "lint-imports": "[lint]",
    "python": "[benchmark]",
}


def install(extra: str, home: Path = ROOT / ".venv") -> Path:
    """Install the project with an extra, once for each pyproject.toml, and give its tools."""
    tools = home / ("Scripts" if os.name == "nt" else "bin")
    state = f"{ROOT}{extra}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = home / f"installed-{hashlib.sha256(state).hexdigest()[:16]}"
    if stamp.exists():
        return tools
    print(f"Installing sdebf_jax{extra} into {home}", file=sys.stderr)
    if not any(tools.glob("pip*")):
        venv.create(home, with_pip=True, symlinks=os.name != "nt")
    command = [tools / "python", "-m", "pip", "install", "--quiet", "--editable", f".{extra}"]
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit("The installation failed; pip's message is above.")
    stamp.touch()
    return tools


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("sdebf_jax needs Python 3.11 or later.")
    tool, *arguments = sys.argv[1:] or [""]
    if tool not in EXTRAS:
        sys.exit(f"Usage: python3 scripts/run.py {{{','.join(EXTRAS)}}} [ARGUMENTS]")
    command = [str(install(EXTRAS[tool]) / tool), *arguments]
    if os.name == "nt":
        sys.exit(subprocess.run(command, check=False).returncode)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
