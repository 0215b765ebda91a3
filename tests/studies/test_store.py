"""Nothing is lost: interrupted runs resume, finished ones extend, and strangers are refused."""

import errno
import fcntl
import functools
import json
import pathlib
import shutil
import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.studies import extending, result
from sdebf_jax.studies import folder as store
from sdebf_jax.studies.identity import describe, difference
from sdebf_jax.studies.study_file import read_study
from sdebf_jax.studies.sweep import sweep

STUDY = {
    "design": Design(steps=4),
    "truth": Truth("linear", [0.5, -1.0]),
    "models": [Model("constant", prior="normal:0,1")],
    "n": [10, 1000],
    "replicates": 3,
    "seed": 5,
    "delta_paths": 320,
    "chunk": 100,
}


def run(out=None, **changes):
    return sweep(**STUDY | changes, out=out)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def blank_plots(monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(result.Sweep, "plot", lambda _: Figure((1, 1)))


@pytest.fixture
def meter(monkeypatch):
    """Counts the data's simulated paths, and raises `error` once they reach `limit`."""

    class Meter:
        paths, limit, error = 0, np.inf, KeyboardInterrupt

    def counted(chunks):
        for chunk in chunks:
            if Meter.paths >= Meter.limit:
                raise Meter.error
            Meter.paths += chunk.individuals
            yield chunk

    def deliver(pieces, name, recipients, original=extending.deliver):
        original(counted(pieces) if name == "data" else pieces, name, recipients)

    monkeypatch.setattr(extending, "deliver", deliver)
    return Meter


def assert_same(found, expected):
    assert found[0].log_in == pytest.approx(expected[0].log_in, abs=1e-9)
    assert found[0].delta == pytest.approx(expected[0].delta, rel=1e-10)


def assert_refused(folder, message, call):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        call()
    assert contents(folder) == before


def as_version_0_1_0(folder):
    """Take away what that version did not store."""
    manifest = json.loads((folder / "study.json").read_text())
    old = json.loads((pathlib.Path(__file__).with_name("format_1") / "study.json").read_text())
    (folder / "study.json").write_text(json.dumps({key: manifest[key] for key in old}))
    with zipfile.ZipFile(folder / "state.npz", "a") as archive:
        archive.comment = b""


def test_folder_holds_the_study_versions_results_and_plots(tmp_path):
    found = run(tmp_path / "new" / "run", source=b"seed = 5")
    files = contents(tmp_path / "new" / "run")
    assert set(files) - {".lock"} == {
        *("study.json", "study.toml", "state.npz", "summary.json", "results.parquet"),
        *("convergence.png", "convergence.pdf"),
    }
    manifest = json.loads(files["study.json"])
    assert (manifest["format"], manifest["seed"]) == (1, 5) and "jax" in manifest["versions"][0]
    table = pd.read_parquet(tmp_path / "new" / "run" / "results.parquet")
    pd.testing.assert_frame_equal(table, found.to_frame())


def test_interrupts_inside_a_replicate_resume_without_repeating_a_path(tmp_path, meter):
    for meter.limit in (300, 700, 1500):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path)
    meter.limit = np.inf
    found = run(tmp_path, chunk=70)
    assert meter.paths == 3000
    assert_same(found, run())


def test_a_finished_run_is_neither_simulated_nor_scored_again(tmp_path, meter, monkeypatch):
    first = run(tmp_path)
    monkeypatch.setattr(extending, "score", None)
    assert_same(run(tmp_path), first)
    assert meter.paths == 3000


def test_more_replicates_and_other_n_extend_a_run(tmp_path, meter):
    run(tmp_path)
    larger = {"n": [5, 10, 40, 60, 1000, 1500, 2000], "replicates": 4, "delta_paths": 640}
    found = run(tmp_path, **larger)
    assert meter.paths == 3000 + 3 * (5 + 50 + 1000) + 2000
    assert_same(found, run(**larger))
    run(tmp_path, n=[10], replicates=1)
    assert len(pd.read_parquet(tmp_path / "results.parquet")) == 28


