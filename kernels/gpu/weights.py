# mypy: allow-untyped-defs
"""Kernels that read packed weights (see packing.py): decode, unpack for a matmul, and multiply by a few rows.

Codes are only ever loaded as bytes, so fp8 storage works on cards whose compiler refuses the type.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from ..encodings import Encoding, value_range
from ..packing import padded_columns
from ..reference import LowRank, RowScaled, is_direct
from ..spec import Matrix
from .library import aligned
from .matmul import add_low_rank, low_rank_arguments
from .rounding import magnitude, power_of_two, round_codes, scale_for, target

# Mantissa bits, exponent bias, and the highest code without its sign that is a number.
_FP8 = {
    "float8_e4m3fn": (3, 7, 126),
    "float8_e5m2": (2, 15, 123),
    "float8_e4m3fnuz": (3, 8, 127),
    "float8_e5m2fnuz": (2, 16, 127),
}


def supported(kind: Encoding) -> bool:
    return kind.bits <= 8 and kind.kind != "codebook" and kind.subnormals


@functools.cache
def _layout(kind: Encoding, columns: int, groups: int, block_k: int) -> dict[str, Any]:
    """The arguments of `_codes` and `_weights` that describe a matrix."""
    if kind.integer:
        flip = 128 if kind.name == "int8" else 0  # turns two's complement into an offset code
        number = (0, flip, flip or kind.offset, 0, 0.0)
    else:
        width = kind.bits - kind.signed
        mantissa, bias, top = _FP8.get(kind.name) or (kind.mantissa, 2 ** (kind.exponent - 1) - 1, 2**width - 1)
        number = (1, width, mantissa, top, 2.0 ** (127 - bias))
    stored = padded_columns(columns, kind.bits)
    unit = math.gcd(stored, 128)
    return {
        "columns": columns,
        "units": stored // unit,
        "groups": groups,
        "BITS": kind.bits,
        "UNIT": unit,  # a constant factor of the row's length, from which the compiler learns each field's alignment
        "SPAN": block_k if groups == 1 else math.gcd(columns // groups, block_k),  # columns that share a scale
        "NUMBER": number,
        "BLOCK_K": block_k,
    }


@triton.jit
def _field(source, start, units, WIDTH: tl.constexpr, UNIT: tl.constexpr, BLOCK_K: tl.constexpr):
    """One field's bits of BLOCK_K columns. `source` is [rows, 1] and points at the field."""
    at = start * (BLOCK_K * WIDTH // 8) + tl.arange(0, BLOCK_K * WIDTH // 8)[None, :]
    bits = tl.load(source + at, at < units * (UNIT * WIDTH // 8), 0)
    if WIDTH <= 4:
        bits = tl.interleave(bits & 15, bits >> 4)
    if WIDTH <= 2:
        bits = tl.interleave(bits & 3, bits >> 2)
    if WIDTH == 1:
        bits = tl.interleave(bits & 1, bits >> 1)
    return bits


@triton.jit
def _codes(codes, row, step, units, BITS: tl.constexpr, UNIT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Block `step` of each row's unsigned codes, uint8 [rows, BLOCK_K]."""
    source = codes + row[:, None] * (units * (UNIT * BITS // 8))
    code = tl.zeros((row.shape[0], BLOCK_K), tl.uint8)
    for index in tl.static_range(4):
        if BITS & (8 >> index):
            # The fields before this one hold the bits of BITS that are above its own.
            field = source + units * (UNIT * (BITS & -(16 >> index)) // 8)
            code |= _field(field, step, units, 8 >> index, UNIT, BLOCK_K) << (BITS & -(16 >> index))
    return code


@triton.jit
def _values(code, NUMBER: tl.constexpr):
    """`encodings.value_table` by placing bits in an fp32, which is faster than a conversion or a lookup."""
    code = code.to(tl.int32)
    if NUMBER[0] == 0:  # an integer: bits to flip, offset
        value = (code ^ (0x4B000000 | NUMBER[1])).to(tl.float32, bitcast=True) - (8388608.0 + NUMBER[2])
    else:  # a float: bits below the sign, mantissa bits, highest code, the power of two that corrects the bias
        size = code & ((1 << NUMBER[1]) - 1)
        bits = (size << (23 - NUMBER[2])) | ((code >> NUMBER[1]) << 31)
        value = tl.where(size <= NUMBER[3], bits, 0).to(tl.float32, bitcast=True) * NUMBER[4]
    return value


@triton.jit
def _per_column(plane, row, step, columns, groups, SPAN: tl.constexpr, BLOCK_K: tl.constexpr):
    """A plane of [N, groups] spread over a block's columns."""
    column = step * BLOCK_K + tl.arange(0, BLOCK_K // SPAN) * SPAN
    group = tl.minimum(column // (columns // groups), groups - 1)
    found = tl.load(plane + row[:, None] * groups + group[None, :]).to(tl.float32)
    spread = tl.broadcast_to(found[:, :, None], (row.shape[0], BLOCK_K // SPAN, SPAN))
    return tl.reshape(spread, (row.shape[0], BLOCK_K))


@triton.jit
def _weights(
    codes, scales, zeros, row, step, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Block `step` of each row in fp32. Rows must exist; columns past the end are finite but meaningless."""
    weight = _values(_codes(codes, row, step, units, BITS, UNIT, BLOCK_K), NUMBER)
    weight *= _per_column(scales, row, step, columns, groups, SPAN, BLOCK_K)
    if zeros is not None:
        weight += _per_column(zeros, row, step, columns, groups, SPAN, BLOCK_K)
    return weight


@triton.jit
def _block_rows(block, count, BLOCK_N: tl.constexpr):
    """Row numbers that are safe to read, as the last row repeats, and which of them to write."""
    row = block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    return tl.minimum(row, count - 1), row < count


@triton.jit(do_not_specialize=["count", "units"])
def decode_kernel(
    codes, scales, zeros, out, count, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(columns, BLOCK_K)
    row, live = _block_rows(tl.program_id(0) // steps, count, BLOCK_N)
    step = tl.program_id(0) % steps
    weight = _weights(codes, scales, zeros, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K)
    column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + row[:, None] * columns + column, weight.to(out.dtype.element_ty), live[:, None] & (column < columns))


@triton.jit(do_not_specialize=["count", "units"])
def row_scaled_kernel(
    codes, scales, zeros, out, out_scales, out_zeros, count, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, DIRECT: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, LIMIT: tl.constexpr, LOWEST: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`Backend.row_scaled`. Codes take values from LOW to HIGH, which bounds a row without reading it."""
    row, live = _block_rows(tl.program_id(0), count, BLOCK_N)
    if DIRECT:
        scale = tl.load(scales + row).to(tl.float32)
        if zeros is not None:
            tl.store(out_zeros + row, tl.load(zeros + row).to(tl.float32) + scale * (1 << (BITS - 1)), live)
    else:
        largest = tl.zeros((BLOCK_N, 32), tl.int32)
        for start in range(0, groups, 32):
            at = row[:, None] * groups + tl.minimum(start + tl.arange(0, 32), groups - 1)[None, :]
            size = tl.load(scales + at).to(tl.float32)
            low, high = size * LOW, size * HIGH
            if zeros is not None:
                zero = tl.load(zeros + at).to(tl.float32)
                low, high = low + zero, high + zero
            largest = tl.maximum(largest, tl.maximum(magnitude(low), magnitude(high)))
        scale = scale_for(tl.max(largest, 1), LIMIT)
    tl.store(out_scales + row, scale, live)

    for step in range(tl.cdiv(columns, BLOCK_K)):
        if DIRECT:
            code = (_codes(codes, row, step, units, BITS, UNIT, BLOCK_K).to(tl.int32) - (1 << (BITS - 1))).to(tl.uint8)
        else:
            tile = _weights(codes, scales, zeros, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K)
            code, _ = round_codes(tile / scale[:, None], LOWEST)
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tl.store(out + row[:, None] * columns + column, code, live[:, None] & (column < columns))


@triton.jit(do_not_specialize=["count", "rank_blocks", "units"])
def few_rows_kernel(
    x, codes, scales, zeros, bias, out, left, up, rank_blocks, count, outputs, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """x @ weight.T, unpacking on the way, so that only the packed bytes are read."""
    row, live = _block_rows(tl.program_id(0), outputs, BLOCK_N)
    token, present = _block_rows(tl.program_id(1), count, BLOCK_M)
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(columns, BLOCK_K)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(x + token[:, None] * columns + column, present[:, None] & (column < columns), 0.0)
        weight = _weights(codes, scales, zeros, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K)
        result = tl.dot(tile, tl.trans(weight.to(tile.dtype)), result, input_precision="ieee")
    result = add_low_rank(result, left, up, token, row, rank_blocks)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    at = token[:, None] * outputs + row[None, :]
    tl.store(out + at, result.to(out.dtype.element_ty), present[:, None] & live[None, :])


def _blocks(matrix: Matrix) -> dict[str, Any]:
    """32 weights for each thread: one 16-byte load of 4-bit codes. Fewer where each needs its own address."""
    block_k = max(32, min(power_of_two(matrix.columns), 512))
    layout = _layout(matrix.encoding, matrix.columns, matrix.groups, block_k)
    return {**layout, "BLOCK_N": 2048 // block_k, "num_warps": 4 if matrix.columns % 16 else 2}


def decode(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    out, blocks = matrix.codes.new_empty((matrix.rows, matrix.columns), dtype=dtype), _blocks(matrix)
    programs = -(-matrix.rows // blocks["BLOCK_N"]) * -(-matrix.columns // blocks["BLOCK_K"])
    decode_kernel[(programs,)](matrix.codes, matrix.scale, matrix.zero, out, matrix.rows, **blocks)
    return out


def row_scaled(matrix: Matrix, dtype: torch.dtype) -> RowScaled:
    """Not for signed 8-bit codes that are direct: a matmul reads those where they are."""
    direct, blocks = is_direct(matrix, dtype), _blocks(matrix)
    codes = matrix.codes.new_empty((matrix.rows, matrix.columns))
    scale = codes.new_empty(matrix.rows, dtype=torch.float32)
    zero = torch.empty_like(scale) if direct and matrix.zero is not None else None
    low, high = value_range(matrix.encoding.name)
    row_scaled_kernel[(-(-matrix.rows // blocks["BLOCK_N"]),)](
        matrix.codes, matrix.scale, matrix.zero, codes, scale, zero, matrix.rows,
        DIRECT=direct, LOW=low, HIGH=high, **target(dtype), **blocks,
    )  # fmt: skip
    return RowScaled(codes.view(dtype), scale, zero)


def few_rows_matmul(
    x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, low_rank: LowRank | None
) -> torch.Tensor:
    """The narrowest tile of a matrix instruction, so that a single row still makes hundreds of programs."""
    out = x.new_empty((len(x), matrix.rows))
    layout = _layout(matrix.encoding, matrix.columns, matrix.groups, 32 if x.dtype == torch.float32 else 128)
    few_rows_kernel[(-(-matrix.rows // 16), -(-len(x) // 16))](
        aligned(x), matrix.codes, matrix.scale, matrix.zero, bias, out, *low_rank_arguments(low_rank, out),
        len(x), matrix.rows, **layout, BLOCK_M=16, BLOCK_N=16, num_warps=2,
    )  # fmt: skip
    return out
