# mypy: allow-untyped-defs
"""Kernels that read packed weights (see packing.py): decode them, or unpack them for a matmul.

Codes are only ever loaded as bytes, so fp8 storage works on cards whose compiler refuses the type.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ..encodings import Encoding, value_range
from ..operands import RowScaled, by_peaks
from ..packing import padded_columns
from ..spec import Matrix
from .launch import Launch, empty
from .quantize import magnitude, new_rows, power_of_two, round_codes, scale_for, target

# Mantissa bits, exponent bias, and the highest code without its sign that is a number.
_FP8 = {
    "float8_e4m3fn": (3, 7, 126),
    "float8_e5m2": (2, 15, 123),
    "float8_e4m3fnuz": (3, 8, 127),
    "float8_e5m2fnuz": (2, 16, 127),
}
_E4M3 = tl.constexpr((1, 7, 3, 126, 2.0**120))  # as a NUMBER


def refusal(kind: Encoding) -> str | None:
    return (
        None if kind.bits <= 8 and kind.kind != "codebook" and kind.subnormals else f"{kind.name} has no Triton kernel"
    )


def rescaling(kind: Encoding, groups: int, codes: torch.dtype) -> dict[str, Any]:
    """The arguments of `row_scale` and `rescaled_tile` that describe the way from stored codes to a matmul's."""
    low, high = value_range(kind.name)
    return {"DIRECT": kind.fits(codes) and groups == 1, "LOW": low, "HIGH": high, **target(codes)}


