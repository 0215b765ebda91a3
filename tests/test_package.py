"""The public names, and what importing them costs."""

import ast
import inspect
import subprocess
import sys

import pytest

import sdebf_jax as sb
from scripts import reference


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", sb.__all__)
def test_public_names_load_and_are_documented(name):
    # A dataclass makes up a __doc__ of its own, so look at the source.
    value = getattr(sb, name)
    tree = ast.parse(inspect.getsource(value))
    assert ast.get_docstring(tree if inspect.ismodule(value) else tree.body[0])


def test_imports_are_light_and_leave_the_public_names_alone():
    python("""
import importlib, inspect, pkgutil, sys
import sdebf_jax as sb
assert not {"jax", "numpy"} & set(sys.modules)
assert str(sb.select(sb.example_panel(), plain=True)).startswith("Verdict")
assert not {"matplotlib", "jinja2"} & set(sys.modules)
for module in pkgutil.walk_packages(sb.__path__, "sdebf_jax."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
modules = {name for name in sb.__all__ if inspect.ismodule(getattr(sb, name))}
assert modules == {"diffusions", "drifts", "kernels", "methods", "priors"}
""")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'selct'"):
        sb.selct  # noqa: B018


def test_the_reference_is_current():
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.page(), "Run python -m scripts.reference."
    assert all(f"`{name}`" in written or f"## {name}\n" in written for name in sb.__all__)
