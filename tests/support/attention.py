"""Attention's formula in float64, and inputs to hold kernels against it."""

import math

import torch

from comfyui_quench.kernels.attention.kernel import Inputs

MASKS = ["none", "padding", "lowest", "bool", "full", "by head", "by query"]


def formula(x):
    q, k, v = (t.cpu().double().repeat_interleave(x.q.shape[1] // t.shape[1], 1) for t in x[:3])
    scores = q @ k.mT * x.scale
    if x.mask is not None:
        mask = x.mask.cpu()
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    unseen = scores.isneginf().all(-1, keepdim=True)
    return (scores.softmax(-1).masked_fill(unseen, 0) @ v).transpose(1, 2)


def make_inputs(queries, keys, width, mask="none", dtype=torch.float32, heads=(4, 2), batches=2, device="cpu"):
    """Views into wider tensors, as after a fused projection. Heads and tokens differ in size and are off centre."""

    def part(count, tokens):
        values = torch.randn(batches, tokens, 2, count, width) * (0.5 + torch.rand(batches, tokens, 1, count, 1) / 2)
        return (values + torch.randn(batches, 1, 1, count, width) / 2).to(device, dtype)[:, :, 1].transpose(1, 2)

    hidden = torch.arange(keys) >= torch.randint(1, keys + 1, (batches, 1, 1, 1))
    masks = {
        "none": lambda: None,
        "padding": lambda: torch.zeros(hidden.shape).masked_fill(hidden.flip(3), -math.inf),
        "lowest": lambda: hidden * torch.finfo(dtype).min,
        "bool": lambda: (torch.rand(batches, 1, queries, keys) < 0.7) & (torch.arange(queries) != 3)[:, None],
        "full": lambda: torch.randn(1, 1, keys, queries).mT,
        "by head": lambda: torch.randn(batches, heads[0], 1, keys),
        "by query": lambda: torch.rand(1, 1, queries, 1) < 0.8,
    }
    if (made := masks[mask]()) is not None:
        made = made.to(device, dtype if made.is_floating_point() else None)
    return Inputs(part(heads[0], queries), part(heads[1], keys), part(heads[1], keys), made, 1.1 * width**-0.5)
