# mypy: allow-untyped-defs
"""Matmuls that unpack a weight tile by tile, so that only its packed bytes are read and no copy is made."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..layer import Layer
from ..operands import LowRank, Rows, by_peaks
from ..spec import Matrix
from ..table import Apply, MatmulKernel
from . import library, weights
from .kernel import Gpu, why_no_codes
from .launch import Launch, empty
from .library import aligned
from .matmul import Tile, add_low_rank, low_rank_arguments, store_tile, tile_corner
from .weights import decoded_tile, rescaled_tile, row_scale

Tensor = torch.Tensor


@triton.jit(do_not_specialize=["count", "rank", "units"])
def packed_matmul_kernel(
    x, row_scales, totals, codes, scales, zeros, outers, levels, bias, out, left, up,
    rank, count, outputs, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr, DIRECT: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, LIMIT: tl.constexpr, LOWEST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`matmul_kernel` on the codes that `row_scaled_kernel` would write."""
    top, side = tile_corner(count, outputs, BLOCK_M, BLOCK_N)
    token = ((top + tl.arange(0, BLOCK_M)) % count).to(tl.int64)
    row = ((side + tl.arange(0, BLOCK_N)) % outputs).to(tl.int64)
    scale = row_scale(scales, zeros, outers, row, groups, DIRECT, LOW, HIGH, LIMIT)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if LOWEST == 0 else tl.float32)
    for step in range(tl.cdiv(columns, BLOCK_K)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(x + token[:, None] * columns + column, column < columns, 0.0)
        b = rescaled_tile(
            codes, scales, zeros, outers, levels, scale, row, step, columns, units, groups,
            BITS, UNIT, SPAN, NUMBER, DIRECT, LOWEST, BLOCK_K,
        )  # fmt: skip
        if LOWEST == 0:
            sums = tl.dot(a, tl.trans(b.to(tl.int8, bitcast=True)), sums, out_dtype=tl.int32)
        else:
            sums = tl.dot(a, tl.trans(b.to(a.dtype, bitcast=True)), sums, max_num_imprecise_acc=BLOCK_K)
    result = sums.to(tl.float32) * scale[None, :] * tl.load(row_scales + token)[:, None]
    if DIRECT and zeros is not None:
        zero = tl.load(zeros + row).to(tl.float32) + scale * (1 << (BITS - 1))
        result += tl.load(totals + token)[:, None] * zero[None, :]
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    if out.dtype.element_ty != tl.float32:
        result = add_low_rank(result, left, up, token, row, rank)
    store_tile(out, result, top + tl.arange(0, BLOCK_M), side + tl.arange(0, BLOCK_N), count, outputs)


@triton.jit(do_not_specialize=["count", "rank", "units"])
def weight_only_kernel(
    x, codes, scales, zeros, outers, levels, bias, out, left, up, rank, count, outputs, columns, units, groups,
    BITS: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr, NUMBER: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """x @ weight.T + bias + left @ up.T, with x and the decoded weight in floats."""
    top, side = tile_corner(count, outputs, BLOCK_M, BLOCK_N)
    token = tl.minimum(top + tl.arange(0, BLOCK_M), count - 1).to(tl.int64)
    row = tl.minimum(side + tl.arange(0, BLOCK_N), outputs - 1).to(tl.int64)
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(columns, BLOCK_K)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(x + token[:, None] * columns + column, column < columns, 0.0)
        weight = decoded_tile(
            codes, scales, zeros, outers, levels, row, step, columns, units, groups, BITS, UNIT, SPAN, NUMBER, BLOCK_K
        )
        result = tl.dot(tile, tl.trans(weight.to(tile.dtype)), result, input_precision="ieee")
    result = add_low_rank(result, left, up, token, row, rank)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    store_tile(out, result, top + tl.arange(0, BLOCK_M), side + tl.arange(0, BLOCK_N), count, outputs)


def _sizes(layer: Layer, tile: Tile) -> dict[str, object]:
    layout = weights.layout(layer.encoding, layer.columns, layer.groups, tile.k)
    return {**layout, **tile.options, "outputs": layer.outputs}


class PackedInt8(MatmulKernel[Gpu]):
    name, activations = "int8_triton_packed", ("int8",)

    def refusal(self, layer: Layer) -> str | None:
        gpu = self.device
        if why := why_no_codes(gpu, layer) or gpu.why_no_dot() or weights.refusal(layer.encoding):
            return why
        if layer.in_place(gpu.codes(layer.activations)):
            return "the weight needs no unpacking"
        if by_peaks(layer.encoding, gpu.codes(layer.activations)):
            return "each row must be read for its peak first"
        if layer.columns % 16 or not gpu.card.matrix_cores:
            return "unpacking inside a matmul needs matrix cores and a multiple of 16 columns"
        return None

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        # Each tile of the weight is unpacked once for every tile of rows, so these are tall.
        sm, short, tall = self.device.card.sm, Tile(128, 64, 64, 8, 2), Tile(256, 64, 64, 8, 2)
        tiles = [tall] if sm >= 120 else [short, tall] if 0 < sm < 90 else [short]  # the others would spill
        if layer.encoding.looks_up and not sm:
            tiles = [Tile(128, 32, 64, 8, 2)]
        return {str(tile): self._apply(layer, tile) for tile in tiles}

    def _apply(self, layer: Layer, tile: Tile) -> Apply:
        rescaling = weights.rescaling(layer.encoding, layer.groups, self.device.codes(layer.activations))
        launch = Launch(packed_matmul_kernel, **_sizes(layer, tile), **rescaling)
        outputs, dtype, across = layer.outputs, layer.dtype, -(-layer.outputs // tile.n)
        fused = dtype != torch.float32  # matrix instructions would round fp32 factors

        def apply(rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            count = rows.codes.shape[0]
            out = empty(rows.codes, (count, outputs), (outputs, 1), dtype)
            left, up, rank = low_rank_arguments(low_rank if fused else None, out)
            launch(-(-count // tile.m) * across, (*rows, *matrix[2:], bias, out, left, up), rank, count)
            return out if fused else library.add_low_rank(out, low_rank)

        return apply


class PackedFp8(PackedInt8):
    name, activations = "fp8_triton_packed", ("fp8",)


class PackedWeightOnly(MatmulKernel[Gpu]):
    """Its last variant decodes the whole weight for torch's float matmul."""

    name, activations = "weight_only_triton", ("float",)

    def refusal(self, layer: Layer) -> str | None:
        return weights.refusal(layer.encoding)

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        tiles, decode, nvidia = [], self.device.decode, self.device.card.sm
        # AMD's registers do not hold a whole tile's addresses into the levels.
        part = 2 if layer.encoding.looks_up and not nvidia else 1
        if layer.few:  # the narrowest tile of a matrix instruction, so that one row still makes hundreds of programs
            tiles = [Tile(16, 16, 32 if layer.dtype == torch.float32 else 128 // part, 2, 3 if nvidia else 2)]
        elif layer.encoding.bits < 8 and layer.dtype != torch.float32 and not layer.columns % 16:
            tiles = [Tile(128, 64 // part, 64, 8, 2)]

        def decoded(x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            return library.add_low_rank(F.linear(x, decode(matrix, x.dtype), bias), low_rank)

        ours = {str(tile): self._apply(layer, tile) for tile in tiles if self.device.card.matrix_cores}
        return {**ours, "decoded": decoded}

    def _apply(self, layer: Layer, tile: Tile) -> Apply:
        launch = Launch(weight_only_kernel, **_sizes(layer, tile))
        outputs, dtype, across = layer.outputs, layer.dtype, -(-layer.outputs // tile.n)

        def apply(x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            count = x.shape[0]
            out = empty(x, (count, outputs), (outputs, 1), dtype)
            left, up, rank = low_rank_arguments(low_rank, out)
            launch(-(-count // tile.m) * across, (aligned(x), *matrix[2:], bias, out, left, up), rank, count)
            return out

        return apply
