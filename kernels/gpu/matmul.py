# mypy: allow-untyped-defs
"""The int8 and fp8 matmul, with scales, zero points, bias and the low-rank term in its epilogue."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..layer import Layer
from ..operands import LowRank, Rows, RowScaled
from ..spec import Matrix
from ..table import Apply, MatmulKernel
from . import library
from .card import Card
from .kernel import Gpu, why_no_codes
from .launch import Launch, empty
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

    @property
    def options(self) -> dict[str, int]:
        return dict(BLOCK_M=self.m, BLOCK_N=self.n, BLOCK_K=self.k, num_warps=self.warps, num_stages=self.stages)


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
    """Always two aligned pointers and a rank, so that no rank, not even none, compiles a new kernel."""
    return (out, out, 0) if low_rank is None else (aligned(low_rank.left), aligned(low_rank.up), low_rank.up.shape[1])


@triton.jit
def _add_ranks(result, left, up, token, output, rank):
    for start in tl.range(0, rank, _RANK_BLOCK, num_stages=1):
        at = start + tl.arange(0, _RANK_BLOCK)
        left_tile = tl.load(left + token.to(tl.int64)[:, None] * rank + at[None, :], at[None, :] < rank, 0.0)
        up_tile = tl.load(up + output.to(tl.int64)[None, :] * rank + at[:, None], at[:, None] < rank, 0.0)
        result = tl.dot(left_tile, up_tile, result, input_precision="ieee")
    return result


@triton.jit
def add_low_rank(result, left, up, token, output, rank):
    """One of the two loops runs. In the first, the compiler knows that it can load eight factors at once."""
    even = rank % 8 == 0
    result = _add_ranks(result, left, up, token, output, tl.where(even, rank // 8, 0) * 8)
    return _add_ranks(result, left, up, token, output, tl.where(even, 0, rank))


@triton.jit
def _scaled(sums, token, output, row_scales, totals, scales, zeros, bias):
    result = sums.to(tl.float32) * tl.load(scales + output).to(tl.float32)[None, :]
    result *= tl.load(row_scales + token)[:, None]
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


@triton.jit(do_not_specialize=["count", "rank"])
def matmul_kernel(
    x, weight, row_scales, totals, scales, zeros, bias, out, left, up, rank,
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
        result = add_low_rank(result, left, up, token, output, rank)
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


class TritonInt8(MatmulKernel[Gpu]):
    """A weight that is not stored in the matmul's type is unpacked whole before each call."""

    name, activations = "int8_triton", ("int8",)

    def refusal(self, layer: Layer) -> str | None:
        return why_no_codes(self.device, layer) or self.device.why_no_dot()

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        codes = self.device.codes(layer.activations)
        contiguous = bool(self.device.contiguous) and codes == torch.int8
        tiles = tiles_for(self.device.card, codes, layer.columns, contiguous)
        return {str(tile): self._apply(layer, codes, tile, contiguous) for tile in tiles}

    def _apply(self, layer: Layer, codes: torch.dtype, tile: Tile, contiguous: bool) -> Apply:
        outputs, columns, dtype, across = layer.outputs, layer.columns, layer.dtype, -(-layer.outputs // tile.n)
        in_place, row_scaled = layer.in_place(codes), self.device.row_scaled
        fused = dtype != torch.float32  # matrix instructions would round fp32 factors
        launch = Launch(
            matmul_kernel, {} if tile.tma else {1: codes}, outputs=outputs, columns=columns,
            output_stride=1 if contiguous else columns, column_stride=outputs if contiguous else 1,
            INTEGER=codes == torch.int8, TMA=tile.tma, WHOLE_K=tile.tma or columns % tile.k == 0, **tile.options,
        )  # fmt: skip

        def apply(rows: Rows, matrix: Matrix, bias: torch.Tensor | None, low_rank: LowRank | None) -> torch.Tensor:
            x, row_scales, totals = rows
            weight, scale, zero = matrix[2:5] if in_place else row_scaled(matrix, codes)
            count = x.shape[0]
            out = empty(x, (count, outputs), (outputs, 1), dtype)
            left, up, rank = low_rank_arguments(low_rank if fused else None, out)
            programs = -(-count // tile.m) * across
            if tile.tma:
                operands = _described(x, tile.m, tile.k), _described(weight.view(codes), tile.n, tile.k)
                rest = row_scales, totals, scale, zero, bias, out, left, up
                launch(programs, rest, rank, count, descriptors=operands)
            else:
                weight = weight.t().contiguous() if contiguous else weight
                launch(programs, (x, weight, row_scales, totals, scale, zero, bias, out, left, up), rank, count)
            return out if fused else library.add_low_rank(out, low_rank)

        return apply


class TritonFp8(TritonInt8):
    name, activations = "fp8_triton", ("fp8",)


def _described(codes: torch.Tensor, rows: int, columns: int) -> object:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(aligned(codes), list(codes.shape), [codes.shape[1], 1], [rows, columns])


@functools.cache
def _finisher(*_types: object) -> Launch:
    return Launch(finish_kernel, BLOCK_M=16, BLOCK_N=256, num_warps=4)


def finish(sums: torch.Tensor, rows: Rows, weight: RowScaled, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    (count, outputs), tensors = out.shape, (sums, rows.scale, rows.total, weight.scale, weight.zero, bias, out)
    launch = _finisher(*(tensor is not None and tensor.dtype for tensor in tensors))
    launch(-(-count // 16) * -(-outputs // 256), tensors, count, outputs, sums.stride(0))
