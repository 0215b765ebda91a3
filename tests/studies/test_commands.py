"""The commands as real processes: on several devices, in pairs, and killed."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from sdebf_jax.cli.main import app
from sdebf_jax.data.reading import read_panel
from sdebf_jax.studies import ledger
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.study_file import read_study

TEXT = """
seed = 5
replicates = {replicates}
n = [10, {n}]
delta_paths = 320

[design]
steps = 4

[truth]
drift = "linear"
beta = [0.5, -1.0]

[[models]]
drift = "constant"
prior = "normal:0,1"
"""


def write(tmp_path, n=1000, replicates=5):
    (tmp_path / "plan.toml").write_text(TEXT.format(n=n, replicates=replicates))
    return tmp_path / "plan.toml"


@pytest.fixture
def start():
    """Starts `sdebf sweep`, and ends whatever is left of it."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, devices=1):
            process = subprocess.Popen(
                [sys.executable, "-m", "sdebf_jax", "sweep", "--json", *map(str, arguments)],
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def start_pair(start, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = [*arguments, "--coordinator", address, "--processes", 2]
    return [start(*shared, "--rank", rank) for rank in range(2)]


def assert_gives_the_plain_answer(process, study):
    expected = read_study(study).run()[0]
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    (model,) = json.loads(output)["models"]
    assert np.array(model["log_in"]) == pytest.approx(expected.log_in, rel=1e-9, abs=1e-9)
    assert model["delta"] == pytest.approx(expected.delta, rel=1e-10)
    return errors


def wait_for_data(process, folder):
    """The n that the checkpoint reaches, once it lies between the grid's points."""
    while process.poll() is None:
        if (folder / "state.npz").exists():
            state = np.load(io.BytesIO((folder / "state.npz").read_bytes()))
            if "data/0" in state and (reached := ledger.unpack(state["data/0"])[1].max()) > 10:
                return reached
        time.sleep(0.05)
    raise AssertionError(process.communicate())


@pytest.mark.slow
def test_four_devices(tmp_path, start):
    process = start(write(tmp_path), "--chunk", 70, devices=4)
    assert "paths" in assert_gives_the_plain_answer(process, tmp_path / "plan.toml")


def test_two_processes(tmp_path, start):
    first, second = start_pair(start, write(tmp_path), "--chunk", 70)
    assert_gives_the_plain_answer(first, tmp_path / "plan.toml")
    assert second.communicate(timeout=120)[0] == "" and second.returncode == 0


@pytest.mark.slow
def test_two_processes_and_four_devices_share_a_grid(tmp_path, start):
    grid = '[grid]\n"design.horizon" = [1.0, 2.0]\n"design.x0" = [0.0, 1.0]'
    study = write(tmp_path)
    study.write_text(study.read_text().replace("steps = 4", "step = 0.25") + grid)
    first, _ = start_pair(start, study, "--chunk", 70, "--out", tmp_path / "run")
    expected = [cell[0].log_in for cell in read_study(study).run().cells]
    for process in first, start(study, devices=4):
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        found = [cell["models"][0]["log_in"] for cell in json.loads(output)["cells"]]
        assert np.array(found) == pytest.approx(np.array(expected), abs=1e-8)


@pytest.mark.slow
def test_kill_inside_one_long_replicate(tmp_path, start):
    study = write(tmp_path, n=20_000_000, replicates=1)
    process = start(study, "--out", tmp_path / "run", "--chunk", 10)
    assert wait_for_data(process, tmp_path / "run") < 20_000_000
    with pytest.raises(ValueError, match="Another run is writing"):
        read_study(study).run(out=tmp_path / "run")
    process.kill()
    process.wait()
    resumed, plain = (read_study(study).run(out=out)[0] for out in (tmp_path / "run", None))
    assert resumed.log_in == pytest.approx(plain.log_in, rel=1e-9)


@pytest.mark.slow
def test_a_dead_peer_ends_the_run_and_the_pair_resumes_it(tmp_path, start):
    study = write(tmp_path, n=20_000_000, replicates=1)
    first, second = start_pair(start, study, "--out", tmp_path / "run", "--chunk", 10)
    wait_for_data(first, tmp_path / "run")
    second.kill()
    errors = first.communicate(timeout=60)[1]
    assert first.returncode == 2 and "resume" in errors and "Traceback" not in errors
    first, second = start_pair(start, study, "--out", tmp_path / "run")
    assert_gives_the_plain_answer(first, study)


@pytest.mark.slow
@pytest.mark.parametrize("stopped", [[0], [1], [0, 1]])
def test_sigterm_stops_a_pair_and_the_pair_resumes(tmp_path, start, stopped):
    study = write(tmp_path, n=20_000_000, replicates=1)
    pair = start_pair(start, study, "--out", tmp_path / "run", "--chunk", 10)
    wait_for_data(pair[0], tmp_path / "run")
    for rank in stopped:
        pair[rank].terminate()
    for process in pair:
        assert "Traceback" not in process.communicate(timeout=15)[1] and process.returncode
    assert 128 + signal.SIGTERM in [pair[rank].returncode for rank in stopped]
    assert_gives_the_plain_answer(start_pair(start, study, "--out", tmp_path / "run")[0], study)


@pytest.mark.slow
def test_sigterm_stops_a_process_that_waits_for_its_peer(tmp_path, start):
    first, second = start_pair(start, write(tmp_path))
    second.kill()
    time.sleep(8)
    first.terminate()
    assert first.wait(timeout=15) == 128 + signal.SIGTERM


@pytest.mark.slow
def test_sigterm_stops_one_process_which_resumes(tmp_path, start):
    study = write(tmp_path, n=20_000_000, replicates=1)
    process = start(study, "--out", tmp_path / "run", "--chunk", 10)
    wait_for_data(process, tmp_path / "run")
    process.terminate()
    assert process.wait(timeout=15) == 128 + signal.SIGTERM
    assert_gives_the_plain_answer(start(study, "--out", tmp_path / "run"), study)


@pytest.mark.parametrize("name", ["paths.csv", "paths.tsv.gz", "paths.parquet"])
def test_simulate_writes_what_read_panel_reads(tmp_path, name):
    study = read_study(write(tmp_path))
    arguments = ["simulate", tmp_path / "plan.toml", "-n", 7, "--replicate", 2]
    done = CliRunner().invoke(app, [*map(str, arguments), "-o", str(tmp_path / name)])
    assert done.exit_code == 0, done.output
    expected = simulate(study.design, study.truth, 7, seed=5, replicate=2)
    assert np.array_equal(read_panel(tmp_path / name).state, expected.state)


def test_simulate_does_not_overwrite_its_study(tmp_path):
    study = str(write(tmp_path))
    done = CliRunner().invoke(app, ["simulate", study, "-n", "7", "-o", study])
    assert "would replace the input" in str(done.exception) and read_study(study).seed == 5


@pytest.mark.slow
def test_two_processes_share_a_model_with_allowances(tmp_path, start):
    study = write(tmp_path, n=30, replicates=3)
    study.write_text(study.read_text() + 'random = "rate"\n')
    first, second = start_pair(start, study, "--out", tmp_path / "out")
    assert_gives_the_plain_answer(first, study)
    assert second.wait(60) == 0
