"""What the keywords and flags ask for, seen before any model is scored."""

import numpy as np
import pytest
from typer.testing import CliRunner

import sdebf_jax as sb
from sdebf_jax.analysis import selection
from sdebf_jax.cli.main import app
from sdebf_jax.model.allowances import Allowances

RNG = np.random.default_rng(0)
COLUMNS = {name: RNG.normal(size=(4, 9)) for name in "abc"}
STATE = RNG.normal(size=(4, 9))
UNKNOWN = sb.Panel.from_arrays(range(9), STATE, covariates=COLUMNS)
KNOWN = sb.Panel.from_arrays(range(9), STATE, covariates=COLUMNS, sigma=1)


class Stopped(Exception):
    """Holds the arguments of the call that it replaced."""


def stop(*arguments, **keywords):
    raise Stopped(*arguments, keywords)


@pytest.fixture
def asked(monkeypatch):
    """The drifts, optional terms and forced terms of a call of `select`."""
    monkeypatch.setattr(selection, "Settings", stop)

    def call(*arguments, **keywords):
        with pytest.raises(Stopped) as stopped:
            sb.select(*arguments, **keywords)
        largest, terms, forced = stopped.value.args[:3]
        return [m.drift.name for m in largest], list(map(str, terms)), list(map(str, forced))

    return call


def test_with_sigma_unknown_covariates_take_both_roles_and_drifts_compete(asked):
    drifts, terms, _ = asked(UNKNOWN, "a", multipliers=["a", "b"], shifts="c")
    assert drifts == ["constant", "linear", "poly:3"]
    assert terms == ["a", "b", "shift:a", "shift:c"]
    assert asked(UNKNOWN, "a", "linear", always="a") == (["linear"], ["shift:a"], ["a"])
    assert asked(KNOWN, "a", diffusion="constant")[1] == ["a", "shift:a"]


def test_plain_models_keep_the_papers_roles_and_drift(asked):
    papers = ["linear"], ["a", "b"], []
    prepared = sb.prepare(UNKNOWN, sb.Model("linear", ["a", "b"], plain=True))
    for data, keywords in [
        (UNKNOWN, {"plain": True}),
        (UNKNOWN, {"diffusion": 1.0}),
        (KNOWN, {}),
        (KNOWN, {"random": "level"}),
        (prepared, {}),
    ]:
        assert asked(data, "a", multipliers="b", **keywords) == papers


@pytest.mark.parametrize("command", ["select", "fit"])
def test_the_flags_reach_the_model_and_their_columns_are_read(monkeypatch, command):
    monkeypatch.setattr(selection, "select", stop)
    monkeypatch.setattr("sdebf_jax.analysis.fit.fit", stop)
    flags = (
        "--multipliers night --random level=0.5,wind --sigma-covariates rain --plain "
        "--measurement-error 0.1 --transition exact --start free"
    )
    panel, *given, keywords = CliRunner().invoke(app, [command, *flags.split()]).exception.args
    assert set(panel.covariates) == {"night", "wind", "rain"}
    if command == "select":
        assert (keywords["covariates"], keywords["multipliers"]) == ([], ["night"])
        names = ["random", "measurement_error", "transition", "start", "sigma_covariates", "plain"]
        given = [sb.Model(**{name: keywords[name] for name in names})]
    else:
        assert given[0].terms == ("night",)
    effects = ("level", 0.5), ("wind", None)
    assert given[0].allowances() == Allowances(effects, 0.1, "exact", "free", ("rain",), True)
