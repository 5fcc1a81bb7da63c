"""Made-up inputs on which a kernel must match float32 attention before it may run, and on which it is timed."""

from __future__ import annotations

import math

import torch

from ..gpu.trials import Random
from .kernel import FEW_TOKENS, Inputs, Tensor


def made_up(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, queries: int, keys: int, width: int
) -> Inputs:
    """Laid out as a model's projections leave them."""
    random, shapes = Random(device), ((queries, heads), (keys, key_heads), (keys, key_heads))
    q, k, v = (random.normal(1, *shape, width, dtype=dtype).transpose(1, 2) for shape in shapes)
    return Inputs(q, k.add_(random.normal(width, dtype=dtype)), v, None, width**-0.5)


def odd(device: torch.device, dtype: torch.dtype, width: int = 128, keys: int = FEW_TOKENS + 127) -> Inputs:
    """Grouped heads, and lengths that are no whole number of tiles."""
    return made_up(device, dtype, 4, 2, FEW_TOKENS + 13, keys, width)


def error(out: Tensor, x: Inputs) -> float:
    """Relative, against the formula in float32 on the CPU. Infinite for a NaN or a wrong shape."""
    q, k, v = (part.cpu().float().repeat_interleave(x.q.shape[1] // part.shape[1], 1) for part in x[:3])
    with torch.autocast("cpu", enabled=False):
        scores = q @ k.mT * x.scale
        if (mask := x.additive_mask()) is not None:
            scores += mask.cpu()
        expected = (scores.softmax(-1) @ v).transpose(1, 2)
    if out.shape != expected.shape:
        return math.inf
    distance = float((out.cpu().float() - expected).norm() / expected.norm())
    return math.inf if math.isnan(distance) else distance
