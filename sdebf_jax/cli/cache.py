"""Keep compiled kernels between commands."""

import importlib.util
import os
from pathlib import Path

MAX_BYTES = 256 * 2**20


def enable() -> None:
    """Point JAX, before it is imported, at a private and bounded cache.

    The cache holds executable code, so a folder that others can write to is not used.
    `SDEBF_NO_CACHE=1` turns it off, and JAX's own settings take precedence.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if os.environ.get("SDEBF_NO_CACHE") or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    if importlib.util.find_spec("filelock") is None:  # JAX needs it to bound the cache
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sdebf_jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
