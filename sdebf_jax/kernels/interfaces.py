"""What an estimator knows of a likelihood and a prior, and what it returns.

Likelihoods and priors are pytrees, written for one point. Batches come from `vmap`.
"""

import enum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax


class Params(NamedTuple):
    """Coefficients of the drift (xi . g) b(x; beta) + shifts . h, for regressors g and h."""

    xi: Any  # (M,)
    shifts: Any  # (S,)
    beta: Any  # (k,)
    nuisance: Any = None  # any pytree of further parameters


class Quadratic(NamedTuple):
    """log L = constant + a.e - e'Ae / 2 in the linear coefficients e = (xi, shifts)."""

    a: jax.Array  # (M + S,)
    A: jax.Array  # (M + S, M + S)
    constant: Any = 0.0


class Likelihood(Protocol):
    """One model of one data set."""

    def __call__(self, params: Params) -> jax.Array:
        """The log likelihood against zero drift. It is not finite where the drift is undefined."""


@runtime_checkable
class ConditionallyGaussian(Likelihood, Protocol):
    """A likelihood whose linear coefficients an estimator can integrate out exactly."""

    def quadratic(self, beta: jax.Array, nuisance: Any = None) -> Quadratic:
        """The log likelihood of (xi, shifts), given the rest."""


class Prior(Protocol):
    """A proper prior: a law on coordinates z of about unit scale, and a map from z to `Params`."""

    @property
    def free(self) -> Any:
        """(d,) bool: the entries of z that have an effect. The others may be left at zero."""

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Independent draws of z, shape (d, count)."""

    def log_density(self, z: jax.Array) -> jax.Array:
        """(d,): terms whose sum over the free entries is the log density of z."""

    def params(self, z: jax.Array) -> Params:
        """The coefficients at z, shape (d,)."""

    def linear_part(self, params: Params) -> tuple[jax.Array, jax.Array] | None:
        """The means and sds (M + S,) of (xi, shifts) given the rest, or None if not normal.

        If they are, they are independent and equal to mean + sd * z[:M + S].
        """


class Status(enum.IntEnum):
    """Why an evidence is not reliable."""

    OK = 0
    INACCURATE = 1  # the error is above the method's tolerance, but can be believed
    FEW_DRAWS = 2  # too few draws carry the weight
    HEAVY_TAIL = 3  # the importance weights fail the Pareto check
    INCOMPLETE_SEARCH = 4  # new starts kept finding new modes
    RUNS_DISAGREE = 5  # independent runs of SMC scatter widely, or did not finish
    NOT_FINITE = 6
    UNDEFINED_DRIFT = 7  # on the data, at every draw from the prior
    COLLINEAR_DRIFT = 8  # so the default prior does not exist
    EXPLODED = 9  # a simulated path overflowed
    REFUSED = 10  # in a sweep: the method or the prior does not suit the model


class Estimator(enum.IntEnum):
    """How an evidence was computed."""

    NONE = 0
    EXACT = 1
    QUADRATURE = 2
    IMPORTANCE = 3
    SMC = 4
    PRIOR = 5
    APPROXIMATION = 6  # normal, for an improbable model of a large panel


class LogEvidence(NamedTuple):
    """A log marginal likelihood, in nats. In a batch, every field has the batch's shape.

    Attributes:
        value: The estimate.
        error: Its standard error, or a cautious bound for quadrature.
        ess: The effective number of draws, or NaN where there is none.
        status: A `Status`. Use `value` only where it is 0.
        estimator: An `Estimator`.
    """

    value: Any
    error: Any
    ess: Any
    status: Any
    estimator: Any

    @property
    def reliable(self) -> Any:
        """Whether the status is 0."""
        return self.status == Status.OK.value


class Method(Protocol):
    """An estimator of the evidence: a frozen dataclass of its settings."""

    def __call__(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> LogEvidence: ...
