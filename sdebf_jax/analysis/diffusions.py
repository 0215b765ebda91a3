"""Which family of diffusions fits a panel best."""

from collections.abc import Sequence

from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.fitted_diffusion import DiffusionComparison
from sdebf_jax.inference.prepared import masks
from sdebf_jax.inference.sigma.diffusion_choice import compare_families
from sdebf_jax.inference.sigma.estimation import Estimation
from sdebf_jax.model.diffusions import DiffusionLike
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64


@float64()
def compare_diffusions(
    panel: Panel, model: Model | None = None, families: Sequence[DiffusionLike] | None = None
) -> DiffusionComparison:
    """Rank diffusions by their maximised Euler likelihood, with Schwarz's penalty.

    Args:
        panel: The data.
        model: The drift and covariates, best the largest model that you will consider. By default
            the linear drift alone. Its own diffusion and its prior are ignored.
        families: Anything that `diffusion=` takes. By default the five estimated families, and
            the panel's own sigma if it has one.

    >>> from sdebf_jax import example_panel
    >>> families = ["constant", "individual", "sqrt"]
    >>> comparison = compare_diffusions(example_panel(), families=families)
    >>> comparison.best.name, list(comparison.refused)
    ('individual', ['sqrt'])
    """
    model = model or Model()
    if not (isinstance(panel, Panel) and isinstance(model, Model)):
        raise ValueError("compare_diffusions takes a Panel, and a Model such as Model('linear').")
    increments = panel.increments(model.columns, model.transforms)
    largest = masks(increments, model.covariates, model.shifts)
    return compare_families(Estimation(increments, [model.drift], largest), families)[0]
