"""The paper's two tables, beside the published values."""

import textwrap
from typing import TYPE_CHECKING

from sdebf_jax.report.tables import Section, TextTable, flagged

if TYPE_CHECKING:
    from sdebf_jax.studies.paper import PaperStudy, Row

CONCLUSIONS = {
    "case1": "case 1: all seven values are negative",
    "case2": "case 2: the true model is highest",
}


def paper_sections(study: "PaperStudy") -> list[Section]:
    truth = ", ".join(f"{value:.3f}" for value in (*study.truth.xi.values(), *study.truth.beta))
    sections: list[Section] = [
        [
            f"Section 7.1 with seed {study.seed}: 15 individuals, 500 times, true model (1,1,1)",
            f"True xi_1 to xi_6: {truth}",
        ],
        _table(study.case1, "Table 7.1, case 1: log I_15 / 15, prior sd 0.8"),
        _table(study.case2, "Table 7.2, case 2: marginal log likelihood / 15, prior sd 0.1"),
    ]
    if len(study.values) == 1:
        rows = [[CONCLUSIONS[c], "yes" if f.held else "no"] for c, f in study.frequencies.items()]
        table = TextTable(["the paper's conclusion", "in this draw"], rows, "<")
        return [*sections, table, _caveat("--replicates 100 shows how often each holds.")]
    rows = [
        [
            CONCLUSIONS[case],
            f"{found.held} of {found.replicates}",
            f"{found.share:.3f}",
            f"{found.error:.3f}",
            f"{found.low:.3f} to {found.high:.3f}",
        ]
        for case, found in study.frequencies.items()
    ]
    headers = ["the paper's conclusion", "held in", "share", "std. error", "95% interval"]
    return [*sections, TextTable(headers, rows, "<"), _caveat("They show the first replicate.")]


def _caveat(more: str) -> list[str]:
    caveat = (
        "The paper gives neither its true coefficients nor a seed, so the tables can agree in "
        "kind, but not in their digits."
    )
    return textwrap.wrap(f"{caveat} {more}", 92)


def _table(rows: "list[Row]", title: str) -> TextTable:
    lines = [
        [
            f"({','.join(map(str, row.model))})",
            f"{row.value:.5f}",
            flagged(f"{row.error:.0e}", row.reliable),
            f"{row.published:.5f}",
        ]
        for row in rows
    ]
    return TextTable(["model", "value", "error", "published"], lines, "<", title)
