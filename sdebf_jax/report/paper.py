"""The paper's two tables, beside the published values."""

from typing import TYPE_CHECKING

from sdebf_jax.report.text import table

if TYPE_CHECKING:
    from sdebf_jax.studies.paper import PaperStudy, Row

CONCLUSIONS = {
    "case1": "case 1: all seven values are negative",
    "case2": "case 2: the true model is highest",
}
CAVEAT = (
    "The paper gives neither its true coefficients nor a seed, so the tables can agree in kind,\n"
    "but not in their digits."
)


def paper_text(study: "PaperStudy") -> str:
    truth = ", ".join(f"{value:.3f}" for value in (*study.truth.xi.values(), *study.truth.beta))
    parts = [
        f"Section 7.1 with seed {study.seed}: 15 individuals, 500 times, true model (1,1,1)\n"
        f"True xi_1 to xi_6: {truth}",
        f"Table 7.1, case 1: log I_15 / 15, prior sd 0.8\n{_table(study.case1)}",
        f"Table 7.2, case 2: marginal log likelihood / 15, prior sd 0.1\n{_table(study.case2)}",
    ]
    if len(study.values) == 1:
        rows = [[CONCLUSIONS[c], "yes" if f.held else "no"] for c, f in study.frequencies.items()]
        parts.append(table(["the paper's conclusion", "in this draw"], rows, "<"))
        return "\n\n".join([*parts, f"{CAVEAT} --replicates 100 shows how often each holds."])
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
    parts.append(table(headers, rows, "<"))
    return "\n\n".join([*parts, f"{CAVEAT} They show the first replicate."])


def _table(rows: "list[Row]") -> str:
    lines = [
        [
            f"({','.join(map(str, row.model))})",
            f"{row.value:.5f}",
            f"{row.error:.0e}" + " UNRELIABLE" * (not row.reliable),
            f"{row.published:.5f}",
        ]
        for row in rows
    ]
    return table(["model", "value", "error", "published"], lines, "<")
