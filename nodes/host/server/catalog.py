"""What the server's model folders hold, from names and headers alone."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from pathlib import Path

import comfy.model_detection
import folder_paths
import torch

from .... import __version__
from ....cli.job.answers import Catalog, ModelFacts
from ....cli.job.links import machine_id
from ....errors import QuenchError
from ....quant.checkpoint import Entry, list_components, open_checkpoint
from ....quant.checkpoint.gguf.file import is_gguf
from ....quant.storage.tensorfile import read_header
from ..files.architecture import Architecture, matching_class
from ..files.dry_run import DryRun
from ..files.load import recognise
from ..files.paths import MODELS, TEXT_ENCODERS, VAES, Shelf

FORMAT_VERSION = 1

_SHELVES = {shelf.folder: shelf for shelf in (MODELS, TEXT_ENCODERS, VAES)}
_CHECKPOINTS = Shelf("checkpoints", ())


def catalog() -> Catalog:
    names: dict[str, list[str]] = {name: shelf.names() for name, shelf in _SHELVES.items()} | {"checkpoints": []}
    return {
        "format_version": FORMAT_VERSION,
        "quench": __version__,
        "machine": machine_id(),
        "pack": str(Path(__file__).parents[3]),  # a folder that exists, even where no model folder does yet
        "names": {name: sorted({*found, *folder_paths.get_filename_list(name)}) for name, found in names.items()},
        "folders": {name: folder_paths.get_folder_paths(name) for name in (*names, "diffusers")},
    }


def describe(shelf: str, name: str) -> ModelFacts:
    """`stock` says that one of ComfyUI's own loaders should read it.

    `stored` names the quantized type of a diffusion model, and `packed` says that it has scales, as a cast has not.
    `present` adds the types that only some layers have.
    """
    if shelf not in (*_SHELVES, _CHECKPOINTS.folder):
        raise QuenchError(f"shelf: unknown value {shelf!r}. Choose one of {', '.join(_SHELVES)}, checkpoints.")
    path = _SHELVES.get(shelf, _CHECKPOINTS).find(name)
    if shelf in (TEXT_ENCODERS.folder, VAES.folder):
        return {"stock": _stock_reads_part(path)}
    if path.is_file() and (facts := _in_a_format_of_the_hosts(path)):
        return facts
    file = open_checkpoint(path, strict=False)
    with DryRun(file.path, len(file.entries)).explaining():
        source, architecture = recognise(file, file.settings.get("architecture") if file.format == "quench" else None)
    source.refuse_unreadable()
    stock = shelf == _CHECKPOINTS.folder
    if stock and file.format in ("quench", "sdnq"):
        raise QuenchError(f"Load Checkpoint cannot read {path}, which Quench wrote. Move it to diffusion_models.")
    if stock and is_gguf(path):
        raise QuenchError(f"Load Checkpoint cannot read the GGUF file {path}. Move it to diffusion_models.")
    folders = [name for name in list_components(path) if any((path / name).glob("*.safetensors"))]
    parts = _parts(list(file.entries)) if stock else folders
    stored = _stored(entry for name in source.parts for entry in source.entries(name))
    return _facts(architecture, {"stock": stock, "components": parts, **stored})


def _facts(architecture: Architecture, more: ModelFacts) -> ModelFacts:
    latent = architecture.cls.latent_format
    return {
        "class": architecture.cls.__name__,
        "guidance_embed": bool(architecture.settings.get("guidance_embed")),
        "text_width": architecture.settings.get("context_in_dim"),
        "needs_picture": architecture.settings.get("in_dim", 0) > latent.latent_channels
        and "wan" in architecture.settings.get("image_model", ""),
        **more,
    }


def _stored(entries: Iterable[Entry]) -> ModelFacts:
    """The type and algorithm of most quantized weights, whether those are packed, and the types of all."""
    counts: collections.Counter[tuple[frozenset[str], bool]] = collections.Counter()
    for entry in entries:
        for spec in entry.specs:
            counts[frozenset({spec.dtype, spec.algorithm, entry.stored_type}), True] += math.prod(spec.shape)
        cast = str(entry.dtype).removeprefix("torch.") if "float8" in str(entry.dtype) else ""
        if not entry.specs and (name := entry.stored_type or cast):
            counts[frozenset({name}), bool(entry.stored_type)] += math.prod(entry.shape)
    names, packed = max(counts, key=counts.__getitem__, default=(frozenset(), False))
    present = {name for each, _ in counts for name in each}
    return {"stored": sorted(filter(None, names)), "packed": packed, "present": sorted(filter(None, present))}


def _parts(keys: list[str]) -> list[str]:
    """What a full checkpoint has beside its diffusion model."""
    prefixes = {
        "text_encoder": ("cond_stage_model.", "conditioner.", "text_encoders."),
        "vae": ("first_stage_model.", "vae."),
        "audio_vae": ("audio_vae.",),
    }
    return [part for part, starts in prefixes.items() if any(key.startswith(starts) for key in keys)]


def _in_a_format_of_the_hosts(path: Path) -> ModelFacts | None:
    """Facts about a file in a quantized format that Quench does not read, and a newer ComfyUI may."""
    try:
        open_checkpoint(path)
        return None
    except QuenchError:
        if path.suffix != ".safetensors":
            return None
        stored, metadata = read_header(path)
        if "_quantization_metadata" not in metadata and not any(key.endswith(".comfy_quant") for key in stored):
            return None
    tensors = {key: torch.empty(tensor.shape, device="meta") for key, tensor in stored.items()}
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)} or tensors
    with DryRun(path, len(stored)).explaining():
        settings = comfy.model_detection.detect_unet_config(inside, "", metadata=metadata)
    if not (cls := settings and matching_class(settings, inside)):
        raise QuenchError(f"{path} is not a diffusion model that ComfyUI recognises. Choose another file.")
    packed = any(key.endswith((".comfy_quant", ".weight_scale")) for key in inside)  # or only its text encoder is
    types = ["a format of ComfyUI's"] if packed else []
    more: ModelFacts = {"stock": True, "stored": types, "packed": packed, "components": _parts([*stored])}
    return _facts(Architecture(cls, settings), more)


def _stock_reads_part(path: Path) -> bool:
    """Quench's loaders are for folders, shards, GGUF, and files that Quench or sdnq quantized."""
    if not path.is_file() or is_gguf(path):
        return False
    try:
        file = open_checkpoint(path)
    except QuenchError:
        return True
    return file.format not in ("quench", "sdnq") and len(file.files) == 1 and not file.config
