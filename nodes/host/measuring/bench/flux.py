"""A Flux with random weights, as a float checkpoint and in ComfyUI's own int8 format, of a size that fits."""

from __future__ import annotations

import json
import timeit
from typing import NamedTuple

import comfy.ldm.flux.model
import comfy.quant_ops
import comfy_kitchen
import torch

Tensors = dict[str, torch.Tensor]

TEXT_WIDTH, POOLED_WIDTH, CHANNELS = 4096, 768, 16
_DOUBLE_BLOCKS = 19
_ROTATED = 256  # columns in a group, in ComfyUI's int8 files
_WORKING = 3e9  # bytes of a card that are left for activations, the CUDA context and the desktop
_CPU_SECONDS = 20  # for the slowest step
_COPIES = 4  # in RAM, in sizes of the float model: it, two of half its size, and what ComfyUI pins or converts


class Size(NamedTuple):
    width: int = 3072
    double_blocks: int = _DOUBLE_BLOCKS
    single_blocks: int = 2 * _DOUBLE_BLOCKS
    side: int = 1024  # pixels
    text_tokens: int = 512

    def __str__(self) -> str:
        blocks = f"{self.double_blocks} double and {self.single_blocks} single blocks"
        return f"width {self.width}, {blocks}, {self.side} x {self.side} pixels, {self.text_tokens} text tokens"


QUICK = Size(256, 1, 1, 256, 64)


def on_cpu() -> tuple[Size, str]:
    """Two blocks, and as large a picture as ComfyUI's int8 gets through in seconds: without VNNI it is very slow."""
    x, codes, scales = torch.ones(64, 3072), torch.ones(256, 3072, dtype=torch.int8), torch.ones(256, 1)
    seconds = min(timeit.repeat(lambda: comfy_kitchen.int8_linear(x, codes, scales, None, x.dtype), number=1, repeat=3))
    tokens = _CPU_SECONDS / seconds * len(x) * codes.numel() / (24 * 3072**2)  # by the weights that a token meets
    side = next((side for side in (512, 256, 128) if 1.25 * (side // 16) ** 2 <= tokens), 64)
    size = Size(3072, 1, 1, side, max(16, side**2 // 1024))
    return size, "On a CPU it has 2 of Flux's 57 blocks, and a picture that is small for the sake of the slowest."


def fitting(card_bytes: float, ram_bytes: float) -> tuple[Size, str]:
    """As many blocks as leave the float model whole on the card, so that none is timed while its weights stream."""
    one, two = (2 * sum(shape.numel() for shape in shapes(Size(3072, n, 2 * n)).values()) for n in (1, 2))
    rooms = {
        f"the card's {card_bytes / 1e9:.1f} GB of free memory": card_bytes - _WORKING,
        f"{ram_bytes / 1e9:.1f} GB of free RAM": ram_bytes / _COPIES,
    }
    limit = min(rooms, key=rooms.__getitem__)
    count = max(1, min(_DOUBLE_BLOCKS, 1 + int((rooms[limit] - one) // (two - one))))
    note = f"Flux has 19 and 38 blocks. This one has fewer, to fit {limit}."
    return Size(3072, count, 2 * count), note if count < _DOUBLE_BLOCKS else ""


def shapes(size: Size) -> dict[str, torch.Size]:
    with torch.device("meta"):
        network = comfy.ldm.flux.model.Flux(
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            patch_size=2,
            mlp_ratio=4.0,
            theta=10000,
            hidden_size=size.width,
            num_heads=size.width // 128,
            axes_dim=[16, 56, 56],
            context_in_dim=TEXT_WIDTH,
            vec_in_dim=POOLED_WIDTH,
            txt_ids_dims=[],
            depth=size.double_blocks,
            depth_single_blocks=size.single_blocks,
            qkv_bias=True,
            guidance_embed=True,
            operations=torch.nn,
        )
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


def checkpoint(size: Size, device: torch.device) -> Tensors:
    """In RAM, in bfloat16. The weights are normal, and keep the size of a signal."""
    generator, tensors = torch.Generator(device).manual_seed(0), {}
    for name, shape in shapes(size).items():
        values = torch.randn(shape, generator=generator, device=device)
        values = values.mul_(shape[1] ** -0.5) if len(shape) > 1 else values.mul_(0.1).add_(int("bias" not in name))
        tensors[name] = values.bfloat16().cpu()
    return tensors


def as_host_int8(tensors: Tensors, device: torch.device) -> Tensors:
    """The blocks' linear layers, rotated and with a scale for each row, by ComfyUI's own quantizer."""
    layout, result = comfy.quant_ops.get_layout_class("TensorWiseINT8Layout"), dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and "_blocks." in name:
            settings = {"convrot": weight.shape[1] % _ROTATED == 0, "convrot_groupsize": _ROTATED}
            codes, found = layout.quantize(weight.to(device).float(), per_channel=True, **settings)
            text = json.dumps({"format": "int8_tensorwise"} | settings)
            result[name], result[f"{name}_scale"] = codes.cpu(), found.scale.cpu()
            result[f"{name.removesuffix('weight')}comfy_quant"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    return result
