"""Write files whole or not at all, and never over somebody's work."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

FORCE = "pass --force (force=True in Python)"

_unfinished: set[Path] = set()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to fill, which takes the place of `path` once it is complete and on the disk.

    A file that is replaced keeps its permissions, and a link goes on pointing to it.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".partial-{os.getpid()}-{path.name}")
    _unfinished.add(partial)
    try:
        partial.touch(0o600 if target.exists() else 0o666)
        yield partial
        with partial.open("rb+") as file:
            if target.exists():
                _copy_permissions(target, partial)
            os.fsync(file.fileno())
        partial.replace(target)
        _sync(target.parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        _discard(partial)


def discard_unfinished() -> None:
    """Remove what `replacing` has begun, for a process that is about to end without unwinding."""
    for partial in list(_unfinished):
        _discard(partial)


def check_destination(path: Path, ours: Callable[[Path], bool], force: bool) -> None:
    """Refuse a place that cannot be written, or where writing would lose something.

    Args:
        path: The file to be written.
        ours: Whether an existing file is as this program left it.
        force: Replace a file that is read-only or not ours.
    """
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {path}: permission denied. Choose another folder.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Choose another name.")
    if force or not path.exists():
        return
    if is_read_only(path):
        raise ValueError(f"{path} is read-only. Move it, or {FORCE} to replace it.")
    if not ours(path):
        raise ValueError(
            f"{path} exists, and this command did not write it or it has been changed since. "
            f"Move it, or {FORCE} to replace it."
        )


def check_not_input(path: Path, inputs: Iterable[Path | None]) -> None:
    if path.exists() and any(one and one.exists() and path.samefile(one) for one in inputs):
        raise ValueError(f"That would replace the input {path}. Choose another name.")


def is_read_only(path: Path) -> bool:
    """The mode counts too, since the administrator has access whatever it says."""
    return not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _copy_permissions(source: Path, destination: Path) -> None:
    if os.name == "posix":
        status = source.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):  # not everybody may give a file away
                os.chown(destination, owner, group)
    shutil.copymode(source, destination)


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut. Windows and some network disks cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _discard(partial: Path) -> None:
    with contextlib.suppress(OSError):
        partial.unlink()
    _unfinished.discard(partial)
