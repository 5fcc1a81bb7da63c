"""Estimate how much can be streamed while a step computes. Nothing is timed: the answer chooses the weights' type."""

from __future__ import annotations

import math
from collections.abc import Mapping

import comfy.model_management as management
import torch

from .....compile.blocks import find_blocks, holder_of
from .....families import MODULATION
from .....goals import Link
from .....kernels.gpu.card import Card
from .....quant.patterns import matches
from .....quant.selection import LayerInfo

_BANDWIDTH = 12e9  # bytes a second from pinned RAM over PCIe 3.0 x16 or 4.0 x8; most links are faster
_CLOCK = 2.5e9
_EFFICIENCY = 0.7  # the share of its peak that a good int8 matmul reaches
_OTHER_RAM = 8e9  # for the system, ComfyUI and a text encoder
_FEWEST_TOKENS = 1024  # of a picture, in most of a UNet's blocks and in the most compressed latents
_TEXT = ("txt_*", "add_?_proj", "to_add_out", "*_context", "context_refiner", "audio_*", "attn2.to_[kv]")
_NOT_FOR_EACH_TOKEN = (*MODULATION, *_TEXT, "cross_attn.[kv]", "cross_attn.[kv]_img")


def link_of(device: torch.device) -> Link | None:
    """None where a transfer cannot run beside the compute."""
    if device.type != "cuda" or not management.NUM_STREAMS or management.MAX_PINNED_MEMORY <= 0:
        return None
    card = Card.of(device)
    per_clock = {80: 4096, 90: 8192}.get(card.sm, 16384 if card.tensor_memory else 2048 if card.sm else 4096)
    peak = torch.cuda.get_device_properties(device).multi_processor_count * per_clock * _CLOCK
    ram = management.get_total_memory(torch.device("cpu")) - _OTHER_RAM
    return Link(_BANDWIDTH, _EFFICIENCY * peak, int(ram), int(management.MAX_PINNED_MEMORY))


def operations(network: torch.nn.Module, layers: Mapping[str, LayerInfo], latent_side: int) -> float:
    """Of the blocks' matmuls on the tokens of a square picture. Attention and text come on top, which is the margin."""
    patch = getattr(network, "patch_size", None)
    side = patch[-1] if isinstance(patch, (tuple, list)) else patch
    tokens = (latent_side // side) ** 2 if isinstance(side, int) else min(latent_side**2, _FEWEST_TOKENS)
    blocks = find_blocks(network)
    weights = sum(
        math.prod(layer.shape)
        for name, layer in layers.items()
        if holder_of(name, blocks) and not any(matches(pattern, name) for pattern in _NOT_FOR_EACH_TOKEN)
    )
    return 2.0 * tokens * weights
