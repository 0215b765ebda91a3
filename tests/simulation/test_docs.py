"""The examples of docs/simulation.md run, and the paths that it names exist."""

import pkgutil
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "simulation.md").read_text()


@pytest.mark.slow
def test_the_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert len(names["panel"].ids) == 200
    assert names["u"].shape == (60, 2, 2)
    assert names["paths"].state.shape == (501, 3)


def test_each_path_is_the_home_of_what_it_names():
    paths = set(re.findall(r"`(?:sdebf_jax\.)?((?:studies|kernels)\.\w+\.\w+)", PAGE))
    assert paths
    paths |= {f"studies.stream.{name}" for name in re.findall(r"\bstream\.(\w+)[(`]", PAGE)}
    for path in paths:
        home = pkgutil.resolve_name(f"sdebf_jax.{path}").__module__
        assert home == f"sdebf_jax.{path.rpartition('.')[0]}"


@pytest.mark.slow
def test_the_example_of_a_grid_runs():
    page, names = (DOCS / "grids.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(names["result"].to_frame()) == 4 * 2 * 20 * 2


@pytest.mark.slow
def test_the_example_of_imperfect_data_runs():
    page, names = (DOCS / "imperfect.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(names["panel"].state) == 50 * 11
    assert names["limit"].closest.beta == pytest.approx([0.26, -0.43], abs=0.01)
