"""Where a folder keeps each cell's models.

A part is one design and truth with some models, stored as a sweep of its own. The folder itself is
the first part, and the others are its `parts/1`, `parts/2`, ... The seed gives them all the same
noise, so a further cell or model is a further part, and nothing that is stored has to change.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sdebf_jax.model.model import Model
from sdebf_jax.studies.candidates import as_recorded, positions_alike
from sdebf_jax.studies.folder import MANIFEST
from sdebf_jax.studies.grid import HORIZON, Cell, text
from sdebf_jax.studies.identity import describe, difference
from sdebf_jax.studies.processes import exchange

ROOT, PARTS = ".", "parts"
_STUDY = ("seed", "design", "truth")


class Part(NamedTuple):
    """Models that one simulation of a cell serves."""

    cell: Cell
    models: tuple[Model, ...]
    place: str = ROOT  # within the folder


def alike(cell: Cell, models: Sequence[Model]) -> list[tuple[Model, ...]]:
    """The models in groups, each of which has the same transforms."""
    own = [as_recorded(cell.design, [model]).recorded for model in models]
    return [tuple(models[i] for i in group) for group in positions_alike(own)]


def first_part(out: Path | None, cells: Sequence[Cell], models: Sequence[Model], seed: int) -> Part:
    """The cell and the models that the folder was begun with.

    If they are not among those given, the nearest: the folder then says what differs.
    """
    stored = _manifests(out, MANIFEST).get(ROOT)
    if stored is None:
        return Part(cells[0], alike(cells[0], models)[0])
    cell = next((cell for cell in cells if _holds(stored, _study(cell, seed))), cells[0])
    names = [model.name for model in models]
    found = _positions(stored, describe(cell.design, cell.truth, models, seed)["models"])
    for i, old in enumerate(stored["models"]):
        if found[i] is None:
            found[i] = names.index(old["name"]) if old["name"] in names else i
    return Part(cell, tuple(models[j] for j in dict.fromkeys(found) if j < len(models)))


def parts(
    out: Path | None, cells: Sequence[Cell], models: Sequence[Model], seed: int
) -> list[list[Part]]:
    """For each cell, the stored parts that serve it, and new ones for any other models."""
    stored = _manifests(out, MANIFEST, f"{PARTS}/*/{MANIFEST}")
    described = describe(cells[0].design, cells[0].truth, models, seed)["models"]
    held = {place: _positions(manifest, described) for place, manifest in stored.items()}
    free = (place for k in itertools.count(1) if (place := f"{PARTS}/{k}") not in stored)
    found = []
    for cell in cells:
        study, left, own = _study(cell, seed), list(range(len(models))), {}
        for place, positions in held.items():
            if set(positions) <= set(left) and _holds(stored[place], study):
                own[place], left = positions, [j for j in left if j not in positions]
        for new in alike(cell, [models[j] for j in left]):
            place, positions = next(free), [models.index(model) for model in new]
            own[place], held[place], stored[place] = positions, positions, study
        found.append([Part(cell, tuple(models[j] for j in own[at]), at) for at in own])
    return found


def families(layout: Sequence[Sequence[Part]], fixed_step: bool) -> list[dict[int, Part]]:
    """Parts by the position of their cell, together if only a horizon at a fixed step differs."""
    found: dict[str, dict[int, Part]] = {}
    for i, own in enumerate(layout):
        for part in own:
            rest = part.cell.at | ({HORIZON: None} if fixed_step else {})
            found.setdefault(text([rest, [model.name for model in part.models]]), {})[i] = part
    return list(found.values())


def _study(cell: Cell, seed: int) -> dict[str, Any]:
    return describe(cell.design, cell.truth, (), seed)


def _holds(manifest: dict[str, Any], study: dict[str, Any]) -> bool:
    """Whether a part is of this cell. What it records of the covariates follows from its models."""
    design = manifest["design"] | {"recorded": study["design"].get("recorded")}
    stored = manifest | {"design": design}
    return not any(difference(stored[key], study[key]) for key in _STUDY)


def _positions(manifest: dict[str, Any], described: list[Any]) -> list[Any]:
    """Where each stored model is among those described, or None."""
    return [
        next((j for j, new in enumerate(described) if not difference(old, new)), None)
        for old in manifest["models"]
    ]


def _manifests(out: Path | None, *patterns: str) -> dict[str, dict[str, Any]]:
    """By place, as process 0 finds them. One that cannot be read is for its `Folder` to refuse."""
    found = {}
    if out is not None and jax.process_index() == 0:
        for path in (path for pattern in patterns for path in sorted(out.glob(pattern))):
            try:
                manifest = json.loads(path.read_bytes())
                names = {model["name"] for model in manifest["models"]}
                if names and isinstance(manifest["design"], dict):
                    study = {key: manifest[key] for key in (*_STUDY, "models")}
                    found[path.parent.relative_to(out).as_posix()] = study
            except (OSError, ValueError, KeyError, TypeError, RecursionError):
                continue
    return json.loads(exchange(json.dumps(found).encode())[0])
