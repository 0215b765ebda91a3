"""A study's folder: one study, one writer, and files that are replaced whole or not at all."""

import contextlib
import errno
import hashlib
import importlib.metadata
import io
import json
import platform
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from sdebf_jax import output_files as files
from sdebf_jax.kernels.noise import NOISE_VERSION
from sdebf_jax.notices import Notice
from sdebf_jax.strict_json import strict_json
from sdebf_jax.studies.checkpoint import Checkpoint
from sdebf_jax.studies.grid_result import GridSweep
from sdebf_jax.studies.identity import difference
from sdebf_jax.studies.result import Sweep

FORMAT_VERSION = 1
MANIFEST, STATE, SOURCE = "study.json", "state.npz", "study.toml"
TABLE, SUMMARY, PLOTS = "results.parquet", "summary.json", ("convergence.png", "convergence.pdf")
CHECKPOINT_SECONDS = 2.0
CHECKPOINT_SHARE = 0.05  # of the time, at most; large checkpoints are rarer
_RESULTS = (TABLE, SUMMARY, *PLOTS)
_PACKAGES = ("sdebf_jax", "jax", "jaxlib", "numpy")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_ADVICE = "Nothing was changed. Choose another folder."


class Folder:
    """The folder of one study, locked until `close`. Nothing in it changes before `claim`.

    Beside the study, the manifest holds:
        functions: What `identity.portray` gave when the folder was first claimed.
        anchored: Whether the default prior is that of version 0.1.0, which wrote no such key.
        mark: A checksum of the study and those two keys, which is the checkpoint's zip comment.
        written: By name, checksums that show a result or the study file to be as we left it.
        run: The latest run's cells and their parts.
        ran_on: The device and the kernel that last simulated data sets.
    """

    def __init__(
        self, folder: Path, study: dict[str, Any], source: bytes | None, force: bool = False
    ) -> None:
        """Open `folder` for a study from `identity.describe`, or refuse."""
        self.path, self._study, self._source, self._force = folder, study, source, force
        self.notices: list[Notice] = []
        self._saved: list[object] = []
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = _locked(folder, force)
        try:
            self.is_new = not (folder / MANIFEST).exists()
            self.manifest = self._new_manifest() if self.is_new else self._own_manifest()
            self.anchored = bool(self.manifest.setdefault("anchored", True))
            for name in (MANIFEST, STATE):
                files.check_destination(folder / name, lambda _: True, force)
            self._check_results()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def different(self, where: str) -> ValueError:
        return ValueError(f"{self.path} holds a different study: {where}. {_ADVICE}")

    def state(self, portrait: dict[str, Any]) -> bytes:
        """The last checkpoint, which is empty if there is none."""
        if not (self.path / STATE).exists():
            return b""
        checkpoint = read_state(self.path)
        if mark_of(checkpoint) not in (b"", self._mark(portrait).encode()):
            raise not_its_checkpoint(self.path)
        return checkpoint

    def claim(self, portrait: dict[str, Any], stored: bytes, checkpoint: Checkpoint) -> None:
        """Make the folder this study's, once `checkpoint`, read from `stored`, is found to be."""
        for name in (MANIFEST, STATE, SOURCE, *_RESULTS):
            for leftover in self.path.glob(f".partial-[0-9]*-{name}"):
                leftover.unlink()
        self.manifest["mark"] = self._mark(portrait)
        self.manifest.setdefault("functions", portrait)
        if "written" not in self.manifest:  # version 0.1.0 kept none, so its results pass as found
            found = (name for name in _RESULTS if (self.path / name).exists())
            self.manifest["written"] = {name: [files.digest(self.path / name)] for name in found}
        if (versions := _versions()) not in self.manifest["versions"]:
            self.manifest["versions"].append(versions)
        self._write_manifest()
        if stored and not mark_of(stored):
            self._write_state(stored)
        self._saved = _contents(checkpoint)
        self._keep_source()

    def record_run(self, run: dict[str, Any]) -> None:
        """Note which parts make up each cell, so that an unfinished run can be read."""
        self.manifest["run"] = run
        self._write_manifest()

    def ran_on(self, latest: dict[str, str]) -> dict[str, str]:
        """Note what has simulated data sets, if anything has, and return what last did."""
        if latest and latest != self.manifest.get("ran_on"):
            self.manifest["ran_on"] = latest
            self._write_manifest()
        return self.manifest.get("ran_on", {})

    def save_is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint, if it has anything new."""
        start, contents = time.monotonic(), _contents(checkpoint)
        if list(map(id, contents)) != list(map(id, self._saved)):
            self._write_state(checkpoint.to_bytes())
            self._saved = contents
        now = time.monotonic()
        self._due = now + max(CHECKPOINT_SECONDS, (now - start) / CHECKPOINT_SHARE)

    def publish(self, result: Sweep | GridSweep, table: Any) -> None:
        """Write a run's summary and figure, and the data frame of all that the folder holds."""
        contents = {
            TABLE: table.to_parquet(index=False),
            SUMMARY: strict_json(result.to_dict()).encode(),
        }
        figure = result.plot()
        for name in PLOTS:
            figure.savefig(picture := io.BytesIO(), format=name.rpartition(".")[2], dpi=150)
            contents[name] = picture.getvalue()
        self._check_results()  # again, since a run can be long
        self._write_recorded(contents)

    def _write_state(self, content: bytes) -> None:
        with zipfile.ZipFile(marked := io.BytesIO(content), "a") as archive:
            archive.comment = self.manifest["mark"].encode()
        self._write(STATE, marked.getvalue())

    def _keep_source(self) -> None:
        copy = self.path / SOURCE
        if self._source is None or (copy.is_file() and copy.read_bytes() == self._source):
            return
        if not copy.exists() or (self._is_ours(copy) and not files.is_read_only(copy)):
            self._write_recorded({SOURCE: self._source})
            return
        message = (
            f"{copy} is not the study file of this run. It may hold your edits, so it was left as "
            "it is. Move it away, and the next run will copy its study file there."
        )
        self.notices.append(Notice("study-file-kept", message))

    def _write_recorded(self, contents: Mapping[str, bytes]) -> None:
        """Write files by name. The old and new checksums come first, as a run can end midway."""
        for name, content in contents.items():
            path = self.path / name
            old = [files.digest(path)] if self._is_ours(path) else []
            self.manifest["written"][name] = [*old, hashlib.sha256(content).hexdigest()]
        self._write_manifest()
        for name, content in contents.items():
            self._write(name, content)
            del self.manifest["written"][name][:-1]
        self._write_manifest()

    def _write_manifest(self) -> None:
        self._write(MANIFEST, json.dumps(self.manifest, indent=1, allow_nan=False).encode())

    def _write(self, name: str, content: bytes) -> None:
        with files.replacing(self.path / name) as partial:
            partial.write_bytes(content)

    def _is_ours(self, path: Path) -> bool:
        if "written" not in self.manifest:
            return True
        return path.is_file() and files.digest(path) in self.manifest["written"].get(path.name, ())

    def _check_results(self) -> None:
        for name in _RESULTS:
            files.check_destination(self.path / name, self._is_ours, self._force)

    def _mark(self, portrait: dict[str, Any]) -> str:
        described = json.dumps([self._study, portrait, self.anchored], sort_keys=True).encode()
        return self.manifest.get("mark") or hashlib.sha256(described).hexdigest()

    def _new_manifest(self) -> dict[str, Any]:
        state, copy = self.path / STATE, self.path / SOURCE
        other_source = copy.exists() and self._source not in (None, copy.read_bytes())
        if state.exists() or (other_source and not self._force):
            raise ValueError(
                f"{state if state.exists() else copy} exists and belongs to no sweep. "
                "Move it, or choose another folder."
            )
        head = {"format": FORMAT_VERSION, "noise": NOISE_VERSION, "versions": [], "written": {}}
        return head | {"anchored": False} | self._study

    def _own_manifest(self) -> dict[str, Any]:
        manifest = read_manifest(self.path, _ADVICE)
        noise = manifest["noise"]
        if noise != NOISE_VERSION:
            raise ValueError(
                f"{self.path} was simulated with noise version {noise}, and this program has "
                f"version {NOISE_VERSION}, so the same seed gives other paths. {_ADVICE}"
            )
        if found := difference({key: manifest.get(key) for key in self._study}, self._study):
            raise self.different(found)
        return manifest


