"""Files in ComfyUI's quantized formats, rounded by comfy-kitchen, which is also the reference for their values."""

import inspect
import json

import pytest
import torch
from safetensors.torch import save_file

from .host import require_host

require_host()

from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor  # noqa: E402
from comfy_kitchen.tensor import AsymW4A8Int8Layout  # noqa: E402

ROTATED = {"convrot_groupsize": 64}
GRID = "asym_w4a8_int8"

# name -> ComfyUI's format, the arguments of comfy-kitchen's quantizer, and the rest of comfy_quant
FORMATS = {
    "int8": ("int8_tensorwise", {"per_channel": True}, {}),
    "int8_by_tensor": ("int8_tensorwise", {}, {}),
    "int8_convrot": ("int8_tensorwise", {"per_channel": True, "convrot": True} | ROTATED, {"convrot": True} | ROTATED),
    "w4a8": (GRID, ROTATED, ROTATED),
    "w4a8_uniform": (GRID, {"codebook": False} | ROTATED, {"params": ROTATED}),
    "w4a8_fp32_scales": (
        GRID,
        {"scale_dtype": torch.float32, "group_size": 32} | ROTATED,
        {"group_size": 32} | ROTATED,
    ),
    "w4a4": ("convrot_w4a4", ROTATED, ROTATED),
    "fp8": ("float8_e4m3fn", {"scale": "recalculate"}, {}),
    "fp8_e5m2": ("float8_e5m2", {"scale": "recalculate"}, {}),
    "mxfp8": ("mxfp8", {}, {}),
    "nvfp4": ("nvfp4", {}, {}),
}
# These need a comfy-kitchen that has `bits`.
NEWER = {
    "w3a8": (GRID, {"bits": 3} | ROTATED, ROTATED),
    "w5a8": (GRID, {"bits": 5} | ROTATED, ROTATED),
    "w6a8": ("w6a8_int8", {"bits": 6} | ROTATED, ROTATED),
}
USUAL = ["int8_convrot", "w4a8", "w4a4", "fp8", "mxfp8", "nvfp4"]


def note(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def comfy_layer_tensors(weight, name, **fields):
    """A layer's tensors by their last names, with comfy_quant, and the weight as comfy-kitchen decodes it."""
    if name in NEWER and "bits" not in inspect.signature(AsymW4A8Int8Layout.quantize).parameters:
        pytest.skip("this comfy-kitchen has only 4-bit grids")
    format, arguments, options = (FORMATS | NEWER)[name]
    layout = QUANT_ALGOS[GRID if name in NEWER else format]["comfy_tensor_layout"]
    packed = QuantizedTensor.from_float(weight.float(), layout, **arguments)
    tensors = packed.state_dict("weight") | {"comfy_quant": note(format=format, **options | fields)}
    return {key: value.contiguous().clone() for key, value in tensors.items()}, packed.dequantize()


def in_blocks(key, weight):
    return any(part.isdigit() for part in key.split(".")[:4]) and ("block" in key or "layers." in key)


def comfy_tensors(floats, names, chosen=in_blocks, **fields):
    """A file's tensors, and the floats that they stand for. Several `names` take turns, layer by layer."""
    names = [names] if isinstance(names, str) else list(names)
    tensors, meant = dict(floats), dict(floats)
    keys = [k for k, w in floats.items() if k.endswith(".weight") and w.ndim == 2 and not w.shape[1] % 64]
    for index, key in enumerate(key for key in keys if chosen(key, floats[key])):
        parts, meant[key] = comfy_layer_tensors(floats[key], names[index % len(names)], **fields)
        tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
    return tensors, meant


def write_comfy(path, floats, names, metadata=None, **options):
    """Write a state dict with its blocks quantized. Returns the floats that the file stands for."""
    tensors, meant = comfy_tensors(floats, names, **options)
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, str(path), metadata)
    return meant
