"""Other packages on one model: a stationary Ornstein-Uhlenbeck process about each one's own level.

    Cov(Y_ij, Y_ik) = between + within exp(-rate |t_ij - t_ik|) + error [j = k],    E Y_ij = mean.

Each takes the times and the readings as (n, m), and its log likelihoods have every constant.
"""

import functools
import math
import multiprocessing
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.runtime import concurrently
from sdebf_jax.threads import cores

APART = 100.0  # between individuals on one time axis, which leaves them independent to rounding
BATCH = 4  # draws in one call of dynamax

# R times its own fits, so that starting it and reading the data are not counted.
NLME = """
library(nlme)
given <- as.numeric(commandArgs(TRUE))
panel <- read.table(file("stdin"), col.names = c("id", "t", "y"))
errors <- corExp(given[1:2], form = ~ t | id, nugget = TRUE)
control <- list(apVar = FALSE, msMaxIter = 500)
seconds <- Inf
for (run in seq_len(given[3])) seconds <- min(seconds, system.time(
  fit <- lme(y ~ 1, panel, ~ 1 | id, errors, method = "ML", control = control)
)[["elapsed"]])
found <- coef(fit$modelStruct$corStruct, unconstrained = FALSE)
shares <- c(1 - found[["nugget"]], found[["nugget"]])
law <- c(fixef(fit), 1 / found[["range"]], getVarCov(fit), fit$sigma^2 * shares)
cat(sprintf("%.17g", c(logLik(fit), seconds, law)))
"""


class Stationary(NamedTuple):
    """The parameters of the formula at the top. The last three are variances."""

    mean: Any
    rate: Any
    between: Any
    within: Any
    error: Any


class Fitted(NamedTuple):
    law: Stationary
    log_likelihood: float
    seconds: float


def celerite(times: np.ndarray, y: np.ndarray, draws: np.ndarray) -> Callable[[], np.ndarray]:
    """celerite2 at `draws` (count, 5), in a process on each core."""
    import celerite2  # noqa: F401

    pool = ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn"))
    share = functools.partial(_celerite, times, y)
    return lambda: np.concatenate(list(pool.map(share, np.array_split(draws, cores()))))


def _celerite(times: np.ndarray, y: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The whole panel is one series for the compiled routines, and nothing large is allocated.

    They whiten the readings and a column of ones, from which the levels integrate in closed form.
    """
    from celerite2 import driver

    t = (times + (np.ptp(times) + APART) * np.arange(len(y))[:, None]).ravel()
    columns, U = np.column_stack([y.ravel(), np.ones(y.size)]), np.ones((y.size, 1))
    d, W, white = np.empty(y.size), np.empty_like(U), np.empty_like(columns)
    found = []
    for mean, rate, between, within, error in draws:
        c, d[:], W[:], white[:] = np.array([rate]), within + error, within, columns
        driver.factor(t, c, d, U, W, d, W)
        driver.solve_lower(t, c, U, W, white, white)
        readings, ones = white.T.reshape(2, *y.shape)
        residuals, precision = readings - mean * ones, 1 / d.reshape(y.shape)
        weighted = ones * precision
        u, V = np.vecdot(weighted, residuals), 1 + between * np.vecdot(weighted, ones)
        squares = np.vecdot(residuals * precision, residuals) - between * u**2 / V
        found.append(np.log(d).sum() + np.sum(squares + np.log(V)))
    return -(np.array(found) + y.size * math.log(2 * math.pi)) / 2


def dynamax(times: np.ndarray, y: np.ndarray, draws: np.ndarray) -> Callable[[], np.ndarray]:
    """dynamax's filter on (X less the level, the level), under `vmap`, in batches on every core."""
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    def individual(law: Stationary, dt: jax.Array, readings: jax.Array) -> jax.Array:
        kept = jnp.exp(-law.rate * dt)[:, None, None]
        first, second = np.diag([1.0, 0.0])[None], np.diag([0.0, 1.0])[None]
        params = make_lgssm_params(
            initial_mean=jnp.array([0, law.mean]),
            initial_cov=jnp.diag(jnp.array([law.within, law.between])),
            dynamics_weights=kept * first + second,
            dynamics_cov=law.within * (1 - kept**2) * first,
            emissions_weights=jnp.ones((1, 2)),
            emissions_cov=law.error.reshape(1, 1),
        )
        return lgssm_filter(params, readings[:, None]).marginal_loglik

    @jax.jit
    @jax.vmap
    def panel(draw: jax.Array) -> jax.Array:
        dt = np.diff(times, prepend=times[:, :1])
        with jax.numpy_rank_promotion("allow"):
            return jax.vmap(individual, (None, 0, 0))(Stationary(*draw), dt, y).sum()

    return lambda: np.concatenate(list(concurrently(panel, draws.reshape(-1, BATCH, 5))))


def nlme(times: np.ndarray, y: np.ndarray, start: Stationary, runs: int) -> Callable[[], Fitted]:
    """R's `lme` by maximum likelihood, from `start`'s correlation and with no standard errors."""
    if not shutil.which("Rscript"):
        raise ModuleNotFoundError(name="Rscript")
    if subprocess.run(["Rscript", "-e", "library(nlme)"], capture_output=True).returncode:
        raise ModuleNotFoundError(name="R's nlme")
    given = 1 / start.rate, start.error / (start.within + start.error), runs
    command = ["Rscript", "-e", NLME, *map(str, given)]
    rows = zip(np.indices(y.shape)[0].flat, times.flat, y.flat, strict=True)
    table = "".join(f"{i} {t} {reading}\n" for i, t, reading in rows)

    def fit() -> Fitted:
        printed = subprocess.check_output(command, input=table, text=True)
        value, seconds, *law = map(float, printed.split())
        return Fitted(Stationary(*law), value, seconds)

    return fit
