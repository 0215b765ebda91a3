"""What a mixed model's parameters mean, in the data's own units."""

import math

import numpy as np

from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.mixed.family import Family

TAILS = (0.025, 0.975)


@np.errstate(all="ignore")
def quantities(family: Family, free: np.ndarray, thetas: np.ndarray) -> dict[str, np.ndarray]:
    """Each quantity that a model with the entries `free` has, at `thetas` (count, D).

    The drift's are population means at the covariates' means. See docs/real_panels.md.
    """
    setting, readings, at = family.setting, family.readings, family.at
    xi, shifts, beta, rest = family.form.params(thetas.T)
    constant = shifts[0] + setting.origin @ shifts[1:]
    found: dict[str, np.ndarray] = {}
    rate = -family.slope(thetas) if family.affine and family.drift.size == 2 else None
    if rate is not None:
        level = readings.states.mean() + (beta[0] + constant) / rate
        found |= {"rate": rate, "level": level}
        found["half_life"] = np.where(rate > 0, math.log(2) / rate, np.inf)
        found |= _per_unit(family, "rate:", free[at.xi[1:]], xi[1:] * rate[None])
        moves = (shifts[1:] - xi[1:] * constant[None]) / rate[None]
        found |= _per_unit(
            family, "level:", free[at.shifts[1:]] | (free[at.xi[1:]] & constant.any()), moves
        )
    elif family.affine:
        found |= {"slope": beta[0] + constant} if family.multiplied else {}
        acts = free[at.xi[1:]] | free[at.shifts[1:]]
        found |= _per_unit(family, "slope:", acts, shifts[1:] + xi[1:] * beta[:1])

    if setting.diffusion.name != "column":
        found["sigma"] = np.sqrt(rest.variance) / setting.typical**rest.power
    if free[at.nuisance.power]:
        found["power"] = rest.power
    if len(rest.sigma_effects):
        found |= _per_unit(family, "sigma:", setting.sigma_columns, rest.sigma_effects)
    if setting.allowances.measurement_error:
        found["measurement_error"] = np.sqrt(rest.error)

    # The level's variance includes the part that goes with the start.
    linked = 0.0 if family.form.known_level else rest.link**2 * rest.start_variance
    if free[index := at.nuisance.level_variance] or family.held[index]:
        sd = np.sqrt(rest.level_variance + linked)
        if rate is None:
            found["sd:rate"] = sd
        else:
            found["sd:level"] = sd if family.form.known_level else sd / np.abs(rate)
    for spread, variance in zip(family.spreads, rest.spreads, strict=True):
        name, sd = spread.name, np.sqrt(variance) * spread.unit
        if name == "level":
            sd = np.sqrt(variance + linked + rest.link**2 * rest.error)
        elif name == "rate" and rate is not None and not family.form.known_rate:
            sd = sd * np.abs(rate)
        found |= {f"sd:{name}": sd} if spread.sd != 0 else {}
    return found


def effects(family: Family, free: np.ndarray, thetas: np.ndarray) -> dict[str, np.ndarray]:
    """For one unit of each column: a multiplier's share of the drift, and what a shift adds."""
    at = family.at
    return _per_unit(family, "", free[at.xi[1:]], thetas.T[at.xi[1:]]) | _per_unit(
        family, "shift:", free[at.shifts[1:]], thetas.T[at.shifts[1:]]
    )


@np.errstate(all="ignore")
def coefficients(family: Family, free: np.ndarray, thetas: np.ndarray) -> dict[str, np.ndarray]:
    """Those of `Fit.estimates`, for the raw columns and the drift as the user wrote it."""
    readings, placed, at = family.readings, family.placed, family.at
    xi, shifts, beta, _ = family.form.params(thetas.T)
    zero = -readings.mix @ readings.centre  # where every covariate is zero
    intercept = 1 + zero @ xi[1:]
    constant = shifts[0] + (zero + family.setting.origin) @ shifts[1:]
    size = beta[-1] * intercept if placed.factor else np.ones(len(thetas))
    if not placed.factor:
        beta = beta * intercept[None] ** placed.degrees[:, None]
    shifted = free[at.shifts[1:]].any() and not family.setting.stated
    if family.drift.polynomial and family.multiplied and not free[at.xi].any():
        beta, shifted = beta + np.eye(len(beta), 1) * constant[None], False  # b0 takes the constant
    found = {"xi:intercept": size}
    found |= _per_unit(family, "xi:", free[at.xi[1:]], xi[1:] * (size / intercept)[None])
    found |= _per_unit(family, "shift:", free[at.shifts[1:]], shifts[1:])
    found |= {"shift:intercept": constant} if shifted or free[at.shifts[0]] else {}
    lengths = np.linalg.norm(placed.mixing, axis=0)
    raw = np.linalg.pinv(placed.mixing / lengths[None]) @ beta / lengths[:, None]
    return found | {f"b{k}": values for k, values in enumerate(raw)}


def summarised(name: str, draws: np.ndarray, value: float | None = None) -> Estimate:
    """A value, by default the median, in a 95% interval that reaches it.

    The tails are equal, except that a standard deviation's interval starts at zero if that makes
    it shorter.
    """
    draws = draws[~np.isnan(draws)]
    if not len(draws):
        return Estimate(math.nan, math.nan, math.nan)
    levels = [0.5, *TAILS, TAILS[1] - TAILS[0]]
    median, low, high, one_sided = np.quantile(draws, levels, method="nearest").tolist()
    if name.startswith("sd:") or name in ("sigma", "measurement_error"):
        low, high = (0.0, one_sided) if one_sided < high - low else (low, high)
    value = median if value is None else value
    return Estimate(value, min(low, value), max(high, value))


def spread(draws: np.ndarray) -> float:
    """A standard deviation that a ratio's tails do not disturb."""
    low, high = np.quantile(draws, [0.1587, 0.8413], method="nearest").tolist()
    return (high - low) / 2


def _per_unit(
    family: Family, prefix: str, chosen: np.ndarray, coefficients: np.ndarray
) -> dict[str, np.ndarray]:
    """For the `chosen` raw columns, from coefficients (p, count) of the standardised ones."""
    raw, names = family.readings.mix.T @ coefficients, family.readings.increments.names
    return {prefix + names[j]: raw[j] for j in np.flatnonzero(chosen)}
