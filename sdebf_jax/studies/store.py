"""A study's folder: one study, one writer, and files that are replaced whole or not at all."""

import contextlib
import importlib.metadata
import json
import platform
import zipfile
from pathlib import Path
from typing import Any

from sdebf_jax.kernels.noise import NOISE_VERSION
from sdebf_jax.output_files import replacing
from sdebf_jax.studies.identity import difference

FORMAT_VERSION = 1
MANIFEST, STATE, SOURCE = "study.json", "state.npz", "study.toml"
TABLE, SUMMARY, PLOTS = "results.parquet", "summary.json", ("convergence.png", "convergence.pdf")
_PACKAGES = ("sdebf_jax", "jax", "jaxlib", "numpy")


class Store:
    """The folder of one study, locked until `close`."""

    def __init__(self, folder: Path, study: dict[str, Any], source: bytes | None) -> None:
        """Claim `folder` for a study from `identity.describe`, or refuse and change nothing."""
        import filelock

        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"Another run is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        try:
            self._claim(study, source)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.folder / name) as partial:
            partial.write_bytes(content)

    def state(self) -> bytes:
        """The last checkpoint, which is empty if there is none."""
        path = self.folder / STATE
        if not path.exists():
            return b""
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                return path.read_bytes()
        raise ValueError(f"{path} is damaged. Delete it, and the study will be computed afresh.")

    def _claim(self, study: dict[str, Any], source: bytes | None) -> None:
        if (self.folder / MANIFEST).exists():
            manifest = self._own_manifest(study)
        else:
            self._refuse_others_files(source)
            manifest = {"format": FORMAT_VERSION, "noise": NOISE_VERSION, "versions": [], **study}
        for leftover in self.folder.glob(".partial-*"):
            leftover.unlink()
        if (versions := _versions()) not in manifest["versions"]:
            manifest["versions"].append(versions)
            self.write(MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
        copy = self.folder / SOURCE
        if source is not None and not (copy.exists() and copy.read_bytes() == source):
            self.write(SOURCE, source)

    def _own_manifest(self, study: dict[str, Any]) -> dict[str, Any]:
        advice = "Nothing was changed. Choose another folder."
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            version, noise, _ = manifest["format"], manifest["noise"], manifest["versions"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.folder / MANIFEST} is not a sweep's. {advice}") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.folder} has format version {version}, and this program reads version "
                f"{FORMAT_VERSION}. {advice}"
            )
        if noise != NOISE_VERSION:
            raise ValueError(
                f"{self.folder} was simulated with noise version {noise}, and this program has "
                f"version {NOISE_VERSION}, so the same seed gives other paths. {advice}"
            )
        if found := difference({key: manifest.get(key) for key in study}, study):
            raise ValueError(f"{self.folder} holds a different study: {found}. {advice}")
        return manifest

    def _refuse_others_files(self, source: bytes | None) -> None:
        for name in (STATE, SOURCE, TABLE, SUMMARY, *PLOTS):
            path = self.folder / name
            if path.exists() and (name != SOURCE or source not in (None, path.read_bytes())):
                raise ValueError(
                    f"{path} exists and belongs to no sweep. Move it, or choose another folder."
                )


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
