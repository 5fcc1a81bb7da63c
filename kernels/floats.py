"""Rounding to the narrow float types in plain arithmetic: it needs no fp8 type of the device."""

from __future__ import annotations

import torch

from .encodings import value_range, value_table

E4M3, E5M2, E2M1, E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
TINY = torch.finfo(torch.float32).tiny

# Bits, mantissa, and the fp32 exponent field of the least normal.
_LAYOUTS = {E4M3: (8, 3, 121), E5M2: (8, 2, 113), E2M1: (4, 1, 127)}


def largest(name: str) -> float:
    return value_range(name)[1]


def _exponents(magnitudes: torch.Tensor, name: str) -> torch.Tensor:
    return (magnitudes.view(torch.int32) >> 23).clamp_min_(_LAYOUTS[name][2])


def _steps(exponents: torch.Tensor, name: str) -> torch.Tensor:
    return ((exponents - _LAYOUTS[name][1]) << 23).view(torch.float32)


def step_at(values: torch.Tensor, name: str) -> torch.Tensor:
    """The distance between the two values of the type that enclose each fp32 value."""
    return _steps(_exponents(values.abs(), name), name)


def encode(values: torch.Tensor, name: str, noise: torch.Tensor | None = None) -> torch.Tensor:
    """The uint8 code of the nearest value, ties to even, clamped to the type's range. `noise` is added, in steps."""
    bits, mantissa, lowest = _LAYOUTS[name]
    magnitudes = values.abs().clamp_max_(largest(name))
    exponents = _exponents(magnitudes, name)
    counts = magnitudes.div_(_steps(exponents, name))
    if noise is not None:
        counts = (counts + noise).clamp_(counts.floor(), counts.ceil())
    codes = exponents.sub_(lowest).bitwise_left_shift_(mantissa).add_(counts.round_().int()).to(torch.uint8)
    return codes.bitwise_or_((values < 0).view(torch.uint8) << (bits - 1))


def nearest_e2m1_(values: torch.Tensor) -> torch.Tensor:
    """Overwrite fp32 `values` with the nearest that e2m1 has."""
    step = step_at(values.clamp_(-largest(E2M1), largest(E2M1)), E2M1)
    return values.div_(step).round_().mul_(step)


def values_of(codes: torch.Tensor, name: str) -> torch.Tensor:
    """fp32 values of unpacked uint8 codes."""
    if name == E8M0:
        return (codes.int() << 23).view(torch.float32)
    if name == E4M3 and codes.is_cuda:
        return codes.view(torch.float8_e4m3fn).float()
    return value_table(name, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def nvfp4_outer(peak: torch.Tensor) -> torch.Tensor:
    """The fp32 scale that puts the scale of the block with the largest magnitude at the top of e4m3."""
    return (peak / (largest(E4M3) * largest(E2M1))).clamp_min_(TINY)


def nvfp4_scales(peaks: torch.Tensor, outer: torch.Tensor) -> torch.Tensor:
    """The e4m3 code of each block's scale, from its largest magnitude."""
    return encode(peaks / largest(E2M1) / outer, E4M3)


def over(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """`values / scale`, and zero where the scale is."""
    return values / torch.where(scale == 0, torch.inf, scale)
