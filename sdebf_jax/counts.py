"""The check of every argument that counts something."""

import numpy as np

LARGEST = 4 * 10**9  # noise is indexed by 32-bit words


def check_count(value: object, name: str, least: int, most: int | None = LARGEST) -> int:
    """Refuse anything but a whole number from `least` to `most`.

    >>> check_count(2.5, "n", 1, 10)
    Traceback (most recent call last):
    ValueError: n must be a whole number from 1 to 10, got 2.5.
    """
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if whole and least <= (count := int(value)) <= (count if most is None else most):  # type: ignore[call-overload]
        return count
    allowed = f"of {least} or more" if most is None else f"from {least} to {most:,}"
    raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}.")
