import json
import os
import subprocess
import sys

import pytest


def sdebf(*arguments, **environment):
    command = [sys.executable, "-m", "sdebf_jax", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_example_as_json_with_a_private_cache(tmp_path):
    done = sdebf("select", "--json", "--top", "3", SDEBF_NO_CACHE="", XDG_CACHE_HOME=str(tmp_path))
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
        ("a,0,1\na,1,2\n", ["--state", "y"], "'y'"),
        ("a,0,1\na,1,2\na,2,oops\na,3,1\n", [], "oops"),
        ("a,0,1\na,1,2\na,1,3\n", [], "row"),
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


def test_help_imports_no_jax():
    done = sdebf("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "select" in done.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "pandas"}


@pytest.mark.slow
def test_fit_writes_the_report_of_its_model(tmp_path):
    page = tmp_path / "fit.html"
    done = sdebf("fit", "--covariates", "night", "--report", str(page), "--json")
    assert json.loads(done.stdout)["xi"]["night"] < 0
    assert "night" in page.read_text() and "sdebf fit" in page.read_text()
