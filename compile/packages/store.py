"""The folder of packages. They are native code, so they load from here and from nowhere else.

A package is a folder named `identity-environment-guards`. It is built under another name and renamed whole, so two
processes may build at once, and a reader never sees half of one.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from ...errors import QuenchError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CAP_VARIABLE, DEFAULT_CAP_GB = "QUENCH_PACKAGES_GB", 2.0

_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{8}-[0-9a-f]{8}")
_UNFINISHED, _ABANDONED_AFTER = "building-", 24 * 3600


ResultJson = str | list[Any] | None  # the nesting of a block's result


class CallContract(TypedDict):
    """What a caller must know of the built code."""

    guards: str
    dtypes: list[str]
    outputs: ResultJson


class PackageManifest(CallContract):
    identity: str
    environment: dict[str, str]
    block: str
    files: dict[str, str]  # their checksums


class Refused(Exception):
    """A package that must not be loaded. The text says why."""


def size_cap() -> float:
    text = os.environ.get(CAP_VARIABLE, "").strip() or str(DEFAULT_CAP_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise QuenchError(f"{CAP_VARIABLE} is {text!r}. Set it to a number of gigabytes, such as 2, or unset it.")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def packages(self, identity: str = "") -> list[Path]:
        """Most recently used first."""
        found = [path for path in self.folder.glob(f"{identity[:24]}*") if _NAME.fullmatch(path.name)]
        return sorted((path for path in found if path.is_dir() and not path.is_symlink()), key=last_used, reverse=True)

    def open(self, package: Path, identity: str, environment: dict[str, str]) -> PackageManifest:
        """The manifest, once everything about the package has been checked."""
        manifest = read_manifest(package)
        if manifest["identity"] != identity:
            raise Refused("it was built for another block")
        if changed := [key for key, value in environment.items() if manifest["environment"].get(key) != value]:
            key = changed[0]
            raise Refused(f"it was built for {key} {manifest['environment'].get(key)}, and this is {environment[key]}")
        for name, checksum in manifest["files"].items():
            if not (package / name).is_file() or _checksum((package / name).read_bytes()) != checksum:
                raise Refused(f"{name} is missing, truncated or changed")
        with contextlib.suppress(OSError):  # a store that is only readable still serves
            os.utime(package)
        return manifest

    def add(
        self, identity: str, environment: dict[str, str], title: str, build: Callable[[Path], CallContract]
    ) -> Path:
        with self._workspace() as folder:
            manifest = build(folder) | {"identity": identity, "environment": environment, "block": title}
            manifest |= {"files": {path.name: _checksum(path.read_bytes()) for path in folder.iterdir()}}
            sealed = {"format_version": FORMAT_VERSION, "checksum": _checksum(manifest), "package": manifest}
            (folder / MANIFEST).write_text(json.dumps(sealed, indent=1), encoding="utf-8")
            package = self.folder / f"{prefix(identity, environment)}-{_checksum(manifest['guards'])[:8]}"
            try:
                folder.rename(package)
            except OSError:
                if not package.is_dir():  # else another process finished the same package first
                    raise
        self._trim(keep=package)
        return package

    def remove(self, package: Path) -> None:
        with contextlib.suppress(OSError), self._workspace() as folder:
            package.rename(folder / "removed")  # at once, for the sake of other processes

    def _trim(self, keep: Path) -> None:
        total, cap = size_of(keep), size_cap()
        for package in self.packages():
            total += 0 if package == keep else size_of(package)
            if total > cap and package != keep:
                self.remove(package)
        for folder in self.folder.glob(f"{_UNFINISHED}*"):  # of processes that were killed
            if time.time() - last_used(folder) > _ABANDONED_AFTER:
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        outer = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        try:
            (outer / "package").mkdir()  # with the usual permissions, which a temporary folder lacks
            yield outer / "package"
        finally:
            shutil.rmtree(outer, ignore_errors=True)


def prefix(identity: str, environment: dict[str, str]) -> str:
    return f"{identity[:24]}-{_checksum(environment)[:8]}"


def read_manifest(package: Path) -> PackageManifest:
    try:
        sealed = json.loads((package / MANIFEST).read_text(encoding="utf-8"))
        if sealed["format_version"] != FORMAT_VERSION:
            raise Refused(f"it has format version {sealed['format_version']}, and this Quench reads {FORMAT_VERSION}")
        if sealed["checksum"] == _checksum(sealed["package"]):
            return sealed["package"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Refused(f"{MANIFEST} is missing, truncated or changed")


def size_of(package: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in package.iterdir())
    return 0


def last_used(package: Path) -> float:
    with contextlib.suppress(OSError):
        return package.stat().st_mtime
    return 0.0


def _checksum(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()).hexdigest()