@functools.cache
def layout(kind: Encoding, columns: int, groups: int, block_k: int) -> dict[str, Any]:
    """The arguments of `_codes` and `decoded_tile` that describe a matrix."""
    if kind.integer or kind.kind == "grid":
        flip = 128 if kind.name == "int8" else kind.flip  # turns two's complement into an offset code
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
    found = tl.load(plane + row[:, None] * groups + group[None, :])
    if plane.dtype.element_ty == tl.uint8:
        found = _values(found, _E4M3)
    spread = tl.broadcast_to(found.to(tl.float32)[:, :, None], (row.shape[0], BLOCK_K // SPAN, SPAN))
    return tl.reshape(spread, (row.shape[0], BLOCK_K))


@triton.jit
def decoded_tile(
    codes, scales, zeros, outers, levels, row, step, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Block `step` of each row in fp32. Rows must exist; columns past the end are finite but meaningless."""
    code = _codes(codes, row, step, units, BITS, UNIT, BLOCK_K)
    weight = tl.load(levels + code.to(tl.int32)) if levels is not None and BITS <= 4 else _values(code, NUMBER)
    scale = _per_column(scales, row, step, columns, groups, SPAN, BLOCK_K)
    if outers is not None:  # clamping first also keeps the product from being fused with the addition that rounds it
        _, weight = round_codes(tl.clamp(weight * scale, -127.0, 127.0), 0)
        weight *= tl.load(outers + row)[:, None]
    else:
        weight *= scale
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
    codes, scales, zeros, outers, levels, out, count, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(columns, BLOCK_K)
    row, live = _block_rows(tl.program_id(0) // steps, count, BLOCK_N)
    step = tl.program_id(0) % steps
    weight = decoded_tile(
        codes, scales, zeros, outers, levels, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K
    )
    column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    place = column if TAPS == 1 else column % (columns // TAPS) * TAPS + column // (columns // TAPS)
    tl.store(out + row[:, None] * columns + place, weight.to(out.dtype.element_ty), live[:, None] & (column < columns))


@triton.jit
def row_scale(
    scales, zeros, outers, row, groups,
    DIRECT: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Codes take values from LOW to HIGH, which bounds a row without reading it."""
    if DIRECT:
        scale = tl.load(scales + row).to(tl.float32)
    elif outers is not None:
        scale = scale_for(magnitude(127 * tl.load(outers + row)), LIMIT)
    else:
        largest = tl.zeros((row.shape[0], 32), tl.int32)
        for start in range(0, groups, 32):
            at = row[:, None] * groups + tl.minimum(start + tl.arange(0, 32), groups - 1)[None, :]
            size = tl.load(scales + at).to(tl.float32)
            low, high = size * LOW, size * HIGH
            if zeros is not None:
                zero = tl.load(zeros + at).to(tl.float32)
                low, high = low + zero, high + zero
            largest = tl.maximum(largest, tl.maximum(magnitude(low), magnitude(high)))
        scale = scale_for(tl.max(largest, 1), LIMIT)
    return scale


@triton.jit
def rescaled_tile(
    codes, scales, zeros, outers, levels, scale, row, step, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr,
    DIRECT: tl.constexpr, LOWEST: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Block `step` of each row as the bytes of int8 or fp8 codes, for the row's one `scale`."""
    if DIRECT:
        code = _codes(codes, row, step, units, BITS, UNIT, BLOCK_K).to(tl.int32) ^ NUMBER[1]
        code = (code - (1 << (BITS - 1))).to(tl.uint8)
    else:
        tile = decoded_tile(
            codes, scales, zeros, outers, levels, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K
        )
        code, _ = round_codes(tile * tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)[:, None], LOWEST)
    return code


@triton.jit(do_not_specialize=["count", "units"])
def row_scaled_kernel(
    codes, scales, zeros, outers, levels, out, out_scales, out_zeros, count, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, DIRECT: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, LIMIT: tl.constexpr, LOWEST: tl.constexpr, PEAKS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`Backend.row_scaled`."""
    row, live = _block_rows(tl.program_id(0), count, BLOCK_N)
    if PEAKS:  # columns past the end read as code 0
        largest = tl.zeros((BLOCK_N, BLOCK_K), tl.int32)
        for step in range(tl.cdiv(columns, BLOCK_K)):
            tile = decoded_tile(
                codes,
                scales,
                zeros,
                outers,
                levels,
                row,
                step,
                columns,
                units,
                groups,
                BITS,
                UNIT,
                SPAN,
                NUMBER,
                BLOCK_K,
            )
            largest = tl.maximum(largest, magnitude(tile))
        scale = scale_for(tl.max(largest, 1), LIMIT)
    else:
        scale = row_scale(scales, zeros, outers, row, groups, DIRECT, LOW, HIGH, LIMIT)
    tl.store(out_scales + row, scale, live)
    if out_zeros is not None:
        tl.store(out_zeros + row, tl.load(zeros + row).to(tl.float32) + scale * (1 << (BITS - 1)), live)
    for step in range(tl.cdiv(columns, BLOCK_K)):
        code = rescaled_tile(
            codes, scales, zeros, outers, levels, scale, row, step, columns, units, groups,
            BITS, UNIT, SPAN, NUMBER, DIRECT, LOWEST, BLOCK_K,
        )  # fmt: skip
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tl.store(out + row[:, None] * columns + column, code, live[:, None] & (column < columns))


def _blocks(like: Matrix) -> dict[str, Any]:
    """32 weights for each thread: one 16-byte load of 4-bit codes. Fewer where each needs its own address."""
    block_k = max(32, min(power_of_two(like.columns), 512))
    found = layout(like.encoding, like.columns, like.groups, block_k)
    return {**found, "BLOCK_N": 2048 // block_k, "num_warps": 4 if like.columns % 16 else 2}


def decoder(like: Matrix, dtype: torch.dtype, taps: int = 1) -> Callable[[Matrix], torch.Tensor]:
    """For matrices that differ from this one in their rows alone."""
    blocks, columns = _blocks(like), like.columns
    launch, height, across = (
        Launch(decode_kernel, **blocks, TAPS=taps),
        blocks["BLOCK_N"],
        -(-columns // blocks["BLOCK_K"]),
    )

    def decode(matrix: Matrix) -> torch.Tensor:
        out = empty(matrix.codes, (matrix.rows, columns), (columns, 1), dtype)
        launch(-(-matrix.rows // height) * across, (*matrix[2:], out), matrix.rows)
        return out

    return decode


def unpacker(like: Matrix, dtype: torch.dtype) -> Callable[[Matrix], RowScaled]:
    """The same for `row_scaled`. Not for signed 8-bit codes that are direct: a matmul reads those where they are."""
    blocks, how, columns = _blocks(like), rescaling(like.encoding, like.groups, dtype), like.columns
    launch = Launch(row_scaled_kernel, {5: torch.uint8}, **blocks, **how, PEAKS=by_peaks(like.encoding, dtype))
    zeros = how["DIRECT"] and like.zero is not None

    def unpack(matrix: Matrix) -> RowScaled:
        codes, scale, zero = new_rows(matrix.codes, matrix.rows, columns, dtype, zeros)
        weight = RowScaled(codes, scale, zero if zeros else None)
        launch(-(-matrix.rows // blocks["BLOCK_N"]), (*matrix[2:], *weight), matrix.rows)
        return weight

    return unpack
