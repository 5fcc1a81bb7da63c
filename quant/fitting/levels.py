"""A group's levels: the plain ones, those that a patched weight keeps, and rounding to them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ...kernels.encodings import Encoding, value_range, value_table
from ...kernels.floats import E2M1, nearest_e2m1_
from ...kernels.packing import pack

Scales = dict[str, torch.Tensor]  # `scale`, and `zero` if the encoding is unsigned: [N, G, 1], as they are stored
Dither = Callable[[torch.Tensor], torch.Tensor]  # from the size of a step to where in it each weight rounds up


def chance(like: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Away from 0 and 1, or float rounding would now and then flip a code that has not moved."""
    return torch.rand(like.shape, generator=rng, device=like.device).clamp_(2**-12, 1 - 2**-12)


def dither_for(moved: torch.Tensor, rng: torch.Generator) -> Dither:
    """Weights that `moved` by less than a step round stochastically, and the others to nearest."""
    return lambda step: torch.where(moved.abs() < step.abs(), chance(moved, rng), 0.5)


def code_range(kind: Encoding) -> tuple[float, float]:
    """The values that codes are given. int8 leaves out -128, which not every int8 matmul can take."""
    low, high = value_range(kind.name)
    return -high if kind.name == "int8" else low, high


def plain_scales(groups: torch.Tensor, kind: Encoding, dtype: torch.dtype, settle: bool = True) -> Scales:
    """Levels that end at the extremes of each group of fp32 [N, G, g]."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    top = code_range(kind)[1]
    if kind.signed:
        scales = {"scale": (torch.maximum(high, -low) / top).to(dtype)}
    else:
        zero = low.to(dtype)
        scales = {"scale": (high / top - zero.float() / top).to(dtype), "zero": zero}
    return _settled(groups, scales, kind) if settle and kind.integer and kind.bits <= 2 else scales


def _settled(groups: torch.Tensor, scales: Scales, kind: Encoding) -> Scales:
    """With four levels or fewer, putting two on the extremes wastes them. Refit by least squares."""
    top, (scale, zero) = code_range(kind)[1], _widened(scales)
    for _ in range(4):
        codes = ((groups - zero) / _unit(scale)).round_().clamp_(-top if kind.signed else 0, top)
        middle = 0.0 if kind.signed else codes.mean(2, keepdim=True)
        codes -= middle
        spread = codes.square().sum(2, keepdim=True)
        scale = torch.where(spread > 0, (codes * groups).sum(2, keepdim=True) / spread, scale)
        zero = zero if kind.signed else groups.mean(2, keepdim=True) - scale * middle
    return {key: {"scale": scale, "zero": zero}[key].to(plane.dtype) for key, plane in scales.items()}


def stretched_scales(groups: torch.Tensor, moved: torch.Tensor, old: Scales, kind: Encoding) -> Scales:
    """For weights that lay on the `old` levels and have `moved`. A group that moved far gets plain levels.

    The others keep theirs, widened just enough to clip nothing: clipping would drop a part of the change.
    """
    (bottom, top), (scale, zero), dtype = code_range(kind), _widened(old), old["scale"].dtype
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    ends = (low - zero) / _unit(scale), (high - zero) / _unit(scale)
    first, last = torch.minimum(*ends), torch.maximum(*ends)
    step = (top - bottom) / (2**kind.bits - 1)
    slack = step / 256  # for float rounding
    first, last = torch.where(first < bottom - slack, first, bottom), torch.where(last > top + slack, last, top)
    if kind.signed:
        kept = {"scale": (scale * torch.maximum(first / bottom, last / top)).to(dtype)}
    else:
        kept = {"scale": (scale * ((last - first) / top)).to(dtype), "zero": (zero + scale * first).to(dtype)}
    near = (moved / _unit(scale)).abs_().mean(2, keepdim=True) < step / 2
    return _either(near & (scale != 0), kept, plain_scales(groups, kind, dtype, settle=False))


def better_scales(groups: torch.Tensor, importance: torch.Tensor, old: Scales, kind: Encoding) -> Scales:
    """For each group the `old` levels or the plain ones, whichever are nearer. `importance` is [G, g]."""
    plain = plain_scales(groups, kind, old["scale"].dtype)
    unit = _unit(plain["scale"].float())
    errors = [
        ((rounded(groups, each, kind) - groups) / unit).square_().mul_(importance).sum(2) for each in (old, plain)
    ]
    return _either((errors[0] <= errors[1]).unsqueeze(2), old, plain)


def nearest_(values: torch.Tensor, kind: Encoding) -> torch.Tensor:
    """Overwrite `values` with the nearest that a code can have."""
    if kind.name == E2M1:
        return nearest_e2m1_(values)
    if kind.kind in ("fp8", "minifloat"):
        return values.copy_(value_table(kind.name, values.device)[_float_codes(values, None, kind, None).int()])
    return values.round_().clamp_(*code_range(kind))


def rounded(groups: torch.Tensor, scales: Scales, kind: Encoding) -> torch.Tensor:
    """What the codes of `groups` would decode to."""
    scale, zero = _widened(scales)
    return nearest_((groups - zero).div_(_unit(scale)), kind).mul_(scale).add_(zero)


def encode(groups: torch.Tensor, scales: Scales, kind: Encoding, dither: Dither | None) -> dict[str, torch.Tensor]:
    """The planes for fp32 [N, G, g], which it overwrites."""
    scale = scales["scale"].float()
    if "zero" in scales:
        groups -= scales["zero"]
    groups /= _unit(scale)
    codes = (_float_codes if kind.kind in ("fp8", "minifloat") else _integer_codes)(groups, scale, kind, dither)
    if kind.kind == "codebook":  # only a patched checkpoint comes here: evenly spaced levels are a valid table
        scales = {"scale": scales["zero"] + scale * torch.arange(2**kind.bits, device=scale.device)}
    return {"codes": pack(codes.flatten(1), kind.bits)} | {key: plane.squeeze(2) for key, plane in scales.items()}


def _widened(scales: Scales) -> tuple[torch.Tensor, torch.Tensor]:
    scale = scales["scale"].float()
    return scale, scales["zero"].float() if "zero" in scales else torch.zeros_like(scale)


def _unit(scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 1.0, scale)


def _either(condition: torch.Tensor, chosen: Scales, other: Scales) -> Scales:
    return {key: torch.where(condition, chosen[key], other[key]) for key in chosen}


def _integer_codes(values: torch.Tensor, scale: torch.Tensor, kind: Encoding, dither: Dither | None) -> torch.Tensor:
    values = values.round_() if dither is None else values.add_(dither(scale)).floor_()
    values.clamp_(*code_range(kind))
    if kind.name == "int8":
        return values.to(torch.int8).view(torch.uint8)
    codes = (values.add_(kind.offset) if kind.offset else values).to(torch.uint8 if kind.bits <= 8 else torch.int32)
    return codes.bitwise_xor_(kind.flip) if kind.flip else codes


def _float_codes(
    values: torch.Tensor, scale: torch.Tensor | None, kind: Encoding, dither: Dither | None
) -> torch.Tensor:
    values.clamp_(*code_range(kind))
    if kind.kind == "fp8" and dither is None and values.device.type != "mps":
        return values.to(getattr(torch, kind.name)).view(torch.uint8)
    levels, codes = _float_levels(kind.name, values.device)
    above = torch.bucketize(values.contiguous(), levels).clamp_(1, len(levels) - 1)
    gap = levels[above] - levels[above - 1]
    downward = (values - levels[above - 1]) / gap <= (0.5 if dither is None or scale is None else dither(gap * scale))
    return codes[above - downward.long()].int()


@functools.cache
def _float_levels(name: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    # A stable sort puts code 0 first among the codes that read as zero, and only the first of equal levels is kept.
    levels, codes = value_table(name, device).sort(stable=True)
    distinct = torch.cat([levels.new_ones(1, dtype=torch.bool), levels[1:] != levels[:-1]])
    return levels[distinct], codes[distinct]
