"""How a ranking varies over resamples of the individuals, and as they accumulate."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from scipy.special import softmax

from sdebf_jax.checks.partition import Partition, is_quick, split
from sdebf_jax.counts import check_count
from sdebf_jax.display import Displayed
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.probabilities import Probabilities, spaces
from sdebf_jax.inference.spaces.space import by_role, log_model_prior
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.checks.mixed_partition import MixedPartition
    from sdebf_jax.mixed.filtered import Filtered

MAX_REPLICATES = 10_000
FIRM = 0.95  # an inclusion probability that a reader would rely on
SHAKY = 0.75  # and a share of resamples that does not bear it out
LISTED = 3  # models that always get a row
OFTEN = 0.05  # the share of resamples that earns any other one
POINTS = 20  # of the accumulation


class Resampling(NamedTuple):
    """How much resampling is done, which depends on what an evidence costs."""

    replicates: int  # by default
    rivals: int  # how many of the best models compete
    orders: int  # over which the accumulation is averaged


BY_QUADRATURE, BY_SAMPLING = Resampling(200, 32, 8), Resampling(50, 4, 2)
BY_APPROXIMATION = Resampling(100, 32, 4)


class Resampled(NamedTuple):
    """How one model, drift or term fares over the resamples."""

    kind: str  # "model", "drift" or "term"
    name: str
    probability: float  # in the ranking itself
    chosen: float  # the share of resamples whose best model it is, or is part of
    low: float  # the 5% point of its probability over the resamples
    high: float  # and the 95% point


@dataclasses.dataclass(frozen=True, repr=False)
class Stability(Displayed):
    """A bootstrap of a ranking, with the diffusion held fixed.

    Attributes:
        rows: The models that matter, then each drift if there are several, then each term.
        replicates: The number of resamples that could be scored.
        unit: What was resampled: "individuals", or "stretches of time" if they are under five.
        models: How many models competed: the best, and those one term away from the very best.
    """

    rows: tuple[Resampled, ...]
    replicates: int
    unit: str
    models: int

    @property
    def best(self) -> float:
        """The share of resamples in which the ranking's best model comes first."""
        return self.rows[0].chosen

    @property
    def error(self) -> float:
        """The largest Monte Carlo standard error that a share can have."""
        return 0.5 / math.sqrt(self.replicates)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """A notice of what looks certain in the ranking, yet is often not chosen."""
        shaky = [
            f"{row.name!r} ({row.chosen:.0%})"
            for row in self.rows
            if row.kind != "model" and row.probability >= FIRM and row.chosen < SHAKY
        ]
        message = (
            f"These look certain, yet many resamples of the {self.unit} do not choose them: "
            f"{', '.join(shaky)}. Report those shares beside the probabilities."
        )
        return (Notice("unstable", message),) if shaky else ()

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("best", "error", "replicates", "unit")}
        return fields | {"models": self.models, "rows": [row._asdict() for row in self.rows]}

    def to_frame(self) -> "pd.DataFrame":
        """`rows` as a table."""
        import pandas as pd

        return pd.DataFrame(self.rows).set_index(["kind", "name"])


class Accumulation(NamedTuple):
    """Log evidences from so many individuals, or increments: the mean over a few random orders."""

    unit: str
    sizes: np.ndarray  # (points,)
    models: list[Model]  # the best first
    log_evidence: np.ndarray  # (points, models)


def partition_of(ranking: Probabilities) -> "Partition | MixedPartition":
    """The parts that are resampled, or added up."""
    if isinstance(ranking.prepared, Prepared):
        return split(ranking.prepared)
    from sdebf_jax.checks.mixed_partition import MixedPartition  # which plain models do not need

    return MixedPartition(ranking)


