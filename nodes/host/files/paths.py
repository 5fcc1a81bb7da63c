"""The names that the loaders offer, and the files behind them. No name leads out of ComfyUI's folders."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import folder_paths

from ....errors import QuenchError
from ....quant.storage.atomic import AlreadyExists

_SUFFIXES = (".safetensors", ".sft")
_LIBRARY_FILE = re.compile(r"(diffusion_pytorch_model|model)([.-].*)?\.safetensors")
_GGUF = re.compile(r"(?!.*mmproj).*\.gguf", re.IGNORECASE)  # a vision tower is loaded with its text encoder
_LATER_SHARD = re.compile(r".*-(?!00001)\d{5}-of-\d{5}.*")


class Shelf(NamedTuple):
    """Where one loader looks."""

    folder: str  # the host's name for it
    components: tuple[str, ...]  # how the subfolders of a pipeline that it loads begin
    gguf: bool = False

    @property
    def roots(self) -> list[tuple[Path, bool]]:
        """Each folder, and whether it is the loader's own. In the others only pipelines count."""
        names = dict.fromkeys((self.folder, "diffusion_models", "diffusers"))
        return [(Path(root), name == self.folder) for name in names for root in folder_paths.get_folder_paths(name)]

    def names(self) -> list[str]:
        found = (path.relative_to(root) for root, own in self.roots for path in self._scan(root, own, set(), True))
        return sorted({str(path) for path in found})

    def find(self, name: str) -> Path:
        parts = parts_inside(name, f"models/{self.folder}")
        for root, _ in self.roots:
            if os.path.lexists(path := root.joinpath(*parts)):
                return path
        raise QuenchError(f"{name!r} is not in models/{self.folder}. Put it there, or choose a name from the list.")

    def check(self, name: str | None) -> bool | str:
        """For `validate_inputs`, which gets None for an input that is linked to another node."""
        try:
            return name is None or bool(self.find(name))
        except QuenchError as error:
            return str(error)

    def fingerprint(self, name: str | None) -> str:
        """Changes with any file that the load may read."""
        if self.check(name) is not True or name is None:
            return ""
        path = self.find(name)
        files = _listed(path) if os.path.isdir(path) else [f for f in _listed(path.parent) if _belongs(f, path)]
        files += [file for folder in files for file in _listed(folder)]
        return repr([(str(file), _stamp(file)) for file in files if os.path.isfile(file)])

    def _scan(self, folder: Path, own: bool, seen: set[str], top: bool = False) -> Iterator[Path]:
        if (real := os.path.realpath(folder)) in seen:  # a link back to a parent
            return
        children = _listed(folder)
        names = {child.name for child in children}
        if not top and ("model_index.json" in names or any(_is_model(folder / n) for n in ("transformer", "unet"))):
            parts = [child for child in children if child.name.startswith(self.components) and os.path.isdir(child)]
            yield from [folder, *parts] if parts else []
            return
        whole = not top and _is_model(folder)
        if own and whole:
            yield folder
        for child in children:
            if os.path.isdir(child):
                yield from self._scan(child, own, seen | {real})
            elif own and self._lists(child.name):
                yield from [] if whole and _LIBRARY_FILE.fullmatch(child.name) else [child]

    def _lists(self, name: str) -> bool:
        readable = name.endswith(_SUFFIXES) or (self.gguf and bool(_GGUF.fullmatch(name)))
        return readable and not _LATER_SHARD.fullmatch(name)


MODELS = Shelf("diffusion_models", ("transformer", "unet"), gguf=True)
TEXT_ENCODERS = Shelf("text_encoders", ("text_encoder",), gguf=True)
VAES = Shelf("vae", ("vae",))


def write_numbered(prefix: str, write: Callable[[Path], object]) -> Path:
    """Write a file under the output folder, with the first number that is free."""
    root = Path(folder_paths.get_output_directory())
    parts = parts_inside(prefix, "the output folder")
    if not Path(os.path.realpath(root.joinpath(*parts[:-1]))).is_relative_to(os.path.realpath(root)):
        raise QuenchError(f"{prefix!r} follows a link out of the output folder. Choose another filename_prefix.")
    try:
        folder, stem, first, *_ = folder_paths.get_save_image_path(os.path.join(*parts), str(root))
    except OSError as error:
        raise QuenchError(f"{prefix!r} cannot be written in {root}: {error.strerror}. Choose another name.") from error
    for number in range(first, first + 1000):
        with contextlib.suppress(AlreadyExists):  # another program took the number meanwhile
            write(path := Path(folder, f"{stem}_{number:05}_.safetensors"))
            return path
    raise QuenchError(f"No number is free for {prefix!r}. Choose another filename_prefix.")


def parts_inside(name: str, where: str) -> tuple[str, ...]:
    """By the name alone, as users link their model folders to other disks. Windows paths know both separators."""
    parsed = PureWindowsPath(str(name))
    if parsed.anchor or not parsed.parts or "\0" in str(name) or any(not part.strip(". ") for part in parsed.parts):
        raise QuenchError(f"{name!r} is not a name inside {where}. Use a relative name without `..`.")
    return parsed.parts


def _listed(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    except OSError:
        return []


def _is_model(folder: Path) -> bool:
    names = [child.name for child in _listed(folder)]
    return any(name.endswith("config.json") for name in names) and any(map(_LIBRARY_FILE.fullmatch, names))


def _belongs(file: Path, chosen: Path) -> bool:
    shard = "-of-" in chosen.name and file.name.startswith(chosen.name.rsplit("-", 3)[0])
    tower = chosen.suffix.lower() == ".gguf" and "mmproj" in file.name.lower()
    return file == chosen or shard or tower or file.name.endswith("config.json")


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
