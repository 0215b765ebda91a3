"""Results as HTML: the report, and fragments for a notebook. Every value is escaped."""

from __future__ import annotations

import base64
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

import sdebf_jax
from sdebf_jax.checks.verdict import raised
from sdebf_jax.output_files import check_page, replacing
from sdebf_jax.report import diffusions, posterior, stability
from sdebf_jax.report import ranking as tables
from sdebf_jax.report.cells import Cells
from sdebf_jax.report.recipe import recipe
from sdebf_jax.report.verdict import check_cells
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.analysis.ranking import Ranking
    from sdebf_jax.report.plot_data import PlotData


def write(dossier: PlotData, path: Path, command: str | None) -> Path:
    """Write the report of a ranking."""
    check_page(path)
    text = render(dossier, command)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    return path


def render(dossier: PlotData, command: str | None) -> str:
    """The whole page. A part that does not apply to this ranking gives its reason instead."""
    ranking, picture = dossier.ranking, functools.partial(_picture, dossier)
    comparison = ranking.prepared.noise.comparison
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "drift": lambda: {
            "plot": picture("drift"),
            "cells": posterior.posterior_cells(dossier.ranking.follow_ups.posterior),
            "notices": [
                n
                for n in dossier.ranking.follow_ups.posterior.warnings
                if n not in ranking.warnings
            ],
        },
        "accumulation": lambda: {"plot": picture("accumulation")},
        "stability": lambda: {
            "plot": picture("stability"),
            "cells": stability.stability_cells(dossier.ranking.follow_ups.stability),
            "summary": stability.summary(dossier.ranking.follow_ups.stability),
            "notices": dossier.ranking.follow_ups.stability.warnings,
        },
        "sensitivity": lambda: {
            "plot": picture("sensitivity"),
            "cells": posterior.sensitivity_cells(dossier.ranking.follow_ups.sensitivity),
            "notices": dossier.ranking.follow_ups.sensitivity.warnings,
        },
    }
    return (
        _templates()
        .get_template("report.html")
        .render(
            **_essentials(ranking),
            **{name: _attempt(part) for name, part in parts.items()},
            state=ranking.prepared.increments.panel.state_name,
            plots={name: picture(name) for name in ("ranking", "inclusion", "paths", "residuals")},
            checks=check_cells(ranking.diagnosis),
            comparison=comparison and diffusions.comparison_cells(comparison),
            refusals=comparison and [diffusions.NOTE, *diffusions.refusals(comparison)],
            command=command or recipe(ranking),
            version=sdebf_jax.__version__,
        )
    )


def ranking_html(ranking: Ranking) -> str:
    """The verdict and the tables, with nothing costly to compute."""
    return _templates().get_template("notebook.html").render(_essentials(ranking))


def fragment(cells: Cells, notes: Sequence[str] = ()) -> str:
    """One table, with lines of text beneath it."""
    return _templates().get_template("fragment.html").render(cells=cells, notes=notes)


def _essentials(ranking: Ranking) -> dict[str, Any]:
    return {
        "verdict": ranking.verdict,
        "findings": raised(ranking.checks),
        "notices": [n for n in ranking.notices if n not in ranking.diagnosis.warnings],
        "data": str(ranking.prepared),
        "coverage": tables.coverage(ranking),
        "models": tables.model_cells(ranking),
        "drifts": tables.drift_cells(ranking) if len(ranking.drift_probability) > 1 else None,
        "terms": tables.term_cells(ranking),
        "effects": " ".join(tables.effects_note(ranking).split()),
    }


def _attempt(part: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"missing": None, **part()}
    except ValueError as error:
        return {"missing": str(error)}


def _picture(dossier: PlotData, name: str) -> dict[str, str]:
    """A plot as an image of its own, so that its text cannot become part of the page."""
    import matplotlib

    from sdebf_jax.report.plots import figure

    page, picture = figure(dossier, name), io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": name}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser has the fonts
        page.savefig(picture, format="svg", metadata={"Date": None})
    data = base64.b64encode(picture.getvalue()).decode()
    return {"source": f"data:image/svg+xml;base64,{data}", "title": page.axes[0].get_title("left")}


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sdebf_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment
