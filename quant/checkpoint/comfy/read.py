"""Find the layers that a file has in ComfyUI's quantized formats."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ....errors import QuenchError
from ....kernels.encodings import FP8_NAMES
from ...storage.tensorfile import AGAIN, Stored, dtype_name, parse_object
from ..entry import FLOAT_DTYPES, Hint
from ..locate import METADATA, Located
from .layer import PARTS, ComfyLayer, comfy_layer

NOTE = "comfy_quant"

_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_PREFIXES = ("", "model.diffusion_model.", "model.model.", "net.", "model.")  # the header may leave these out
_MAX_NOTE = 1 << 16


class ComfyFile(NamedTuple):
    layers: dict[str, ComfyLayer]  # by the key of the weight
    faults: dict[str, str]  # by the key of a weight that cannot be read: why
    rest: dict[str, Stored]


def find_layers(found: Located, hints: Mapping[str, Hint]) -> ComfyFile:
    file = ComfyFile({}, {}, dict(found.tensors))
    listed = _listed(found)
    markers = [file.rest.pop(name) for name in found.tensors if name.rpartition(".")[2] == "scaled_fp8"]
    exact = any(marker.numel == 2 for marker in markers)  # how the older files ask for float activations
    for key, weight in found.tensors.items():
        if key.rpartition(".")[2] != "weight":
            continue
        stem = key.removesuffix("weight")
        names = [name for name in (*_OLD_NAMES, *PARTS) if stem + name in found.tensors]
        parts = {_OLD_NAMES.get(name, name): found.tensors[stem + name] for name in names}
        try:
            note = listed[key] if key in listed else _note(found.tensors.get(stem + NOTE), stem + NOTE)
            if note is None and "weight_scale" in parts and dtype_name(weight.dtype) in FP8_NAMES:
                if "weight_scale_2" in parts:
                    continue
                note = {"format": dtype_name(weight.dtype), "full_precision_matrix_mult": exact}
            elif note is None and markers and "scale_weight" in names and weight.dtype in FLOAT_DTYPES:
                note = {"format": "float8_e4m3fn", "full_precision_matrix_mult": exact}
            if note is None:
                continue
            if not isinstance(note, dict):
                raise QuenchError(f"{METADATA} in {found.path} does not describe {key:.200}. {AGAIN}")
            if weight.dtype not in FLOAT_DTYPES or note.get("format") not in FP8_NAMES or "weight_scale" in parts:
                shape = hints[key].shape if key in hints else None
                file.layers[key] = comfy_layer(note, parts, f"{weight.path}: {key:.200}", shape)
                del file.rest[key]
        except QuenchError as error:
            file.faults[key] = str(error)
        for name in {*names, NOTE} - {"weight"}:
            file.rest.pop(stem + name, None)
    return file


def note_tensor(note: Mapping[str, object]) -> torch.Tensor:
    """A layer's `comfy_quant`."""
    return torch.tensor(list(json.dumps(dict(note)).encode()), dtype=torch.uint8)


def _listed(found: Located) -> dict[str, Any]:
    """The header's notes by the keys of their weights. As in ComfyUI, they go before those in tensors."""
    layers = parse_object(found.metadata.get(METADATA, "{}"), f"{METADATA} in {found.path}").get("layers", {})
    if not isinstance(layers, dict):
        raise QuenchError(f"{METADATA} in {found.path} does not list layers. {AGAIN}")
    notes = {}
    for layer, note in layers.items():
        keys = (f"{prefix}{layer}.weight" for prefix in _PREFIXES)
        if key := next((key for key in keys if key in found.tensors), None):
            notes[key] = note
    return notes


def _note(tensor: Stored | None, name: str) -> dict[str, object] | None:
    if tensor is None:
        return None
    readable = tensor.dtype in (torch.uint8, torch.int8) and tensor.numel < _MAX_NOTE
    return parse_object(tensor.read().numpy().tobytes() if readable else b"", f"{name} in {tensor.path}")
