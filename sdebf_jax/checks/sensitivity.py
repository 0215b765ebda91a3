"""How a ranking moves when the prior's scale changes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from sdebf_jax.display import Displayed
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.probabilities import Probabilities, Settings, rank
from sdebf_jax.notices import Notice

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.mixed.filtered import Filtered

FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)
FOLLOWED = 5  # of the ranking's best models
DRAWS = 4096  # the most for each model with allowances, under another prior


class Followed(NamedTuple):
    """One probability under each prior."""

    kind: str  # "model", "drift" or "term"
    name: str
    values: list[float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Displayed):
    """One ranking under priors of several widths. Each list has an entry for each factor.

    Attributes:
        factors: What the prior's scale was multiplied by.
        best: The name of the most probable model.
        probability: That of the original's best models, and of any that comes first. It is NaN
            where a large space did not keep the model among its top.
        inclusion: That of each optional term.
        drift_probability: That of each drift.
        stable: Whether the original's best model comes first under every factor.
        warnings: A change of winner, and anything unreliable under another prior.
        rankings: The whole rankings.
    """

    factors: tuple[float, ...]
    best: list[str]
    probability: dict[str, list[float]]
    inclusion: dict[str, list[float]]
    drift_probability: dict[str, list[float]]
    stable: bool
    warnings: tuple[Notice, ...]
    rankings: tuple[Probabilities, ...]

    def rows(self) -> list[Followed]:
        """The models' probabilities, then the drifts' if there are several, then the terms'."""
        drifts = self.drift_probability if len(self.drift_probability) > 1 else {}
        kinds = {"model": self.probability, "drift": drifts, "term": self.inclusion}
        return [Followed(kind, *row) for kind, rows in kinds.items() for row in rows.items()]

    def to_frame(self) -> "pd.DataFrame":
        """`rows`, with a column for each factor."""
        import pandas as pd

        rows = [[kind, name, *values] for kind, name, values in self.rows()]
        frame = pd.DataFrame(rows, columns=["kind", "name", *self.factors])
        return frame.set_index(["kind", "name"])

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "rankings"}
        warnings = [notice._asdict() for notice in self.warnings]
        return fields | {"factors": list(self.factors), "warnings": warnings}


def sensitivity(ranking: Probabilities, factors: Sequence[float] = FACTORS) -> Sensitivity:
    """Rank again with the prior's scale multiplied by each factor, without another pass.

    >>> from sdebf_jax import example_panel, select
    >>> ranking = select(example_panel(), ["night"], plain=True)
    >>> min(sensitivity(ranking).inclusion["night"]) > 0.99
    True
    """
    if not len(factors) or not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"factors must be one or more positive numbers, not {factors!r}.")
    rankings = tuple(_widened(ranking, factor) for factor in factors)
    best = [other.best.name for other in rankings]
    chances = [{row.model.name: row.probability for row in other.models} for other in rankings]
    followed = dict.fromkeys([*(row.model.name for row in ranking.models[:FOLLOWED]), *best])
    notices = [
        Notice(notice.code, f"With the prior's scale times {factor:g}: {notice.message}")
        for factor, other in zip(factors, rankings, strict=True)
        for notice in other.notices
        if notice.code in ("unreliable", "not_converged") and other is not ranking
    ]
    if any(other.settings.method != ranking.settings.method for other in rankings):
        error = max(other.inclusion_error for other in rankings)
        message = (
            f"Under other priors each model has at most {DRAWS:,} draws, so these probabilities "
            f"have numerical errors of about {error:.1g}."
        )
        notices.append(Notice("fewer_draws", message))
    upsets = [
        f"{name} at {factor:g}"
        for factor, name in zip(factors, best, strict=True)
        if name != ranking.best.name
    ]
    if upsets:
        message = (
            f"The best model depends on the prior's scale. It is {'; '.join(upsets)} times that "
            "scale. Rely on the inclusion probabilities that stay put."
        )
        notices.append(Notice("prior_sensitive", message))
    return Sensitivity(
        factors=tuple(map(float, factors)),
        best=best,
        probability={name: [row.get(name, math.nan) for row in chances] for name in followed},
        inclusion={
            term: [other.term_inclusion[term] for other in rankings]
            for term in ranking.term_inclusion
        },
        drift_probability={
            drift: [other.drift_probability[drift] for other in rankings]
            for drift in ranking.drift_probability
        },
        stable=not upsets,
        warnings=tuple(notices),
        rankings=rankings,
    )


def ranked_again(ranking: Probabilities, settings: Settings) -> Probabilities:
    """The same data under other settings, with fewer draws where each runs the filter."""
    if isinstance(ranking.prepared, Prepared):
        return rank(ranking.prepared, settings)
    if isinstance(method := settings.method, methods.Auto | methods.Importance):
        method = dataclasses.replace(method, draws=min(method.draws, DRAWS))
    return cast("Filtered", ranking.prepared).rank(dataclasses.replace(settings, method=method))


def _widened(ranking: Probabilities, factor: float) -> Probabilities:
    if factor == 1:
        return ranking
    largest = tuple(
        dataclasses.replace(model, prior=model.prior.widened(factor))
        for model in ranking.settings.largest
    )
    found = ranked_again(ranking, dataclasses.replace(ranking.settings, largest=largest))
    return dataclasses.replace(ranking, **vars(found))  # of the original's own class
