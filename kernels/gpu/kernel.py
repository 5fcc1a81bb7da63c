"""What the GPU's rows of the table of kernels are given."""

from __future__ import annotations

from typing import Protocol

import torch

from ..layer import Layer
from ..operands import Rows, RowScaled
from ..spec import Matrix
from .card import Card

Tensor = torch.Tensor

LONGEST_INT8_ROW = 2**31 // (127 * 128)  # beyond it the int32 sum can overflow


class Gpu(Protocol):
    """A card, the user's switches (None where unset), and the steps around a matmul."""

    name: str  # `triton` where that works
    device: torch.device
    card: Card
    triton_mm: bool | None
    tensorwise: bool | None
    contiguous: bool | None

    def codes(self, activations: str) -> torch.dtype: ...
    def why_no_dot(self) -> str | None: ...
    def decode(self, matrix: Matrix, dtype: torch.dtype) -> Tensor: ...
    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled: ...
    def finish(self, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None: ...


def why_no_codes(gpu: Gpu, layer: Layer) -> str | None:
    """What keeps every kernel from a layer's int8 or fp8 activations."""
    if layer.activations == "fp8":
        return None if gpu.card.fp8 else f"{gpu.card.arch} has no fp8 matmul"
    return f"rows of {layer.columns} could overflow an int32 sum" if layer.columns > LONGEST_INT8_ROW else None


def why_only_triton(gpu: Gpu) -> str | None:
    return "SDNQ_USE_TRITON_MM is on" if gpu.triton_mm and not gpu.why_no_dot() else None
