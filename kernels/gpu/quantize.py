# mypy: allow-untyped-defs
"""Smooth, rotate, scale and quantize activations in one kernel.

Codes are made with integer arithmetic and stored as bytes. So no fp8 type reaches the compiler, and ties go to even on
every card, whatever its conversion instructions do.
"""

import functools
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..operands import Quantizer, Rotator, Rows, flat, limit
from .launch import Launch, empty

WIDEST_ROTATION = 1024
_TINY = tl.constexpr(2.0**-126)


@functools.cache
def target(dtype: torch.dtype) -> dict[str, float]:
    """How `round_codes` is told of int8 or an e4m3 type: LOWEST is the fp32 exponent field of its smallest normal."""
    lowest = 0 if dtype == torch.int8 else 127 + round(math.log2(torch.finfo(dtype).tiny))
    return {"LIMIT": limit(dtype), "LOWEST": lowest}


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def magnitude(x):
    """|x| as an integer that sorts the same way, with NaN on top. A float maximum would drop the NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest, LIMIT: tl.constexpr):
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), tl.full(largest.shape, LIMIT, tl.float32))
    return tl.where(scale < _TINY, _TINY, scale)


@triton.jit
def round_codes(x, LOWEST: tl.constexpr):
    """The byte of the nearest value, and that value, for fp32 within the type's range.

    Adding a number whose last place is one step makes the adder round, and leaves the count of steps in the low bits.
    """
    if LOWEST == 0:
        shifted = x + 12582912.0
        code = shifted.to(tl.int32, bitcast=True)
        value = shifted - 12582912.0
    else:
        exponent = tl.maximum(magnitude(x) >> 23, LOWEST)
        large = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        shifted = tl.abs(x) + large
        code = ((exponent - LOWEST) << 3) + (shifted.to(tl.int32, bitcast=True) & 31)
        code = tl.where((x < 0) & (code != 0), code | 128, code)  # in fnuz, minus zero would be NaN
        value = tl.where(x < 0, large - shifted, shifted - large)
    return code.to(tl.uint8), value


@triton.jit
def _pair_sum(x, STRIDE: tl.constexpr):
    """x[i] + x[i ^ STRIDE] along the rows."""
    pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * STRIDE), 2, STRIDE))
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), x.shape)


@triton.jit
def rotated(x, STAGES: tl.constexpr, BY_FOURS: tl.constexpr):
    """`hadamard.rotate` as butterflies, one for each factor of the Kronecker power."""
    for stage in tl.static_range(STAGES):
        if BY_FOURS:
            near = _pair_sum(x, 1 << (2 * stage))
            difference = 2 * x - near
            x = (near + _pair_sum(difference, 2 << (2 * stage)) - difference) * 0.5
        else:
            second = (tl.arange(0, x.shape[1])[None, :] & (1 << stage)) != 0
            x = (_pair_sum(x, 1 << stage) - tl.where(second, 2 * x, 0.0)) * 0.7071067811865476
    return x


@triton.jit
def _smoothed(tile, smooth, column, columns):
    tile = tile.to(tl.float32)
    if smooth is not None:
        tile *= tl.load(smooth + column, column < columns, 0.0)
    return tile


@triton.jit(do_not_specialize=["count"])
def quantize_kernel(
    x, smooth, codes, scales, totals, count, batch_stride, row_stride, column_stride, columns,
    LIMIT: tl.constexpr, LOWEST: tl.constexpr, STAGES: tl.constexpr, BY_FOURS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each of a batch's `count` rows is read twice: for its largest value, and again, from cache, to round it."""
    blocks = tl.cdiv(count, BLOCK_M)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    row = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = row < count
    source = x + batch * batch_stride + row[:, None] * row_stride
    row += batch * count

    largest = tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    for start in range(0, columns, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(source + column.to(tl.int64) * column_stride, live[:, None] & (column < columns), 0.0)
        largest = tl.maximum(largest, magnitude(rotated(_smoothed(tile, smooth, column, columns), STAGES, BY_FOURS)))
    scale = scale_for(tl.max(largest, 1), LIMIT)

    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, columns, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        inside = live[:, None] & (column < columns)
        tile = tl.load(source + column.to(tl.int64) * column_stride, inside, 0.0)
        tile = rotated(_smoothed(tile, smooth, column, columns), STAGES, BY_FOURS)
        code, value = round_codes(tile / scale[:, None], LOWEST)
        tl.store(codes + row[:, None] * columns + column, code, inside)
        total += value
    tl.store(scales + row, scale, live)
    if totals is not None:
        tl.store(totals + row, tl.sum(total, 1) * scale, live)


@triton.jit
def rotate_kernel(
    x, smooth, out, row_stride, columns, STAGES: tl.constexpr, BY_FOURS: tl.constexpr, BLOCK_K: tl.constexpr
):
    steps = tl.cdiv(columns, BLOCK_K)
    row = (tl.program_id(0) // steps).to(tl.int64)
    column = tl.program_id(0) % steps * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tile = _smoothed(tl.load(x + row * row_stride + column, column < columns, 0.0), smooth, column, columns)
    tl.store(out + row * columns + column, rotated(tile, STAGES, BY_FOURS).to(out.dtype.element_ty), column < columns)


@triton.jit(do_not_specialize=["count"])
def int4_quantize_kernel(
    x, smooth, codes, scales, count, row_stride, columns,
    STAGES: tl.constexpr, BY_FOURS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """In groups of 64, which one pass can finish. Codes are in two's complement, and scales are [groups, count]."""
    steps = tl.cdiv(columns, BLOCK_K)
    row = (tl.program_id(0) // steps).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    start, live = tl.program_id(0) % steps * BLOCK_K, row < count
    column = start + tl.arange(0, BLOCK_K)[None, :]
    tile = _smoothed(tl.load(x + row * row_stride + column, live & (column < columns), 0.0), smooth, column, columns)
    groups = tl.reshape(rotated(tile, STAGES, BY_FOURS), (BLOCK_M, BLOCK_K // 64, 64))
    scale = scale_for(tl.max(magnitude(groups), 2), 7.0)
    code, _ = round_codes(groups / scale[:, :, None], 0)
    low, high = tl.split(tl.reshape(code, (BLOCK_M, BLOCK_K // 2, 2)))
    pair, group = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :], start // 64 + tl.arange(0, BLOCK_K // 64)[None, :]
    tl.store(codes + row * (columns // 2) + pair, (low & 15) | (high << 4), live & (pair < columns // 2))
    tl.store(
        scales + group.to(tl.int64) * count + row, scale.to(scales.dtype.element_ty), live & (group < columns // 64)
    )


def rotation(hadamard: int) -> dict[str, int]:
    """How `rotated` is told of a rotation."""
    by_fours = hadamard > 0 and hadamard.bit_length() % 2 == 1
    return {"STAGES": max(0, hadamard.bit_length() - 1) >> by_fours, "BY_FOURS": by_fours}


def new_rows(like: torch.Tensor, count: int, columns: int, codes: torch.dtype, totals: bool) -> Rows:
    scale = empty(like, (count,), (1,), torch.float32)
    total = empty(like, (count,), (1,), torch.float32) if totals else scale
    return Rows(empty(like, (count, columns), (columns, 1), codes), scale, total)


def _launch(columns: int, codes: torch.dtype, hadamard: int, block_m: int, block_k: int, **strides: int) -> Launch:
    sizes = {"columns": columns, "BLOCK_M": block_m, "BLOCK_K": block_k, **strides}
    return Launch(quantize_kernel, {2: torch.uint8}, **target(codes), **rotation(hadamard), **sizes, num_warps=4)


def quantizer(columns: int, codes: torch.dtype, hadamard: int, totals: bool = True) -> Quantizer:
    """For inputs of one dtype, which all come with smoothing or all without."""
    block_k = max(abs(hadamard), min(power_of_two(columns), 1024))
    block_m = max(1, 1024 // block_k)
    dense = _launch(columns, codes, hadamard, block_m, block_k, batch_stride=0, row_stride=columns, column_stride=1)
    strided = _launch(columns, codes, hadamard, block_m, block_k, column_stride=1)

    def quantize(x: torch.Tensor, smooth: torch.Tensor | None) -> Rows:
        count = x.numel() // columns
        rows = new_rows(x, count, columns, codes, totals)
        written = rows.codes, rows.scale, rows.total if totals else None
        if x.is_contiguous():
            dense(-(-count // block_m), (x, smooth, *written), count)
        else:
            x = x if x.ndim == 3 and x.stride(2) == 1 else flat(x)[None]
            (batches, count, _), (batch_stride, row_stride, _) = x.shape, x.stride()
            batch_stride *= batches > 1
            strided(batches * -(-count // block_m), (x, smooth, *written), count, batch_stride, row_stride)
        return rows

    return quantize


def rotator(columns: int, hadamard: int) -> Rotator:
    """For inputs of one dtype, which all come with smoothing or all without."""
    block = max(abs(hadamard), min(power_of_two(columns), 1024))
    launch = Launch(rotate_kernel, columns=columns, **rotation(hadamard), BLOCK_K=block, num_warps=2)

    def rotate(x: torch.Tensor, smooth: torch.Tensor | None) -> torch.Tensor:
        out = empty(x, (len(x), columns), (columns, 1), x.dtype)
        launch(len(x) * -(-columns // block), (x, smooth, out), x.stride(0))
        return out

    return rotate


def int4_quantizer(
    columns: int, hadamard: int
) -> Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]:
    """For `flat` inputs of one dtype, which is also that of the scales."""
    block_k = max(abs(hadamard), min(power_of_two(columns), 256))
    sizes = {"columns": columns, "BLOCK_M": (block_m := 2048 // block_k), "BLOCK_K": block_k}
    launch, steps = Launch(int4_quantize_kernel, **sizes, **rotation(hadamard), num_warps=4), -(-columns // block_k)

    def quantize(x: torch.Tensor, smooth: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        count = x.shape[0]
        codes = empty(x, (count, columns // 2), (columns // 2, 1), torch.uint8)
        scales = empty(x, (columns // 64, count), (count, 1), x.dtype)
        launch(-(-count // block_m) * steps, (x, smooth, codes, scales), count, x.stride(0))
        return codes, scales

    return quantize


def pixel_quantizer(channels: int, totals: bool) -> Callable[[torch.Tensor], Rows]:
    """For images [B, channels, ...] of one dtype: a row of int8 for each pixel."""
    by_rows, block_k = quantizer(channels, torch.int8, 0, totals), min(power_of_two(channels), 32)
    block_m = 2048 // block_k
    launch = _launch(channels, torch.int8, 0, block_m, block_k)

    def quantize(image: torch.Tensor) -> Rows:
        x = image.flatten(2)
        (batches, _, count), (batch_stride, column_stride, row_stride) = x.shape, x.stride()
        if column_stride == 1:
            return by_rows(x.transpose(1, 2), None)
        rows = new_rows(x, batches * count, channels, torch.int8, totals)
        tensors = x, None, rows.codes, rows.scale, rows.total if totals else None
        launch(batches * -(-count // block_m), tensors, count, batch_stride, row_stride, column_stride)
        return rows

    return quantize
