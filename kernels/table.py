"""The table of matmul kernels: what a row is, and a backend that chooses among its rows once for each kind of layer."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch

from .layer import FEW_ROWS, Geometry, Layer
from .operands import LowRank, Matmul, Ran, Rows
from .reference import Backend
from .spec import Matrix, Segment

Tensor = torch.Tensor
Device = TypeVar("Device")
Apply = Callable[[Any, Any, Tensor | None, LowRank | None], Tensor]  # takes what a `Matmul` takes


class MatmulKernel(abc.ABC, Generic[Device]):
    """One row. It keeps nothing of a weight, as the host may move or replace that between two calls."""

    name: str  # as the report shows it
    activations: ClassVar[tuple[str, ...]]  # the kinds of layer that it is made for; see `Layer`

    def __init__(self, device: Device) -> None:
        self.device = device

    @abc.abstractmethod
    def refusal(self, layer: Layer) -> str | None:
        """Why it cannot take this layer on this device; None if it can."""

    @abc.abstractmethod
    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        """Its variants by name, such as tile sizes, with everything worked out that does not depend on the tensors."""


class TableBackend(Backend, abc.ABC):
    """The reference's matmuls, served by the rows of `table`."""

    def __init__(self, device: torch.device, reason: str | None = None) -> None:
        super().__init__(device, reason)
        self._prepared: dict[Layer, Matmul] = {}

    @abc.abstractmethod
    def table(self) -> Sequence[MatmulKernel[Any]]:
        """Safest first."""

    @abc.abstractmethod
    def choose(self, layer: Layer, candidates: dict[str, Apply]) -> Matmul:
        """The way to run a layer, from what the rows offer for it, which may be nothing."""

    def refusals(self, layer: Layer) -> dict[str, str | None]:
        """Every row for this kind of layer, and why it cannot take this one."""
        return {row.name: row.refusal(layer) for row in self.table() if layer.activations in row.activations}

    def candidates(self, layer: Layer) -> dict[str, Apply]:
        """By "kernel" or "kernel:variant"."""
        return {
            f"{row.name}:{variant}".rstrip(":"): apply
            for row in self.table()
            if layer.activations in row.activations and row.refusal(layer) is None
            for variant, apply in row.prepare(layer).items()
        }

    def prepare(self, layer: Layer) -> Matmul:
        if layer not in self._prepared:
            self._prepared[layer] = self.choose(layer, self.candidates(layer))
        return self._prepared[layer]

    def reference(self, layer: Layer, reason: str | None) -> Matmul:
        """The last resort, on this backend's own steps."""
        if (geometry := layer.geometry) is not None:
            conv = super().int8_conv
            return lambda x, matrix, bias, _: conv(x, matrix, bias, geometry)._replace(reason=reason)
        matmul: Matmul = super().float_matmul
        if layer.activations != "float":
            matmul = functools.partial(
                super().matmul if layer.spec is None else super().block_matmul, dtype=layer.dtype
            )
        return lambda *arguments: matmul(*arguments)._replace(reason=reason)

    def matmul(
        self, rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        layer = Layer.of(matrix, "int8" if rows.codes.dtype == torch.int8 else "fp8", dtype, bias is not None)
        return self.prepare(layer)(rows, matrix, bias, low_rank)

    def float_matmul(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
        layer = Layer.of(matrix, "float", x.dtype, bias is not None, few=0 < len(x) < FEW_ROWS)
        return self.prepare(layer)(x, matrix, bias, low_rank)

    def block_matmul(
        self, x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        layer = Layer.stored_as(weight.spec, weight.spec.block_activations, dtype, bias is not None)
        return self.prepare(layer)(x, weight, bias, low_rank)

    def int8_conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Ran:
        layer = Layer.of(matrix, "int8_conv", x.dtype, bias is not None, geometry=geometry)
        return self.prepare(layer)(x, matrix, bias, None)
