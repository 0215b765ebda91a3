"""Print results as text or as one strict JSON document, with warnings on standard error."""

import sys
from typing import Annotated, Any

import typer

from sdebf_jax.report.strict import strict_json

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def emit(result: Any, as_json: bool) -> None:
    """Print a result, which has `to_dict()`, a text form and `warnings`."""
    print(strict_json(result.to_dict()) if as_json else result, flush=True)
    for notice in result.warnings:
        print(f"warning [{notice.code}]: {notice.message}", file=sys.stderr)
