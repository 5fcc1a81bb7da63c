# mypy: allow-untyped-defs
"""Matmuls whose scales change along K on both sides: FP8_BLOCK_SCALES, and NVFP4 with the quantizing of its input."""

import functools
from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from ..layer import Layer
from ..operands import LowRank, like_rows
from ..spec import Segment, Spec
from ..table import Apply, MatmulKernel
from . import library
from .kernel import Gpu
from .launch import Launch
from .library import aligned
from .matmul import Tile, add_low_rank, low_rank_arguments, store_tile, tile_corner
from .quantize import magnitude, power_of_two, round_codes, scale_for

_E4M3 = torch.float8_e4m3fn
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
def _finish(result, bias, out, left, up, rank, top, side, token, output, count, outputs):
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)[None, :]
    if out.dtype.element_ty != tl.float32:
        result = add_low_rank(result, left, up, token, output, rank)
    store_tile(out, result, top + tl.arange(0, token.shape[0]), side + tl.arange(0, output.shape[0]), count, outputs)


@triton.jit(do_not_specialize=["count", "rank"])
def fp8_block_kernel(
    x, weight, x_scales, scales, bias, out, left, up, rank, count, outputs, groups,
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
    _finish(result, bias, out, left, up, rank, top, side, token, output, count, outputs)


@triton.jit(do_not_specialize=["count", "rank"])
def nvfp4_kernel(
    x, weight, x_scales, scales, x_outers, outers, bias, out, left, up, rank, count, outputs, steps,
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
    _finish(result, bias, out, left, up, rank, top, side, token, output, count, outputs)


@functools.cache
def _nvfp4_quantizer(groups: int, _dtype: torch.dtype) -> Launch:
    return Launch(nvfp4_quantize_kernel, BLOCK_G=min(power_of_two(groups), 64), num_warps=4)


def quantize_nvfp4(x: torch.Tensor, spec: Spec) -> Segment:
    spec, groups = like_rows(spec, len(x)), x.shape[1] // 16
    planes = {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in spec.planes.items()}
    _nvfp4_quantizer(groups, x.dtype)(len(x), (x, *planes.values()), groups, x.stride(0))
    return Segment(spec, planes)


def _apply(
    launch: Launch, tile: Tile, dtype: torch.dtype, rows: Segment, weight: Segment, bias: torch.Tensor | None,
    low_rank: LowRank | None,
) -> torch.Tensor:  # fmt: skip
    count, outputs, sides = rows.spec.shape[0], weight.spec.shape[0], (rows.planes, weight.planes)
    out = rows.planes["codes"].new_empty((count, outputs), dtype=dtype)
    fused = dtype != torch.float32  # matrix instructions would round fp32 factors
    if "outer" in weight.planes:
        units = ("codes", tile.k // 2), ("scale", tile.k // 16), ("outer", 1)
        operands = [library.padded(side[name], 1, unit) for name, unit in units for side in sides]
    else:
        operands = [aligned(side[name]) for name in ("codes", "scale") for side in sides]
    left, up, rank = low_rank_arguments(low_rank if fused else None, out)
    launch(-(-count // tile.m) * -(-outputs // tile.n), (*operands, bias, out, left, up), rank, count)
    return out if fused else library.add_low_rank(out, low_rank)


class Fp8Block(MatmulKernel[Gpu]):
    name, activations = "fp8_block_triton", ("fp8_block",)

    def refusal(self, layer: Layer) -> str | None:
        card = self.device.card
        return self.device.why_no_dot() if card.fp8 == _E4M3 else f"{card.arch} does not multiply e4m3fn"

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        assert layer.spec is not None
        group, found = layer.spec.group, {}
        depth = max(32, power_of_two(group))
        if group % 16:  # these operands are rearranged byte by byte, in registers
            tiles = [Tile(32, 64, depth, 8, 1)]
        elif self.device.card.sm:
            tiles = [Tile(64, 128, depth, 8, 3), Tile(128, 128, depth, 8, 3)]
        else:
            tiles = [Tile(64, 128, depth, 8, 2)]
        for tile in tiles:
            sizes = {"outputs": layer.outputs, "groups": layer.groups, "GROUP": group, "SHARING": layer.spec.block}
            launch = Launch(fp8_block_kernel, {0: _E4M3, 1: _E4M3}, **sizes, **tile.options)
            found[str(tile)] = functools.partial(_apply, launch, tile, layer.dtype)
        return found


class Nvfp4(MatmulKernel[Gpu]):
    name, activations = "nvfp4_triton", ("nvfp4",)

    def refusal(self, layer: Layer) -> str | None:
        card = self.device.card
        return self.device.why_no_dot() if card.nvfp4 else f"{card.arch} has no nvfp4 matmul"

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        found = {}
        for tile in (Tile(128, 128, 128, 8, 3), Tile(128, 128, 256, 8, 2)):
            sizes = {"outputs": layer.outputs, "steps": -(-layer.columns // tile.k)}
            launch = Launch(nvfp4_kernel, {2: _E4M3, 3: _E4M3}, **sizes, **tile.options)
            found[str(tile)] = functools.partial(_apply, launch, tile, layer.dtype)
        return found
