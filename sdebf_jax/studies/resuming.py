"""Resume a study from its folder. Process 0 alone has the folder, and tells the others."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sdebf_jax.studies import audit
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import Checkpoint
from sdebf_jax.studies.folder import SOURCE, TABLE, Folder, mark_of, not_its_checkpoint
from sdebf_jax.studies.identity import (
    Function,
    describe,
    difference,
    functions_of,
    other_function,
    portray,
)
from sdebf_jax.studies.processes import exchange, from_first_process, refusing_together
from sdebf_jax.studies.simulator import Simulator


class OpenPart(NamedTuple):
    """A part of a sweep, ready to be extended."""

    simulator: Simulator
    checkpoint: Checkpoint
    folder: Folder | None  # only process 0 has one

    def save(self) -> None:
        if self.folder:
            self.folder.save(self.checkpoint)


@contextlib.contextmanager
def resumed(
    simulator: Simulator,
    candidates: Candidates,
    out: str | os.PathLike[str] | None,
    source: bytes | None,
    force: bool,
    settings: dict[str, Any],
) -> Iterator[OpenPart]:
    """A part with all that its folder holds. If the block fails, what it has added is saved.

    Args:
        simulator: The study's design, truth and seed.
        candidates: Its models.
        out: The folder, if there is one.
        source: A study file's content, to be copied there.
        force: Replace results there that are read-only or not ours.
        settings: What else the processes must agree on.
    """
    if out is None and jax.process_count() == 1:
        yield OpenPart(simulator, Checkpoint(candidates), None)
        return
    design, truth, seed = simulator.design, simulator.truth, simulator.seed
    study = describe(design, truth, candidates.models, seed)
    functions = functions_of(design, truth, candidates.models)
    portrait = portray(functions, design, truth, seed)
    if jax.process_count() > 1:
        _check_agreement(study | {k: str(v) for k, v in settings.items()}, portrait, functions)

    with contextlib.ExitStack() as stack:
        path, folder, stored = Path(out or "").expanduser(), None, b""
        with refusing_together():
            if out is not None and jax.process_index() == 0:
                folder = Folder(path, study, source, force)
                stack.callback(folder.close)
                _check_functions(folder, functions)
                stored = folder.state(portrait)
        # Process 0's bases serve everybody, since another machine might round its own differently.
        shared = exchange(stored or Checkpoint(candidates).to_bytes())[0]
        try:
            checkpoint = Checkpoint.from_bytes(shared, candidates)
        except ValueError:
            raise not_its_checkpoint(path) from None
        if from_first_process(folder is not None and folder.anchored):
            checkpoint.candidates = checkpoint.candidates.with_anchors()
        unmarked = not mark_of(shared)
        if unmarked and not audit.sums_agree(checkpoint, simulator):
            raise not_its_checkpoint(path, ": its sums are those of other paths or functions")
        with refusing_together():
            if folder:
                if unmarked and not audit.results_agree(checkpoint, path / TABLE):
                    raise not_its_checkpoint(path, f": {TABLE} has other values")
                folder.claim(portrait, stored, checkpoint)
        part = OpenPart(simulator, checkpoint, folder)
        try:
            yield part
        except BaseException:
            with contextlib.suppress(OSError):  # the first error is the one to report
                part.save()
            raise


def _check_agreement(
    run: dict[str, Any], portrait: dict[str, Any], functions: dict[str, Function]
) -> None:
    first, first_portrait = json.loads(exchange(json.dumps([run, portrait]).encode())[0])
    mine = difference(first, run) or other_function(first_portrait, functions) or ""
    for rank, found in enumerate(exchange(mine.encode())):
        if found:
            raise ValueError(
                f"Process 0 (there) and process {rank} (here) disagree: {found.decode()}."
            )


def _check_functions(folder: Folder, functions: dict[str, Function]) -> None:
    if "functions" in folder.manifest:
        if found := other_function(folder.manifest["functions"], functions):
            raise folder.different(found)
    elif not folder.is_new and (found := audit.other_formula_in(folder.path / SOURCE, functions)):
        raise folder.different(f"{found}, by its {SOURCE} (if you edited that, move it away)")