def test_a_folder_written_by_version_0_1_0_opens_and_extends(tmp_path, meter):
    shutil.copytree(pathlib.Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    design = Design(steps=5, covariates={"z": CovariateSDE((0, -1))})
    study = design, Truth("linear", [0.5, -1], {"z": 0.5}), [Model("linear", ["z"]), "constant"]
    extended = sweep(*study, [10, 40, 100], replicates=2, out=tmp_path, delta_paths=64)
    assert meter.paths == 2 * 60
    printed_then = np.array([[-1.10373509, -4.41229206], [2.93477184, -0.95681613]])
    assert extended[0].log_in[:, :2] == pytest.approx(printed_then, abs=1e-8)
    afresh = sweep(*study, [10, 40, 100], replicates=2, delta_paths=64)
    assert extended[0].log_in == pytest.approx(afresh[0].log_in, abs=1e-4)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, meter, monkeypatch):
    def write_bytes(path, content, original=pathlib.Path.write_bytes):
        if meter.paths < 500:
            return original(path, content)
        original(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "CHECKPOINT_SECONDS", 0)
        patch.setattr(store, "CHECKPOINT_SHARE", np.inf)
        patch.setattr(pathlib.Path, "write_bytes", write_bytes)
        with pytest.raises(OSError, match=r"state\.npz: No space left"):
            run(tmp_path)
    assert not list(tmp_path.glob(".partial*"))
    found = run(tmp_path)
    assert meter.paths == 3100
    assert_same(found, run())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 6}, "seed is 5 there and 6 here"),
        ({"design": Design(steps=4, x0=0.1)}, r"design\.x0"),
        ({"truth": Truth("linear", [0.5, -1.1])}, r"truth\.beta\[1\]"),
        ({"models": [Model("constant", prior="normal:0,2")]}, r"models\[0\]\.prior"),
    ],
)
def test_a_different_study_is_refused(tmp_path, change, message):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"different study: {message}"):
        run(tmp_path, **change, source=b"other")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["NOISE_VERSION", "FORMAT_VERSION"])
def test_another_version_is_refused(tmp_path, monkeypatch, name):
    run(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(store, name, 99)
    with pytest.raises(ValueError, match="version 99"):
        run(tmp_path)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused(tmp_path):
    writer = store.Folder(tmp_path, {}, None)
    with pytest.raises(ValueError, match="Another run is writing"):
        run(tmp_path)
    writer.close()


@pytest.mark.parametrize("name", ["results.parquet", "study.json", "study.toml"])
def test_somebody_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(ValueError, match=name):
        run(tmp_path, source=b"seed = 5")
    assert (tmp_path / name).read_bytes() == b"mine"


def test_a_damaged_checkpoint_is_named(tmp_path):
    run(tmp_path)
    (tmp_path / "state.npz").write_bytes((tmp_path / "state.npz").read_bytes()[:-99])
    with pytest.raises(ValueError, match=r"state\.npz is damaged"):
        run(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {},
        {"weights": np.ones(3)},
        {"frame/0": np.ones(2)},
        {"frame/0": np.array([None])},
        "notes.txt",
    ],
)
def test_a_foreign_archive_is_not_taken_for_a_checkpoint(tmp_path, arrays):
    first = run(tmp_path)
    if isinstance(arrays, str):
        with zipfile.ZipFile(tmp_path / "state.npz", "w") as archive:
            archive.writestr(arrays, "hello")
    else:
        np.savez(tmp_path / "state.npz", **arrays)
    assert_refused(tmp_path, r"state\.npz is not a checkpoint", lambda: run(tmp_path))
    (tmp_path / "state.npz").unlink()
    assert_same(run(tmp_path), first)


def test_a_deeply_nested_manifest_is_refused(tmp_path):
    (tmp_path / "study.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not a sweep's"):
        run(tmp_path)


@pytest.mark.parametrize(
    ("change", "old", "message"),
    [
        ({"models": [Model("constant", prior="normal:0,2")]}, False, r"study\. Nothing"),
        ({"models": [Model("constant", prior="normal:0,2")]}, True, "results.parquet has other"),
        ({"seed": 6}, True, "other paths"),
        ({"truth": Truth("linear", [0.5, -1.01])}, True, "other paths"),
    ],
)
def test_another_folders_checkpoint_is_refused(tmp_path, change, old, message):
    mine, other = tmp_path / "mine", tmp_path / "other"
    first, _ = run(mine), run(other, **change)
    if old:
        as_version_0_1_0(mine), as_version_0_1_0(other)
    saved = (mine / "state.npz").read_bytes()
    shutil.copy(other / "state.npz", mine)
    assert_refused(mine, f"not a checkpoint of this .*{message}", lambda: run(mine))
    (mine / "state.npz").write_bytes(saved)
    assert_same(run(mine), first)


HINGED = """
n = [10, 100]
replicates = 3
delta_paths = 320
design = {{ steps = 4, diffusion = "{diffusion}" }}
covariates.z = {{ z0 = 3000, sigma = 100, transform = "{transform}" }}
truth = {{ drift = "{drift}", beta = [0.5, -1.0] }}
models = [{{ drift = "{model}", prior = "normal:0,1" }}]
"""
FORMULAS = {
    "transform": "max(z-1500,0)",
    "diffusion": "1 + max(x-2000,0)",
    "drift": "b0 + b1*min(x,2000)",
    "model": "b0*min(x+9,2000)",
}