def stability(
    ranking: Probabilities,
    replicates: int | None = None,
    seed: int = 0,
    partition: "Partition | MixedPartition | None" = None,
) -> Stability:
    """Score the leading models on resamples of the parts, which are sums with random weights."""
    effort = _effort(ranking)
    replicates = effort.replicates if replicates is None else replicates
    check_count(replicates, "replicates", 1, MAX_REPLICATES)
    partition = partition or partition_of(ranking)
    rivals = _rivals(ranking, effort.rivals)
    models, count = list(rivals), len(partition)
    weights = np.random.default_rng(seed).multinomial(count, [1 / count] * count, replicates)
    mass = partition.log_evidence(weights.astype(float), models, seed) + list(rivals.values())
    mass = mass[np.isfinite(mass).all(axis=1)]
    if not len(mass):
        raise ValueError("These data are too few to resample.")
    chances = softmax(mass, axis=1)  # (resamples, models)

    def resampled(kind: str, name: str, probability: float, holds: list[bool]) -> Resampled:
        low, high = np.quantile(chances @ holds, [0.05, 0.95]).clip(0, 1).tolist()
        chosen = float(np.mean(np.array(holds)[chances.argmax(axis=1)]))
        return Resampled(kind, name, probability, chosen, low, high)

    known = {row.model.name: row.probability for row in ranking.models}
    rows = [
        resampled("model", one.name, known.get(one.name, math.nan), [m is one for m in models])
        for one in models
    ]
    rows = [row for place, row in enumerate(rows) if place < LISTED or row.chosen >= OFTEN]
    if len(ranking.drift_probability) > 1:
        for name, chance in ranking.drift_probability.items():
            rows.append(resampled("drift", name, chance, [m.drift.name == name for m in models]))
    for name, chance in ranking.term_inclusion.items():
        rows.append(resampled("term", name, chance, [name in m.terms for m in models]))
    unit = "individuals" if partition.by_individual else "stretches of time"
    return Stability(tuple(rows), len(mass), unit, len(models))


def accumulation(ranking: Probabilities, partition: "Partition | MixedPartition") -> Accumulation:
    """The evidence of the best few models, and of the best's barest form, as the parts add up."""
    bare = ranking.best.restricted(*by_role(ranking.settings.forced))
    models = list({m.name: m for m in [*(row.model for row in ranking.models[:4]), bare]}.values())
    ends = np.unique(np.linspace(0, len(partition), POINTS + 1).round().astype(int))
    ends = np.union1d(ends[ends > 0], [1])
    rng, orders = np.random.default_rng(ranking.settings.seed), _effort(ranking).orders
    places = np.array([rng.permutation(len(partition)) for _ in range(orders)])
    weights = (places[:, None] < ends[:, None]).astype(float)  # (orders, points, parts)
    counted = partition.individuals if partition.by_individual else partition.increments
    values = partition.log_evidence(np.concatenate(weights), models, ranking.settings.seed)
    values = values.reshape(orders, len(ends), -1).mean(axis=0)
    unit = "individuals" if partition.by_individual else "increments"
    return Accumulation(unit, weights.mean(axis=0) @ counted, models, values)


def _effort(ranking: Probabilities) -> Resampling:
    if not isinstance(ranking.prepared, Prepared):
        return BY_APPROXIMATION
    quick = all(is_quick(ranking.prepared, model) for model in ranking.settings.largest)
    return BY_QUADRATURE if quick else BY_SAMPLING


def _rivals(ranking: Probabilities, most: int) -> dict[Model, float]:
    """The models that compete in each resample, with their log prior probabilities."""
    settings, best = ranking.settings, ranking.models[0]
    leaders = {row.model.drift: row for row in reversed(ranking.models)}
    rows = [*ranking.models[:most], *leaders.values()]
    rivals = {row.model.name: (row.model, math.log(row.prior_probability)) for row in rows}
    optional, forced = settings.terms, settings.forced
    if not isinstance(ranking.prepared, Prepared):  # a constant drift has shifts alone
        data = cast("Filtered", ranking.prepared)
        roles = data.scorer_of(best.model, settings.seed).family.largest
        (space,) = spaces(data, dataclasses.replace(settings, largest=(best.model,)), [roles])
        optional, forced = space.terms, space.forced
    by_size = log_model_prior(settings.model_prior, len(optional))
    present = [term for term in optional if str(term) in best.model.terms]
    zero_drift = best.model.drift.linear and not best.model.drift.size
    for changed in () if zero_drift else optional:
        terms = [term for term in optional if (term in present) != (term == changed)]
        model = best.model.restricted(*by_role([*forced, *terms]))
        odds = by_size[len(terms)] - by_size[len(present)]
        rivals.setdefault(model.name, (model, math.log(best.prior_probability) + odds))
    return dict(rivals.values())
