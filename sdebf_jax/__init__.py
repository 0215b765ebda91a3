"""Bayes factors for panels of stochastic differential equations, on JAX.

Importing the package changes no setting and loads nothing heavy: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdebf_jax import kernels as kernels
    from sdebf_jax.analysis.diffusions import compare_diffusions as compare_diffusions
    from sdebf_jax.analysis.evidence import BayesFactor as BayesFactor
    from sdebf_jax.analysis.evidence import Evidence as Evidence
    from sdebf_jax.analysis.evidence import bayes_factor as bayes_factor
    from sdebf_jax.analysis.evidence import evidence as evidence
    from sdebf_jax.analysis.fit import Fit as Fit
    from sdebf_jax.analysis.fit import fit as fit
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
    from sdebf_jax.inference.prepared import prepare as prepare
    from sdebf_jax.model import diffusions as diffusions
    from sdebf_jax.model import drifts as drifts
    from sdebf_jax.model import priors as priors
    from sdebf_jax.model.design import CovariateSDE as CovariateSDE
    from sdebf_jax.model.design import Design as Design
    from sdebf_jax.model.design import Truth as Truth
    from sdebf_jax.model.design import Uniform as Uniform
    from sdebf_jax.model.model import Model as Model
    from sdebf_jax.studies.limit import Limit as Limit
    from sdebf_jax.studies.limit import kl_rate as kl_rate
    from sdebf_jax.studies.paper import paper as paper
    from sdebf_jax.studies.result import Sweep as Sweep
    from sdebf_jax.studies.simulate import simulate as simulate
    from sdebf_jax.studies.study_file import Study as Study
    from sdebf_jax.studies.study_file import read_study as read_study
    from sdebf_jax.studies.sweep import sweep as sweep

__version__ = "0.1.0"

_HOMES = {
    "kernels": "kernels",
    "example_panel": "data.example",
    "Panel": "data.panel",
    "read_panel": "data.reading",
    "methods": "inference.estimators.methods",
    "Diagnosis": "checks.diagnosis",
    "check": "checks.diagnosis",
    "compare_diffusions": "analysis.diffusions",
    "BayesFactor": "analysis.evidence",
    "Evidence": "analysis.evidence",
    "bayes_factor": "analysis.evidence",
    "evidence": "analysis.evidence",
    "log_likelihood": "analysis.likelihood",
    "Fit": "analysis.fit",
    "fit": "analysis.fit",
    "Posterior": "fitting.posterior",
    "posterior": "fitting.posterior",
    "paper": "studies.paper",
    "Ranking": "analysis.ranking",
    "select": "analysis.selection",
    "prepare": "inference.prepared",
    "diffusions": "model.diffusions",
    "drifts": "model.drifts",
    "priors": "model.priors",
    "Model": "model.model",
    "CovariateSDE": "model.design",
    "Design": "model.design",
    "Truth": "model.design",
    "Uniform": "model.design",
    "sweep": "studies.sweep",
    "Sweep": "studies.result",
    "kl_rate": "studies.limit",
    "Limit": "studies.limit",
    "read_study": "studies.study_file",
    "Study": "studies.study_file",
    "simulate": "studies.simulate",
}
_MODULES = {"diffusions", "drifts", "kernels", "methods", "priors"}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return module if name in _MODULES else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
