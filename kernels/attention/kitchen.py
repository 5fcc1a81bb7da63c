"""comfy-kitchen's attention, which comes with ComfyUI: both matmuls in int8."""

from __future__ import annotations

import importlib

import torch

from .kernel import Declined, Inputs, Tensor
from .library import LibraryKernel


class Kitchen(LibraryKernel):
    name, module, function, widest = "int8_kitchen", "comfy_kitchen", "int8_attention", 256
    title = package = "comfy-kitchen"
    bound = 0.08  # it quantizes the weights and values too
    masks, matrix_cores = True, False  # it also runs on Turing

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        if not importlib.import_module(self.module).int8_attention_is_available(device):
            raise Declined(
                "comfy-kitchen has no kernel here. It needs its CUDA or HIP extension, and an NVIDIA card from Turing "
                "on or AMD's from RDNA3 on"
            )

    def refusal(self, x: Inputs) -> str | None:
        # In 0.2.31 the largest score is found before it is scaled.
        return super().refusal(x) or (None if x.scale > 0 else "it takes only a positive scale")

    def call(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return self.attend(q, k, v, scale=scale, attn_mask=mask).transpose(1, 2)
