# mypy: allow-untyped-defs
"""Matmuls whose scales change along K on both sides: FP8_BLOCK_SCALES, and NVFP4 with the rounding of its input."""

import torch
import triton
import triton.language as tl

from ..reference import LowRank, like_rows
from ..spec import Segment, Spec
from . import library
from .card import Card
from .library import aligned
from .matmul import Tile, add_low_rank, low_rank_arguments, store_tile, tile_corner
from .rounding import magnitude, power_of_two, round_codes, scale_for

_E4M3_LOWEST = tl.constexpr(121)
_E2M1 = tl.constexpr("e2m1")


@triton.jit
def _e2m1(x):
    """The code of the nearest value, ties to even. The adder rounds, as in `round_codes`."""
    size = tl.minimum(tl.abs(x), 6.0)
    exponent = tl.maximum(magnitude(size) >> 23, 127)
    shifted = size + ((exponent + 22) << 23).to(tl.float32, bitcast=True)
    code = ((exponent - 127) << 1) + (shifted.to(tl.int32, bitcast=True) & 7)
    return tl.where(x < 0, code | 8, code)


@triton.jit
def nvfp4_quantize_kernel(x, codes, scales, outers, groups, row_stride, BLOCK_G: tl.constexpr):
    """One row, read twice: for its outer scale, and again, from cache, to round it in groups of 16."""
    row = tl.program_id(0).to(tl.int64)
    source = x + row * row_stride + tl.arange(0, 16)[None, :]
    largest = tl.zeros((BLOCK_G, 16), tl.int32)
    for start in range(0, groups, BLOCK_G):
        group = start + tl.arange(0, BLOCK_G)[:, None]
        largest = tl.maximum(largest, magnitude(tl.load(source + (group << 4), group < groups, 0.0).to(tl.float32)))
    outer = scale_for(tl.max(tl.max(largest, 1, keep_dims=True), 0, keep_dims=True), 448.0 * 6.0)
    tl.store(outers + row + tl.zeros((1, 1), tl.int32), outer)

    for start in range(0, groups, BLOCK_G):
        group = start + tl.arange(0, BLOCK_G)[:, None]
        tile = tl.load(source + (group << 4), group < groups, 0.0).to(tl.float32)
        scale_code, scale = round_codes(tl.max(tl.abs(tile), 1, keep_dims=True) / 6.0 / outer, _E4M3_LOWEST)
        scale *= outer
        low, high = tl.split(tl.reshape(_e2m1(tl.where(scale > 0, tile / scale, 0.0)), (BLOCK_G, 8, 2)))
        at = row * groups + group
        tl.store(scales + at, scale_code, group < groups)
        tl.store(codes + at * 8 + tl.arange(0, 8)[None, :], (low | (high << 4)).to(tl.uint8), group < groups)


@triton.jit
def _finish(result, bias, out, left, up, rank_blocks, top, side, token, output, count, outputs):
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)[None, :]
    if out.dtype.element_ty != tl.float32:
        result = add_low_rank(result, left, up, token, output, rank_blocks)
    store_tile(out, result, top + tl.arange(0, token.shape[0]), side + tl.arange(0, output.shape[0]), count, outputs)


