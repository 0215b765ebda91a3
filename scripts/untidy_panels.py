"""Simulated panels that break the paper's assumptions, each with what is true of it.

Nothing here uses the package's simulator or its filter. Unless a kind says otherwise,
dX = -X dt + dW, there are 30 individuals of 21 readings 0.1 apart, and they start from N(0, 1).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import sdebf_jax as sb

PARTS = 64  # Euler steps between readings


@dataclasses.dataclass(frozen=True)
class Process:
    """dX = [(rate_i + response_i z) b(X - level_i) + slope_i + shift z] dt + sigma_i dW.

    A pair is the mean and the standard deviation over individuals.
    """

    n: int = 30
    readings: tuple[int, int] = (21, 21)  # the fewest and the most
    step: float = 0.1
    uneven: float = 0.0  # steps are uniform within this share of `step`
    rate: tuple[float, float] = (1.0, 0.0)
    response: tuple[float, float] = (0.0, 0.0)
    slope: tuple[float, float] = (0.0, 0.0)
    shift: float = 0.0
    level_sd: float = 0.0
    sigma: float = 1.0
    log_sigma_sd: float = 0.0
    error: float = 0.0
    start_sd: float = 1.0
    b: Callable[[np.ndarray], np.ndarray] = np.negative
    # What the second group, which is every other individual, has in addition.
    group_rate: float = 0.0
    group_level: float = 0.0
    group_start: float = 0.0
    group_step: float = 0.0

    def panel(self, rng: np.random.Generator) -> sb.Panel:
        """With the covariates group (0 or 1), and z, an autoregression of each one's own."""
        n, m = self.n, self.readings[1]
        group, z = np.arange(n) % 2.0, rng.normal(size=(n, m))
        for j in range(1, m):
            z[:, j] = 0.8 * z[:, j - 1] + 0.6 * z[:, j]
        steps = rng.uniform(1 - self.uneven, 1 + self.uneven, (n, m - 1))
        steps *= (self.step + self.group_step * group)[:, None]
        rate = rng.normal(*self.rate, n) + self.group_rate * (group - 0.5)
        response, slope = rng.normal(*self.response, n), rng.normal(*self.slope, n)
        level = rng.normal(0, self.level_sd, n)
        sigma = self.sigma * np.exp(rng.normal(0, self.log_sigma_sd, n))
        x = np.empty((n, m))
        x[:, 0] = level + self.group_start * group + rng.normal(0, self.start_sd, n)
        level = level + self.group_level * group
        for j in range(m - 1):
            now, dt = x[:, j], steps[:, j] / PARTS
            for noise in rng.normal(size=(PARTS, n)):
                drift = (rate + response * z[:, j]) * self.b(now - level) + self.shift * z[:, j]
                now = now + (drift + slope) * dt + sigma * np.sqrt(dt) * noise
            x[:, j + 1] = now
        y = x + rng.normal(0, self.error, x.shape)
        y[np.arange(m)[None] >= rng.integers(self.readings[0], m + 1, n)[:, None]] = np.nan
        time = np.column_stack([np.zeros(n), steps.cumsum(axis=1)])
        covariates = {"group": np.tile(group[:, None], m), "z": z}
        return sb.Panel.from_arrays(time, y, covariates=covariates)


class Kind(NamedTuple):
    """One row of the table."""

    title: str
    process: Process
    idle: tuple[str, ...] = ("group", "z")
    real: tuple[str, ...] = ()
    truth: tuple[str, str, float] = ("linear", "rate", 1.0)  # a drift, a quantity and its value
    fewest: int | None = None  # individuals, if their number varies from run to run

    def panel(self, rng: np.random.Generator) -> sb.Panel:
        n = int(rng.integers(self.fewest or self.process.n, self.process.n + 1))
        return dataclasses.replace(self.process, n=n).panel(rng)


def _cubic(x: np.ndarray) -> np.ndarray:
    return -(x**3)


_LONG = {"step": 0.7, "uneven": 0.7}
_BROWNIAN = Process(n=100, readings=(2, 3), step=1.0, rate=(0, 0), error=0.5)
KINDS = {
    "clean": Kind("Clean", Process()),
    "levels": Kind("Own levels, sd 1", Process(step=0.3, level_sd=1.0)),
    "rates": Kind("Own rates, sd 0.4", Process(step=0.3, rate=(1, 0.4))),
    "responses": Kind("Own responses to z, sd 0.5", Process(step=0.3, response=(0, 0.5))),
    "sigmas": Kind("Own sigmas, sd 0.4 in logs", Process(log_sigma_sd=0.4)),
    "error": Kind("Measurement error, sd 0.4", Process(error=0.4)),
    "long": Kind("Uneven steps of about 0.7", Process(**_LONG)),
    "all": Kind(
        "All but responses, 61 readings each",
        Process(16, (61, 61), rate=(1, 0.3), level_sd=1.0, log_sigma_sd=0.3, error=0.3, **_LONG),
    ),
    "short": Kind(
        "Levels, error and long steps, 6 readings each",
        Process(96, (6, 6), level_sd=1.0, error=0.3, **_LONG),
    ),
    "curved": Kind(
        "Groups with one drift, -x^3, and different starts",
        Process(b=_cubic, sigma=0.5, start_sd=0.2, group_start=2.0),
        idle=("group",),
        truth=("poly:3", "sigma", 0.5),
    ),
    "spacing": Kind(
        "Groups with one process, read each 0.05 and each 0.4",
        Process(step=0.05, group_step=0.35),
        idle=("group",),
    ),
    "treatment": Kind(
        "A treatment that moves the level by 1",
        Process(step=0.3, level_sd=0.5, group_level=1.0),
        idle=("z",),
        real=("group",),
        truth=("linear", "level:group", 1.0),
    ),
    "lines": Kind(
        "Four noisy visits on individual straight lines",
        Process(readings=(4, 4), step=1.0, rate=(0, 0), slope=(0.5, 0.3), sigma=0.0, error=0.6),
        idle=("group",),
        truth=("linear", "rate", 0.0),
    ),
    "brownian": Kind(
        "Noisy Brownian motion, 2 or 3 readings each",
        _BROWNIAN,
        idle=("group",),
        truth=("linear", "rate", 0.0),
    ),
    "five": Kind("Five readings in all", Process(1, (5, 5), step=0.5), idle=("z",)),
    "few": Kind(
        "Two to ten individuals with their own rates, sd 0.4",
        Process(10, (101, 101), step=0.3, rate=(1, 0.4)),
        idle=("group",),
        fewest=2,
    ),
}
# Real effects on clean panels, of a size that the plain model finds in most runs but not all.
EFFECTS = {
    "z": Process(step=0.3, response=(0.4, 0)),
    "group": Process(step=0.3, group_rate=0.85),
}
