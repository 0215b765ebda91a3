"""Resume a study from its folder. Process 0 alone has the folder, and tells the others."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from sdebf_jax.studies import audit, store
from sdebf_jax.studies.functions import Function, functions_of, other_function, portray
from sdebf_jax.studies.identity import describe, difference
from sdebf_jax.studies.messages import exchange
from sdebf_jax.studies.work import Work


@contextlib.contextmanager
def kept(
    work: Work,
    out: str | os.PathLike[str] | None,
    source: bytes | None,
    force: bool,
    settings: dict[str, str],
) -> Iterator[store.Store | None]:
    """Resume `work` from the folder `out`, and save it there however the block ends.

    Args:
        work: With nothing computed yet.
        out: The folder, if there is one.
        source: A study file's content, to be copied there.
        force: Replace results there that are read-only or not ours.
        settings: What else the processes must agree on.
    """
    if out is None and jax.process_count() == 1:
        yield None
        return
    study = describe(work.design, work.truth, work.candidates.models, work.seed)
    functions = functions_of(work.design, work.truth, work.candidates.models)
    portrait = portray(functions, work.design, work.truth, work.seed)
    if jax.process_count() > 1:
        _check_agreement(study | settings, portrait, functions)

    with contextlib.ExitStack() as stack:
        path, folder, checkpoint = Path(out or "").expanduser(), None, b""
        with _refusing_together():
            if out is not None and jax.process_index() == 0:
                folder = store.Store(path, study, source, force)
                stack.callback(folder.close)
                _check_functions(folder, functions)
                checkpoint = folder.state(portrait)
        # Process 0's bases serve everybody, since another machine might round its own differently.
        shared = exchange(checkpoint or work.checkpoint())[0]
        try:
            work.restore(shared)
        except ValueError:
            raise store.not_its_checkpoint(path) from None
        unmarked = not store.mark_of(shared)
        if unmarked and not audit.sums_agree(work):
            raise store.not_its_checkpoint(path, ": its sums are those of other paths or functions")
        with _refusing_together():
            if folder:
                if unmarked and not audit.results_agree(work, path / store.TABLE):
                    raise store.not_its_checkpoint(path, f": {store.TABLE} has other values")
                folder.claim(portrait, checkpoint)
                work.write = folder.keep_state
        try:
            yield folder
        except BaseException:
            with contextlib.suppress(OSError):  # the first error is the one to report
                work.save()
            raise


def _check_agreement(
    run: dict[str, Any], portrait: dict[str, Any], functions: dict[str, Function]
) -> None:
    first, first_portrait = json.loads(exchange(json.dumps([run, portrait]).encode())[0])
    mine = difference(first, run) or other_function(first_portrait, functions) or ""
    for rank, found in enumerate(exchange(mine.encode())):
        if found:
            raise ValueError(
                f"Process 0 (there) and process {rank} (here) disagree: {found.decode()}."
            )


def _check_functions(folder: store.Store, functions: dict[str, Function]) -> None:
    if "functions" in folder.manifest:
        if found := other_function(folder.manifest["functions"], functions):
            raise folder.different(found)
    elif not folder.is_new and (
        found := audit.other_formula_in(folder.folder / store.SOURCE, functions)
    ):
        raise folder.different(f"{found}, by its {store.SOURCE} (if you edited that, move it away)")


@contextlib.contextmanager
def _refusing_together() -> Iterator[None]:
    """If process 0 refuses in this block, every process does."""
    refusal = None
    try:
        yield
    except (ValueError, OSError) as error:
        refusal = error
    if message := exchange(str(refusal or "").encode(errors="backslashreplace"))[0]:
        raise refusal or ValueError(message.decode())