@triton.jit(do_not_specialize=["count", "rank_blocks"])
def fp8_block_kernel(
    x, weight, x_scales, scales, bias, out, left, up, rank_blocks, count, outputs, groups,
    GROUP: tl.constexpr, SHARING: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each group's products are summed by themselves, and scaled into an fp32 sum. SHARING rows have one scale."""
    top, side = tile_corner(count, outputs, BLOCK_M, BLOCK_N)
    token, output = (top + tl.arange(0, BLOCK_M)) % count, (side + tl.arange(0, BLOCK_N)) % outputs
    column = tl.arange(0, BLOCK_K)[None, :]
    x_at = x + token.to(tl.int64)[:, None] * (groups * GROUP) + column
    weight_at = weight + output.to(tl.int64)[:, None] * (groups * GROUP) + column
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for group in range(groups):
        if GROUP == BLOCK_K:
            a, b = tl.load(x_at), tl.load(weight_at)
        else:
            a, b = tl.load(x_at, column < GROUP, 0.0), tl.load(weight_at, column < GROUP, 0.0)
        scale = tl.load(x_scales + token.to(tl.int64) * groups + group)[:, None]
        if SHARING % BLOCK_N == 0:
            scale *= tl.load(scales + side // SHARING * groups + group)
        else:
            scale *= tl.load(scales + (output // SHARING).to(tl.int64) * groups + group)[None, :]
        result += tl.dot(a, tl.trans(b)) * scale
        x_at += GROUP
        weight_at += GROUP
    _finish(result, bias, out, left, up, rank_blocks, top, side, token, output, count, outputs)


@triton.jit(do_not_specialize=["count", "rank_blocks"])
def nvfp4_kernel(
    x, weight, x_scales, scales, x_outers, outers, bias, out, left, up, rank_blocks, count, outputs, steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The instruction applies the e4m3 scales, and the epilogue the outer ones. K is `steps` times BLOCK_K."""
    top, side = tile_corner(count, outputs, BLOCK_M, BLOCK_N)
    token, output = (top + tl.arange(0, BLOCK_M)) % count, (side + tl.arange(0, BLOCK_N)) % outputs
    pair, group = tl.arange(0, BLOCK_K // 2)[None, :], tl.arange(0, BLOCK_K // 16)[None, :]
    x_row, row = token.to(tl.int64)[:, None] * steps, output.to(tl.int64)[:, None] * steps
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        a = tl.load(x + (x_row + step) * (BLOCK_K // 2) + pair)
        b = tl.load(weight + (row + step) * (BLOCK_K // 2) + pair)
        a_scale = tl.load(x_scales + (x_row + step) * (BLOCK_K // 16) + group)
        b_scale = tl.load(scales + (row + step) * (BLOCK_K // 16) + group)
        sums = tl.dot_scaled(a, a_scale, _E2M1, tl.trans(b), b_scale, _E2M1, sums)
    result = sums * tl.load(outers + output)[None, :] * tl.load(x_outers + token)[:, None]
    _finish(result, bias, out, left, up, rank_blocks, top, side, token, output, count, outputs)


def tiles_for(card: Card, spec: Spec) -> list[Tile]:
    if spec.algorithm == "NVFP4":
        return [Tile(128, 128, 128, 8, 3), Tile(128, 128, 256, 8, 2)]
    depth = max(32, power_of_two(spec.group))
    if spec.group % 16:  # these operands are rearranged byte by byte, in registers
        return [Tile(32, 64, depth, 8, 1)]
    return [Tile(64, 128, depth, 8, 3), Tile(128, 128, depth, 8, 3)] if card.sm else [Tile(64, 128, depth, 8, 2)]


def quantize_nvfp4(x: torch.Tensor, spec: Spec) -> Segment:
    spec = like_rows(spec, len(x))
    planes = {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in spec.planes.items()}
    groups = x.shape[1] // 16
    nvfp4_quantize_kernel[(len(x),)](
        x, *planes.values(), groups, x.stride(0), BLOCK_G=min(power_of_two(groups), 64), num_warps=4
    )
    return Segment(spec, planes)


def matmul(
    rows: Segment,
    weight: Segment,
    bias: torch.Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
    *,
    tile: Tile,
) -> torch.Tensor:
    (count, columns), spec, sides = rows.spec.shape, weight.spec, (rows.planes, weight.planes)
    out = rows.planes["codes"].new_empty((count, spec.shape[0]), dtype=dtype)
    fused = dtype != torch.float32  # matrix instructions would round fp32 factors
    grid = (-(-count // tile.m) * -(-spec.shape[0] // tile.n),)
    rest = bias, out, *low_rank_arguments(low_rank if fused else None, out), *out.shape
    sizes = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k, "num_warps": tile.warps}
    if spec.algorithm == "NVFP4":
        nvfp4_kernel[grid](
            *(library.padded(side["codes"], 1, tile.k // 2) for side in sides),
            *(library.padded(side["scale"], 1, tile.k // 16).view(torch.float8_e4m3fn) for side in sides),
            *(aligned(side["outer"]) for side in sides), *rest, -(-columns // tile.k), **sizes, num_stages=tile.stages,
        )  # fmt: skip
    else:
        fp8_block_kernel[grid](
            *(aligned(side["codes"]).view(torch.float8_e4m3fn) for side in sides),
            *(aligned(side["scale"]) for side in sides), *rest, columns // spec.group,
            GROUP=spec.group, SHARING=spec.block, **sizes, num_stages=tile.stages,
        )  # fmt: skip
    return out if fused else library.add_low_rank(out, low_rank)
