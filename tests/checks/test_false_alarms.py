"""Clean data must stay quiet. Run with `-m slow -s` to print the rates in docs/checks.md."""

import collections

import numpy as np
import pytest
from checks.paths import euler, raised

import sdebf_jax as sb

# Individuals, steps, and how the data are made and analysed.
DESIGNS = {
    "1 x 30": (1, 30, {}, {}),
    "1 x 100": (1, 100, {}, {}),
    "1 x 5,000": (1, 5000, {}, {}),
    "3 x 50": (3, 50, {}, {}),
    "15 x 500, sigma given": (15, 500, {}, {"diffusion": 1.0}),
    "20 x 10": (20, 10, {}, {}),
    "50 x 100, no drift": (50, 100, {"rate": 0.0}, {}),
    "50 x 100, rate x step 0.2": (50, 100, {"dt": 0.2}, {}),
    "200 x 1": (200, 1, {}, {}),
    "500 x 3": (500, 3, {}, {}),
    "2,000 x 10": (2000, 10, {}, {}),
    "4 x 50,000": (4, 50_000, {"effect": 0.05}, {}),
    "50,000 x 5": (50_000, 5, {}, {}),
}


def alarms(design, runs):
    n, steps, truth, options = DESIGNS[design]
    # Paths are independent, so simulating many runs at once only saves time.
    batch, found = int(np.clip(4e6 // (n * steps), 1, runs)), []
    for first in range(0, runs, batch):
        data = euler([first, n, steps], n * batch, steps, **truth)
        for rows in np.arange(n * batch).reshape(batch, n)[: runs - first]:
            covariates = {name: values[rows] for name, values in data["covariates"].items()}
            panel = sb.Panel.from_arrays(
                np.broadcast_to(data["time"], (n, steps + 1)),
                data["state"][rows],
                covariates=covariates,
            )
            found.append(raised(sb.select(panel, ["a", "b"], **options, plain=True)))
    return found


def test_clean_panels_are_quiet():
    found = [run for design in ("1 x 100", "20 x 10", "500 x 3") for run in alarms(design, 40)]
    assert np.mean([bool(run) for run in found]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_false_alarm_rate(design):
    n, steps = DESIGNS[design][:2]
    found = alarms(design, 400 if n * steps < 10**5 else 100)
    rate = np.mean([bool(run) for run in found])
    failed = np.mean(["fail" in run.values() for run in found])
    codes = collections.Counter(code for run in found for code in run)
    print(f"\n{design}: {len(found)} runs, {rate:.2%} raised, {failed:.2%} failed, {dict(codes)}")
    assert rate < 0.05
