"""What every attention kernel takes and gives, and PyTorch's attention, which stands in where one declines."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor

BOUND = 0.02  # relative error against float32 attention, which our kernels and whatever `auto` picks must keep
FEW_TOKENS = 256  # below this, rounding on a GPU takes more launches than it saves time


class Inputs(NamedTuple):
    """[batch, heads, tokens, width] each, of one type. Several query heads may share one head of `k` and `v`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # four dimensions, any of which may be 1: of that type and added, or True for what takes part
    scale: float

    def additive_mask(self) -> Tensor | None:
        """Of the scores' full shape, without a copy for what is broadcast."""
        if (mask := self.mask) is None:
            return None
        if mask.dtype == torch.bool:
            mask = self.q.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
        keys = self.k.shape[2]
        return dense_rows(mask.expand(-1, -1, -1, keys)).expand(*self.q.shape[:3], keys)


class Declined(Exception):
    """A kernel cannot take these inputs, or cannot run on this device. The text says why."""


class Kernel:
    name: str  # in the report
    version = ""  # of whatever else decides its speed
    rounds = True  # whether it computes in less precision than its inputs have
    bound = BOUND  # an error above this shows that it is broken

    def __call__(self, x: Inputs) -> Tensor:
        """[batch, tokens, heads, width]. It leaves its inputs as they were, and may raise Declined."""
        raise NotImplementedError


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def sdpa(x: Inputs) -> Tensor:
    q, k, v, mask, scale = x
    if (group := q.shape[1] // k.shape[1]) > 1:  # not all of torch's fused kernels take grouped heads
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


def require_half(x: Inputs, widest: int) -> None:
    """What the GPU kernels have in common."""
    if x.q.dtype not in (torch.float16, torch.bfloat16):
        raise Declined(f"it takes float16 and bfloat16, not {str(x.q.dtype).removeprefix('torch.')}")
    if x.q.shape[3] > widest:
        raise Declined(f"it takes heads up to {widest} wide, not {x.q.shape[3]}")
    if x.v.shape[3] != x.q.shape[3]:
        raise Declined("it takes values only as wide as the keys")


def require_many_tokens(x: Inputs, least: int = FEW_TOKENS) -> None:
    if min(x.q.shape[2], x.k.shape[2]) < least:
        raise Declined(f"fewer than {least} tokens are not worth rounding")
