"""Pure JAX functions that compose with `jit`, `vmap` and `grad`."""

from sdebf_jax.kernels.evidence import log_evidence
from sdebf_jax.kernels.gaussian import integrate_out, project
from sdebf_jax.kernels.interfaces import LogEvidence, Status
from sdebf_jax.kernels.newton import maximum_likelihood
from sdebf_jax.kernels.noise import normals, replicate_key, stream_key
from sdebf_jax.kernels.paths import euler_paths
from sdebf_jax.kernels.prior_draws import prior_draw_evidence
from sdebf_jax.kernels.statistics import (
    Statistics,
    bilinear_log_likelihood,
    ito_sums,
    log_likelihood,
    sufficient_statistics,
)

__all__ = [
    "LogEvidence",
    "Statistics",
    "Status",
    "bilinear_log_likelihood",
    "euler_paths",
    "integrate_out",
    "ito_sums",
    "log_evidence",
    "log_likelihood",
    "maximum_likelihood",
    "normals",
    "prior_draw_evidence",
    "project",
    "replicate_key",
    "stream_key",
    "sufficient_statistics",
]
