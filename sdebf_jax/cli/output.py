"""Print results: text or one strict JSON document on standard output, warnings on standard error."""

import json
import math
import sys
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def emit(result: Any, as_json: bool) -> None:
    """Print a result, which has `to_dict()`, a text form and `warnings`."""
    print(json.dumps(_strict(result.to_dict()), allow_nan=False) if as_json else result, flush=True)
    for notice in result.warnings:
        print(f"warning [{notice.code}]: {notice.message}", file=sys.stderr)


def _strict(value: Any) -> Any:
    """Plain JSON values, with null for what is not finite."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
