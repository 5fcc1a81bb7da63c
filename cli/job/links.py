"""Show a server on this machine a model that lies outside its folders. No workflow can name such a path."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import platform
import re
import sys
from pathlib import Path

from ...errors import QuenchError

FOLDER = "quench-links"

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(.*\.(?:safetensors|gguf))")
_BESIDE = ("config.json", "quantization_config.json", "spiece.model")
_IN_A_PIPELINE = ("model_index.json", "transformer", "unet")


def machine_id() -> str:
    return hashlib.sha256(platform.node().encode()).hexdigest()[:16]


def plan(field: str, path: Path, label: str) -> tuple[Path, dict[Path, Path]]:
    """The name for the loader, and the target of each link. Nothing is shown but what the loader reads.

    A path always gets the same names, so that the server's cache serves the next job.
    """
    folder = path if path.is_dir() else path.parent
    if (folder.parent / "model_index.json").is_file():  # a part of a pipeline needs its scheduler and tokenizer
        top = _name(folder.parent, folder.parent.name)
        return top / path.relative_to(folder.parent), {top: folder.parent}
    top = _name(path, label)
    if path.is_dir():
        if not (any(path.glob("*.safetensors")) or any((path / name).exists() for name in _IN_A_PIPELINE)):
            raise QuenchError(f"{field}: {path} holds no safetensors and no pipeline. Name a model's folder or file.")
        return top, {top: path}
    files = [path, *(folder / name for name in _BESIDE)]
    if shard := _SHARD.fullmatch(path.name):
        files += folder.glob(f"{glob.escape(shard[1])}-?????-of-{shard[2]}{glob.escape(shard[3])}")
        files += folder.glob(f"{glob.escape(shard[1].partition('.')[0])}*.safetensors.index*.json")
    if path.suffix.lower() == ".gguf":
        files += [file for file in folder.glob("*.gguf") if "mmproj" in file.name.lower()]
    top = top.with_name(top.name.removesuffix(path.suffix))
    return top / path.name, {top / file.name: file for file in files if file.is_file()}


def link_all(root: Path, targets: dict[Path, Path]) -> bool:
    """Returns whether any link is new."""
    for folder in {name.parent for name in targets} - {Path(FOLDER)}:
        for name in {folder / name for name in _BESIDE} - targets.keys():  # it has been deleted since the last job
            with contextlib.suppress(OSError):
                (root / name).unlink()
    return sum(link(root / name, target) for name, target in targets.items()) > 0


def _name(target: Path, label: str) -> Path:
    return Path(FOLDER, f"{hashlib.sha256(os.fsencode(target)).hexdigest()[:8]}-{label}")


def link(path: Path, target: Path) -> bool:
    """Returns whether the link is new."""
    if path.exists() and path.samefile(target):
        return False
    if path.parent.resolve().is_relative_to(target.resolve()):
        raise QuenchError(f"{target} holds the server's own model folders. Name the folder of one model.")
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
