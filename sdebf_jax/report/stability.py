"""A ranking's stability as a table."""

from typing import TYPE_CHECKING

from sdebf_jax.report.cells import Cells

if TYPE_CHECKING:
    from sdebf_jax.checks.stability import Stability


def stability_cells(stability: "Stability") -> Cells:
    rows = [
        [
            kind,
            name,
            f"{chance:.3f}".replace("nan", "-"),
            f"{chosen:.0%}",
            f"{low:.2f} to {high:.2f}",
        ]
        for kind, name, chance, chosen, low, high in stability.rows
    ]
    return Cells(["", "", "probability", "chosen", "middle 90% of resamples"], rows, "<<")


def summary(stability: "Stability") -> str:
    return (
        f"The best of {stability.models} leading model{'s' * (stability.models > 1)} stays first "
        f"in {stability.best:.0%} (+- {stability.error:.0%}) of {stability.replicates} resamples "
        f"of the {stability.unit}."
    )


def stability_text(stability: "Stability") -> str:
    return f"{summary(stability)}\n\n{stability_cells(stability).text()}"
