"""Print results as text or as one strict JSON document, with warnings on standard error."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdebf_jax.output_files import check_not_input
from sdebf_jax.report.seal import check_page
from sdebf_jax.strict_json import strict_json
from sdebf_jax.wording import printable

if TYPE_CHECKING:
    from sdebf_jax.analysis.ranking import Ranking


def emit(result: Any, as_json: bool) -> None:
    """Print a result, which has `to_dict()`, a text form and `warnings`."""
    print(strict_json(result.to_dict()) if as_json else result, flush=True)
    # The text form states the checks' findings itself, under the verdict.
    stated = result.diagnosis.warnings if hasattr(result, "diagnosis") and not as_json else ()
    for notice in result.warnings:
        if notice not in stated:
            print(f"warning [{notice.code}]: {printable(notice.message)}", file=sys.stderr)


def check_report(path: Path | None, inputs: list[Path | None], force: bool) -> None:
    """Refuse a bad --report before any work is done."""
    if path is not None:
        check_not_input(path.expanduser(), [one and one.expanduser() for one in inputs])
        check_page(path.expanduser(), force)


def write_report(ranking: "Ranking", path: Path | None, force: bool) -> None:
    if path is not None:
        written = ranking.report(path, shlex.join(["sdebf", *sys.argv[1:]]), force=force)
        print(f"Wrote {printable(written)}", file=sys.stderr)
