"""Layers that a stock loader made in one of ComfyUI's quantized formats."""

from __future__ import annotations

import json

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....errors import QuenchError
from ....kernels.encodings import encoding
from ....kernels.spec import Spec
from ....quant.checkpoint.comfy.layer import PARTS, ComfyLayer, comfy_layer
from ....quant.checkpoint.comfy.read import NOTE
from ....quant.formats import has_integer_values
from ....quant.packed import PackedWeight
from .layers import HostStorage
from .weights import is_packed

ASKS_FOR_FLOATS = "the checkpoint asks for float activations"


def host_format(layer: nn.Module, name: str = "", weight: torch.Tensor | None = None) -> ComfyLayer | None:
    """None for floats, and for a format that only the host knows. `weight` stands in for the layer's own."""
    weight = layer._parameters.get("weight") if weight is None else weight
    if not isinstance(weight, QuantizedTensor) or is_packed(weight) or getattr(weight._params, "transposed", False):
        return None
    try:
        saved = layer.state_dict() | weight.state_dict("weight")
        tensors = {part: saved[part].detach() for part in PARTS if isinstance(saved.get(part), torch.Tensor)}
        return comfy_layer(json.loads(saved[NOTE].numpy().tobytes()), tensors, f"Layer {name}", tuple(weight.shape))
    except (QuenchError, KeyError, ValueError):  # the last: the host has reordered it for its own kernels
        return None


def packed_form(found: ComfyLayer) -> PackedWeight:
    """Of a layer that has `specs`. Its codes may be the host's own memory."""
    packed = found.read()
    assert isinstance(packed, PackedWeight)
    return packed


def traces(layer: nn.Module) -> bool:
    """Whether a graph can hold the layer. comfy-kitchen's matmuls of narrow integers break it."""
    found = host_format(layer) if hasattr(layer, "quant_format") else None
    return found is None or not has_integer_values(found.spec.dtype) or encoding(found.spec.dtype).bits == 8


def stored_specs(layer: nn.Module) -> tuple[Spec, ...]:
    """How a layer is quantized, by us or by the host; empty if it is not."""
    if isinstance(layer, HostStorage):
        return layer.quench_specs
    return (found.specs or (found.spec,)) if (found := host_format(layer)) else ()
