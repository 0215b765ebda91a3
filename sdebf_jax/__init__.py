"""Bayes factors for panels of stochastic differential equations, on JAX.

Importing the package changes no setting and loads nothing heavy: each name loads on first use.
The imports below are the one list of public names, for type checkers and for `__getattr__` alike.
"""

import ast
import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdebf_jax import kernels as kernels
    from sdebf_jax.analysis.diffusions import compare_diffusions as compare_diffusions
    from sdebf_jax.analysis.evidence import BayesFactor as BayesFactor
    from sdebf_jax.analysis.evidence import Evidence as Evidence
    from sdebf_jax.analysis.evidence import bayes_factor as bayes_factor
    from sdebf_jax.analysis.evidence import evidence as evidence
    from sdebf_jax.analysis.fit import fit as fit
    from sdebf_jax.analysis.fit_result import Fit as Fit
    from sdebf_jax.analysis.likelihood import log_likelihood as log_likelihood
    from sdebf_jax.analysis.ranking import Ranking as Ranking
    from sdebf_jax.analysis.selection import select as select
    from sdebf_jax.checks.diagnosis import Diagnosis as Diagnosis
    from sdebf_jax.checks.diagnosis import check as check
    from sdebf_jax.data.example import example_panel as example_panel
    from sdebf_jax.data.panel import Panel as Panel
    from sdebf_jax.data.reading import read_panel as read_panel
    from sdebf_jax.fitting.posterior import Posterior as Posterior
    from sdebf_jax.fitting.posterior import posterior as posterior
    from sdebf_jax.inference.estimators import methods as methods
    from sdebf_jax.mixed.preparing import prepare as prepare
    from sdebf_jax.model import diffusions as diffusions
    from sdebf_jax.model import drifts as drifts
    from sdebf_jax.model import priors as priors
    from sdebf_jax.model.design import CovariateSDE as CovariateSDE
    from sdebf_jax.model.design import Design as Design
    from sdebf_jax.model.design import Truth as Truth
    from sdebf_jax.model.design import Uniform as Uniform
    from sdebf_jax.model.model import Model as Model
    from sdebf_jax.runtime import device as device
    from sdebf_jax.studies.grid_result import GridSweep as GridSweep
    from sdebf_jax.studies.limit import Limit as Limit
    from sdebf_jax.studies.limit import kl_rate as kl_rate
    from sdebf_jax.studies.loading import load_sweep as load_sweep
    from sdebf_jax.studies.paper import paper as paper
    from sdebf_jax.studies.result import Sweep as Sweep
    from sdebf_jax.studies.simulate import simulate as simulate
    from sdebf_jax.studies.study_file import Study as Study
    from sdebf_jax.studies.study_file import read_study as read_study
    from sdebf_jax.studies.sweep import sweep as sweep
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _HOMES[name] == __name__:
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(__import__(_HOMES[name], fromlist=[name]), name)  # from home import name


def __dir__() -> list[str]:
    return __all__


def _homes() -> dict[str, str]:
    """The module that each public name is imported from above."""
    source = ast.parse(pkgutil.get_data(__name__, "__init__.py") or "")
    block = next(node for node in source.body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


__version__ = "0.1.0"
_HOMES = _homes()
__all__ = sorted(_HOMES)
