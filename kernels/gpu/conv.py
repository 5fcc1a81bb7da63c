# mypy: allow-untyped-defs
"""int8 convolution as a matmul that gathers its own input, so no unfolded copy of the image is made."""

import math

import torch
import triton
import triton.language as tl

from ..reference import Geometry, RowScaled
from .card import Card
from .library import aligned
from .rounding import quantize_rows


@triton.jit(do_not_specialize=["batches", "depth", "height", "width", "out_height", "out_width"])
def conv_kernel(
    x, pixel_scales, totals, weight, scales, zeros, bias, out,
    batches, channels, outputs, depth, height, width, out_height, out_width, out_pixels,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    UNIT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_K: tl.constexpr,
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
        scaled = sums.to(tl.float32) * tl.load(scales + row)[None, :]
        result += scaled * tl.load(pixel_scales + source, inside, 0.0)[:, None]
        if zeros is not None:
            result += tl.load(zeros + row)[None, :] * tl.load(totals + source, inside, 0.0)[:, None]

    if bias is not None:
        result += tl.load(bias + output % outputs).to(tl.float32)[None, :]
    at = output.to(tl.int64)[:, None] * out_pixels + (batch.to(tl.int64) * outputs * out_pixels + place)[None, :]
    tl.store(out + at, tl.trans(result.to(out.dtype.element_ty)), (output < outputs)[:, None] & live[None, :])


def int8_conv(
    x: torch.Tensor, taps: RowScaled, bias: torch.Tensor | None, geometry: Geometry, card: Card
) -> torch.Tensor:
    """`taps` has a row for each kernel tap of each output channel."""
    batches, channels, *size = x.shape
    out_size, outputs = geometry.output_size(tuple(size)), len(taps.codes) // math.prod(geometry.kernel)
    out_pixels = math.prod(out_size)
    if batches * max(out_pixels, math.prod(size)) > 2**31 - 256:  # offsets have 64 bits, but pixel numbers 32
        raise OverflowError("an int8 convolution takes fewer than 2**31 pixels")
    pixels = quantize_rows(x.flatten(2).transpose(1, 2), torch.int8, 0)
    out = x.new_empty((batches, outputs, *out_size))

    def in_3d(values: tuple[int, ...], filler: int = 1) -> tuple[int, ...]:
        return (filler,) * (3 - len(values)) + values

    # A thread holds two sums for each output, the tap's and the total, so tiles are smaller than a matmul's.
    block_p, block_n, block_k = 128, 64, 32 if channels <= 32 or channels % 16 else 64
    warps = 4 if card.sm and not card.tensor_memory and channels % 16 == 0 and taps.zero is None else 8
    conv_kernel[(-(-outputs // block_n) * -(-batches * out_pixels // block_p),)](
        *pixels, aligned(taps.codes), taps.scale, taps.zero, bias, out,
        batches, channels, outputs, *in_3d(tuple(size)), *in_3d(out_size)[1:], out_pixels,
        KERNEL=in_3d(geometry.kernel), STRIDE=in_3d(geometry.stride), PADDING=in_3d(geometry.padding, 0),
        DILATION=in_3d(geometry.dilation), UNIT=math.gcd(channels, 16),
        BLOCK_N=block_n, BLOCK_P=block_p, BLOCK_K=block_k, num_warps=warps, num_stages=3 if card.sm else 2,
    )  # fmt: skip
    return out
