# mypy: allow-untyped-defs
"""Flash attention in Triton, with queries and keys in int8 and values in float16.

Queries and keys lose their means before each token is rounded on its own scale. The softmax does not see the keys'
mean, and the queries' comes back exactly, as a bias for each key. Each channel of the values is scaled into a range
where no float16 sum can overflow. Scores are kept in bits, for exp2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..gpu.card import Card
from ..gpu.rounding import magnitude, power_of_two, round_codes, scale_for
from .kernel import Inputs, dense_rows

_PADDING = 128  # keys are padded to a multiple of this, which every tile divides
_PEAK = tl.constexpr(256.0)  # of a value: a tile's sum stays within 256 * _PADDING
_LOG2E = tl.constexpr(math.log2(math.e))


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}w{self.warps}s{self.stages}"


def tiles_for(card: Card) -> list[Tile]:
    """The safest first, and none that would spill registers."""
    if not card.sm:
        return [Tile(64, 32, 4, 1), Tile(128, 32, 8, 1), Tile(128, 64, 8, 1)][: 2 if "gfx11" in card.arch else 3]
    # With fewer queries than a head is wide, Triton would spread each row of scores over several warps.
    return [Tile(128, 64, 8, 3), Tile(128, 64, 8, 4), Tile(128, 128, 8, 2)][: 3 if 90 <= card.sm < 120 else 2]


def sums_in_half(card: Card) -> bool:
    """GeForce cards multiply float16 twice as fast into float16 as into float32."""
    return card.sm in (86, 89, 120, 121)


@triton.jit
def _round_tokens(x):
    step = scale_for(tl.max(magnitude(x), 1), 127.0)
    codes, _ = round_codes(x / step[:, None], 0)
    return codes.to(tl.int8, bitcast=True), step


@triton.jit
def _mask_in_bits(mask):
    """The lowest finite number stays finite, as a row of nothing else must still attend."""
    mask = mask.to(tl.float32)
    return tl.where((mask < -2e38) & (mask > float("-inf")), -2e38, mask) * _LOG2E


@triton.jit(do_not_specialize=["keys", "blocks", "key_heads", "mask_batch"])
def prepare_kernel(
    k, v, mask, q_mean, k_mean, v_peak, codes, values, steps, biases, scale, keys, blocks, key_heads,
    k_batch, k_head, k_row, v_batch, v_head, v_row, mask_batch,
    WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Rounds keys and scales values. The padding and a mask that holds for all queries go into the biases."""
    group = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = group // key_heads, group % key_heads
    key = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    channel = tl.arange(0, BLOCK_D)[None, :]
    inside = (key < keys)[:, None] & (channel < WIDTH)
    place = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)

    centred = tl.load(k + batch * k_batch + head * k_head + key[:, None] * k_row + channel, inside, 0.0).to(tl.float32)
    centred -= tl.load(k_mean + group * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    rounded, step = _round_tokens(centred)
    bias = tl.sum(centred * tl.load(q_mean + group * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32), 1) * scale
    if mask is not None:
        bias += _mask_in_bits(tl.load(mask + batch * mask_batch + key, key < keys, 0.0))
    tl.store(codes + place[:, None] * BLOCK_D + channel, rounded)
    tl.store(steps + place, step)
    tl.store(biases + place, tl.where(key < keys, bias, float("-inf")))

    value = tl.load(v + batch * v_batch + head * v_head + key[:, None] * v_row + channel, inside, 0.0).to(tl.float32)
    peak = tl.load(v_peak + group * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    tl.store(values + place[:, None] * BLOCK_D + channel, value * (_PEAK / tl.maximum(peak, 1e-30)))


@triton.jit(do_not_specialize=["queries", "keys", "heads", "sharing", "mask_batch", "mask_head", "mask_row"])
def attention_kernel(
    q, mask, q_mean, v_peak, codes, values, steps, biases, out, scale, queries, keys, padded, heads, sharing,
    q_batch, q_head, q_row, mask_batch, mask_head, mask_row,
    WIDTH: tl.constexpr, HALF_SUMS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """softmax((codes of q . codes of k) * both steps + bias + mask) @ values, for one tile of one head's queries."""
    blocks = tl.cdiv(queries, BLOCK_M)
    which = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head, group = which // heads, which % heads, which // sharing
    row = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel, key = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_N)
    inside = (row < queries) & (channel < WIDTH)

    centred = tl.load(q + batch * q_batch + head * q_head + row * q_row + channel, inside, 0.0).to(tl.float32)
    centred -= tl.load(q_mean + group * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    rounded, step = _round_tokens(centred)
    step *= scale

    top = tl.full((BLOCK_M,), -3.4e38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    tile = key[:, None] * BLOCK_D + channel
    for start in range(0, keys, BLOCK_N):
        place = group * padded + start
        scores = tl.dot(rounded, tl.trans(tl.load(codes + place * BLOCK_D + tile)), out_dtype=tl.int32).to(tl.float32)
        scores = scores * step[:, None] * tl.load(steps + place + key)[None, :] + tl.load(biases + place + key)[None, :]
        if mask is not None:
            given = mask + (batch * mask_batch + head * mask_head + start) + tl.minimum(row, queries - 1) * mask_row
            scores += _mask_in_bits(tl.load(given + key[None, :], (key < keys - start)[None, :], 0.0))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        total = total * fade + tl.sum(weights, 1)
        value = tl.load(values + place * BLOCK_D + tile)
        if HALF_SUMS:
            sums = sums * fade[:, None] + tl.dot(weights.to(tl.float16), value, out_dtype=tl.float16).to(tl.float32)
        else:
            sums = tl.dot(weights.to(tl.float16), value, sums * fade[:, None])
        top = higher

    peak = tl.load(v_peak + group * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    sums = sums / tl.where(total == 0, 1.0, total)[:, None] * (peak / _PEAK)  # zeros for a query that sees no key
    tl.store(out + ((batch * queries + row) * heads + head) * WIDTH + channel, sums, inside)


def attend(x: Inputs, tile: Tile, half_sums: bool) -> torch.Tensor:
    q, k, v = map(dense_rows, x[:3])
    (batches, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    mask, kind, scale = x.additive_mask(), x.mask_kind(), x.scale * math.log2(math.e)
    mask_strides = (0, 0, 0) if mask is None else mask.stride()[:3]
    padded, block_d = -(-keys // _PADDING) * _PADDING, max(64, power_of_two(width))
    # Any vector would do for a mean, so its rounding to the inputs' type costs nothing.
    q_mean, k_mean = q.unflatten(1, (key_heads, -1)).mean((2, 3)).contiguous(), k.mean(2).contiguous()
    v_peak = torch.linalg.vector_norm(v, math.inf, 2).contiguous()
    count = batches * key_heads * padded
    prepared = [q.new_empty((count, block_d), dtype=dtype) for dtype in (torch.int8, torch.float16)]
    prepared += [q.new_empty(count, dtype=torch.float32) for _ in range(2)]
    prepare_kernel[(count // 32,)](
        k, v, mask if kind == "keys" else None, q_mean, k_mean, v_peak, *prepared, scale, keys, padded // 32, key_heads,
        *k.stride()[:3], *v.stride()[:3], mask_strides[0], WIDTH=width, BLOCK_D=block_d, BLOCK_N=32, num_warps=4,
    )  # fmt: skip
    out = q.new_empty((batches, queries, heads, width))
    attention_kernel[(batches * heads * -(-queries // tile.queries),)](
        q, mask if kind == "full" else None, q_mean, v_peak, *prepared, out, scale, queries, keys, padded, heads,
        heads // key_heads, *q.stride()[:3], *mask_strides, WIDTH=width, HALF_SUMS=half_sums, BLOCK_D=block_d,
        BLOCK_M=tile.queries, BLOCK_N=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
