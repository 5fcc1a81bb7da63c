"""Safetensors files that are neither ours nor SDNQ: plain floats, and ComfyUI's quantized formats among them.

Codes of any other scheme are refused, as reading them as numbers would give noise without an error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ...errors import QuenchError
from ...kernels.encodings import FP8_NAMES
from ..storage.tensorfile import Stored, dtype_name
from .comfy.header import with_our_settings
from .comfy.read import NOTE, find_layers
from .entry import FLOAT_DTYPES, Contents, Entry, Hint, Item, model_dtype, plain_items
from .locate import METADATA, Located

UNREADABLE = "unreadable"  # the stored type of an entry that cannot be read. Its doubt says why

_SCALES = ("scale_weight", "weight_scale", "weight_s_rel", NOTE)
_FOREIGN = ("weight_scale_inv", "weight_scale_2", "pre_quant_scale", "qweight", "weight_packed", "absmax", "SCB")
_REMEDY = "Use a version of the model in floats, in one of ComfyUI's formats, in GGUF or in SDNQ."


def read_floats(found: Located, config: dict[str, Any], hints: Mapping[str, Hint], strict: bool = True) -> Contents:
    """Unless `strict`, a tensor is refused only when it is read: a loader may have no use for it."""
    _refuse_nunchaku(found)
    layers, faults, rest = find_layers(found, hints)
    for key, fault in _unclaimed(rest):
        faults.setdefault(key, fault)
    if strict and faults:
        _refuse(next(iter(faults.values())))
    dtype, items = model_dtype(rest.values()), plain_items(rest)
    items |= {key: Item(layer.entry(dtype), layer.read) for key, layer in layers.items()}
    for key, fault in faults.items():
        tensor = found.tensors[key]
        entry = Entry(tensor.shape, dtype, (), True, tensor.nbytes, UNREADABLE, fault)
        items[key] = Item(entry, functools.partial(_refuse, fault))
    metadata = {name: value for name, value in found.metadata.items() if name != METADATA}
    only_fp8 = all(layer.format in FP8_NAMES for layer in layers.values())
    contents = Contents(
        "float" if not layers else "comfy_fp8" if only_fp8 else "comfy", items, config, metadata, comfy_layers=layers
    )
    return with_our_settings(contents, found.path)


def refuse_codes(tensors: Mapping[str, Stored]) -> None:
    """Check tensors that no reader has claimed."""
    for _, fault in _unclaimed(tensors):
        _refuse(fault)


def _refuse_nunchaku(found: Located) -> None:
    """At once, and whatever the loader needs: with none of its layers readable, no architecture would be found."""
    for name, tensor in found.tensors.items():
        stem = name.removesuffix("qweight")
        if stem != name and f"{stem}wscales" in found.tensors:
            raise QuenchError(
                f"{tensor.path} is a nunchaku (SVDQuant) file, which Quench does not read. Load it with nunchaku's own "
                "nodes, or make the same kind of model from the float one with the algorithm W4A4_SVD."
            )


def _refuse(fault: str) -> NoReturn:
    raise QuenchError(fault)


def _unclaimed(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, str]]:
    """The keys that cannot be read, and why. What lies beside a float weight is ignored, as ComfyUI does."""
    for name, tensor in tensors.items():
        scaled = name.rpartition(".")[2] == "weight" and name.removesuffix("weight") + "scale" in tensors
        if scaled and (tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point):
            remedy = "Put the model's quantization_config.json, or its config.json with a quantization_config, beside"
            yield name, f"{tensor.path}: {name} is quantized, but the SDNQ config is missing. {remedy} this file."
    for name, tensor in tensors.items():
        stem, dot, suffix = name.rpartition(".")
        weight = stem if suffix == "absmax" else f"{stem}{dot}weight"
        if suffix == "weight" and not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
            codes = f"{name} holds {dtype_name(tensor.dtype)} codes but no scale or format that Quench reads"
            yield name, f"{tensor.path}: {codes}. {_REMEDY}"
        elif suffix != "absmax" and weight in tensors and tensors[weight].dtype in FLOAT_DTYPES:
            continue
        elif suffix in _FOREIGN:
            fault = f"{tensor.path}: {name} is from a quantization that Quench does not read. {_REMEDY}"
            yield weight if weight in tensors else name, fault
        elif suffix in _SCALES and weight not in tensors:
            yield name, f"{tensor.path} holds the leftover tensor {name}, without its weight. {_REMEDY}"
