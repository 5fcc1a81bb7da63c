"""The CPU's rows of the table of kernels, fastest first: the first that takes a layer runs it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Protocol

import torch

from ..layer import Layer
from ..operands import Matmul, RowScaled
from ..spec import Matrix
from ..table import Apply, MatmulKernel
from . import int_mm
from .native import DTYPES, Kernels, reads


class Cpu(Protocol):
    """What the rows use of their backend."""

    kernels: Kernels | None
    reason: str | None

    def uses_int_mm(self) -> bool: ...
    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled: ...
    def reference(self, layer: Layer, reason: str | None) -> Matmul: ...


class TiledIntMm(MatmulKernel[Cpu]):
    name, activations = "int8_cpu_int_mm", ("int8",)

    def refusal(self, layer: Layer) -> str | None:
        if not int_mm.SHALLOWEST <= layer.columns <= int_mm.DEEPEST or not layer.outputs:
            return f"torch's int8 matmul does not take rows of {layer.columns}"
        return None if layer.dtype in DTYPES and self.device.uses_int_mm() else "torch's int8 matmul is slower here"

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        finish = self.device.kernels.scale_sums if self.device.kernels else int_mm.scale_sums
        return {
            "": functools.partial(int_mm.matmul, dtype=layer.dtype, row_scaled=self.device.row_scaled, finish=finish)
        }


class _Native(MatmulKernel[Cpu]):
    """One of the C kernels. `{}` in its name stands for the instructions that they were built for."""

    def __init__(self, device: Cpu) -> None:
        super().__init__(device)
        self.name = self.name.format(device.kernels and device.kernels.variant)

    @property
    def kernels(self) -> Kernels:
        assert self.device.kernels is not None
        return self.device.kernels

    def refusal(self, layer: Layer) -> str | None:
        if self.device.kernels and reads(layer.encoding, layer.scale_dtype) and layer.dtype in DTYPES:
            return None
        return self.device.reason or f"the CPU kernels do not read {layer.encoding.name} weights"


class Gemm(_Native):
    name, activations = "int8_cpu_{}", ("int8",)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        return {"": functools.partial(self.kernels.gemm, dtype=layer.dtype)}


class WeightOnly(_Native):
    """With more than a few rows, decoding tiles for torch's float matmul is faster."""

    name, activations = "weight_only_cpu", ("float",)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        tiled = self.device.reference(layer, None)
        return {"": self.kernels.gemv if layer.few else lambda *arguments: tiled(*arguments).out}


class Conv(_Native):
    name, activations = "int8_conv_cpu_{}", ("int8_conv",)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        conv, geometry = self.kernels.conv, layer.geometry
        assert geometry is not None
        return {"": lambda x, matrix, bias, _: conv(x, matrix, bias, geometry)}


ROWS = (TiledIntMm, Gemm, WeightOnly, Conv)
