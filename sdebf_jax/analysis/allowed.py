"""What a result allowed for, as the allowances turned out on its data."""

from typing import TYPE_CHECKING, Any, cast

from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.model.allowances import AUTO, OWN
from sdebf_jax.wording import listed

if TYPE_CHECKING:
    from sdebf_jax.mixed.filtered import Filtered

PLAIN = (
    "Allowed for nothing beyond the paper's model: shared coefficients, exact readings and short "
    "steps."
)
FELL_BACK = (
    " The start fell back to 'first', since the first readings are all alike or follow from the "
    "covariates."
)


def allowed(data: Comparable) -> dict[str, Any]:
    """What the JSON holds under "allowances". A spread is "auto" unless it was given."""
    asked, start = data.allowances, "first"
    spreads: dict[str, float | None]
    if isinstance(data, Prepared):
        spreads = {} if data.noise.factors is None else {"sigma": None}
    else:
        setting = cast("Filtered", data).setting
        spreads, start = dict(setting.own), "free" if setting.free_start else "first"
        for name, columns in data.increments.groups.items():
            spreads.update((name, one.sd) for one in setting.responses if one.column in columns)

    own = [name for name in OWN if name in spreads]
    if responses := [name for name in spreads if name not in OWN]:
        own.append(f"response to {listed(responses)}")
    parts = {
        f"each individual's own {listed(own)}": own,
        "measurement error": asked.measurement_error,
        f"a sigma that depends on {listed(asked.sigma_covariates)}": asked.sigma_covariates,
        "long steps": asked.transition == "exact",
        "a free start": start == "free",
    }
    made = "; ".join(part for part, applies in parts.items() if applies)
    text = f"Allowed for: {made}." if made else PLAIN
    return {
        "random": {name: AUTO if sd is None else sd for name, sd in spreads.items()},
        "measurement_error": asked.measurement_error,
        "transition": asked.transition,
        "start": start,
        "sigma_covariates": list(asked.sigma_covariates),
        "text": text + FELL_BACK if start != asked.start else text,
    }
