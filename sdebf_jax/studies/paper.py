"""The simulation study of Section 7 of Maitra and Bhattacharya (arXiv 1503.09011)."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sdebf_jax.analysis.likelihood import log_likelihood
from sdebf_jax.counts import check_count
from sdebf_jax.data.panel import Panel
from sdebf_jax.display import Displayed
from sdebf_jax.inference.estimators import results
from sdebf_jax.inference.prepared import as_plain
from sdebf_jax.inference.scoring import score
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.mixed.preparing import prepare
from sdebf_jax.model import priors
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64
from sdebf_jax.studies.rates import wilson
from sdebf_jax.studies.simulate import simulate

if TYPE_CHECKING:
    import pandas as pd

INDIVIDUALS = 15
POINTS = 500
NAMES = ("z1", "z2", "z3")
MODELS = tuple(itertools.product((0, 1), repeat=3))  # in the tables' order; the last is true
PRIOR_SDS = (0.8, 0.1)  # of cases 1 and 2
TABLE_7_1 = (-3.25214, -1.39209, -3.31954, -1.11729, -3.40378, -1.22529, -3.46790)
TABLE_7_2 = (2.42430, 4.29608, 1.75213, 4.84717, 1.56242, 4.92628, 0.47111, 5.84665)
MAX_REPLICATES = 10**5


class Row(NamedTuple):
    """One line of a table, in nats for each individual."""

    model: tuple[int, ...]
    value: float
    error: float
    reliable: bool
    published: float


class Frequency(NamedTuple):
    """How often a conclusion held, with its binomial error and a 95% Wilson interval."""

    held: int
    replicates: int
    share: float
    error: float
    low: float
    high: float

    @classmethod
    def of(cls, outcomes: np.ndarray) -> "Frequency":
        n, held = len(outcomes), np.sum(outcomes)
        share, low, high = wilson(held, n).tolist()
        return cls(int(held), n, share, math.sqrt(share * (1 - share) / n), low, high)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PaperStudy(Displayed):
    """Both tables for the first replicate, and how often their conclusions hold in all.

    Attributes:
        seed: The seed.
        truth: The first replicate's true drift.
        case1: log I_15 / 15 of each wrong model against the true parameters, as in Table 7.1.
        case2: The log evidence / 15 of each model, as in Table 7.2.
        frequencies: "case1": all seven values are negative. "case2": the true model is highest.
        values: (replicates, 2, 8): every replicate's values, the true model's in case 1 too.
        warnings: Any evidences that were unreliable.
    """

    seed: int
    truth: Truth
    case1: list[Row]
    case2: list[Row]
    frequencies: dict[str, Frequency]
    values: np.ndarray
    warnings: tuple[Notice, ...]

    def to_frame(self) -> "pd.DataFrame":
        """The rows of both tables."""
        import pandas as pd

        cases = enumerate((self.case1, self.case2), 1)
        return pd.DataFrame(
            [{"case": case, **row._asdict()} for case, rows in cases for row in rows]
        )

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf paper --json` prints."""
        return {
            "case1": [row._asdict() for row in self.case1],
            "case2": [row._asdict() for row in self.case2],
            "seed": self.seed,
            "truth": {"xi": dict(self.truth.xi), "beta": self.truth.beta.tolist()},
            "replicates": len(self.values),
            "frequencies": {case: found._asdict() for case, found in self.frequencies.items()},
            "warnings": [notice._asdict() for notice in self.warnings],
        }


def paper_panel(seed: int = 0, replicate: int = 0) -> tuple[Panel, Truth]:
    """One draw of the whole design: true coefficients, covariates (7.2) and paths (7.1)."""
    rng = np.random.default_rng([seed, replicate])
    xi = rng.normal(rng.normal(size=6), 0.001)
    theta = rng.normal(0, 0.01, 4)
    drifts = [(theta[0], theta[1]), (theta[2], 0.0), (0.0, theta[3])]
    design = Design(
        steps=POINTS - 1,
        sigma=10.0 + 5 * np.arange(INDIVIDUALS),
        covariates={
            name: CovariateSDE(drift, shared=True, standardise=True)
            for name, drift in zip(NAMES, drifts, strict=True)
        },
    )
    truth = Truth("linear", xi[4:], dict(zip(("intercept", *NAMES), xi[:4], strict=True)))
    return simulate(design, truth, INDIVIDUALS, seed=int(rng.integers(2**32))), truth


@float64()
def paper(seed: int = 0, replicates: int = 1) -> PaperStudy:
    """Run Section 7.1. Each replicate draws its own truth, covariates and paths.

    Args:
        seed: Fixes all draws.
        replicates: How many to count the conclusions over. The tables show the first.

    >>> study = paper(seed=1)
    >>> len(study.case1), study.case2[-1].model, study.case2[-1].published
    (7, (1, 1, 1), 5.84665)
    """
    check_count(seed, "seed", 0, 2**63 - 1)
    check_count(replicates, "replicates", 1, MAX_REPLICATES)
    scores = results.stack([_both_cases(*paper_panel(seed, r)) for r in range(replicates)])
    values, errors = scores.value / INDIVIDUALS, scores.error / INDIVIDUALS
    first = zip(*(x[0].tolist() for x in (values, errors, scores.reliable)), strict=True)
    case1, case2 = (
        list(map(Row, MODELS, *columns, published))
        for columns, published in zip(first, (TABLE_7_1, TABLE_7_2), strict=True)
    )
    frequencies = {
        "case1": Frequency.of((values[:, 0, :-1] < 0).all(axis=1)),
        "case2": Frequency.of(values[:, 1].argmax(axis=1) == len(MODELS) - 1),
    }
    notices = []
    if doubtful := np.count_nonzero(~scores.reliable.all(axis=(1, 2))):
        message = (
            f"{doubtful} of {replicates} replicates have an unreliable evidence. All are counted."
        )
        notices.append(Notice("unreliable", message))
    truth = paper_panel(seed)[1]
    return PaperStudy(seed, truth, case1, case2, frequencies, values, tuple(notices))


def _both_cases(panel: Panel, truth: Truth) -> LogEvidence:
    """(2, 8): log I_n under the wide prior, and the log evidence under the narrow one."""
    full = Model("linear", NAMES)
    prepared = as_plain(prepare(panel, full))
    summary, subsets = prepared.summary(full.drift), Subsets.of(np.array(MODELS))
    centred = [prepared.prior(priors.paper(sd), full.drift) for sd in PRIOR_SDS]
    both = results.stack([score(summary, subsets, prior) for prior in centred])
    both.value[0] -= log_likelihood(prepared, full, beta=truth.beta, xi=truth.xi)
    return both
