# mypy: allow-untyped-defs
"""int8 convolution as a matmul that gathers its own input, so no unfolded copy of the image is made."""

import math
from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from ..layer import Layer
from ..reference import by_tap
from ..spec import Matrix
from ..table import Apply, MatmulKernel
from . import weights
from .kernel import Gpu
from .launch import Launch
from .quantize import pixel_quantizer


@triton.jit(do_not_specialize=["batches", "depth", "height", "width", "out_height", "out_width"])
def conv_kernel(
    x, pixel_scales, totals, weight, scales, zeros, bias, out,
    batches, depth, height, width, out_height, out_width, out_pixels, channels, outputs,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    BY_TAP: tl.constexpr, UNIT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`Backend.int8_conv` in three dimensions. x is [pixels, channels] and weight is [outputs, taps, channels]."""
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    channels = channels // UNIT * UNIT  # no change, but the compiler now knows how rows are aligned
    across = tl.cdiv(outputs, BLOCK_N)
    output = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    pixel = tl.program_id(0) // across * BLOCK_P + tl.arange(0, BLOCK_P)
    batch = pixel // out_pixels
    place = pixel % out_pixels
    live = pixel < batches * out_pixels
    front = place // (out_height * out_width) * STRIDE[0] - PADDING[0]
    top = place // out_width % out_height * STRIDE[1] - PADDING[1]
    side = place % out_width * STRIDE[2] - PADDING[2]
    column = tl.arange(0, BLOCK_K)

    result = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    for tap in range(TAPS):
        d = front + tap // (KERNEL[1] * KERNEL[2]) * DILATION[0]
        h = top + tap // KERNEL[2] % KERNEL[1] * DILATION[1]
        w = side + tap % KERNEL[2] * DILATION[2]
        inside = live & (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        # Padding reads pixel 0 and gives it a scale of zero.
        source = tl.where(inside, ((batch * depth + d) * height + h) * width + w, 0)
        row = output % outputs * TAPS + tap
        x_at = x + source.to(tl.int64)[:, None] * channels + column[None, :]
        weight_at = weight + row.to(tl.int64)[:, None] * channels + column[None, :]
        sums = tl.zeros((BLOCK_P, BLOCK_N), tl.int32)
        for start in range(0, channels, BLOCK_K):
            a = tl.load(x_at + start, column[None, :] < channels - start, 0)
            b = tl.load(weight_at + start, column[None, :] < channels - start, 0)
            sums = tl.dot(a, tl.trans(b), sums, out_dtype=tl.int32)  # see matmul_kernel on the transpose
        scaled = sums.to(tl.float32) * tl.load(scales + (row if BY_TAP else output % outputs)).to(tl.float32)[None, :]
        result += scaled * tl.load(pixel_scales + source, inside, 0.0)[:, None]
        if zeros is not None:
            result += tl.load(zeros + row)[None, :] * tl.load(totals + source, inside, 0.0)[:, None]

    if bias is not None:
        result += tl.load(bias + output % outputs).to(tl.float32)[None, :]
    at = output.to(tl.int64)[:, None] * out_pixels + (batch.to(tl.int64) * outputs * out_pixels + place)[None, :]
    tl.store(out + at, tl.trans(result.to(out.dtype.element_ty)), (output < outputs)[:, None] & live[None, :])


def _in_3d(values: tuple[int, ...], filler: int = 1) -> tuple[int, ...]:
    return (filler,) * (3 - len(values)) + values


class TritonInt8Conv(MatmulKernel[Gpu]):
    name, activations = "int8_conv_triton", ("int8_conv",)

    def refusal(self, layer: Layer) -> str | None:
        card = self.device.card
        lack = None if card.matrix_cores else f"{card.arch} has no matrix cores"
        return self.device.why_no_dot() or lack or weights.refusal(layer.encoding)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        geometry, card, row_scaled = layer.geometry, self.device.card, self.device.row_scaled
        assert geometry is not None
        taps, outputs, in_place = math.prod(geometry.kernel), layer.outputs, layer.in_place(torch.int8)
        channels = layer.columns // taps
        zeros = layer._replace(groups=max(1, layer.groups // taps)).has_zero(torch.int8)
        # A thread holds two sums for each output, the tap's and the total, so tiles are smaller than a matmul's.
        block_p, block_n, block_k = 128, 64, 32 if channels <= 32 or channels % 16 else 64
        warps = 4 if card.sm and not card.tensor_memory and channels % 16 == 0 and not zeros else 8
        quantize, launch = pixel_quantizer(channels, zeros), Launch(
            conv_kernel, {3: torch.int8}, channels=channels, outputs=outputs,
            KERNEL=_in_3d(geometry.kernel), STRIDE=_in_3d(geometry.stride), PADDING=_in_3d(geometry.padding, 0),
            DILATION=_in_3d(geometry.dilation), BY_TAP=not in_place, UNIT=math.gcd(channels, 16),
            BLOCK_N=block_n, BLOCK_P=block_p, BLOCK_K=block_k, num_warps=warps, num_stages=3 if card.sm else 2,
        )  # fmt: skip

        def apply(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, _: object) -> torch.Tensor:
            batches, size = x.shape[0], tuple(x.shape[2:])
            out_size = geometry.output_size(size)
            out_pixels = math.prod(out_size)
            if batches * max(out_pixels, math.prod(size)) > 2**31 - 256:  # offsets have 64 bits, but pixel numbers 32
                raise OverflowError("an int8 convolution takes fewer than 2**31 pixels")
            weight = matrix[2:5] if in_place else row_scaled(by_tap(matrix, taps), torch.int8)
            pixels, out = quantize(x), x.new_empty((batches, outputs, *out_size))
            programs = -(-outputs // block_n) * -(-batches * out_pixels // block_p)
            launch(programs, (*pixels, *weight, bias, out), batches, *_in_3d(size), *_in_3d(out_size)[1:], out_pixels)
            return out

        return {"": apply}
