"""Pointwise intervals round a curve, and the covariate values at which a curve is taken."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sdebf_jax.data.columns import Categories
from sdebf_jax.display import Displayed
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.wording import find

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.mixed.filtered import Filtered


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Band(Displayed):
    """The median of a curve at each of the points `x`, with an equal-tailed interval."""

    x: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray
    level: float
    axis: str = "x"  # what the points are

    @classmethod
    def of(cls, x: np.ndarray, values: np.ndarray, level: float, axis: str = "x") -> "Band":
        """From `values` (draws, points). One that is not finite counts against both ends."""
        low, middle, high = tails(level)
        known = np.isfinite(values)
        if known.all():
            return cls(x, *np.quantile(values, [middle, low, high], axis=0), level, axis)  # type: ignore[call-arg]
        median = np.ma.median(np.ma.masked_invalid(values), axis=0).filled(np.nan)
        return cls(
            x,
            np.where(known.mean(axis=0) > 0.5, median, np.nan),
            np.quantile(np.where(known, values, -np.inf), low, axis=0, method="lower"),
            np.quantile(np.where(known, values, np.inf), high, axis=0, method="higher"),
            level,
            axis,
        )

    def to_dict(self) -> dict[str, Any]:
        columns = {name: values.tolist() for name, values in self.columns().items()}
        return {**columns, "level": self.level}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each point."""
        import pandas as pd

        return pd.DataFrame(self.columns())

    def columns(self) -> dict[str, np.ndarray]:
        return {self.axis: self.x, "median": self.median, "low": self.low, "high": self.high}


def tails(level: float) -> tuple[float, float, float]:
    """The quantiles of an equal-tailed interval, with the median between them."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, 0.5, (1 + level) / 2


def finite_points(values: Any, name: str) -> np.ndarray:
    """One number or a list of them, as a vector."""
    points = np.atleast_1d(np.asarray(values, float))
    if points.ndim != 1 or not len(points) or not np.isfinite(points).all():
        raise ValueError(f"{name} must be one finite number or a list of them.")
    return points


def columns_at(
    prepared: "Prepared | Filtered", covariates: Mapping[str, Any] | None, size: int
) -> np.ndarray:
    """(q, size): the standardised columns of (1, g) at these values, and elsewhere at their means.

    A value is as the data hold it, before any transform: one, or one for each of `size` points.
    """
    increments = prepared.increments
    if isinstance(prepared, Prepared):
        summary = prepared.reduction.summaries[0]
        centre, mix = summary.centre[:, None], np.diag(1 / summary.scale)
    else:
        centre, mix = prepared.setting.readings.centre[:, None], prepared.setting.readings.mix
    g = np.tile(centre, size)
    for given, value in (covariates or {}).items():
        name = find(given, increments.groups, "covariate")
        lines, values = list(increments.groups[name]), np.atleast_1d(value)
        if values.shape not in ((1,), (size,)):
            raise ValueError(f"{name!r} needs one value or {size}, not the shape {values.shape}.")
        source = increments.panel.covariates[find(name, increments.panel.covariates, "covariate")]
        if isinstance(source, Categories):
            seen = [str(source.levels[code]) for code in np.unique(source.codes[increments.used])]
            levels = [f"{name}={find(str(level), seen, 'level')}" for level in values]
            g[lines] = np.equal.outer([increments.names[line] for line in lines], levels)
        else:
            transform = prepared.transforms.get(name, np.asarray)
            with np.errstate(all="ignore"):
                g[lines] = finite_points(transform(values.astype(float)), f"The value of {name!r}")
    return np.vstack([np.ones(size), mix @ (g - centre)])
