# mypy: allow-untyped-defs
"""The int8 and fp8 matmul, with scales, zero points, bias and the low-rank term in its epilogue."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..reference import LowRank, Rows, RowScaled
from . import library
from .card import Card
from .library import aligned

_RANK_BLOCK = tl.constexpr(16)
_GROUP_M = tl.constexpr(8)


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False  # load through the tensor memory accelerator of sm_90 and newer

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}w{self.warps}s{self.stages}{'tma' if self.tma else ''}"


def tiles_for(card: Card, codes: torch.dtype, columns: int, contiguous: bool) -> list[Tile]:
    """A tile for most shapes, a small one that fills the card with few rows, and larger ones where they fit."""
    if card.needs_triton_mm:
        return [Tile(64, 64, 32, 4, 2)]
    if columns % 16 or contiguous:  # these operands are rearranged byte by byte, in registers
        return [Tile(64, 64, 64, 8, 2)]
    if not card.sm:
        return [Tile(128, 128, 128 if card.cdna else 64, 8, 2), Tile(64, 64, 64, 4, 2)]
    small = Tile(64, 128, 64, 4, 4)
    # Larger tiles would spill: in the epilogue with tensor memory, and by Hopper's second sum for fp8.
    if card.tensor_memory or (card.sm == 90 and codes != torch.int8):
        return [Tile(128, 128, 128, 8, 3), small, Tile(128, 128, 128, 8, 4, True)]
    if card.sm == 90:
        return [Tile(128, 128, 128, 8, 3), small, Tile(128, 128, 128, 4, 3, True), Tile(128, 256, 128, 8, 3, True)]
    tiles = [Tile(128, 128, 64, 4, 4), small, Tile(128, 256, 64, 8, 3)]
    return [*tiles, Tile(128, 128, 64, 4, 4, True)] if card.sm >= 120 else tiles


def low_rank_arguments(low_rank: LowRank | None, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Always two aligned pointers and a count of blocks, so that no rank, not even none, compiles a new kernel."""
    if low_rank is None:
        return out, out, 0
    extra = -low_rank.up.shape[1] % _RANK_BLOCK.value
    left, up = (F.pad(factor, (0, extra)) if extra else aligned(factor) for factor in low_rank)
    return left, up, up.shape[1] // _RANK_BLOCK.value


@triton.jit
def add_low_rank(result, left, up, token, output, rank_blocks):
    rank = rank_blocks * _RANK_BLOCK
    for block in tl.range(rank_blocks, num_stages=1):
        at = block * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)
        left_tile = tl.load(left + token.to(tl.int64)[:, None] * rank + at[None, :])
        up_tile = tl.load(up + output.to(tl.int64)[None, :] * rank + at[:, None])
        result = tl.dot(left_tile, up_tile, result, input_precision="ieee")
    return result


@triton.jit
def _scaled(sums, token, output, row_scales, totals, scales, zeros, bias):
    result = sums.to(tl.float32) * tl.load(scales + output)[None, :] * tl.load(row_scales + token)[:, None]
    if zeros is not None:
        result += tl.load(totals + token)[:, None] * tl.load(zeros + output)[None, :]
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)[None, :]
    return result


@triton.jit
def store_tile(out, result, token, output, count, outputs):
    at = token.to(tl.int64)[:, None] * outputs + output[None, :]
    tl.store(out + at, result.to(out.dtype.element_ty), (token < count)[:, None] & (output < outputs)[None, :])


