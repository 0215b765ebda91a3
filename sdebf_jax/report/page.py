"""Results as HTML: a ranking's report, and any result in a notebook. Every value is escaped."""

import base64
import functools
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

import sdebf_jax
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.notices import Notice
from sdebf_jax.output_files import replacing
from sdebf_jax.report import checks, estimates
from sdebf_jax.report import ranking as tables
from sdebf_jax.report.recipe import recipe
from sdebf_jax.report.seal import check_page, sealed
from sdebf_jax.report.tables import Section, TextTable
from sdebf_jax.wording import printable

ALWAYS_DRAWN = ("ranking", "inclusion", "paths", "fitted", "residuals", "residuals_in_time")


def write(ranking: Ranking, path: Path, command: str | None, force: bool) -> Path:
    """Write the report of a ranking."""
    check_page(path, force)
    text = render(ranking, command)
    with replacing(path) as partial:
        partial.write_bytes(sealed(text.encode("utf-8", "backslashreplace")))
    return path


def render(ranking: Ranking, command: str | None) -> str:
    """The whole page. A part that does not apply to this ranking gives its reason instead."""
    comparison = ranking.prepared.noise.comparison

    def optional(plot: str, follow_up: str = "", sections: Any = None) -> dict[str, Any]:
        """A plot, with the sections and the new warnings of one of `ranking.follow_ups`."""
        try:
            part: dict[str, Any] = {"plot": _picture(ranking, plot), "sections": [], "notices": []}
            if follow_up:
                result = getattr(ranking.follow_ups, follow_up)
                part["sections"] = sections(result)
                part["notices"] = [one for one in result.warnings if one not in ranking.warnings]
        except ValueError as error:
            return {"missing": str(error)}
        return part

    return _template("report.html").render(
        drift=optional("drift", "posterior", estimates.posterior_sections),
        accumulation=optional("accumulation"),
        stability=optional("stability", "stability", checks.stability_sections),
        sensitivity=optional("sensitivity", "sensitivity", checks.sensitivity_sections),
        individuals=ranking.own_effects and optional("individuals"),
        departures=tables.individual_table(ranking),
        ranking=ranking,
        notices=[n for n in ranking.notices if n not in ranking.diagnosis.warnings],
        data=estimates.heading(ranking),
        best=tables.best_table(ranking),
        coverage=tables.coverage(ranking),
        models=tables.model_table(ranking),
        drifts=tables.drift_table(ranking) if len(ranking.drift_probability) > 1 else None,
        terms=tables.term_table(ranking),
        effects=" ".join(tables.effects_note(ranking)),
        state=ranking.prepared.increments.panel.state_name,
        plots={name: _picture(ranking, name) for name in ALWAYS_DRAWN},
        checks=checks.check_table(ranking.diagnosis),
        comparison=comparison and tables.comparison_sections(comparison),
        command=command or recipe(ranking),
        version=sdebf_jax.__version__,
    )


def notebook(sections: Sequence[Section], warnings: Sequence[Notice]) -> str:
    """The sections, and beneath them the warnings that they do not state."""
    stated: list[str] = []
    for section in sections:
        if isinstance(section, list):
            stated += section
        elif not isinstance(section, TextTable):
            diagnosis = section if isinstance(section, Diagnosis) else section.diagnosis
            stated += [check.message for check in diagnosis.raised]
    notices = [notice for notice in warnings if notice.message not in stated]
    return _template("notebook.html").render(sections=sections, notices=notices)


def _picture(ranking: Ranking, name: str) -> dict[str, str]:
    """A plot as an image of its own, so that its text cannot become part of the page."""
    import matplotlib

    from sdebf_jax.report.plots import figure

    page, picture = figure(ranking, name), io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": name}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser has the fonts
        page.savefig(picture, format="svg", metadata={"Date": None})
    data = base64.b64encode(picture.getvalue()).decode()
    return {"source": f"data:image/svg+xml;base64,{data}", "title": page.axes[0].get_title("left")}


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sdebf_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template(name)
