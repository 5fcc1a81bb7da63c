"""torch's own int8, fp8 and fp4 matmuls, with the padding and layouts that they need on a GPU.

`_scaled_mm` wants a row-major left side, a column-major right side, K and N in multiples of 16, and bf16 output with
row scales. `_int_mm` wants more than 16 rows and multiples of 8; cuBLAS refuses some layouts unless M is one of 32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from .. import switches
from ..layer import Layer
from ..operands import LowRank, Rows, RowScaled
from ..spec import Segment
from ..table import Apply, MatmulKernel
from .kernel import Gpu, why_no_codes, why_only_triton

Tensor = torch.Tensor
Finish = Callable[[Tensor, Rows, RowScaled, Tensor | None, Tensor], None]

CHUNK = 1 << 26  # sums held at a time: in 32 bits, those of a video would be gigabytes


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous at a multiple of 16 bytes, which wide loads need."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Add zeros up to these multiples. The zero byte means zero in every type, and fp8 itself cannot be padded."""
    extra = (0, -codes.shape[1] % columns, 0, -codes.shape[0] % rows)
    return F.pad(codes.view(torch.uint8), extra).view(codes.dtype) if any(extra) else aligned(codes)


def add_low_rank(out: Tensor, low_rank: LowRank | None) -> Tensor:
    return out if low_rank is None else out.addmm_(low_rank.left, low_rank.up.t())


