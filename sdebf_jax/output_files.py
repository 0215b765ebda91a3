"""Write files whole or not at all, and never over the data."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to fill, which takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_page(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a place where a report cannot be written, or where it would replace other work."""
    if path.exists() and any(one and one.exists() and path.samefile(one) for one in inputs):
        raise ValueError(f"The report would replace the input {path}. Choose another name.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, so its name must end in .html, unlike {path}.")
    if path.is_dir():
        raise ValueError(f"Cannot write the report {path}: it is a folder.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write the report {path}: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"Cannot write the report {path}: permission denied.")
