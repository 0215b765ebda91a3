"""Keep compiled kernels between commands."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20
_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"  # JAX's warning


def enable() -> None:
    """Point JAX, before it is imported, at a private and bounded cache.

    The cache holds executable code, so a folder that others can write to is not used.
    `SDEBF_NO_CACHE=1` turns it off, and JAX's own settings take precedence.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if os.environ.get("SDEBF_NO_CACHE"):
        return
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := _private_folder()):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        _date_entries(folder)
    if chosen := os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        _drop_unreadable_entries(Path(chosen))


def _private_folder() -> Path | None:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sdebf_jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _date_entries(folder: Path) -> None:
    """Give a time of use to entries whose write was cut short, or JAX would add no more."""
    names = {path.name for path in folder.iterdir()}
    for name in names:
        if name.endswith("-cache") and (time := name.removesuffix("cache") + "atime") not in names:
            with contextlib.suppress(OSError):
                (folder / time).touch()


def _drop_unreadable_entries(folder: Path) -> None:
    """Delete each entry that JAX warns is damaged, since it never writes over one."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (kernel := re.match(_UNREADABLE, str(message))):
            return show(message, *details, **more)
        try:
            for entry in folder.glob(f"{kernel[1]}-*-cache"):
                entry.unlink(missing_ok=True)
        except OSError:
            show(message, *details, **more)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = drop_or_show  # type: ignore[assignment]
