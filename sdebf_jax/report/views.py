"""What `display.views()` offers a result. Jinja and matplotlib load only when they are needed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sdebf_jax.report import (
    convergence,
    diffusions,
    fit,
    paper,
    posterior,
    ranking,
    stability,
    verdict,
)
from sdebf_jax.report.text import table


def _band(band: Any) -> str:
    shown = np.unique(np.linspace(0, len(band.x) - 1, 11).round().astype(int))
    rows = [[f"{values[j]:.4g}" for values in band.columns().values()] for j in shown]
    ends = [f"{50 * (1 + side * band.level):.4g}%" for side in (-1, 1)]
    return table([band.axis, "median", *ends], rows)


def _prediction(prediction: Any) -> str:
    lines = [f"{len(prediction.paths):,} predictive paths", _band(prediction.band())]
    return "\n".join(lines + [notice.message for notice in prediction.warnings])


LAYOUTS: dict[str, Callable[[Any], str]] = {
    "Band": _band,
    "Diagnosis": verdict.verdict_text,
    "DiffusionComparison": diffusions.comparison_text,
    "Fit": fit.fit_text,
    "Limit": convergence.limit_text,
    "PaperStudy": paper.paper_text,
    "Posterior": posterior.posterior_text,
    "Prediction": _prediction,
    "Ranking": ranking.ranking_text,
    "Sensitivity": posterior.sensitivity_text,
    "Stability": stability.stability_text,
    "Sweep": convergence.sweep_text,
}


def text(result: Any) -> str:
    return LAYOUTS[type(result).__name__](result)


def html(result: Any) -> str | None:
    from sdebf_jax.report.page import fragment, ranking_html

    match type(result).__name__:
        case "Ranking":
            return ranking_html(result)
        case "Diagnosis":
            return fragment(verdict.check_cells(result), [str(result.verdict)])
        case "DiffusionComparison":
            notes = [diffusions.NOTE, *diffusions.refusals(result)]
            return fragment(diffusions.comparison_cells(result), notes)
        case "Fit":
            notes = [
                str(result.diagnosis.verdict),
                *fit.fit_heading(result),
                *fit.fit_notes(result),
            ]
            return fragment(fit.fit_cells(result), notes)
        case "Posterior":
            return fragment(
                posterior.posterior_cells(result), [posterior.posterior_heading(result)]
            )
        case "Sensitivity":
            notes = [notice.message for notice in result.warnings]
            return fragment(posterior.sensitivity_cells(result), notes)
        case "Stability":
            return fragment(stability.stability_cells(result), [stability.summary(result)])
    return None


def plot(result: Any, name: str | None = None) -> Any:
    from sdebf_jax.report import convergence_plot, plot_data, plots

    if type(result).__name__ == "Sweep":
        return convergence_plot.figure(result)
    return plots.figure(plot_data.PlotData(result), name)


def write_page(result: Any, path: Path, *options: Any) -> Path:
    from sdebf_jax.report import page, plot_data

    return page.write(plot_data.PlotData(result), path, *options)
