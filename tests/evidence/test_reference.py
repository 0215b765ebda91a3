"""Evidence that was computed independently, to 1e-4, by slow quadrature."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sdebf_jax as sb

FOLDER = Path(__file__).with_name("reference")
ROWS = [json.loads(line) for line in (FOLDER / "expected.jsonl").read_text().splitlines()]


@functools.cache
def data_for(file, covariates):
    if file.endswith(".csv.gz"):
        return sb.read_panel(pd.read_csv(FOLDER / file), sigma="sigma")
    stored = json.loads((FOLDER / file).read_text())
    rows = [0, *(int(name[1:]) for name in covariates)]
    return sb.kernels.Statistics(
        np.array(stored["u"])[rows], np.array(stored["V"])[rows][:, :, rows]
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(map(str, list(row.values())[:4])))
def test_auto_meets_the_reference(row):
    model = sb.Model(row["drift"], row["covariates"], prior=row["prior"])
    result = sb.evidence(data_for(row["file"], model.covariates), model)
    assert result.reliable
    assert result.error < (1e-3 if model.drift.linear else 5e-3)
    assert abs(result.log_evidence - row["log_evidence"]) < 1e-4 + 4 * result.error


@pytest.mark.parametrize("prior", ["normal:0,1", "normal:0.5,0.1"])
def test_select_meets_the_reference_for_every_subset(prior):
    ranking = sb.select(data_for("paper15.csv.gz", ()), ["z1", "z2", "z3"], prior=prior)
    found = {row.model.covariates: row.log_evidence for row in ranking.models}
    rows = [row for row in ROWS if (row["file"], row["prior"]) == ("paper15.csv.gz", prior)]
    assert found == pytest.approx(
        {tuple(r["covariates"]): r["log_evidence"] for r in rows}, abs=2e-4
    )
