"""The simulations behind a study, with the settings that they share."""

import dataclasses
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from sdebf_jax.kernels.spans import Spans, Sums
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.progress import stage
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.chunks import Chunk, added_up
from sdebf_jax.studies.stream import stream

# The kinds of simulation, as a checkpoint names them and as progress does: the data sets,
# independent paths for the expectations in delta, and those paths at half the time step.
KINDS = {"data": "simulating", "expected": "delta", "halved": "half step"}


@dataclasses.dataclass(frozen=True)
class Simulator:
    """A design and a truth, and how to run them. Only process 0 may show `progress`."""

    design: Design
    truth: Truth
    seed: int
    chunk: int | None = None
    devices: Sequence[Any] | None = None
    progress: bool = False
    ran_on: dict[str, str] = dataclasses.field(default_factory=dict)  # what simulated the data sets

    def chunks(
        self, candidates: Candidates, kind: str, spans: Spans, stops: Sequence[int] = ()
    ) -> Generator[Chunk, None, None]:
        """The sums of `spans` for the candidates' drifts, a piece at a time, as by `stream`."""
        if not (paths := int(np.sum(spans.stop - spans.start))):
            return
        with stage(KINDS[kind], paths, "paths", self.progress) as advance:
            for chunk in stream(
                self.design,
                self.truth,
                candidates.placed,
                spans,
                seed=self.seed,
                centre=candidates.centre,
                scale=candidates.scale,
                expected=kind != "data",
                halved=kind == "halved",
                stops=stops,
                chunk=self.chunk,
                devices=self.devices,
            ):
                if kind == "data":
                    self.ran_on.update(device=chunk.device, kernel=chunk.kernel)
                yield chunk
                advance(chunk.individuals)

    def sums(self, candidates: Candidates, kind: str, spans: Spans) -> Sums:
        """All the chunks added up, with one row for each span."""
        return added_up(self.chunks(candidates, kind, spans), len(spans.start))
