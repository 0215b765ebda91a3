"""`sdebf simulate` writes in pieces, and replaces nothing but its own unchanged table."""

import csv
import os
import shutil
import stat
import types

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from sdebf_jax.cli.main import app
from sdebf_jax.data.reading import read_panel
from sdebf_jax.output_files import replacing
from sdebf_jax.studies import simulate as simulation
from sdebf_jax.studies.study_file import read_study

TRUTH = '[truth]\ndrift = "linear"\nbeta = [0.5, -1.0]\n'


@pytest.fixture
def write(tmp_path):
    """Runs the command, and gives its refusal or None."""

    def write(name, *flags, n=7, design="[design]\nsteps = 4\n"):
        (tmp_path / "plan.toml").write_text(design + TRUTH)
        arguments = ["simulate", tmp_path / "plan.toml", "-n", n, "-o", tmp_path / name, *flags]
        error = CliRunner().invoke(app, list(map(str, arguments))).exception
        assert error is None or isinstance(error, ValueError), error
        return error and str(error)

    return write


@pytest.mark.parametrize("name", ["paths.csv", "paths.tsv.gz", "results.parquet"])
def test_only_our_own_unchanged_table_is_replaced_without_force(tmp_path, write, name, monkeypatch):
    (path := tmp_path / name).write_bytes(b"mine")
    with monkeypatch.context() as patch:
        patch.setattr(simulation, "build_system", None)  # no work may begin
        assert "--force" in write(name) and path.read_bytes() == b"mine"
    assert write(name, "--force") is None and write(name, n=3) is None
    assert len(read_panel(path)) == 3
    path.write_bytes(edited := path.read_bytes()[::-1])
    assert "--force" in write(name) and path.read_bytes() == edited


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path, write):
    (tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "link.csv").symlink_to(target := tmp_path / "elsewhere" / "paths.csv")
    assert write("link.csv") is None
    target.chmod(0o440)
    assert "read-only" in write("link.csv", n=3) and len(read_panel(target)) == 7
    assert write("link.csv", "--force", n=3) is None
    assert link.is_symlink() and len(read_panel(target)) == 3
    assert stat.S_IMODE(target.stat().st_mode) == 0o440


def test_what_is_not_a_plain_file_is_never_replaced(tmp_path, write):
    os.mkfifo(tmp_path / "pipe.csv")
    assert "a folder or a device" in write("pipe.csv", "--force")


def test_a_rename_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with replacing(path) as partial:
        partial.write_text("new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_pieces_make_up_the_panel(tmp_path, write, monkeypatch):
    def record(system, replicate, n, *more, original=simulation.record):
        sizes.append(n)
        return original(system, replicate, n, *more)

    sizes = []
    monkeypatch.setattr(simulation, "PIECE_VALUES", 70)
    monkeypatch.setattr(simulation, "record", record)
    design = """
        design = { times = [[0, 1], [0, 0.5, 2], [1, 2, 3, 5]], sigma = [1, 2, 3, 4, 5] }
        covariates.z = {}
    """
    assert write("paths.parquet", n=11, design=design) is None and sizes == [4, 4, 3]
    study = read_study(tmp_path / "plan.toml")
    whole = simulation.simulate(study.design, study.truth, 11, seed=0).to_frame()
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "paths.parquet"), whole, rtol=1e-13)


@pytest.mark.parametrize("name", ["paths.csv", "paths.csv.gz", "paths.parquet"])
def test_a_table_too_large_for_its_disk_is_refused_at_once(tmp_path, write, monkeypatch, name):
    monkeypatch.setattr(simulation, "PIECE_VALUES", 2**17)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**9))
    assert "1.0 GB free" in write(name, n=100_000_000)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.toml"]
    assert write(name, n=10_000) is None


def test_a_panel_too_large_for_memory_is_refused_and_can_be_written(tmp_path, write, monkeypatch):
    monkeypatch.setattr(simulation, "PIECE_VALUES", 2**15)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 100, "SC_PAGE_SIZE": 4096}.get)
    assert write("paths.parquet", n=10_000) is None
    study = read_study(tmp_path / "plan.toml")
    with pytest.raises(ValueError, match=r"too many to keep.*sdebf simulate"):
        simulation.simulate(study.design, study.truth, 10_000, seed=0)


def test_names_that_a_spreadsheet_would_compute_stay_text(tmp_path, write):
    names = ["=1+1", "+a", "-b", "@c", " =d", "e=f"]
    columns = "".join(f'covariates."{name}".values = [[{i}]]\n' for i, name in enumerate(names))
    assert write("paths.csv", design="design.steps = 4\n" + columns) is None
    header = next(csv.reader((tmp_path / "paths.csv").read_text().splitlines()))
    assert header[4:] == ["'=1+1", "'+a", "'-b", "'@c", "' =d", "e=f"]
    assert np.all(read_panel(tmp_path / "paths.csv").covariates["'-b"] == 2)
    assert write("paths.parquet", design="design.steps = 4\n" + columns) is None
    assert list(pd.read_parquet(tmp_path / "paths.parquet"))[4:] == names
