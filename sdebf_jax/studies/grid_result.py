"""What a sweep over a grid finds: a `Sweep` for each cell."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sdebf_jax.display import Displayed, views
from sdebf_jax.notices import Notice
from sdebf_jax.studies import grid
from sdebf_jax.studies.horizons import HorizonRates, horizon_rates
from sdebf_jax.studies.result import Sweep
from sdebf_jax.wording import counted

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GridSweep(Displayed):
    """The result of `sweep` with a grid. `result[position]` or `result[settings]` gives one cell.

    Attributes:
        cells: In the grid's order, in which the last key varies fastest. Each has its `at`.
        fixed_step: Whether the design has a `step`, so that a longer horizon means more data.
    """

    cells: tuple[Sweep, ...]
    fixed_step: bool = False

    def __getitem__(self, cell: int | Mapping[str, Any]) -> Sweep:
        if not isinstance(cell, Mapping):
            return self.cells[cell]
        at = grid.as_json(cell)
        found = [one for one in self.cells if at.items() <= one.at.items()]
        if len(found) != 1:
            raise ValueError(
                f"{counted(len(found), 'cell')} of the grid match {grid.label(at)}. "
                f"The first is at {grid.label(self.cells[0].at)}."
            )
        return found[0]

    @property
    def axes(self) -> dict[str, list[Any]]:
        """Each key's values."""
        return {
            key: list({grid.text(cell.at[key]): cell.at[key] for cell in self.cells}.values())
            for key in self.cells[0].at
        }

    @functools.cached_property
    def horizons(self) -> list[HorizonRates]:
        """The rates in T and in nT, for each model and each setting of the other keys.

        It is empty unless "design.horizon" has several values at a fixed step.
        """
        if not self.fixed_step or len(self.axes.get(grid.HORIZON, ())) < 2:
            return []
        families: dict[str, list[Sweep]] = {}
        for cell in self.cells:
            families.setdefault(grid.text(cell.at | {grid.HORIZON: None}), []).append(cell)
        return [one for cells in families.values() for one in horizon_rates(cells)]

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """The first of each kind, with the number of cells that have one. Each keeps its own."""
        kinds: dict[str, dict[str, str]] = {}
        for cell in self.cells:
            for code, message in cell.warnings:
                kinds.setdefault(code, {}).setdefault(grid.label(cell.at), message)
        return tuple(
            Notice(code, f"In {len(found)} of {len(self.cells)} cells, first at {at}: {message}")
            for code, found in kinds.items()
            for at, message in list(found.items())[:1]
        )

    def to_frame(self) -> "pd.DataFrame":
        """One row for each cell, model, replicate and n, with a column for each key.

        A list of numbers is a tuple there, and a value of any other kind is text.
        """
        import pandas as pd

        table = pd.concat([cell.to_frame() for cell in self.cells], keys=range(len(self.cells)))
        position = table.index.get_level_values(0).to_numpy()
        keys = [key for key in self.cells[0].at if key != "n"]
        settings = pd.DataFrame({key: _column([c.at[key] for c in self.cells]) for key in keys})
        settings = settings.reindex(position).rename_axis("cell").reset_index()
        return settings.join(table.reset_index(drop=True))

    def to_dict(self) -> dict[str, Any]:
        """Everything, as `sdebf sweep --json` prints it."""
        cells = [{"at": cell.at} | cell.to_dict() for cell in self.cells]
        return {"cells": cells} | ({"horizons": self.horizons} if self.horizons else {})

    def plot(self) -> "Figure":
        """Each model's power and the phase diagram, and any rates in T and in nT."""
        return views().plot(self)


def _column(values: list[Any]) -> list[Any]:
    def numbers(items: list[Any]) -> bool:
        return all(isinstance(item, int | float) for item in items)

    if all(isinstance(value, list) and numbers(value) for value in values):
        return [tuple(value) for value in values]
    return values if numbers(values) else [grid.text(value) for value in values]
