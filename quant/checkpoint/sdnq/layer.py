"""One SDNQ layer, converted to Quench's planes without quantizing anything."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ....kernels.hadamard import rotate
from ....kernels.packing import pack
from ....kernels.spec import Segment, Spec
from ...storage.tensorfile import Stored, dtype_name
from ..entry import FLOAT_DTYPES, Value, check_finite, checked_weight
from .codes import CodeType, rows_at_a_time
from .layout import SdnqLayout
from .settings import SEED_OF_FOUR, LayerSettings, hadamard_block

# The step and the offset that decode a quantized scale or zero point.
DECODERS = {"scale": ("scale_2", "scale_zero_point"), "zero_point": ("zero_point_scale", "zero_point_2")}


@dataclass(frozen=True)
class SdnqLayer:
    what: str
    parts: Mapping[str, Stored]
    settings: LayerSettings
    layout: SdnqLayout
    factors_transposed: bool

    @property
    def levels(self) -> int:
        return 2**self.settings.type.bits if self.settings.codebook else 1

    @property
    def hadamard(self) -> int:
        settings, layout = self.settings, self.layout
        channels = layout.codes[0] if layout.transposed else layout.shape[1]
        block = hadamard_block(channels, settings.hadamard) if settings.hadamard else 0
        return -block if settings.version < SEED_OF_FOUR and block.bit_length() % 2 else block

    @functools.cached_property
    def spec(self) -> Spec | None:
        """None if Quench has no packed form for the layer."""
        settings, layout, parts = self.settings, self.layout, self.parts
        kind = layout.kind if len(layout.shape) > 2 else "linear"
        whole_rows = kind == "conv" and (layout.transposed or layout.axis is None)
        group = math.prod(layout.shape[1:]) if whole_rows else layout.channels // layout.groups
        # A table for the whole tensor is repeated for each row, which a very large one does not repay.
        if settings.type.encoding is None or layout.strided or (layout.axis is None and self.levels > max(group, 256)):
            return None
        exact = settings.scale_type is None and (settings.zero_type is None or "zero_point" not in parts)
        return Spec(
            f"codebook{settings.type.bits}" if settings.codebook else settings.type.encoding,
            kind,
            layout.shape,
            group,
            self.hadamard,
            parts["svd_up"].numel // layout.shape[0] if "svd_up" in parts else 0,
            self._common_dtype("scale", "zero_point") if exact else "float32",
            self._common_dtype("svd_up", "svd_down") if "svd_up" in parts else "bfloat16",
        )

    def _common_dtype(self, *names: str) -> str:
        first, *others = {self.parts[name].dtype for name in names if name in self.parts}
        return dtype_name(first) if first in FLOAT_DTYPES and not others else "float32"

    def read(self) -> Value:
        floats = {"scale": self._floats("scale", self.settings.scale_type)}
        if "zero_point" in self.parts:
            floats["zero"] = self._floats("zero_point", self.settings.zero_type)
        factors = {name: self._factor(f"svd_{name}") for name in ("up", "down") if "svd_up" in self.parts}
        spec = self.spec
        if spec is None:
            planes = {name: plane.float() for name, plane in (floats | factors).items()}
            check_finite(planes, self.what)
            return self._dense(planes)
        planes = {name: self._by_rows(spec, plane) for name, plane in floats.items()} | factors
        planes = {name: plane.to(spec.planes[name][1]).contiguous() for name, plane in planes.items()}
        return checked_weight([Segment(spec, {"codes": self._codes(spec)} | planes)], self.what)

    def _factor(self, name: str) -> torch.Tensor:
        return self.parts[name].read().t() if self.factors_transposed else self.parts[name].read()

    def _floats(self, name: str, kind: CodeType | None) -> torch.Tensor:
        """The scales or zero points in their SDNQ shape, decoded if they were quantized."""
        values = self.parts[name].read()
        if kind is not None:
            step, offset = (self.parts[part].read().float() if part in self.parts else None for part in DECODERS[name])
            assert step is not None
            if self.settings.codebook_scale:
                values = step.view(-1)[kind.codes(values).int()]
            else:
                values = kind.values(values) * step.view(())
                values = values if offset is None else values + offset.view(())
        return values.view(self.layout.scale_shape(self.levels))

    def _by_rows(self, spec: Spec, plane: torch.Tensor) -> torch.Tensor:
        layout, shape = self.layout, spec.planes["scale"][0]
        if layout.axis is None:
            return plane.view(-1).expand(shape)
        plane = plane.movedim(layout.axis, -1)
        if layout.kind == "conv_transpose":
            return plane.reshape(layout.groups, -1, self.levels).transpose(0, 1).reshape(shape)
        return plane.reshape(shape[0], layout.groups, -1, self.levels).transpose(1, 2).reshape(shape)

    def _codes(self, spec: Spec) -> torch.Tensor:
        kind, layout, (rows, columns) = self.settings.type, self.layout, spec.matrix_shape
        by_rows = not layout.transposed and spec.kind != "conv_transpose"
        stored = self.parts["weight"].read()
        if by_rows and columns == spec.shape[1] and (kind.bits == 8 or (kind.bits in (2, 4) and columns % 8 == 0)):
            return stored.view(torch.uint8).view(rows, -1)
        if by_rows:
            source = stored.view(rows * columns // kind.block, -1)
        else:
            source = kind.codes(stored).view(layout.codes if layout.transposed else (columns, rows))
        packed, step = torch.empty(spec.planes["codes"][0], dtype=torch.uint8), rows_at_a_time(columns)
        for start in range(0, rows, step):
            if by_rows:
                codes = kind.codes(source[start * columns // kind.block : (start + step) * columns // kind.block])
            else:
                # Several times faster than one strided copy, as the transposing then happens in cache.
                codes = torch.from_numpy(source.numpy()[:, start : start + step].copy().T.copy())
            codes = codes.view(-1, columns)
            packed[start : start + step] = pack(spec.to_matrix(codes) if spec.kind == "conv" else codes, kind.bits)
        return packed

    def _dense(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        kind, layout, stored, scale = self.settings.type, self.layout, self.parts["weight"].read(), planes["scale"]
        if self.settings.codebook:
            codes = kind.codes(stored).view(layout.codes).long()
            weight = scale[codes] if layout.axis is None else scale.gather(layout.axis, codes)
        else:
            weight = kind.values(stored).view(layout.codes) * scale + planes.get("zero", 0.0)
        weight = (weight.t() if layout.transposed else weight).reshape(layout.shape[0], -1)
        if "up" in planes:
            weight = torch.addmm(weight, planes["up"], planes["down"])
        return rotate(weight.contiguous(), self.hadamard).view(layout.shape)
