"""Study storage: one JSON file per finished run, named by the hash of the run's inputs."""

import functools
import json
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, cast

from rtbcore.studies.plan import compute_hash
from rtbcore.studies.records import Record
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File, expand_home, wrap_write_errors, write_atomically

VERSION = 1
RECORDED_PACKAGES = ("rtb", "numpy", "numba", "torch", "scipy")  # whose versions can change a result


class Manifest(NamedTuple):
    """The baseline and the run keys of the last study run in a directory."""

    baseline: str
    runs: list[str]


class StudyStorage:
    """A study's output directory. Each file carries its format version and a checksum."""

    def __init__(self, path: File) -> None:
        self.path = expand_home(path)
        self._manifest_path = self.path / "study.json"
        self._runs_directory = self.path / "runs"

    def initialize(self, manifest: Manifest) -> None:
        """Create the directory and write `manifest`. Runs of earlier studies are kept for reuse."""
        # Check this before the manifest, which is the first file that a concurrent process would write.
        in_use = self.path.is_file() or any(self.path.glob("[!.]*"))
        if self._manifest_path.exists():
            _read_json(self._manifest_path)  # raises for a newer format, which must not be overwritten
        elif in_use and not self._has_valid_run():
            raise InputError(f"{self.path} is neither a study nor an empty directory; choose a new directory")
        with wrap_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            _write_json(self._manifest_path, {"baseline": manifest.baseline, "runs": manifest.runs})
            self._runs_directory.mkdir(exist_ok=True)

    def read_manifest(self) -> Manifest:
        """Read the manifest that `initialize` last wrote."""
        content = _read_json(self._manifest_path)
        if not content:
            raise InputError(f"{self._manifest_path} is missing or damaged; running the study again restores it")
        if unknown_keys := content.keys() - {"baseline", "runs"}:
            raise InputError(f"{self._manifest_path} has the unknown key {min(unknown_keys)!r}; upgrade rtb")
        return Manifest(content["baseline"], content["runs"])

    def read_run(self, key: str) -> Record | None:
        """Read the run stored under `key`. Return None if it is missing or corrupt, so that it is rerun."""
        content = _read_json(self._get_run_path(key))
        if content and compute_hash(content["made_by"]) == key:
            return cast(Record, content)
        return None

    def write_run(self, key: str, record: Record) -> None:
        """Store `record` under `key`, with the installed package versions."""
        _write_json(self._get_run_path(key), {**record, "versions": _get_versions()})

    def archive_run(self, key: str) -> None:
        """Move the run `key` to superseded/, so that it is not reused if its rerun fails or is interrupted."""
        file = self._get_run_path(key)
        superseded = self.path / "superseded"
        with wrap_write_errors(superseded):
            superseded.mkdir(exist_ok=True)
            file.replace(superseded / file.name)

    def _get_run_path(self, key: str) -> Path:
        return self._runs_directory / f"{Path(key).name}.json"  # `.name` prevents path traversal by a manifest's key

    def _has_valid_run(self) -> bool:
        return any(self.read_run(file.stem) for file in self._runs_directory.glob("*.json"))


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps({"version": VERSION, "sha256": compute_hash(content), **content}))


def _read_json(path: Path) -> dict[str, Any] | None:
    """Read the content that `_write_json` stored at `path`, or None if the file is missing or corrupt."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("version"))
        checksum = content.pop("sha256", None)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None
    if version > VERSION:
        raise InputError(f"{path} has format version {version}, and this rtb reads up to {VERSION}: upgrade it")
    return _migrate_content(content, version) if checksum == compute_hash(content) else None


def _migrate_content(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert a manifest or a run of any `version` to the newest."""
    if version == 1 and "detail" in content and content["detail"]["curve"]:
        content["detail"].setdefault("curve_share_of", "best fixed lambda")
    return content


@functools.cache
def _get_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        installed = metadata.distributions(name=package)
        versions[package] = next((distribution.version for distribution in installed), None)
    return versions
