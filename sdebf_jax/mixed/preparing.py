"""Make a panel ready for some models: reduce it if they are the paper's, or else filter it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.prepared import Comparable, Prepared, check_transforms, masks, reduced
from sdebf_jax.model import diffusions, priors
from sdebf_jax.model.allowances import AUTO, OWN, PAPER, Allowances
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.wording import fold

if TYPE_CHECKING:
    from sdebf_jax.mixed.filtered import Filtered

MAX_COLUMNS = 200


@float64()
def prepare(panel: Panel, *models: Model) -> "Prepared | Filtered":
    """Make a panel ready for these models, and for any that drop some of their terms.

    All of them then use the same increments, diffusion and allowances. Pass the result in place of
    the panel to `evidence`, `bayes_factor` or `fit`. Plain models then cost nothing more for a
    larger n, and others share what has been computed.

    Args:
        panel: The data.
        *models: One or more, which must agree on the diffusion, the allowances and each transform.

    >>> from sdebf_jax import example_panel
    >>> print(prepare(example_panel(), Model("linear", ["night"], diffusion=1.4)))
    52 individuals, 8,643 increments; sigma 1.4, given; time in hours
    """
    if not isinstance(panel, Panel):
        raise ValueError(
            f"Expected a Panel, not {type(panel).__name__}. Use read_panel or Panel.from_arrays."
        )
    if not models or not all(isinstance(model, Model) for model in models):
        raise ValueError("Expected one or more Models, such as Model('linear', ['rain']).")
    diffusion, allowances = _shared(models, panel.sigma is not None)
    transforms = {name: g for model in models for name, g in model.transforms.items()}
    check_transforms(models, transforms)
    covariates = [name for model in models for name in model.covariates]
    shifts = [name for model in models for name in model.shifts]
    columns = list(dict.fromkeys(covariates + shifts))
    others = [name for name, _ in allowances.random if name not in (AUTO, *OWN)]
    for name in (*others, *allowances.sigma_covariates):
        columns += [] if fold(name) in map(fold, columns) else [name]
    increments = panel.increments(columns, transforms, keep_gaps=allowances.transition == "exact")
    if len(increments.names) > MAX_COLUMNS:
        raise ValueError(
            f"The covariates make {len(increments.names)} columns; the limit is {MAX_COLUMNS}."
        )
    drifts = list(dict.fromkeys(model.drift for model in models))
    largest = masks(increments, covariates, shifts)
    if allowances == PAPER and not any(drift.timed for drift in drifts):
        return reduced(increments, largest, transforms, drifts, diffusion)

    from sdebf_jax.mixed.filtered import Filtered  # so that plain models need not import it
    from sdebf_jax.mixed.readings import Readings
    from sdebf_jax.mixed.setting import Setting

    if any(isinstance(model.prior, priors.Paper) for model in models):
        raise ValueError("The paper's prior is for the paper's model. Leave the allowances out.")
    if diffusion is None:
        unknown = "constant" if allowances.plain else "auto"
        diffusion = diffusions.get(unknown if panel.sigma is None else "column")
    if diffusion.name == "column" and panel.sigma is None:
        raise ValueError("This panel has no sigma column. Name one when reading it.")
    readings, stated = Readings(increments), isinstance(models[0].prior, priors.Each)
    setting = Setting(readings, allowances, largest, diffusion, readings.units, stated)
    return Filtered.of(increments, transforms, setting, drifts)


def prepared_for(data: Panel | Comparable, *models: Model) -> "Prepared | Filtered":
    """`data` itself if it is already prepared, once it is seen to suit the models."""
    if not isinstance(data, Comparable):
        return prepare(data, *models)
    check_transforms(models, data.transforms)
    for model in models:
        wanted, had = model.diffusion, vars(data.allowances)
        if wanted is not None and not (
            wanted.name in (data.noise.family, "auto")
            and wanted.scale in (None, data.noise.scale)
            and (wanted.power in (None, data.noise.power) or wanted.name == "auto")
        ):
            raise ValueError(f"These data were prepared with another diffusion: {data.noise}.")
        asked = model.stated_allowances | ({"plain": True} if model.plain else {})
        if differ := [name for name, value in asked.items() if had[name] != value]:
            raise ValueError(
                f"These data were prepared with another value of {differ[0]}. Pass the panel."
            )
    return cast("Prepared | Filtered", data)


def _shared(
    models: Sequence[Model], sigma_column: bool
) -> tuple[diffusions.Diffusion | None, Allowances]:
    """The diffusion and the allowances, each from whichever models state it."""
    stated: dict[str, Any] = {}
    for model in models:
        own = model.stated_allowances | ({"diffusion": model.diffusion} if model.diffusion else {})
        for name, value in own.items():
            if stated.setdefault(name, value) == value:
                continue
            if name == "diffusion":
                raise ValueError(
                    "Models with different diffusions have no Bayes factor. "
                    "Choose one diffusion for all, with compare_diffusions if need be."
                )
            raise ValueError(
                f"Models that are compared share their allowances, but {name} differs."
            )
    plain = any(model.plain or isinstance(model.prior, priors.Paper) for model in models)
    together = Model(plain=plain, **stated)
    return together.diffusion, together.allowances(sigma_column)
