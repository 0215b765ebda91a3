"""A comparison of diffusions as a table."""

from typing import TYPE_CHECKING

from sdebf_jax.report.cells import Cells
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.inference.fitted_diffusion import DiffusionComparison

NOTE = "The score is the Euler log likelihood less Schwarz's penalty, relative to the best."


def comparison_cells(comparison: "DiffusionComparison") -> Cells:
    best = comparison.candidates[0].score
    rows = [
        [
            row.diffusion.name,
            row.fitted.formula,
            str(row.parameters),
            f"{row.log_likelihood:.2f}",
            f"{row.score - best:.2f}",
        ]
        for row in comparison.candidates
    ]
    return Cells(["diffusion", "sigma", "parameters", "log likelihood", "score"], rows, "<<")


def refusals(comparison: "DiffusionComparison") -> list[str]:
    """Why each of the other families was not fitted, with the first sentence of the reason."""
    return [
        f"Not {name}: {printable(why.partition('. ')[0].removesuffix('.'))}."
        for name, why in comparison.refused.items()
    ]


def comparison_text(comparison: "DiffusionComparison") -> str:
    return "\n".join([comparison_cells(comparison).text(), "", NOTE, *refusals(comparison)])
