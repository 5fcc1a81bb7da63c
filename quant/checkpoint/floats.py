"""Files that are neither ours nor SDNQ: plain floats, and ComfyUI's fp8 weights with scales.

Codes of any other scheme are refused, as reading them as numbers would give noise without an error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import QuenchError
from ...kernels.encodings import FP8_NAMES
from ...kernels.spec import Segment, Spec
from .entry import FLOAT_DTYPES, Contents, Entry, Item, Value, check_finite, checked_weight, model_dtype, plain_items
from .locate import Located
from .tensorfile import AGAIN, Stored, dtype_name, parse_object

_METADATA = "_quantization_metadata"
_SCALES = ("scale_weight", "weight_scale")
_NOT_NEEDED = ("scale_input", "input_scale", "comfy_quant")  # Quench finds the scales of activations at run time
_FOREIGN = ("weight_scale_inv", "weight_scale_2", "pre_quant_scale", "qweight", "weight_packed", "absmax", "SCB")
_REMEDY = "Use a float, fp8 or SDNQ version of the model."
_MAX_NOTE = 1 << 16


def read_floats(found: Located, config: dict[str, Any]) -> Contents:
    rest, items = dict(found.tensors), {}
    notes = _comfy_notes(found)
    markers = [rest.pop(name) for name in found.tensors if name.rpartition(".")[2] == "scaled_fp8"]
    layers = {}
    for key, weight in found.tensors.items():
        stem = key.removesuffix("weight")
        name = next((stem + suffix for suffix in _SCALES if stem + suffix in rest), None)
        if key.rpartition(".")[2] == "weight" and name:
            layers[key] = (rest.pop(key), rest.pop(name))
            for suffix in _NOT_NEEDED:
                rest.pop(stem + suffix, None)
        elif key in notes and dtype_name(weight.dtype) in FP8_NAMES:
            raise QuenchError(f"{weight.path}: the fp8 weight {key} lacks its weight_scale. {AGAIN}")
    refuse_codes(rest)
    dtype = model_dtype(rest.values())
    full_precision = any(marker.numel == 2 for marker in markers)  # how the older files ask for float activations
    for key, (weight, scale) in layers.items():
        matmul = not (full_precision or notes.get(key, {}).get("full_precision_matrix_mult"))
        items[key] = _scaled(key, weight, scale, dtype, matmul)
    metadata = {name: value for name, value in found.metadata.items() if name != _METADATA}
    return Contents("comfy_fp8" if items else "float", plain_items(rest) | items, config, metadata)


def refuse_codes(tensors: Mapping[str, Stored]) -> None:
    """Check tensors that no reader has claimed."""
    for name, tensor in tensors.items():
        suffix = name.rpartition(".")[2]
        scaled = name.removesuffix("weight") + "scale" in tensors
        if suffix == "weight" and scaled and (tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point):
            raise QuenchError(
                f"{tensor.path}: {name} is quantized, but the SDNQ config is missing. Put the model's "
                "quantization_config.json, or its config.json with a quantization_config, beside this file."
            )
    for name, tensor in tensors.items():
        suffix = name.rpartition(".")[2]
        if suffix in _FOREIGN:
            raise QuenchError(f"{tensor.path}: {name} is from a quantization that Quench does not read. {_REMEDY}")
        if suffix == "weight" and not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
            raise QuenchError(f"{tensor.path}: {name} holds {dtype_name(tensor.dtype)} codes but no scale. {_REMEDY}")
        if suffix in (*_SCALES, "comfy_quant"):
            raise QuenchError(f"{tensor.path} holds the leftover tensor {name}, without its fp8 weight. {_REMEDY}")


def _comfy_notes(found: Located) -> dict[str, dict[str, Any]]:
    """What ComfyUI recorded about each quantized weight, in the header or in a small tensor."""
    layers = parse_object(found.metadata.get(_METADATA, "{}"), f"{_METADATA} in {found.path}").get("layers", {})
    if not isinstance(layers, dict):
        raise QuenchError(f"{_METADATA} in {found.path} does not list layers. {AGAIN}")
    notes = {f"{layer}.weight": note for layer, note in layers.items()}
    for name, tensor in found.tensors.items():
        if name.rpartition(".")[2] == "comfy_quant":
            text = tensor.read().numpy().tobytes() if tensor.dtype == torch.uint8 and tensor.numel < _MAX_NOTE else b""
            notes[name.removesuffix("comfy_quant") + "weight"] = parse_object(text, f"{name} in {tensor.path}")
    for key, note in notes.items():
        scheme = note.get("format") if isinstance(note, dict) else None
        if scheme not in FP8_NAMES:
            raise QuenchError(
                f"{found.path}: {key:.200} has ComfyUI's comfy_quant format {scheme!r:.40}, which Quench does not "
                f"read. {_REMEDY}"
            )
    return notes


def _scaled(key: str, weight: Stored, scale: Stored, dtype: torch.dtype, matmul: bool) -> Item:
    what, name, shape = f"{weight.path}: {key}", dtype_name(weight.dtype), weight.shape
    by_row = scale.shape[:1] == shape[:1] == (scale.numel,)
    if name not in FP8_NAMES and weight.dtype not in FLOAT_DTYPES:
        raise QuenchError(f"{what} holds {name} codes of a quantization that Quench does not read. {_REMEDY}")
    if scale.dtype not in FLOAT_DTYPES or not (scale.numel == 1 or by_row) or not (shape and weight.numel):
        raise QuenchError(f"{what} of shape {shape} has scales of shape {scale.shape}, not one per row. {_REMEDY}")
    specs = (Spec(name, "linear", shape, shape[1]),) if name in FP8_NAMES and len(shape) == 2 else ()
    entry = Entry(shape, dtype if specs else torch.float32, specs, matmul, weight.nbytes + scale.nbytes, name)
    return Item(entry, functools.partial(_read_scaled, weight, scale, specs, what))


def _read_scaled(weight: Stored, scale: Stored, specs: tuple[Spec, ...], what: str) -> Value:
    rows = weight.shape[0]
    planes = {"scale": scale.read().float().view(-1, 1).expand(rows, 1).contiguous()}
    if specs:
        return checked_weight([Segment(specs[0], {"codes": weight.read().view(torch.uint8)} | planes)], what)
    check_finite(planes, what)
    return (weight.read().float().view(rows, math.prod(weight.shape[1:])) * planes["scale"]).view(weight.shape)
