"""From the path that a user gives to the tensors and configs of one model."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ...errors import QuenchError
from ..storage.tensorfile import AGAIN, MAX_TENSORS, NO_PICKLE, Stored, read_header, read_json

METADATA = "_quantization_metadata"  # where a header lists the layers in ComfyUI's formats
MAX_SHARDS = 10_000
DEFAULT_COMPONENTS = ("transformer", "unet")

_STEMS = ("diffusion_pytorch_model", "model")
_PICKLES = (".bin", ".ckpt", ".pt", ".pth", ".pkl")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(.*\.safetensors)")
_INDEX = re.compile(r"(.*)\.safetensors\.index(\.[^.]+)?\.json")


@dataclass(frozen=True)
class Located:
    path: Path  # the single file, or the folder of the shards
    folder: Path
    files: tuple[Path, ...]
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    component: str | None
    components: tuple[str, ...]

    def json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name) if os.path.lexists(self.folder / name) else None


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: in a Hugging Face cache, a file's config lies beside the link, not beside its target."""
    if "\0" in str(path):
        raise QuenchError(f"{str(path)!r} is not a valid path.")
    return Path(os.path.expanduser(path)).absolute()


def holds_weights(name: str) -> bool:
    """Whether a file of this name is, or lists, weights in any format."""
    return name.endswith((".safetensors", ".msgpack", ".h5", *_PICKLES)) or bool(re.search(r"\.index\b.*\.json$", name))


def list_components(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """The subfolders of a pipeline that hold a model. Empty for anything but a pipeline folder."""
    root = absolute(path)
    if not os.path.isdir(root):
        return ()
    names = list_folder(root)
    if "model_index.json" not in names and not any(name in names for name in DEFAULT_COMPONENTS):
        return ()
    folders = [name for name in names if os.path.isdir(root / name)]
    return tuple(
        name for name in folders if any(f == "config.json" or holds_weights(f) for f in list_folder(root / name))
    )


def locate(path: str | os.PathLike[str], component: str | None, variant: str | None) -> Located:
    start = absolute(path)
    if not os.path.lexists(start):
        raise QuenchError(f"{start} does not exist.")
    if start.name == "model_index.json":
        start = start.parent
    components = list_components(start)
    if components:
        component = component or next((name for name in DEFAULT_COMPONENTS if name in components), None)
        if component not in components:
            wanted = component or " or ".join(DEFAULT_COMPONENTS)
            raise QuenchError(f"{start} has no {wanted} with weights. Choose a component: {', '.join(components)}.")
        start /= component
    else:
        component = None
    first = _choose(start, variant) if os.path.isdir(start) else start
    if first.name.endswith(_PICKLES):
        raise QuenchError(f"{first} is a pickle. {NO_PICKLE}")
    index = _index_for(first)
    places = _read_index(index) if index else None
    files = [first.parent / name for name in sorted(set(places.values()))] if places else _siblings(first)
    tensors, metadata = _read_headers(files)
    if index and places:
        _check_index(index, places, tensors)
    where = files[0] if len(files) == 1 else first.parent
    if not tensors:
        raise QuenchError(f"{where} holds no tensors. {AGAIN}")
    return Located(where, first.parent, tuple(files), tensors, metadata, component, components)


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))  # macOS leaves `._name` twins
    except OSError as error:
        raise QuenchError(f"{folder} cannot be read: {error.strerror}.") from error


def _set_name(name: str) -> str | None:
    """What the files of one set of weights have in common: the stem, with the variant if there is one."""
    if match := _INDEX.fullmatch(name):
        return match[1] + (match[2] or "")
    if match := _SHARD.fullmatch(name):
        name = match[1] + match[4]
    return name.removesuffix(".safetensors") if name.endswith(".safetensors") else None


def _choose(folder: Path, variant: str | None) -> Path:
    """One file of the folder's weights."""
    names = list_folder(folder)
    sets = {stem: name for name in names if (stem := _set_name(name))}
    sets |= {stem: f"{stem}.safetensors" for stem in sets if f"{stem}.safetensors" in names}
    if not sets:
        if pickles := [name for name in names if name.endswith(_PICKLES)]:
            raise QuenchError(f"{folder} has its weights only as a pickle, {pickles[0]}. {NO_PICKLE}")
        if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
            raise QuenchError(f"{folder} holds GGUF files. Choose one of them: {', '.join(ggufs[:8])}.")
        raise QuenchError(f"{folder} holds no .safetensors file. Choose a model's folder, or download its weights.")
    found = [stem for stem in sets if not variant or stem.endswith(f".{variant}")]
    found = [stem for stem in found if stem in _STEMS] or [s for s in found if s.split(".")[0] in _STEMS] or found
    if len(found) != 1:
        cause = "several sets of weights" if found else f"no variant {variant!r}"
        raise QuenchError(f"{folder} holds {cause}. Choose one of its files: {', '.join(list(sets.values())[:8])}.")
    return folder / sets[found[0]]


def _index_for(file: Path) -> Path | None:
    if file.suffix == ".json":
        return file
    names = list_folder(file.parent) if _SHARD.fullmatch(file.name) else []
    return next((file.parent / n for n in names if _INDEX.fullmatch(n) and _set_name(n) == _set_name(file.name)), None)


def _siblings(file: Path) -> list[Path]:
    """Without an index, a shard's name still says which others there are."""
    match = _SHARD.fullmatch(file.name)
    if not match or not 1 <= int(match[2]) <= int(match[3]) <= MAX_SHARDS:
        return [file]
    return [file.with_name(f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}") for n in range(int(match[3]))]


def _read_index(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise QuenchError(f"{index} has no weight_map from tensors to files. Choose the model's folder instead.")
    names = set(places.values())
    if len(names) > MAX_SHARDS:
        raise QuenchError(f"{index} names {len(names)} shards, beyond the limit of {MAX_SHARDS}.")
    for name in sorted(names):
        # By the name alone, as links may lead anywhere. Windows paths know both separators, and drives.
        parsed = PureWindowsPath(name)
        if parsed.anchor or not name.isprintable() or any(not part.strip(". ") for part in parsed.parts or [""]):
            raise QuenchError(f"{index} names {name!r:.200}, which is outside its folder. Do not trust this model.")
    return places


def _read_headers(files: list[Path]) -> tuple[dict[str, Stored], dict[str, str]]:
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for file in files:
        found, extra = read_header(file)
        if twice := next((name for name in found if name in tensors), None):
            raise QuenchError(f"{twice} is in both {tensors[twice].path} and {file.name}. {AGAIN}")
        tensors |= found
        metadata = extra | metadata
        if len(tensors) > MAX_TENSORS:
            raise QuenchError(f"{file.parent} holds more than the limit of {MAX_TENSORS} tensors.")
    return tensors, metadata


def _check_index(index: Path, places: dict[str, str], tensors: dict[str, Stored]) -> None:
    mixed = "The files may be from different versions of the model: download it again."
    for name, file in places.items():
        if name not in tensors:
            raise QuenchError(f"{index.parent / file} lacks {name!r:.200}, which {index.name} places there. {mixed}")
    for name, tensor in tensors.items():
        if name not in places:
            raise QuenchError(f"{tensor.path} holds the leftover tensor {name}, not listed in {index.name}. {mixed}")
