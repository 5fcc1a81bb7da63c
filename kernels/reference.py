"""The plain PyTorch backend: the definition of every kernel, and the fallback on any device.

A faster backend subclasses it and overrides what it can do better. Results must agree up to float rounding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F

from . import floats
from .encodings import W4A4, value_table
from .hadamard import rotate
from .layer import Geometry, Layer
from .operands import (
    InputFormat,
    Joined,
    LowRank,
    Made,
    Maker,
    Matmul,
    Outcome,
    Quantizer,
    Ran,
    Rotator,
    Rows,
    RowScaled,
    by_peaks,
    flat,
    is_direct,
    like_rows,
    limit,
    round_to,
    row_bounds,
    tiles,
)
from .packing import fields, pack, unpack
from .prologue import Prologue
from .spec import Matrix, Segment, Spec


class Backend:
    """One instance serves one device. Results are new contiguous tensors."""

    name = "torch"
    triton_problem: str | None = None  # why Triton, and so Inductor, cannot serve a device that needs it
    fp8_dtype = torch.float8_e4m3fn  # the type of this device's fp8 matmul

    def __init__(self, device: torch.device, reason: str | None = None) -> None:
        self.device = device
        self.reason = reason  # why nothing faster serves this device

    def refusal(self, activations: str) -> str | None:
        """Why `int8` or `fp8` activations cannot run here, with the remedy; None if they can."""
        if activations == "fp8" and self.device.type == "mps":
            return "Apple GPUs have no fp8 type. Set matmul to auto or off"
        return None

    def why_not_auto(self, activations: str) -> str | None:
        """Why `matmul=auto` passes over `int8` or `fp8` activations; None if they beat decoding to float.

        The answer changes the picture, so it must be the same every time on one device.
        """
        return self.reason or f"no fast {activations} matmul on this {self.device.type} device"

    def why_int8_over_fp8(self) -> str | None:
        """Why `auto` gives int8 activations to fp8 weights although fp8 ones would do; None if it does not."""
        return None

    def why_not_auto_conv(self) -> str | None:
        """The same for convolutions in int8."""
        return self.reason or f"no fast int8 convolution on this {self.device.type} device"

    def lacks(self, activations: str) -> str | None:
        """Why this device has no instruction for an algorithm's activations; None if it has one."""
        return f"Quench has no {activations} matmul for {self.device.type} devices"

    def why_no_kernel(self, layer: Layer) -> str | None:
        """The same for one layer, whose sizes or dtype may not suit the kernels."""
        return self.lacks(layer.activations)

    def describe(self) -> list[tuple[str, str]]:
        """Lines for `quench doctor`: what this device can do, and why not the rest."""
        return [("kernels", self.name + (f" ({self.reason})" if self.reason else ""))]

    def float_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which to multiply activations of `dtype`: wider where the device only emulates it."""
        return dtype

    def codes(self, activations: str) -> torch.dtype:
        """The type of `int8` or `fp8` activations."""
        return self.fp8_dtype if activations == "fp8" else torch.int8

    def run(
        self, layout: Hashable, arguments: Sequence[torch.Tensor], call: Callable[..., Outcome], *given: object
    ) -> Outcome:
        """`call(*given)`. A backend may repeat the launches that it made for other `arguments` of this `layout`."""
        return call(*given)

    def prepare(self, layer: Layer) -> Matmul:
        """The matmul for every layer of this kind. A call of it chooses nothing."""
        if (geometry := layer.geometry) is not None:
            return lambda x, matrix, bias, _: self.int8_conv(x, matrix, bias, geometry)
        if layer.activations == "float":
            return self.float_matmul
        return functools.partial(self.matmul if layer.spec is None else self.block_matmul, dtype=layer.dtype)

    def prepare_whole(self, layer: Layer, steps: Matmul) -> Matmul:
        """For an `int8_whole` layer: `steps`, which quantizes and multiplies, or a faster kernel that does both."""
        return steps

    def prepare_joined(self, layer: Layer, single: Matmul) -> Joined | None:
        """For a joined layer: a way that is no slower than `single` for each part; None if there is no other."""
        return None

    def prologue(
        self, prologue: Prologue, dtypes: tuple[torch.dtype, ...], input_format: InputFormat | None, totals: bool
    ) -> Maker:
        """For inputs of these dtypes. `totals` is as for `quantizer`."""

        def make(inputs: Sequence[torch.Tensor], floats: bool) -> Made:
            x, *kept = prologue.evaluate(inputs)
            rows = self.quantize_rows(flat(x), *input_format) if input_format else None
            why = self.reason or f"Quench has no fused kernel for {self.device.type} devices"
            return Made(x.to(getattr(torch, prologue.dtype)) if floats else None, rows, kept, why)

        return make

    def quantizer(
        self, columns: int, dtype: torch.dtype, codes: torch.dtype, hadamard: int, smooth: bool, totals: bool
    ) -> Quantizer:
        """`quantize_rows` for inputs of one width and type. Without `totals`, those of its result may be anything."""
        return lambda x, factors: self.quantize_rows(flat(x), codes, hadamard, factors)

    def rotator(self, columns: int, dtype: torch.dtype, hadamard: int, smooth: bool) -> Rotator:
        """Smooths and rotates in fp32, for a matmul with float activations."""
        return lambda x, factors: rotate(x if factors is None else x * factors, hadamard).to(dtype)

    def decode(self, matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
        """[N, K], computed in fp32 and rounded once."""
        kind = matrix.encoding
        codes = unpack(matrix.codes, kind.bits, matrix.columns).unflatten(1, (matrix.groups, -1))
        if kind.kind == "codebook":
            return matrix.scale.gather(2, codes.long()).flatten(1).to(dtype)
        if matrix.levels is not None and matrix.outer is not None:
            scale = matrix.scale if matrix.scale.is_floating_point() else floats.values_of(matrix.scale, floats.E4M3)
            values = matrix.levels[codes.int()] if kind.looks_up else codes.float().sub_(kind.offset)
            return values.mul_(scale.unsqueeze(2)).round_().clamp_(-127, 127).flatten(1).mul_(matrix.outer).to(dtype)
        if kind.name == "int8":
            values = codes.view(torch.int8).float()
        elif kind.integer:
            codes = codes ^ kind.flip if kind.flip else codes
            values = codes.float().sub_(kind.offset) if kind.offset else codes.float()
        else:
            values = value_table(kind.name, codes.device)[codes.int()]
        values *= matrix.scale.unsqueeze(2)
        if matrix.zero is not None:
            values += matrix.zero.unsqueeze(2)
        return values.flatten(1).to(dtype)

    def decode_conv(self, matrix: Matrix, dtype: torch.dtype, taps: int) -> torch.Tensor:
        """The same with each channel's taps side by side, as torch keeps a convolution's weight."""
        return self.decode(matrix, dtype).view(matrix.rows, taps, -1).transpose(1, 2).contiguous().flatten(1)

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        """Direct codes keep their values. Any others are quantized again, to one scale for each row."""
        kind = matrix.encoding
        if not is_direct(matrix, dtype):
            weight = self.decode(matrix, torch.float32)
            bounds = weight.abs().amax(1) if by_peaks(kind, dtype) else row_bounds(matrix)
            scale = (bounds / limit(dtype)).clamp_min_(torch.finfo(torch.float32).tiny)
            return RowScaled(round_to(weight.div_(scale[:, None]), dtype), scale, None)
        scale = matrix.scale[:, 0].float()
        if kind.signed and kind.bits == 8:
            return RowScaled(matrix.codes.view(dtype), scale, None)
        middle = 2 ** (kind.bits - 1)
        codes = ((unpack(matrix.codes, kind.bits, matrix.columns) ^ kind.flip) - middle).view(torch.int8)
        return RowScaled(codes, scale, None if matrix.zero is None else matrix.zero[:, 0].float() + middle * scale)

    def quantize_rows(
        self, x: torch.Tensor, dtype: torch.dtype, hadamard: int, smooth: torch.Tensor | None = None
    ) -> Rows:
        """Smooth, rotate, scale and round a float [M, K] whose last dimension is contiguous."""
        x = rotate(x if smooth is None else x * smooth, hadamard).float()
        scale = (x.abs().amax(1) / limit(dtype)).clamp_min_(torch.finfo(torch.float32).tiny)
        codes = round_to(x / scale[:, None], dtype).contiguous()
        return Rows(codes, scale, codes.float().sum(1) * scale)

    def matmul(
        self, rows: Rows, matrix: Matrix, bias: torch.Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        """Quantized activations times the `row_scaled` weight, as [M, N] of `dtype`. Bias is [N] of `dtype`."""
        out = torch.empty(len(rows.codes), matrix.rows, dtype=dtype, device=rows.codes.device)
        left = rows.codes.float()
        for span, part in tiles(matrix):
            weight = self.row_scaled(part, rows.codes.dtype)
            tile = (left @ weight.codes.float().t()).mul_(weight.scale).mul_(rows.scale[:, None])
            if weight.zero is not None:
                tile.addr_(rows.total, weight.zero)
            if low_rank is not None:
                tile.addmm_(low_rank.left.float(), low_rank.up[span].float().t())
            out[:, span] = tile if bias is None else tile.add_(bias[span])
        return Ran(out, "int8_torch" if rows.codes.dtype == torch.int8 else "fp8_torch", self.reason)

    def quantize_blocks(self, x: torch.Tensor, spec: Spec) -> Segment:
        """Round a float [M, K] in the groups of a weight's `spec`. No token's result depends on another token."""
        spec = like_rows(spec, len(x))
        if spec.dtype == W4A4:  # -8 is left out, as in comfy-kitchen
            groups = x.float().unflatten(1, (-1, spec.group))
            scale = (groups.abs().amax(2) / 7).clamp_min_(floats.TINY)
            codes = (groups / scale[:, :, None]).round_().to(torch.int8).view(torch.uint8).bitwise_and_(15)
            return Segment(spec, {"codes": pack(codes.flatten(1), 4), "scale": scale})
        if "outer" not in spec.planes:
            rows = self.quantize_rows(x.reshape(-1, spec.group), torch.float8_e4m3fn, 0)
            codes = rows.codes.view(torch.uint8).view(spec.shape)
            return Segment(spec, {"codes": codes, "scale": rows.scale.view(len(x), -1)})
        groups = x.float().unflatten(1, (-1, spec.group))
        peaks = groups.abs().amax(2)
        outer = floats.nvfp4_outer(peaks.amax(1, keepdim=True))
        scale = floats.nvfp4_scales(peaks, outer)
        values = floats.over(groups, (floats.values_of(scale, floats.E4M3) * outer)[:, :, None])
        codes = pack(floats.encode(values, spec.dtype).flatten(1), 4)
        return Segment(spec, {"codes": codes, "scale": scale, "outer": outer})

    def block_matmul(
        self, x: torch.Tensor, weight: Segment, bias: torch.Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        """`x` smoothed, rotated and quantized by `quantize_blocks`, times the weight as it is stored."""
        decoded = self.decode(self.quantize_blocks(weight.transformed(x), weight.spec).matrix, torch.float32)
        wide = None if low_rank is None else LowRank(low_rank.left.float(), low_rank.up.float())
        out = self.float_matmul(decoded, weight.matrix, None if bias is None else bias.float(), wide).out
        return Ran(out.to(dtype), f"{weight.spec.block_activations}_torch", self.reason)

    def float_matmul(self, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, low_rank: LowRank | None) -> Ran:
        """A float [M, K] times the decoded weight."""
        out = x.new_empty(len(x), matrix.rows)
        x = x.to(self.float_dtype(x.dtype))
        for span, part in tiles(matrix):
            tile = F.linear(x, self.decode(part, x.dtype), None if bias is None else bias[span].to(x.dtype))
            if low_rank is not None:
                tile.addmm_(low_rank.left.to(x.dtype), low_rank.up[span].to(x.dtype).t())
            out[:, span] = tile
        return Ran(out, "weight_only_torch", self.reason)

    def float_conv(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry
    ) -> torch.Tensor:
        """An ordinary convolution of [B, I, ...], multiplied in `float_dtype`."""
        dtype = self.float_dtype(x.dtype)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(geometry.kernel) - 1]
        out = convolve(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), *geometry[1:])
        return out.to(x.dtype).contiguous()

    def decoded_conv(
        self, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, geometry: Geometry
    ) -> torch.Tensor:
        """What `int8_conv` computes, with float activations."""
        weight = self.decode_conv(matrix, x.dtype, math.prod(geometry.kernel)).view(matrix.rows, -1, *geometry.kernel)
        return self.float_conv(x, weight, bias, geometry)

    def int8_conv(self, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, geometry: Geometry) -> Ran:
        """An ungrouped convolution of [B, I, ...] with each input pixel quantized to int8 across its channels.

        Each kernel tap of each output channel is a row of its own to `row_scaled`, so each tap's integer sum is
        scaled by its pixel and its weights before the taps are added. `by_tap` gives those rows.
        """
        pixels = x.movedim(1, -1)
        rows = self.quantize_rows(pixels.reshape(-1, x.shape[1]), torch.int8, 0)
        decoded = (rows.codes * rows.scale[:, None]).view(pixels.shape).movedim(-1, 1)
        taps = self.row_scaled(by_tap(matrix, math.prod(geometry.kernel)), torch.int8)
        weight = taps.codes * taps.scale[:, None] + (0.0 if taps.zero is None else taps.zero[:, None])
        weight = weight.view(matrix.rows, *geometry.kernel, -1).movedim(-1, 1)
        return Ran(self.float_conv(decoded, weight, bias, geometry).to(x.dtype), "int8_conv_torch", self.reason)


def by_tap(matrix: Matrix, taps: int) -> Matrix:
    """A conv matrix [O, taps * I] as [O * taps, I]. I is a multiple of 8, and a group is a row or inside a tap."""
    rows, kind = matrix.rows * taps, matrix.encoding
    parts = matrix.codes.split([matrix.columns * width // 8 for width in fields(kind.bits)], dim=1)
    codes = matrix.codes.view(rows, -1) if len(parts) == 1 else torch.cat([part.reshape(rows, -1) for part in parts], 1)

    def split(plane: torch.Tensor) -> torch.Tensor:
        plane = plane.repeat_interleave(taps, 1) if matrix.groups == 1 else plane
        return plane.view(rows, -1, *plane.shape[2:])

    zero = None if matrix.zero is None else split(matrix.zero)
    return Matrix(kind, matrix.columns // taps, codes, split(matrix.scale), zero)
