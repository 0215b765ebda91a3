"""The Python call that reproduces a ranking."""

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.model import allowances, diffusions, priors


def recipe(ranking: Ranking) -> str:
    """Code that runs as it stands, given `panel` and any functions of the user's own."""
    settings, model = ranking.settings, ranking.settings.largest[0]
    # Prepared data bring allowances that the models need not state.
    implied = vars(model.allowances(ranking.prepared.increments.panel.sigma is not None))
    brought = {k: v for k, v in vars(ranking.prepared.allowances).items() if v != implied[k]}
    arguments: dict[str, object] = {
        "multipliers": [term.covariate for term in settings.terms if not term.shift],
        "drifts": [one.drift.name for one in settings.largest],
        "shifts": [term.covariate for term in settings.terms if term.shift],
        "always": [str(term) for term in settings.forced],
        "model_prior": settings.model_prior,
        "seed": settings.seed,
        "top": settings.top,
        "strategy": settings.strategy,
        **model.stated_allowances,
        **brought,
        **({"plain": True} if model.plain else {}),
    }
    lines = [f"{name}={value!r}" for name, value in arguments.items() if value != []]
    imports = ["import sdebf_jax as sb"]
    if isinstance(model.prior, priors.Each):
        imports += ["from math import inf", "from sdebf_jax.model.priors import Marginal"]
    lines.append(f"prior=sb.priors.{model.prior!r}")
    if model.diffusion is not None:
        lines.append(f"diffusion=sb.diffusions.{model.diffusion!r}")
    elif model.plain and model.allowances() == allowances.PAPER:  # it may have been prepared
        lines.append(f"diffusion=sb.diffusions.{_implied(ranking)!r}")
    lines.append(f"method=sb.methods.{settings.method!r}")
    if model.transforms:
        named = (f"{name!r}: {getattr(g, '__name__', 'g')}" for name, g in model.transforms.items())
        lines.append(f"transforms={{{', '.join(named)}}}")
    call = "".join(f"    {line},\n" for line in ["panel", *lines])
    header = [*imports, "", f"# panel is {ranking.prepared.increments.panel!r}".replace("\n", " ")]
    return "\n".join([*header, f"ranking = sb.select(\n{call})"])


def _implied(ranking: Ranking) -> diffusions.Diffusion:
    """The diffusion that the data were prepared under."""
    fitted = ranking.prepared.noise
    scale = None if fitted.scale_estimated else fitted.scale
    power = fitted.power if fitted.power_error is None else None
    return diffusions.Diffusion(fitted.family, scale, power)
