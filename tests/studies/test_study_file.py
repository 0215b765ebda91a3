import numpy as np
import pytest

from sdebf_jax.model.design import Uniform
from sdebf_jax.studies.study_file import EXAMPLES, read_study

TEXT = """
seed = 1
replicates = 20
n = [10, 100, 1e3]

[design]
steps = 500
horizon = { uniform = [1, 2] }
x0 = [1, 2.5]
sigma = 1.0
diffusion = "power:0.75"

[covariates.z1]
drift = [0.0, -1.0]
sigma = 1.0
z0 = 0.0
shared = false
transform = "tanh(2*z)"

[covariates.dose]
values = [[0], [1]]

[truth]
drift = "linear"
beta = [0.5, -1.0]
xi = { intercept = 1.0, z1 = 0.5 }
shifts = { dose = 0.1 }

[[models]]
name = "no covariate"
drift = "linear"
covariates = []
prior = "normal:0,1"

[[models]]
drift = "tanh(b0 + b1*x)"
shifts = "dose"
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return read_study(tmp_path / "study.toml")


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_every_key_arrives(tmp_path, ending, encoding):
    study = read(tmp_path, TEXT.replace("\n", ending), encoding)
    design = study.design
    assert (study.seed, study.options["replicates"], study.n) == (1, 20, (10, 100, 1000))
    assert (design.horizon, design.x0, design.diffusion.power) == (Uniform(1, 2), [1, 2.5], 0.75)
    assert design.transforms["z1"](0.25) == pytest.approx(np.tanh(0.5))
    assert np.array_equal(design.covariates["dose"], [[0], [1]])
    assert study.truth.shifts == {"dose": 0.1} and study.truth.xi["z1"] == 0.5
    assert [model.name for model in study.models] == [
        "no covariate",
        "tanh(b0 + b1*x) [shift:dose]",
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("replicates", "replicats", "no key named 'replicats'. Did you mean 'replicates'"),
        ("[design]", "[desing]", "Did you mean 'design'"),
        ("[[models]]", "[[model]]", "Did you mean 'models'"),
        ("horizon", "horizen", "design: .*'horizen'. Did you mean 'horizon'"),
        ("uniform", "unifrom", r"design\.horizon: .*Did you mean 'uniform'"),
        ("[1, 2]", "[2, 1]", r"design\.horizon: Uniform needs low <= high"),
        ("shared", "shard", r"covariates\.z1: .*Did you mean 'shared'"),
        ("prior =", "priors =", r"models\[0\]: .*Did you mean 'prior'"),
        ("z1 = 0.5", "z11 = 0.5", r"truth\.xi: .*Did you mean 'z1'"),
        ("covariates = []", 'covariates = ["doze"]', r"models\[0\]\.covariates: .*mean 'dose'"),
        ('"linear"\nbeta', '"linaer"\nbeta', r"truth\.drift: .*Did you mean 'linear'"),
        ('"linear"\nbeta', '"spline:4"\nbeta', r"truth\.drift: .*knots"),
        ("[0.5, -1.0]", "[0.5]", r"truth\.beta: .*2 coefficients"),
        ("normal:0,1", "normal:0", r"models\[0\]\.prior: .*normal:MEAN,SD"),
        ("normal:0,1", "paper:0.8", r"models\[0\]\.prior: .*fixed in advance"),
        ("power:0.75", "sqr", r"design\.diffusion: .*Did you mean 'sqrt'"),
        ("tanh(2*z)", "b0*z", r"covariates\.z1\.transform: .*cannot have b0"),
        ("steps = 500", 'steps = "500"', r"design\.steps: .*integer, not '500'"),
        ("[1, 2.5]", "[1, nan]", r"design\.x0\[1\]: .*finite"),
        ("100, 1e3", "-100", r"n\[1\]: .*not -100"),
        ('drift = "linear"\nbeta', "beta", r"truth\.drift: This key is required"),
        ("values =", "sigma = 1\nvalues =", r"covariates\.dose: Give either values or 'sigma'"),
        ("seed = 1", "seed = ", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_is_reported_with_its_key(tmp_path, right, wrong, message):
    with pytest.raises(ValueError, match=rf"study\.toml: .*{message}"):
        read(tmp_path, TEXT.replace(right, wrong))


def test_examples_are_found_by_name():
    names = sorted(file.stem for file in EXAMPLES.glob("*.toml"))
    assert {"corollary13", "corollary6", "theorem12", "theorem5"} <= set(names)
    assert {"correlated", "horizon", "imperfect", "power", "shrinking"} <= set(names)
    assert all(len(read_study(name).models) > 1 for name in names)
    with pytest.raises(ValueError, match=r"no study file theorem7.*'theorem5'"):
        read_study("theorem7")


@pytest.mark.parametrize(
    "text",
    [
        "n = " + "[" * 5000 + "]" * 5000,
        "n = " + "{a = " * 5000 + "1" + "}" * 5000,
        "seed" + ".a" * 3000 + " = 1",
        "[design" + ' . "a"' * 40 + "]",
    ],
    ids=["lists", "tables", "key", "header"],
)
def test_deep_nesting_is_refused(tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(ValueError, match="nested too deeply"):
        read_study(tmp_path / "deep.toml")
