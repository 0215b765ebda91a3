"""Results as strict JSON."""

import json
import math
from typing import Any


def strict_json(value: Any) -> str:
    """JSON for dictionaries, named tuples and arrays, with null for what is not finite.

    >>> strict_json({"delta": [0.5, float("nan")]})
    '{"delta": [0.5, null]}'
    """
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
