# mypy: allow-untyped-defs
"""Flash attention in Triton, with queries and keys in int8 and values in float16.

Queries and keys lose their means before each token is quantized on its own scale. The softmax does not see the keys'
mean, and the queries' comes back exactly, as a bias for each key. Each channel of the values is scaled into a range
where no float16 sum can overflow. Scores are kept in bits, for exp2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..gpu.card import Card, selected
from ..gpu.launch import Launch, empty
from ..gpu.quantize import magnitude, power_of_two, round_codes, scale_for
from .kernel import Apply, Inputs, Tensor, dense_rows

_PADDING = 128  # keys are padded to a multiple of this, which every tile divides
_PEAK = tl.constexpr(256.0)  # of a value: a tile's sum stays within 256 * _PADDING
_BITS = math.log2(math.e)
_LOG2E = tl.constexpr(_BITS)
_CHUNK = tl.constexpr(32)  # channels that one program summarizes
_ROWS = tl.constexpr(128)  # tokens that it reads at a time


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}w{self.warps}s{self.stages}"


def tiles_for(card: Card) -> list[AttentionTile]:
    """The safest first, and none that would spill registers."""
    if not card.sm:
        return [AttentionTile(64, 32, 4, 1), AttentionTile(128, 32, 8, 1), AttentionTile(128, 64, 8, 1)][
            : 2 if "gfx11" in card.arch else 3
        ]
    # With fewer queries than a head is wide, Triton would spread each row of scores over several warps.
    return [AttentionTile(128, 64, 8, 3), AttentionTile(128, 64, 8, 4), AttentionTile(128, 128, 8, 2)][
        : 3 if 90 <= card.sm < 120 else 2
    ]


def sums_in_half(card: Card) -> bool:
    """GeForce cards multiply float16 twice as fast into float16 as into float32."""
    return card.sm in (86, 89, 120, 121)


@triton.jit
def _quantize_tokens(x):
    step = scale_for(tl.max(magnitude(x), 1), 127.0)
    codes, _ = round_codes(x / step[:, None], 0)
    return codes.to(tl.int8, bitcast=True), step


@triton.jit
def _mask_in_bits(mask):
    """The lowest finite number stays finite, as a row of nothing else must still attend."""
    mask = mask.to(tl.float32)
    return tl.where((mask < -2e38) & (mask > float("-inf")), -2e38, mask) * _LOG2E


@triton.jit
def _over_tokens(start, tokens, stride, channel, inside, PEAK: tl.constexpr):
    """Each channel's sum, or its largest magnitude."""
    row = tl.arange(0, _ROWS)[:, None].to(tl.int64)
    found = tl.zeros((_ROWS, _CHUNK), tl.float32)
    for first in range(0, tokens, _ROWS):
        x = tl.load(start + (first + row) * stride + channel[None, :], (first + row < tokens) & inside[None, :], 0.0)
        found = tl.maximum(found, tl.abs(x.to(tl.float32))) if PEAK else found + x.to(tl.float32)
    return tl.max(found, 0) if PEAK else tl.sum(found, 0)


