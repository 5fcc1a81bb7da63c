"""Show a server on this machine a model that lies outside its folders. No workflow can name such a path."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from pathlib import Path

from ...errors import QuenchError

FOLDER = "quench-links"


def machine_id() -> str:
    return hashlib.sha256(platform.node().encode()).hexdigest()[:16]


def link_name(target: Path, label: str) -> str:
    """The same for the same target, so that the server's cache serves the next job."""
    return f"{FOLDER}/{hashlib.sha256(os.fsencode(target)).hexdigest()[:8]}-{label}"


def link(path: Path, target: Path) -> bool:
    """Returns whether the link is new."""
    if path.exists() and path.samefile(target):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and not path.is_symlink():  # a hard link to a file that has since been replaced
            path.unlink()
        _make(path, target)
    except OSError as error:
        if not (path.exists() and path.samefile(target)):  # else another job has just made it
            raise QuenchError(
                f"{target} is outside the server's model folders, and cannot be linked into {path.parent}: "
                f"{error.strerror}. Move it there, or add its folder to ComfyUI's extra_model_paths.yaml."
            ) from None
    return True


def _make(path: Path, target: Path) -> None:
    try:
        path.symlink_to(target, target_is_directory=target.is_dir())
    except OSError:
        # Windows keeps symbolic links for administrators and developer mode.
        if not target.is_dir():
            os.link(target, path)
        elif sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(target), str(path))
        else:
            raise
