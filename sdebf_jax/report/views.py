"""What `display.views()` offers a result. Jinja and matplotlib load only when they are needed."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.display import Displayed
from sdebf_jax.report import checks, convergence, estimates, paper, ranking
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sdebf_jax.studies.grid_result import GridSweep
    from sdebf_jax.studies.result import Sweep

# By the class's name, so that printing a ranking need not import the studies.
SECTIONS: dict[str, Callable[[Any], list[Section]]] = {
    "Band": lambda band: [estimates.band_table(band)],
    "Diagnosis": lambda diagnosis: [diagnosis],
    "DiffusionComparison": ranking.comparison_sections,
    "Fit": estimates.fit_sections,
    "GridSweep": convergence.grid_sections,
    "Limit": convergence.limit_sections,
    "PaperStudy": paper.paper_sections,
    "Posterior": estimates.posterior_sections,
    "Prediction": estimates.prediction_sections,
    "Ranking": ranking.ranking_sections,
    "Sensitivity": checks.sensitivity_sections,
    "Stability": checks.stability_sections,
    "Sweep": convergence.sweep_sections,
}


def text(result: Displayed) -> str:
    """For a terminal."""
    return "\n\n".join(_text(section) for section in _sections(result) if section)


def html(result: Displayed) -> str:
    """For a notebook."""
    from sdebf_jax.report import page

    sections = _sections(result)
    if isinstance(result, Diagnosis):
        sections.append(checks.check_table(result))
    return page.notebook(sections, getattr(result, "warnings", ()))


def plot(result: "Ranking | Sweep | GridSweep", name: str | None = None) -> "Figure":
    """A sweep's figure, or a ranking's: the plot with this name, or the main ones together."""
    if isinstance(result, Ranking):
        from sdebf_jax.report import plots

        return plots.figure(result, name)
    from sdebf_jax.report import convergence_plot, grid_plot
    from sdebf_jax.studies.result import Sweep

    return (
        convergence_plot.figure(result) if isinstance(result, Sweep) else grid_plot.figure(result)
    )


def write_page(result: Ranking, path: Path, command: str | None, force: bool) -> Path:
    """A ranking's report, as one HTML file."""
    from sdebf_jax.report import page

    return page.write(result, path, command, force)


def _sections(result: Displayed) -> list[Section]:
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in SECTIONS)
    return SECTIONS[name](result)


def _text(section: Section) -> str:
    if isinstance(section, Diagnosis):
        return checks.verdict_text(section)
    if isinstance(section, list):
        return "\n".join(map(printable, section))
    return str(section) if isinstance(section, TextTable) else checks.lead_text(section)
