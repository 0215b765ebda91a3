import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sdebf_jax.cli.main import app


def sdebf(*arguments, **environment):
    command = [sys.executable, "-m", "sdebf_jax", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Subprocesses start the command's own cache in `tmp_path`, as for a new user."""
    for name in [name for name in os.environ if name.startswith("JAX_") and "CACHE" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SDEBF_NO_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_the_example_as_json_with_a_private_cache(tmp_path, own_cache):
    done = sdebf("select", "--plain", "--json", "--top", "3")
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert done.returncode == 0 and len(result["models"]) == 3
    assert result["diffusion"]["scale"] == pytest.approx(1.39, abs=0.005)
    expected = {"night": 1.0, "humidity": 1.0, "rain": 0.98, "wind": 0.76}
    assert result["inclusion"] == pytest.approx(expected, abs=0.01)
    assert {"individuals", "increments", "dropped"} <= set(result["data"])
    if sys.platform == "linux":
        cache = tmp_path / "sdebf_jax"
        assert any(cache.iterdir()) and cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        pytest.param("a,0,1\na,1,2\n", ["--state", "y"], "'y'", marks=pytest.mark.slow),
        ("a,0,1\na,1,2\na,2,oops\na,3,1\n", [], "oops"),
        pytest.param("a,0,1\na,1,2\na,1,3\n", [], "row", marks=pytest.mark.slow),
        ("a,0,1\na,1,2\n", ["--sigma", "0"], "positive"),
        ("a,0,1\nb,1,2\n", [], "Nothing is left"),
    ],
)
def test_bad_input_exits_with_a_message(tmp_path, rows, flags, message):
    file = tmp_path / "data.csv"
    file.write_text("id,time,x\n" + rows)
    done = sdebf("select", str(file), "--json", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    rows = "".join(f"{t},{t * t % 7},{t % 3}\n" for t in range(40))
    (file := tmp_path / "data.csv").write_text("time,Δp,Δz\n" + rows, encoding="utf-8")
    flags = "--plain", "--state", "Δp", "--covariates"
    done = sdebf("fit", str(file), *flags, "Δz", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and "\\u0394z" in done.stdout
    done = sdebf("fit", str(file), *flags, "Δq", PYTHONIOENCODING="cp1252")
    assert done.returncode == 2 and "\\u0394q" in done.stderr


def test_a_damaged_cache_heals(tmp_path, own_cache):
    def compile_(functions):
        script = (
            "from sdebf_jax.cli import cache; cache.enable(); import jax, numpy\n"
            f"for f in {functions}: jax.jit(getattr(jax.numpy, f))(numpy.ones(3))"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True)
        assert done.returncode == 0 and b"cache" not in done.stderr
        return sorted(tmp_path.glob("*/*-cache"))

    cos, sin, _ = compile_(["sin", "cos", "tan"])
    cos.write_bytes(b"")
    sin.write_bytes(sin.read_bytes()[:100])
    next(tmp_path.glob("*/jit_tan-*-atime")).unlink()
    entries = compile_(["exp", "sin", "cos"])
    assert len(entries) == 4 and min(entry.stat().st_size for entry in entries) > 100


@pytest.mark.parametrize("command", ["", "select", "fit", "sweep", "simulate", "paper"])
def test_help_shows_no_value_after_a_switch(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert "Show this message" in text and "bool" not in text.lower()


def test_help_imports_no_jax():
    done = sdebf("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "select" in done.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "pandas"}


@pytest.mark.slow
def test_fit_writes_the_report_of_its_model(tmp_path):
    page = tmp_path / "fit.html"
    done = sdebf("fit", "--plain", "--covariates", "night", "--report", str(page), "--json")
    assert json.loads(done.stdout)["xi"]["night"] < 0
    assert "night" in page.read_text() and "sdebf fit" in page.read_text()