@triton.jit
def tile_corner(count, outputs, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Programs go down a few row blocks before they move across, so that those running together share tiles in L2."""
    per_group = _GROUP_M * tl.cdiv(outputs, BLOCK_N)
    first = tl.program_id(0) // per_group * _GROUP_M
    height = tl.minimum(tl.cdiv(count, BLOCK_M) - first, _GROUP_M)
    return (first + tl.program_id(0) % per_group % height) * BLOCK_M, tl.program_id(0) % per_group // height * BLOCK_N


@triton.jit(do_not_specialize=["count", "rank_blocks"])
def matmul_kernel(
    x, weight, row_scales, totals, scales, zeros, bias, out, left, up, rank_blocks,
    count, outputs, columns, output_stride, column_stride,
    INTEGER: tl.constexpr, TMA: tl.constexpr, WHOLE_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out = (x @ weight.T) * row_scales * scales + totals * zeros + bias + left @ up.T"""
    top, side = tile_corner(count, outputs, BLOCK_M, BLOCK_N)
    # Past an edge, rows are read again from the start and never stored, so the loop needs no mask for them.
    token = (top + tl.arange(0, BLOCK_M)) % count
    output = (side + tl.arange(0, BLOCK_N)) % outputs
    column = tl.arange(0, BLOCK_K)
    if not TMA:
        x_at = x + token.to(tl.int64)[:, None] * columns + column[None, :]
        weight_at = weight + output.to(tl.int64)[:, None] * output_stride + column[None, :] * column_stride

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if INTEGER else tl.float32)
    for start in range(0, columns, BLOCK_K):
        if TMA:
            a = x.load([top, start])
            b = weight.load([side, start])
        else:
            if WHOLE_K:
                a = tl.load(x_at)
                b = tl.load(weight_at)
            else:
                a = tl.load(x_at, column[None, :] < columns - start, 0.0)
                b = tl.load(weight_at, column[None, :] < columns - start, 0.0)
            x_at += BLOCK_K
            weight_at += BLOCK_K * column_stride
        # Transposing here, not in the addresses, keeps Triton 3.8 on sm_8x from prefetching operands into the next
        # iteration. It carries them one byte to a register, and the loop then spills.
        if INTEGER:
            sums = tl.dot(a, tl.trans(b), sums, out_dtype=tl.int32)
        else:  # Hopper sums fp8 products in fewer bits than fp32 has, so each block's sum is added separately
            sums = tl.dot(a, tl.trans(b), sums, max_num_imprecise_acc=BLOCK_K)

    result = _scaled(sums, token, output, row_scales, totals, scales, zeros, bias)
    if out.dtype.element_ty != tl.float32:
        result = add_low_rank(result, left, up, token, output, rank_blocks)
    store_tile(out, result, top + tl.arange(0, BLOCK_M), side + tl.arange(0, BLOCK_N), count, outputs)


@triton.jit(do_not_specialize=["count"])
def finish_kernel(
    sums, row_scales, totals, scales, zeros, bias, out, count, outputs, stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The epilogue alone, for the sums of torch's matmuls."""
    across = tl.cdiv(outputs, BLOCK_N)
    token = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (token < count)[:, None] & (output < outputs)[None, :]
    tile = tl.load(sums + token.to(tl.int64)[:, None] * stride + output[None, :], inside)
    result = _scaled(tile, token % count, output % outputs, row_scales, totals, scales, zeros, bias)
    store_tile(out, result, token, output, count, outputs)


def matmul(
    rows: Rows,
    weight: RowScaled,
    bias: torch.Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
    *,
    tile: Tile,
    contiguous: bool = False,
) -> torch.Tensor:
    (count, columns), outputs = rows.codes.shape, len(weight.codes)
    out = rows.scale.new_empty((count, outputs), dtype=dtype)
    x = aligned(rows.codes)
    codes = weight.codes.t().contiguous().t() if contiguous else aligned(weight.codes)
    operands: tuple[object, object] = x, codes
    if tile.tma:
        from triton.tools.tensor_descriptor import TensorDescriptor

        operands = (
            TensorDescriptor(x, [count, columns], [columns, 1], [tile.m, tile.k]),
            TensorDescriptor(codes, [outputs, columns], [columns, 1], [tile.n, tile.k]),
        )
    fused = dtype != torch.float32  # matrix instructions would round fp32 factors
    matmul_kernel[(-(-count // tile.m) * -(-outputs // tile.n),)](
        *operands, rows.scale, rows.total, weight.scale, weight.zero, bias, out,
        *low_rank_arguments(low_rank if fused else None, out), count, outputs, columns, *codes.stride(),
        INTEGER=x.dtype == torch.int8, TMA=tile.tma, WHOLE_K=tile.tma or columns % tile.k == 0,
        BLOCK_M=tile.m, BLOCK_N=tile.n, BLOCK_K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out if fused else library.add_low_rank(out, low_rank)


def finish(sums: torch.Tensor, rows: Rows, weight: RowScaled, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    count, outputs = out.shape
    finish_kernel[(-(-count // 16) * -(-outputs // 256),)](
        sums, rows.scale, rows.total, weight.scale, weight.zero, bias, out, count, outputs, sums.stride(0),
        BLOCK_M=16, BLOCK_N=256, num_warps=4,
    )  # fmt: skip
