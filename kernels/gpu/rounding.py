# mypy: allow-untyped-defs
"""Smooth, rotate, scale and round activations in one kernel.

Codes are made with integer arithmetic and stored as bytes. So no fp8 type reaches the compiler, and ties go to even on
every card, whatever its conversion instructions do.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from ..reference import Rows, limit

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
def _rotate(x, STAGES: tl.constexpr, BY_FOURS: tl.constexpr):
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
    x, smooth, codes, scales, totals, count, columns, batch_stride, row_stride, column_stride,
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
        largest = tl.maximum(largest, magnitude(_rotate(_smoothed(tile, smooth, column, columns), STAGES, BY_FOURS)))
    scale = scale_for(tl.max(largest, 1), LIMIT)

    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, columns, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        inside = live[:, None] & (column < columns)
        tile = tl.load(source + column.to(tl.int64) * column_stride, inside, 0.0)
        tile = _rotate(_smoothed(tile, smooth, column, columns), STAGES, BY_FOURS)
        code, value = round_codes(tile / scale[:, None], LOWEST)
        tl.store(codes + row[:, None] * columns + column, code, inside)
        total += value
    tl.store(scales + row, scale, live)
    tl.store(totals + row, tl.sum(total, 1) * scale, live)


def quantize_rows(x: torch.Tensor, dtype: torch.dtype, hadamard: int, smooth: torch.Tensor | None = None) -> Rows:
    """`x` is [M, K], or [B, M, K] with any strides, such as an image with its channels moved last."""
    batches, count, columns = (1, *x.shape) if x.ndim == 2 else x.shape
    codes = x.new_empty((batches * count, columns), dtype=torch.uint8)
    scale, total = (x.new_empty(len(codes), dtype=torch.float32) for _ in range(2))
    by_fours = hadamard > 0 and hadamard.bit_length() % 2 == 1
    block_k = max(abs(hadamard), min(power_of_two(columns), 1024 if x.stride(-1) == 1 else 32))
    block_m = max(1, 1024 // block_k) if x.stride(-1) == 1 else 2048 // block_k
    quantize_kernel[(batches * -(-count // block_m),)](
        x, smooth, codes, scale, total, count, columns, 0 if x.ndim == 2 else x.stride(0), x.stride(-2), x.stride(-1),
        **target(dtype), STAGES=max(0, hadamard.bit_length() - 1) >> by_fours, BY_FOURS=by_fours,
        BLOCK_M=block_m, BLOCK_K=block_k, num_warps=4,
    )  # fmt: skip
    return Rows(codes.view(dtype), scale, total)
