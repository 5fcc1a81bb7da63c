"""Empty tensors that stop ComfyUI's own loaders at a file in Quench's format, and name the loader that reads it.

Those loaders only log the weights that they miss, and go on with uninitialized ones. Quench may not be installed where
that happens, so the text must come from the file, through an error that quotes it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

import torch

from ...errors import QuenchError
from ..storage.tensorfile import AGAIN, Shapes, Stored, parse_object
from .entry import Entry
from .locate import METADATA, Located

POINTER = "This file is in the Quench format, so load it with Quench Load Model or Quench Load CLIP"

_LIST = "quench.signposts"
# ComfyUI looks for a diffusion model under the first prefix, unless many keys have one of the others.
_PREFIXES = ("model.", "model.diffusion_model.", "model.model.", "net.")
# It tests for SD3 before the other families, and quotes a block's number that is no number.
_AS_SD3 = {
    "joint_blocks.0.context_block.attn.qkv.weight": (0,),
    "x_embedder.proj.weight": (0, 1, 1),
    f"joint_blocks.{POINTER}.x_block.attn2.qkv.weight": (0,),
}


def signposts(entries: Mapping[str, Entry]) -> tuple[Shapes, dict[str, str]]:
    """The tensors and the metadata to add to a file."""
    # In a packed weight's place, one that fits no layer. Its note has a format that ComfyUI quotes as unknown.
    shapes = {key: ((*entry.shape, 0), entry.dtype) for key, entry in entries.items() if entry.packed}
    notes = {key.removesuffix(".weight"): {"format": POINTER} for key in shapes}
    for prefix in _PREFIXES:
        decoys = {prefix + name: (shape, torch.float32) for name, shape in _AS_SD3.items()}
        searched = prefix == _PREFIXES[0] or any(key.startswith(prefix) for key in entries)
        if searched and decoys.keys().isdisjoint(entries):
            shapes |= decoys
    return shapes, {_LIST: json.dumps({"tensors": list(shapes)}), METADATA: json.dumps({"layers": notes})}


def without_signposts(found: Located) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata of a file. It lists its signposts, so they may change within a format."""
    tensors, metadata = dict(found.tensors), dict(found.metadata)
    if _LIST in metadata:
        metadata.pop(METADATA, None)
        names = parse_object(metadata.pop(_LIST), f"{_LIST} in {found.path}").get("tensors")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise QuenchError(f"{_LIST} in {found.path} does not list tensors. {AGAIN}")
        for name in names:
            if name in tensors and not tensors[name].numel:
                del tensors[name]
    return tensors, metadata
