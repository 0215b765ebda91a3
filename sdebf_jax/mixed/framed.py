"""One model with allowances and one prior, for any number of data sets from the same source.

The default prior takes its scales from the data. Here it takes them from one sample, the frame, so
that it is fixed in advance. Every likelihood is conditional on each individual's first reading.
"""

import dataclasses

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.mixed import GIVEN
from sdebf_jax.mixed.filtered import Filtered
from sdebf_jax.mixed.preparing import prepare
from sdebf_jax.mixed.readings import Readings
from sdebf_jax.mixed.scoring import Scorer
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import on_cpu

WIDTH, ROOM = 16, 64  # data sets that fit in this many teams of this width share compiled code
# Numbers that scoring holds for each field of a step, and each entry of an individual's information
PER_FIELD, PER_ENTRY = 12, 6


class FramedReadings(Readings):
    """Readings whose columns and states are measured as the frame's are."""

    first_ending, least_room = GIVEN, ROOM

    def __init__(self, increments: Increments, frame: Readings) -> None:
        super().__init__(increments)
        self.centre, self.mix, self.states = frame.centre, frame.mix, frame.states
        self.g = self.standardised(self.block.g)

    def width(self, lengths: np.ndarray) -> int:
        return WIDTH if len(self) <= WIDTH * ROOM and on_cpu() else super().width(lengths)


class Framed:
    """A model on its frame, which is a panel with a known sigma."""

    def __init__(self, frame: Panel, model: Model) -> None:
        self.model = model = dataclasses.replace(model, transforms={})  # the panel has them
        data = prepare(frame, model)
        assert isinstance(data, Filtered)
        self.family, self.subset = data.scorer_of(model).family, data.subset(model)

    def scorer(self, panel: Panel, seed: int) -> Scorer:
        """Of this model, on another data set."""
        frame = self.family.readings
        readings = FramedReadings(panel.increments(frame.increments.names, {}), frame)
        return Scorer(self.family.on(readings), self.model.prior, seed)

    @property
    def bytes_per_individual(self) -> float:
        """Roughly what scoring a data set holds."""
        family, halvings = self.family, 2 * self.family.approximate
        steps = family.teams(0).work / len(family.readings) * (2 ** (1 + halvings) - 1)
        fields = family.teams(0).steps.shape[1]
        return 8 * (PER_FIELD * fields * steps + PER_ENTRY * family.form.size**2)
