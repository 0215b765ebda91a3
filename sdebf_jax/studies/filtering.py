"""A study's models with allowances, which have no sufficient statistics.

Each data set is simulated again when it is scored, so only one is held at a time.
"""

import dataclasses

import numpy as np

from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.interfaces import LogEvidence, Method
from sdebf_jax.mixed.framed import Framed
from sdebf_jax.mixed.scoring import CLOSELY
from sdebf_jax.model import diffusions
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.recording import pilot_size
from sdebf_jax.studies.simulate import individuals
from sdebf_jax.studies.system import build_system

MAX_BYTES = 2**31  # that one data set may take while it is filtered
AIM = CLOSELY._replace(error=0.05)
_FEWEST_IN_FRAME = 8


class Filtering:
    """One model with allowances, for the data of one design, truth and seed."""

    @float64()
    def __init__(self, design: Design, truth: Truth, model: Model, seed: int) -> None:
        self.design, self.truth, self.seed = design, truth, seed
        given = design.diffusion
        # Exact transitions follow sigma's shape between readings, if those are the very states.
        varies = bool(given.power or given.of_state)
        self._follows = varies and model.transition == "exact" and not design.measurement_error
        if self._follows:
            column = diffusions.column()
            diffusion = dataclasses.replace(column, power=given.power, of_state=given.of_state)
            model = dataclasses.replace(model, diffusion=diffusion)
        size = max(pilot_size(design), _FEWEST_IN_FRAME)
        self.framed = Framed(self.data_set(0, size, purpose="pilot")[0], model)

    @property
    def most_individuals(self) -> int:
        """In one data set."""
        return int(MAX_BYTES / self.framed.bytes_per_individual)

    def refuse_if_too_large(self, n: int, what: str) -> None:
        if n > self.most_individuals:
            raise ValueError(
                f"Model {self.framed.model.name!r} has allowances, so it needs a whole data set in "
                f"memory. The limit of {MAX_BYTES >> 30} GiB holds {self.most_individuals:,} of "
                f"these individuals, and {what} is {n:,}. Take fewer, or fewer readings of each."
            )

    def data_set(
        self, replicate: int, n: int, purpose: str = "", halved: bool = False
    ) -> tuple[Panel, np.ndarray]:
        """A replicate's first n individuals, and each one's log density under zero drift.

        That is the Euler density with the design's sigma, which every log likelihood of a sweep is
        measured from. Like the filter's, it leaves out log(2 pi) / 2 for each increment.
        """
        system = build_system(self.design, self.truth, self.seed, purpose=purpose, halved=halved)
        panel = individuals(self.design, system, replicate, 0, n)[0]
        panel = dataclasses.replace(panel, max_gap=np.inf)
        block = (increments := panel.increments([], {})).at(np.flatnonzero(increments.used))
        variance = block.sigma**2 * block.dt
        zero_drift = -np.bincount(block.individual, np.log(variance) + block.dx**2 / variance) / 2
        if self._follows:
            shape = np.asarray(self.design.diffusion.shape(panel.state))
            panel = dataclasses.replace(panel, sigma=panel.sigma / shape)
        return panel, zero_drift

    @float64()
    def evidence(self, replicate: int, n: int, method: Method) -> LogEvidence:
        """Against zero drift. It does not depend on which others have been computed."""
        panel, zero_drift = self.data_set(replicate, n)
        seed = int(np.random.SeedSequence([self.seed, replicate, n]).generate_state(1)[0])
        found = self.framed.scorer(panel, seed).score(self.framed.subset, AIM, method).evidence
        return found._replace(value=found.value - zero_drift.sum())