def finish(sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None:
    """Scale raw sums into `out` in as few passes as plain torch allows."""
    tile = sums * weight.scale
    if weight.zero is not None:
        tile.mul_(rows.scale[:, None]).addr_(rows.total, weight.zero)
        out.copy_(tile if bias is None else tile.add_(bias))
    elif bias is None:
        torch.mul(tile, rows.scale[:, None], out=out)
    else:
        torch.addcmul(bias, tile, rows.scale[:, None], out=out)


def unscaled_mm(
    rows: Rows,
    weight: RowScaled,
    bias: Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
    *,
    finish: Finish,
    contiguous: bool = False,
) -> Tensor:
    """`_int_mm`, or `_scaled_mm` with tensor-wise scales of one, and then the row scales in a pass of their own."""
    count, outputs = len(rows.codes), len(weight.codes)
    out = rows.scale.new_empty((count, outputs), dtype=dtype)
    right = padded(weight.codes, 16, 16).t()
    right = right.contiguous() if contiguous else right
    step = max(32, CHUNK // outputs // 32 * 32)
    for start in range(0, count, step):
        part = Rows(*(plane[start : start + step] for plane in rows))
        if right.dtype == torch.int8:
            sums = torch._int_mm(padded(part.codes, 32, 16), right)
        else:
            one = rows.scale.new_ones(())
            sums = torch._scaled_mm(padded(part.codes, 1, 16), right, one, one, out_dtype=torch.float32)
        finish(sums[: len(part.codes), :outputs], part, weight, bias, out[start : start + step])
        del sums  # before the next chunk is allocated
    return add_low_rank(out, low_rank)


def rowwise_mm(
    rows: Rows, weight: RowScaled, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
) -> Tensor:
    """`_scaled_mm` with row scales and bias fused. A weight in fp8 never has a zero point."""
    outputs = len(weight.codes)

    def widened(vector: Tensor) -> Tensor:
        return F.pad(vector, (0, -outputs % 16)) if outputs % 16 else aligned(vector)

    out = torch._scaled_mm(
        padded(rows.codes, 1, 16),
        padded(weight.codes, 16, 16).t(),
        aligned(rows.scale).view(-1, 1),
        widened(weight.scale).view(1, -1),
        bias=None if bias is None else widened(bias),
        out_dtype=dtype,
    )
    return add_low_rank(out[:, :outputs].contiguous(), low_rank)


def swizzled(scale: Tensor) -> Tensor:
    """The bytes of e4m3 scales in cuBLAS's order: tiles of 128 rows by 4, with rows 32 apart side by side."""
    scale = padded(scale, 128, 4)
    tiles = scale.view(len(scale) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(torch.float8_e4m3fn)


def nvfp4_mm(
    rows: Segment, weight: Segment, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype, *, finish: Finish
) -> Tensor:
    """`_scaled_mm` with the e4m3 scales, and then the outer ones in a pass of their own. Raw sums overflow fp16."""
    count, outputs = rows.spec.shape[0], weight.spec.shape[0]
    out = weight.planes["outer"].new_empty((count, outputs), dtype=dtype)
    right = padded(weight.planes["codes"], 16, 16).view(torch.float4_e2m1fn_x2).t()
    right_scale = swizzled(weight.planes["scale"])
    by_output = RowScaled(right, weight.planes["outer"].view(-1), None)
    step = max(128, CHUNK // outputs // 128 * 128)
    for start in range(0, count, step):
        codes, scale, outer = (rows.planes[name][start : start + step] for name in ("codes", "scale", "outer"))
        left = padded(codes, 1, 16).view(torch.float4_e2m1fn_x2)
        sums = torch._scaled_mm(left, right, swizzled(scale), right_scale, out_dtype=torch.bfloat16)
        finish(
            sums[:, :outputs], Rows(left, outer.view(-1), outer.view(-1)), by_output, bias, out[start : start + step]
        )
        del sums
    return add_low_rank(out, low_rank)


class _Torch(MatmulKernel[Gpu]):
    def unpacking(self, layer: Layer, matmul: Callable[..., Tensor]) -> Mapping[str, Apply]:
        """A weight that is not stored in the matmul's type is unpacked whole before each call."""
        codes, row_scaled = self.device.codes(layer.activations), self.device.row_scaled
        return {"": lambda rows, matrix, *rest: matmul(rows, row_scaled(matrix, codes), *rest, layer.dtype)}


class IntMm(_Torch):
    name, activations = "int8_int_mm", ("int8",)

    def refusal(self, layer: Layer) -> str | None:
        gpu = self.device
        lack = f"torch has no int8 matmul on {gpu.card.arch}" if gpu.card.needs_triton_mm else None
        return why_no_codes(gpu, layer) or lack or why_only_triton(gpu)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        finish, contiguous = self.device.finish, bool(self.device.contiguous)
        return self.unpacking(layer, functools.partial(unscaled_mm, finish=finish, contiguous=contiguous))


class RowwiseScaledMm(_Torch):
    name, activations = "fp8_scaled_mm", ("fp8",)

    def refusal(self, layer: Layer) -> str | None:
        gpu = self.device
        if why := why_no_codes(gpu, layer) or why_only_triton(gpu):
            return why
        if 0 < gpu.card.sm < 90 if gpu.tensorwise is None else gpu.tensorwise:
            return f"{switches.TENSORWISE_FP8_MM} is on, as it is by default before sm_90"
        return None if layer.dtype == torch.bfloat16 else "torch scales rows into bfloat16 only"

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        return self.unpacking(layer, rowwise_mm)


class TensorwiseScaledMm(_Torch):
    name, activations = "fp8_scaled_mm_tensorwise", ("fp8",)

    def refusal(self, layer: Layer) -> str | None:
        gpu = self.device
        if gpu.tensorwise is False and not RowwiseScaledMm(gpu).refusal(layer):
            return f"{switches.TENSORWISE_FP8_MM} is off"
        return why_no_codes(gpu, layer) or why_only_triton(gpu)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        return self.unpacking(layer, functools.partial(unscaled_mm, finish=self.device.finish))


class Nvfp4ScaledMm(MatmulKernel[Gpu]):
    name, activations = "nvfp4_scaled_mm", ("nvfp4",)

    def refusal(self, layer: Layer) -> str | None:
        gpu = self.device
        if not gpu.card.nvfp4:
            return f"{gpu.card.arch} has no nvfp4 matmul"
        if layer.dtype != torch.bfloat16 and not gpu.why_no_dot():
            return "its sums are rounded to bfloat16"
        return why_only_triton(gpu)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        return {"": functools.partial(nvfp4_mm, dtype=layer.dtype, finish=self.device.finish)}