def run_hinged(tmp_path, **formulas):
    (tmp_path / "plan.toml").write_text(HINGED.format(**FORMULAS | formulas))
    return read_study(tmp_path / "plan.toml").run(out=tmp_path / "run")


@pytest.mark.slow
def test_formulas_are_compared_as_formulas(tmp_path, meter):
    first = run_hinged(tmp_path)
    for key, other, place in [
        ("transform", "max(z-2500,0)", r"transforms.z is 'max\(z-1500,0\)' there"),
        ("diffusion", "1 + max(x-3000,0)", "design.diffusion"),
        ("drift", "b0 + b1*min(x,3000)", "truth.drift"),
        ("model", "b0*min(x+9,3000)", r"models\[0\].drift"),
    ]:
        again = functools.partial(run_hinged, tmp_path, **{key: other})
        assert_refused(tmp_path / "run", f"different study: .*{place}", again)
    respelled = {
        "transform": "max(0, z - 1.5e3)",
        "diffusion": "(max(x - 2000.0, 0)) + 1",
        "drift": "min(x, 2000) * b1 + b0",
        "model": "b0 * min(9 + x, 2000)",
    }
    assert_same(run_hinged(tmp_path, **respelled), first)
    assert meter.paths == 300


@pytest.mark.slow
def test_an_old_folder_is_protected_by_its_study_file_and_its_sums(tmp_path, meter):
    first, folder = run_hinged(tmp_path), tmp_path / "run"
    as_version_0_1_0(folder)
    unreached = functools.partial(run_hinged, tmp_path, diffusion="1 + max(x-3000,0)")
    assert_refused(folder, "by its study.toml", unreached)
    (folder / "study.toml").unlink()
    reached = functools.partial(run_hinged, tmp_path, transform="max(z-2500,0)")
    assert_refused(folder, "other paths or functions", reached)
    assert_same(run_hinged(tmp_path), first)
    assert meter.paths == 300
    assert_refused(folder, "different study: design.diffusion", unreached)


def test_edits_to_the_folders_study_file_are_kept(tmp_path):
    copy = tmp_path / "study.toml"
    run(tmp_path, source=b"first")
    assert "study-file-kept" not in str(run(tmp_path, source=b"second").warnings)
    assert copy.read_bytes() == b"second"
    copy.write_bytes(b"edited")
    run(tmp_path, source=b"edited")
    assert "study-file-kept" in str(run(tmp_path, source=b"second", force=True).warnings)
    as_version_0_1_0(tmp_path)
    run(tmp_path, source=b"second")
    assert copy.read_bytes() == b"edited"
    copy.unlink()
    run(tmp_path, source=b"third")
    assert copy.read_bytes() == b"third"


def test_results_that_were_edited_or_made_read_only_need_force(tmp_path):
    run(tmp_path)
    (tmp_path / "summary.json").write_text("my notes")
    (tmp_path / ".partial-notes").write_text("my notes")
    assert_refused(tmp_path, "summary.json exists.*--force", lambda: run(tmp_path))
    run(tmp_path, force=True)
    assert json.loads((tmp_path / "summary.json").read_text())["seed"] == 5
    assert (tmp_path / ".partial-notes").exists()
    for name in ("results.parquet", "state.npz"):
        (tmp_path / name).chmod(0o444)
        assert_refused(tmp_path, f"{name} is read-only", lambda: run(tmp_path))
        (tmp_path / name).chmod(0o644)


def test_a_run_that_ends_between_two_results_resumes(tmp_path, monkeypatch):
    def write(self, name, content, original=store.Folder._write):
        if name == "summary.json":
            raise KeyboardInterrupt
        original(self, name, content)

    run(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Folder, "_write", write)
        run(tmp_path, replicates=4)
    assert_same(run(tmp_path, replicates=5), run(replicates=5))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "not here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ValueError, match=r"cannot lock files.*--force"):
        run(tmp_path)
    assert_same(run(tmp_path, force=True), run())


def test_functions_and_long_lists_are_told_apart_by_their_values():
    def study(b, g, last):
        design = Design(steps=99, covariates={"z": [*range(99), last]}, transforms={"z": g})
        models = [Model(drifts.function(b, 1))]
        return json.loads(json.dumps(describe(design, Truth("zero"), models, 0)))

    first = study(lambda x, b: b[0] * x, jnp.log, 0)
    assert difference(first, study(lambda x, b: x * b[0], jnp.log, 0)) is None
    assert "drift" in difference(first, study(lambda x, b: b[0] + x, jnp.log, 0))
    assert "transforms.z" in difference(first, study(lambda x, b: b[0] * x, jnp.sqrt, 0))
    assert "covariates.z" in difference(first, study(lambda x, b: b[0] * x, jnp.log, 1))
