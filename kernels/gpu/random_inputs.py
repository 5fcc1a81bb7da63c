"""Seeded random weights and activations for the trials of kernels."""

from __future__ import annotations

import torch

from ..encodings import encoding, value_range, value_table
from ..floats import E4M3, encode
from ..layer import Layer
from ..operands import LowRank, Rows, limit, round_to
from ..packing import row_bytes
from ..spec import Matrix, Segment, Spec


class Random:
    """With a generator of its own, so that tuning leaves the user's seed alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def scales(self, *shape: int, size: float) -> torch.Tensor:
        return self.normal(*shape).abs_().add_(1).mul_(size)

    def bytes(self, *shape: int) -> torch.Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.device, generator=self.generator)

    def codes(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """A prime number of distinct rows, repeated, which needs no float copy of the whole."""
        distinct = round_to(self.normal(min(rows, 251), columns).mul_(limit(dtype) / 4), dtype).view(torch.uint8)
        return distinct.repeat(-(-rows // len(distinct)), 1)[:rows].view(dtype)

    def rows(self, count: int, columns: int, dtype: torch.dtype) -> Rows:
        return Rows(self.codes(count, columns, dtype), self.scales(count, size=1 / limit(dtype)), self.normal(count))

    def matrix(self, layer: Layer) -> Matrix:
        kind, rows, size = layer.encoding, layer.outputs, layer.columns**-0.5
        if kind.kind == "grid":
            scale = self.scales(rows, layer.groups, size=40 / kind.offset)  # some levels are clamped
            scale = scale if layer.scale_dtype.is_floating_point else encode(scale, E4M3)
            levels = value_table(kind.name, self.device) + (self.normal(2**kind.bits) / 4 if kind.looks_up else 0)
            codes, outer = self.bytes(rows, row_bytes(layer.columns, kind.bits)), self.scales(rows, 1, size=size / 127)
            return Matrix(kind, layer.columns, codes, scale, None, outer, levels)
        shape = rows, layer.groups, *([2**kind.bits] if kind.kind == "codebook" else [])
        scale = self.scales(*shape, size=size / value_range(kind.name)[1]).to(layer.scale_dtype)
        zero = self.scales(*shape, size=-size / 2).to(layer.scale_dtype) if kind.has_zero_point else None
        if kind.kind == "fp8":  # not any bytes, of which some are NaN
            codes = self.codes(rows, layer.columns, getattr(torch, kind.name)).view(torch.uint8)
        else:
            codes = self.bytes(rows, row_bytes(layer.columns, kind.bits))
        return Matrix(kind, layer.columns, codes, scale, zero)

    def like(self, matrix: Matrix, rows: int) -> Matrix:
        return self.matrix(Layer.of(matrix, "float", torch.float32, False)._replace(outputs=rows))

    def bias(self, layer: Layer) -> torch.Tensor | None:
        return self.normal(layer.outputs, dtype=layer.dtype) if layer.bias else None

    def direct_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        codes = self.codes(rows, columns, dtype).view(torch.uint8)
        scale = self.scales(rows, 1, size=columns**-0.5 / limit(dtype))
        return Matrix(encoding(str(dtype).removeprefix("torch.")), columns, codes, scale, None)

    def blocks(self, spec: Spec) -> Segment:
        """Of a format with activations in blocks, at a size that gives products near 1."""
        size, shapes = spec.shape[1] ** -0.25, {name: shape for name, (shape, _) in spec.planes.items()}
        if "outer" in shapes:
            scale = self.bytes(*shapes["scale"]) % 24 + 96  # from 32 to 240
            planes = self.bytes(*shapes["codes"]), scale, self.scales(*shapes["outer"], size=size / 600)
            return Segment(spec, dict(zip(shapes, planes, strict=True)))
        codes = self.codes(spec.shape[0], spec.shape[1], torch.float8_e4m3fn).view(torch.uint8)
        return Segment(spec, {"codes": codes, "scale": self.scales(*shapes["scale"], size=size / 200)})

    def low_rank(self, rows: int, outputs: int, dtype: torch.dtype) -> LowRank:
        return LowRank(self.normal(rows, 24, dtype=dtype) / 8, self.normal(outputs, 24, dtype=dtype))
