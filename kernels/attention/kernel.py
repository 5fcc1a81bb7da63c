"""What every attention kernel takes and gives. `table.py` lists them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import dispatch
from ..gpu.backend import GpuBackend

Tensor = torch.Tensor

BOUND = 0.02  # relative error against float32 attention, which our kernels and whatever `auto` picks must keep
FEW_TOKENS = 256  # below this, quantizing on a GPU takes more launches than it saves time


class Inputs(NamedTuple):
    """[batch, heads, tokens, width] each, of one type. Several query heads may share one head of `k` and `v`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # four dimensions, any of which may be 1: of that type and added, or True for what takes part
    scale: float

    def mask_kind(self) -> str:
        """`keys` for a mask that is the same for all heads and queries."""
        return "none" if self.mask is None else "keys" if self.mask.shape[1:3] == (1, 1) else "full"

    def additive_mask(self) -> Tensor | None:
        """Of the scores' full shape, without a copy for what is broadcast."""
        if (mask := self.mask) is None:
            return None
        if mask.dtype == torch.bool:
            mask = self.q.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
        keys = self.k.shape[2]
        return dense_rows(mask.expand(-1, -1, -1, keys)).expand(*self.q.shape[:3], keys)


Apply = Callable[[Inputs], Tensor]


class Declined(Exception):
    """A kernel cannot run on this device, or cannot be prepared. The text says why."""


class AttentionKernel:
    """One for each device. Making it raises Declined where it cannot run."""

    name: str  # in the report
    version = ""  # of whatever else decides its speed
    quantizes = True  # whether it computes in less precision than its inputs have
    bound = BOUND  # an error above this shows that it is broken

    def refusal(self, x: Inputs) -> str | None:
        """Why it cannot take inputs of these shapes and types."""
        return None

    def prepare(self, x: Inputs) -> Apply:
        """What to call for all inputs of these shapes, strides, types and scale. It keeps none of the tensors."""
        return self

    def prepare_summing(self, x: Inputs, checksum: Tensor) -> Apply:
        """The same, and each call adds the sum of its result to `checksum`. A kernel may do that in passing."""
        apply, dtype = self.prepare(x), torch.float32 if x.q.dtype == torch.float16 else None

        def summing(x: Inputs) -> Tensor:
            checksum.add_((out := apply(x)).sum(dtype=dtype))
            return out

        return summing

    def __call__(self, x: Inputs) -> Tensor:
        """[batch, tokens, heads, width]. It leaves its inputs as they were. A kernel defines this or `prepare`."""
        return self.prepare(x)(x)


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def gpu_backend(device: torch.device, matrix_cores: bool = True) -> GpuBackend:
    """Raises Declined on any other device, and on a card without the `matrix_cores` that Triton can use."""
    if not isinstance(gpu := dispatch.backend_for(device), GpuBackend):
        raise Declined(f"it has no kernel for {device.type} devices")
    if matrix_cores and not gpu.card.matrix_cores:
        raise Declined(f"it needs an NVIDIA card from Ampere on, or AMD's RDNA3 or CDNA, and this is {gpu.card.arch}")
    return gpu


def half_refusal(x: Inputs, widest: int) -> str | None:
    """What the GPU kernels have in common."""
    if x.q.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {str(x.q.dtype).removeprefix('torch.')}"
    if x.q.shape[3] > widest:
        return f"it takes heads up to {widest} wide, not {x.q.shape[3]}"
    return "it takes values only as wide as the keys" if x.v.shape[3] != x.q.shape[3] else None


def length_refusal(x: Inputs, least: int = FEW_TOKENS) -> str | None:
    return f"fewer than {least} tokens are not worth rounding" if min(x.q.shape[2], x.k.shape[2]) < least else None
