"""The shapes of an SDNQ layer. The file does not record a layer's class or, once bits are packed, its shape.

So every layer that could have given these tensors is tried, and the settings and the bias choose among them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...storage.tensorfile import Stored
from ..entry import Hint
from .settings import STRIDED_GROUPS, VERSIONED, LayerSettings

Shape = tuple[int, ...]

# diffusers classes whose convolutions are known by name, with the side of each one's square kernel
_CONV_CLASSES = ("UNet2DConditionModel", "UNet2DModel", "ControlNetModel", "AutoencoderKL")
_KERNELS = {"conv": 3, "conv1": 3, "conv2": 3, "conv_shortcut": 1, "quant_conv": 1, "post_quant_conv": 1}


@dataclass(frozen=True)
class SdnqLayout:
    """One way to store a layer. A `conv` with a 2-D shape is one whose kernel was flattened and is not known."""

    kind: str
    shape: Shape
    codes: Shape
    axis: int | None  # of `codes`, that one scale covers; None if it covers the whole tensor
    groups: int = 1
    transposed: bool = False
    strided: bool = False  # sdnq 0.1.9 began to group a transposed convolution across its outputs

    def scale_shape(self, levels: int) -> Shape:
        if self.axis is None:
            return (levels,) if levels > 1 else (1,) * len(self.codes)
        return (*self.codes[: self.axis], levels, *self.codes[self.axis + 1 :])

    @property
    def channels(self) -> int:
        return self.shape[self.kind != "conv_transpose"]

    @property
    def flattened(self) -> bool:
        return self.kind == "conv" and len(self.shape) == 2


class Evidence:
    """The tensors of one layer, counted as one class of layer would have stored them."""

    def __init__(self, parts: Mapping[str, Stored], settings: LayerSettings, kind: str) -> None:
        self.parts, self.kind, self.settings = parts, kind, settings.for_kind(kind)
        weight, scale, scale_type = parts["weight"], parts["scale"], settings.scale_type
        self.levels = 2**self.settings.type.bits if settings.codebook else 1
        self.count = self.settings.type.count(weight.shape, weight.dtype)
        self.scales = (scale_type.count(scale.shape, scale.dtype) if scale_type else scale.numel) // self.levels
        self.code_shape = None if self.settings.type.flat else weight.shape
        self.scale_shape = None if scale_type and scale_type.flat else scale.shape
        self.usable = bool(self.count and self.scales)

    def layouts(self, shape: Shape) -> list[SdnqLayout]:
        """The ways in which a layer of this shape gives exactly these tensors."""
        dims = {"conv": (2, 3, 4, 5), "conv_transpose": (3, 4, 5)}.get(self.kind, (2,))
        if not self.usable or len(shape) not in dims or math.prod(shape) != self.count or not self.factor_orders(shape):
            return []
        return [layout for layout in self._possible(shape) if self._matches(layout)]

    def factor_orders(self, shape: Shape) -> list[bool]:
        """Whether the low-rank factors are transposed: every answer that their shapes allow."""
        if "svd_up" not in self.parts:
            return [False]
        up, down, outer = self.parts["svd_up"].shape, self.parts["svd_down"].shape, (shape[0], math.prod(shape[1:]))
        orders = {False: (up, down), True: (up[::-1], down[::-1])}
        return [order for order, (a, b) in orders.items() if (a[0], b[1]) == outer and a[1] == b[0]]

    def _matches(self, layout: SdnqLayout) -> bool:
        scale = layout.scale_shape(self.levels)
        if math.prod(scale) != self.scales * self.levels:
            return False
        return self.code_shape in (None, layout.codes) and self.scale_shape in (None, scale)

    def _possible(self, shape: Shape) -> Iterator[SdnqLayout]:
        kind, settings, (first, second, *kernel) = self.kind, self.settings, shape
        taps = math.prod(kernel)
        groups = self.scales // (taps * (second if kind == "conv_transpose" else first))
        grouped = groups > 1 and shape[kind != "conv_transpose"] % groups == 0
        flattened = kind == "conv" and not kernel
        as_matrix = settings.transposes(kind, shape)
        if flattened and not as_matrix:
            return
        if settings.group_size == -2:
            yield SdnqLayout(kind, shape, (second * taps, first) if as_matrix else shape, None, transposed=as_matrix)
        elif kind == "conv_transpose":
            yield SdnqLayout(kind, shape, shape, 0)
            if grouped:
                yield SdnqLayout(kind, shape, (groups, first // groups, second, *kernel), 1, groups)
            if grouped and first == second:
                yield SdnqLayout(kind, shape, (first, first // groups, groups, *kernel), 1, groups, strided=True)
        else:
            if not flattened:
                yield SdnqLayout(kind, shape, shape, 1)
            if grouped:
                yield SdnqLayout(kind, shape, (first, groups, second // groups, *kernel), 2, groups)
            if grouped and kernel and taps == 1:
                yield SdnqLayout(kind, shape, (first, groups, second // groups), 2, groups)
            if kind != "embedding" and self.scale_shape and self.levels == 1:
                yield SdnqLayout(kind, shape, (second * taps, first), 0, transposed=True)

    def shapes(self) -> set[Shape]:
        """Logical shapes worth trying. `layouts` rejects the wrong ones."""
        if not self.usable:
            return set()
        codes = [self.code_shape] if self.code_shape else []
        if not codes and self.scale_shape and self.settings.group_size != -2:
            scale, size = self.scale_shape, self.count // self.scales
            codes = [(*scale[:at], size, *scale[at + 1 :]) for at, n in enumerate(scale[:3]) if n == self.levels]
        found = set(codes) | {shape[::-1] for shape in codes if len(shape) == 2}
        found |= {(a, b * c, *rest) for a, b, c, *rest in (shape for shape in codes if len(shape) > 2)}
        found |= {(a * b, c, *rest) for a, b, c, *rest in (shape for shape in codes if len(shape) > 2)}
        return found if codes else {(rows, self.count // rows) for rows in self._row_counts() if rows}

    def _row_counts(self) -> set[int]:
        """When codes and scales both hide the shape, the other tensors of a linear layer may show it."""
        rows = {size for name in ("bias", "svd_up") if name in self.parts for size in self.parts[name].shape}
        return rows | ({self.scales} if self.settings.group_size == -1 else set())

    def fits_bias(self, layout: SdnqLayout) -> bool:
        if "bias" not in self.parts:
            return True
        return self.parts["bias"].numel == layout.shape[layout.kind == "conv_transpose"] and layout.kind != "embedding"

    def fits_settings(self, layout: SdnqLayout) -> bool:
        settings = self.settings
        strided = layout.kind == "conv_transpose" and layout.groups > 1 and settings.version >= STRIDED_GROUPS
        if layout.strided != strided:
            return False
        if layout.axis is None or layout.transposed or settings.version < VERSIONED:
            return True
        return layout.groups in settings.group_counts(layout.kind, layout.channels, "svd_up" in self.parts)


def known_layer(config: Mapping[str, Any], key: str, matrix: Shape) -> Hint | None:
    """What a weight of [outputs, the rest] is, where config.json names an architecture we know."""
    if config.get("_class_name") not in _CONV_CLASSES:
        return None
    parts, (rows, columns) = key.split("."), matrix
    name = parts[-2] if len(parts) > 1 else ""
    side = _KERNELS.get(name)
    if name in ("conv_in", "conv_out"):
        side = config.get(f"{name}_kernel", 3)
    elif name in ("proj_in", "proj_out") and not config.get("use_linear_projection"):
        side = 1
    elif side is None and not re.search("conv|controlnet", key):
        return Hint("linear", matrix)
    if type(side) is not int or side < 1 or columns % side**2:
        return None
    return Hint("conv", (rows, columns // side**2, side, side))
