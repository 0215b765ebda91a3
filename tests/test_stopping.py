"""A signal ends the command wherever it arrives."""

import signal
import subprocess
import sys

import pytest

SCRIPT = """
import gc, os, pathlib, signal, sys, time
from sdebf_jax.cli import stopping
from sdebf_jax.output_files import replacing

def send(*_):
    signal.raise_signal({number})

signal.signal(signal.SIGINT, signal.default_int_handler)
stopping.GRACE_SECONDS = {grace}
with stopping.promptly(), replacing(pathlib.Path("table.csv")):
    {action}
    time.sleep(60)
"""
ACTIONS = {
    "unwinds": ("try: send()\n    finally: send(); print('saved', flush=True)", 60),
    "in a collector's callback": ("gc.callbacks.append(send); gc.collect()", 60),
    "in an import": ("import catching", 60),
    "caught": ("try: send()\n    except BaseException: pass", 0.1),
}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("place", ACTIONS)
def test_a_signal_is_never_lost(tmp_path, place, number):
    action, grace = ACTIONS[place]
    (tmp_path / "catching.py").write_text("import __main__\ntry: __main__.send()\nexcept: pass")
    script = SCRIPT.format(number=int(number), action=action, grace=grace)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=10
    )
    assert (done.returncode, done.stderr) == (128 + number, "")
    assert done.stdout == ("saved\n" if place == "unwinds" else "")
    assert not list(tmp_path.glob("*table.csv"))