def read_manifest(
    folder: Path, advice: str = "Give a folder that a sweep wrote."
) -> dict[str, Any]:
    """`study.json`, if it is a sweep's in this format."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, _ = manifest["format"], manifest["noise"]
        manifest["versions"] = list(manifest["versions"])
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} has no {MANIFEST}. {advice}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{folder / MANIFEST} is not a sweep's. {advice}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this program reads version "
            f"{FORMAT_VERSION}. {advice}"
        )
    return manifest


def read_state(folder: Path) -> bytes:
    """`state.npz`, if it is whole."""
    if not _is_whole(checkpoint := (folder / STATE).read_bytes()):
        raise ValueError(
            f"{folder / STATE} is damaged. Delete it, and the study will be computed afresh."
        )
    return checkpoint


def mark_of(checkpoint: bytes) -> bytes:
    """What ties a checkpoint to its study. It is empty in one from version 0.1.0."""
    with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
        return archive.comment


def not_its_checkpoint(folder: Path, reason: str = "") -> ValueError:
    return ValueError(
        f"{folder / STATE} is not a checkpoint of this study{reason}. Nothing was changed. "
        "Choose another folder, or move that file away and the study will be computed afresh."
    )


def _contents(checkpoint: Checkpoint) -> list[object]:
    """Objects that are replaced, or added to, whenever the checkpoint gains something."""
    return [*checkpoint.sums.values(), *checkpoint.evidences.values(), *checkpoint.closest.values()]


def _is_whole(checkpoint: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return False


def _locked(folder: Path, force: bool) -> filelock.BaseFileLock:
    # A lock of the soft kind is a file, which could outlive a killed run and stop its resumption.
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        if not force:
            raise ValueError(
                f"The file system of {folder} cannot lock files (flock), so a second run could "
                f"write there unnoticed. Choose a folder on a local disk, or {files.FORCE} to run "
                "without the lock."
            ) from None
    return lock


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
