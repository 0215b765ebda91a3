"""Folders that version 0.1.0 wrote open whole, keep their model, and extend.

Each fixture is that version's `read_study("study.toml").run(out=...)`, less its figures and its
summary. The troubled one was run with method="quadrature" first.
"""

import dataclasses
import io
import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from sdebf_jax.inference.estimators import methods
from sdebf_jax.kernels.interfaces import Estimator, Status
from sdebf_jax.studies import checkpoint, extending, result
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import Checkpoint, Scoring, method_key
from sdebf_jax.studies.study_file import read_study

HERE = pathlib.Path(__file__).parent


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Copies a fixture to `tmp_path`, and gives its study and its table of results."""
    monkeypatch.setattr(result.Sweep, "plot", lambda _: Figure((1, 1)))

    def copy(name):
        shutil.copytree(HERE / f"format_1_{name}", tmp_path, dirs_exist_ok=True)
        return read_study(tmp_path / "study.toml"), pd.read_parquet(tmp_path / "results.parquet")

    return copy


def assert_stored(found, table):
    """The evidences are read, so they are exact. Delta is minimised again from the stored sums."""
    again, exact = found.to_frame(), table.columns.drop(["delta", "delta_error"])
    pd.testing.assert_frame_equal(again[exact], table[exact], check_exact=True)
    pd.testing.assert_frame_equal(again, table, rtol=1e-6)


def test_the_layout_names_every_field_and_every_method():
    for kind, fields in checkpoint.FIELDS.items():
        assert set(fields) == set(kind._fields)
    for kind in methods.METHODS.values():
        assert all(f"0.{f.name}!" in checkpoint.METHOD_KEYS[kind] for f in dataclasses.fields(kind))
    assert set(checkpoint._ESTIMATORS) == set(Estimator)
    assert [method_key(methods.get(name)) for name in ("importance", "prior", "smc")] == [
        "Importance(draws=262144, tolerance=0.01)",
        "PriorDraws(draws=1048576)",
        "SMC(draws=32768)",
    ]


def test_a_checkpoint_is_read_as_statuses_and_written_back_the_same():
    study, path = read_study(HERE / "format_1_troubled/study.toml"), HERE / "format_1_troubled"
    candidates = Candidates.place(study.design, study.truth, study.models, study.seed)
    stored = Checkpoint.from_bytes((path / "state.npz").read_bytes(), candidates)

    def statuses(model, method):
        rows = stored.evidences[Scoring((model,), method_key(methods.get(method)))].rows
        return rows.status[:3, 0].tolist()

    assert statuses(0, "auto") == [Status.COLLINEAR_DRIFT, Status.OK, Status.EXPLODED]
    assert statuses(3, "auto") == [Status.UNDEFINED_DRIFT] * 2 + [Status.EXPLODED]
    assert statuses(1, "quadrature") == [Status.REFUSED] * 2 + [Status.EXPLODED]
    with np.load(path / "state.npz") as old, np.load(io.BytesIO(stored.to_bytes())) as new:
        assert set(new) == set(old)
        for name, array in old.items():
            np.testing.assert_array_equal(new[name], array, name)
            assert new[name].dtype.kind == array.dtype.kind


def test_a_shift_near_zero_keeps_its_released_prior(released, tmp_path):
    study, table = released("anchored")
    assert_stored(study.run(out=tmp_path), table)
    extended = study.run(out=tmp_path, replicates=3)  # the folder is now today's, and remembers
    third_then = [[-1.813776543, -3.079654177], [-2.856625529, -4.586184840]]
    for model, then in zip(extended.models, third_then, strict=True):
        assert model.log_in[2] == pytest.approx(then, abs=1e-3)
    assert extended[0].delta == pytest.approx(0.0432844609, rel=1e-6)
    said = [message for code, message in extended.warnings if code == "anchored-shift"]
    assert len(said) == 2 and all("by 'near' from" in m and "a new folder" in m for m in said)

    for _ in range(2):
        fresh = study.run(out=tmp_path / "new")
        assert "anchored-shift" not in dict(fresh.warnings)
        assert fresh[0].delta < extended[0].delta / 2  # a free constant stands in for 'far'
    shutil.copy(tmp_path / "new" / "state.npz", tmp_path)
    with pytest.raises(ValueError, match="not a checkpoint of this study"):
        study.run(out=tmp_path)


@pytest.mark.slow
def test_curves_samplers_failures_and_explosions_open_and_extend(released, tmp_path, monkeypatch):
    study, table = released("troubled")
    with monkeypatch.context() as patch:
        patch.setattr(extending, "score", None)
        assert_stored(study.run(out=tmp_path), table)
        refused = study.run(out=tmp_path, method="quadrature")
    assert "Quadrature needs" in refused[1].method[0, 0]
    assert "Quadrature needs" in str(refused.warnings)
    extended, afresh = (study.run(out=out, replicates=3) for out in (tmp_path, None))
    for model, again in zip(extended.models, afresh.models, strict=True):
        assert model.log_in == pytest.approx(again.log_in, abs=0.03, nan_ok=True)
        assert model.method.tolist() == again.method.tolist()
        assert np.array_equal(np.isinf(model.error), np.isnan(model.log_in))