@triton.jit(do_not_specialize=["queries", "keys", "key_heads", "sharing"])
def summarize_kernel(
    q, k, v, summary, queries, keys, key_heads, sharing,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, WIDTH: tl.constexpr,
):  # fmt: skip
    """summary[head of keys] = the queries' mean, the keys' mean and the values' peak, for each channel."""
    chunks: tl.constexpr = (WIDTH + _CHUNK - 1) // _CHUNK
    line = (tl.program_id(0) // chunks).to(tl.int64)
    batch, head = line // 3 // key_heads, line // 3 % key_heads
    channel = tl.program_id(0) % chunks * _CHUNK + tl.arange(0, _CHUNK)
    inside = channel < WIDTH
    found = tl.zeros((_CHUNK,), tl.float32)
    if line % 3 == 0:
        for each in range(sharing):
            start = q + batch * q_batch + (head * sharing + each) * q_head
            found += _over_tokens(start, queries, q_row, channel, inside, False) / queries / sharing
    elif line % 3 == 1:
        found = _over_tokens(k + batch * k_batch + head * k_head, keys, k_row, channel, inside, False) / keys
    else:
        found = _over_tokens(v + batch * v_batch + head * v_head, keys, v_row, channel, inside, True)
    tl.store(summary + line * WIDTH + channel, found, inside)


@triton.jit
def _summarized(summary, group, line, channel, WIDTH: tl.constexpr):
    return tl.load(summary + (3 * group + line) * WIDTH + channel, channel < WIDTH, 0.0)


@triton.jit(do_not_specialize=["keys", "blocks", "key_heads", "mask_batch"])
def prepare_kernel(
    k, v, mask, summary, codes, values, steps, biases, scale, keys, blocks, key_heads,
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
    centred -= _summarized(summary, group, 1, channel, WIDTH)
    token_codes, step = _quantize_tokens(centred)
    bias = tl.sum(centred * _summarized(summary, group, 0, channel, WIDTH), 1) * scale
    if mask is not None:
        bias += _mask_in_bits(tl.load(mask + batch * mask_batch + key, key < keys, 0.0))
    tl.store(codes + place[:, None] * BLOCK_D + channel, token_codes)
    tl.store(steps + place, step)
    tl.store(biases + place, tl.where(key < keys, bias, float("-inf")))

    value = tl.load(v + batch * v_batch + head * v_head + key[:, None] * v_row + channel, inside, 0.0).to(tl.float32)
    peak = _summarized(summary, group, 2, channel, WIDTH)
    tl.store(values + place[:, None] * BLOCK_D + channel, value * (_PEAK / tl.maximum(peak, 1e-30)))


@triton.jit(do_not_specialize=["queries", "keys", "heads", "sharing", "mask_batch", "mask_head", "mask_row"])
def attention_kernel(
    q, mask, summary, codes, values, steps, biases, out, checksum, scale, queries, keys, padded, heads, sharing,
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
    centred -= _summarized(summary, group, 0, channel, WIDTH)
    token_codes, step = _quantize_tokens(centred)
    step *= scale

    top = tl.full((BLOCK_M,), -3.4e38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    tile = key[:, None] * BLOCK_D + channel
    for start in range(0, keys, BLOCK_N):
        place = group * padded + start
        scores = tl.dot(token_codes, tl.trans(tl.load(codes + place * BLOCK_D + tile)), out_dtype=tl.int32).to(
            tl.float32
        )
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

    peak = _summarized(summary, group, 2, channel, WIDTH)
    sums = sums / tl.where(total == 0, 1.0, total)[:, None] * (peak / _PEAK)  # zeros for a query that sees no key
    tl.store(out + ((batch * queries + row) * heads + head) * WIDTH + channel, sums, inside)
    real = (tl.program_id(0) % blocks) * BLOCK_M + tl.arange(0, BLOCK_M) < queries
    tl.atomic_add(checksum, tl.sum(tl.where(real, tl.sum(sums, 1), 0.0)), sem="relaxed")


def prepare(like: Inputs, tile: AttentionTile, half_sums: bool, checksum: Tensor | None = None) -> Apply:
    """For inputs of these shapes and strides. The sum of each result is added to `checksum`."""
    q, k, v = map(dense_rows, like[:3])
    (batches, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    mask, kind, device, dtype = like.additive_mask(), like.mask_kind(), q.device, q.dtype
    padded, block_d = -(-keys // _PADDING) * _PADDING, max(64, power_of_two(width))
    groups, count = batches * key_heads, batches * key_heads * padded
    known: dict[str, object] = {
        "queries": queries,
        "keys": keys,
        "padded": padded,
        "blocks": padded // 32,
        "scale": like.scale * _BITS,
        "heads": heads,
        "key_heads": key_heads,
        "sharing": heads // key_heads,
        "WIDTH": width,
        "BLOCK_D": block_d,
        "HALF_SUMS": half_sums,
    }
    for name, part in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        strides = (0, 0, 0) if part is None else part.stride()[:3]
        known |= {f"{name}_{axis}": stride for axis, stride in zip(("batch", "head", "row"), strides, strict=True)}

    def launcher(kernel, **settings) -> Launch:
        return Launch(kernel, None, **{name: known[name] for name in kernel.arg_names if name in known}, **settings)

    summarize = launcher(summarize_kernel, num_warps=8)
    quantize_keys = launcher(prepare_kernel, BLOCK_N=32, num_warps=4)
    sweep = launcher(
        attention_kernel, BLOCK_M=tile.queries, BLOCK_N=tile.keys, num_warps=tile.warps, num_stages=tile.stages
    )
    chunks, tiles = 3 * groups * -(-width // _CHUNK.value), batches * heads * -(-queries // tile.queries)
    scratch = (
        *((3 * groups * width, torch.float32), (count * block_d, torch.int8), (count * block_d, torch.float16)),
        *((count, torch.float32), (count, torch.float32)),
    )
    shape, out_strides = (batches, queries, heads, width), (queries * heads * width, heads * width, width, 1)

    def apply(x: Inputs) -> Tensor:
        q, k, v, mask = dense_rows(x.q), dense_rows(x.k), dense_rows(x.v), x.additive_mask()
        with selected(device):
            prepared = [empty(q, (size,), (1,), kept_as) for size, kept_as in scratch]
            out = empty(q, shape, out_strides, dtype)
            total = empty(q, (), (), torch.float32) if checksum is None else checksum
            summarize(chunks, (q, k, v, prepared[0]))
            quantize_keys(count // 32, (k, v, mask if kind == "keys" else None, *prepared))
            sweep(tiles, (q, mask if kind == "full" else None, *prepared, out, total))
        return out

    return apply


def attend(x: Inputs, tile: AttentionTile, half_sums: bool) -> Tensor:
    return prepare(x, tile, half_sums)(x)
