"""A GGUF file as a checkpoint, with the names and shapes that its tensors had before they were converted."""

from __future__ import annotations

import collections
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ....errors import QuenchError
from ..entry import FLOAT_DTYPES, Contents, Item
from ..locate import Located
from .blocks import PLAIN, gguf_item
from .file import GgufFile, GgufTensor, open_gguf
from .items import changed
from .text import has_llama_names, text_encoder
from .vision import find_tower, tower_items

# ggml forgets leading sizes of 1. How a name ends -> the dimensions of such a tensor.
_RANKS = {"pad_token": 2, "modulation": 3, "emb_pos": 3, "positional_encoding": 3, "register_tokens": 3}
_TOKENIZERS = ("spiece_model", "tekken_model", "tokenizer_json")  # bytes, for which GGUF has no type
_SCALED = re.compile(r"(.*\.)(weight_scale|scale_weight)")
_NOT_KEPT = ("tokenizer.", "_quantization_metadata")


@dataclass(frozen=True)
class LocatedGguf(Located):
    model: GgufFile
    tower: GgufFile | None  # a text encoder's mmproj file


def locate_gguf(path: Path) -> LocatedGguf:
    model = open_gguf(path)
    tower = find_tower(model) if has_llama_names(model) else None
    texts = {k: v for k, v in model.fields.items() if isinstance(v, str) and not k.startswith(_NOT_KEPT)}
    texts["general.architecture"] = model.architecture
    files = model.files + (tower.files if tower else ())
    return LocatedGguf(model.path, path.parent, files, {}, texts, None, (), model, tower)


def read_gguf(found: LocatedGguf) -> Contents:
    model, tower = found.model, found.tower
    dtype = _float_type([*model.tensors.values(), *(tower.tensors.values() if tower else ())])
    items, warnings = _items(model, dtype), []
    config: dict[str, Any] = {}
    if has_llama_names(model):
        items, config = text_encoder(model, items)
    if tower:
        items |= tower_items(tower, _items(tower, dtype), config["hidden_size"])
        warnings.append(f"{model.path.name} takes its vision tower from {tower.path.name}.")
    kind = "gguf" if any(entry.stored_type for entry, _ in items.values()) else "float"
    return Contents(kind, items, config, found.metadata, warnings=warnings + _size_notes(items))


def _items(file: GgufFile, dtype: torch.dtype) -> dict[str, Item]:
    items = {}
    for name, tensor in file.tensors.items():
        scaled = _SCALED.fullmatch(name)
        if (scaled and f"{scaled[1]}weight" in file.tensors) or (name.endswith(".weight") and tensor.type == "I8"):
            raise QuenchError(
                f"{tensor.what} is left from another quantization, whose codes were converted without their scales. "
                "Use a GGUF file that was made from the float model."
            )
        items[name] = gguf_item(tensor._replace(shape=_shape(tensor, file)), dtype)
        if name in _TOKENIZERS:
            items[name] = changed(items[name], lambda data: data.to(torch.uint8), dtype=torch.uint8)
    return items


def _shape(tensor: GgufTensor, file: GgufFile) -> tuple[int, ...]:
    name, shape = tensor.name, tensor.shape
    if rank := next((rank for end, rank in _RANKS.items() if name.endswith(end)), 0):
        return (1,) * (rank - len(shape)) + shape
    if file.architecture or len(shape) != 4 or not name.endswith(".weight"):
        return shape
    # stable-diffusion.cpp stores SDXL's projections as convolutions, and joins the first two of five dimensions.
    if name.endswith((".proj_in.weight", ".proj_out.weight")) and shape[2:] == (1, 1):
        return shape[:2] if any(key.endswith("label_emb.0.0.weight") for key in file.tensors) else shape
    bias = file.tensors.get(name.removesuffix("weight") + "bias")
    rows = math.prod(bias.shape) if bias else 0
    return (rows, shape[0] // rows, *shape[1:]) if rows and rows not in shape[:2] and shape[0] % rows == 0 else shape


def _float_type(tensors: list[GgufTensor]) -> torch.dtype:
    """That of most float matrices. Vectors are fp32 in any file."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in tensors:
        if PLAIN.get(tensor.type) in FLOAT_DTYPES and len(tensor.shape) > 1:
            sizes[PLAIN[tensor.type]] += math.prod(tensor.shape)
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _size_notes(items: dict[str, Item]) -> list[str]:
    """About the weights that take more memory than they do on disk."""
    entries = {key: entry for key, (entry, _) in items.items() if entry.stored_type and len(entry.shape) > 1}
    decoded = [key for key, entry in entries.items() if not entry.packed]
    widened = [key for key, entry in entries.items() if entry.packed and entry.nbytes > entry.stored_bytes]
    notes = {
        "are decoded to floats: they are not matrices whose rows hold whole groups": decoded,
        "keep their codes, but get larger fp32 scales: their rows are not multiples of 256": widened,
    }
    return [f"{len(keys)} GGUF tensors, such as {keys[0]}, {note}." for note, keys in notes.items() if keys]
