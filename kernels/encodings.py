"""What the bits of a code mean."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import torch

FP8_NAMES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
W4A4 = "w4a4"

_INTEGER = re.compile(r"(int|uint|codebook)(\d+)")
_GRID = re.compile(r"w([3-6])a8")
_MINIFLOAT = re.compile(r"float(\d+)_e(\d+)m(\d+)fn(u?)(_sdnq)?(_nosub)?")


@dataclass(frozen=True)
class Encoding:
    """A weight is `value(code) * scale`, plus a zero point when the encoding is unsigned.

    kind:
        int: `code - 2**(bits-1)`. Those that matmuls read in place are in two's complement instead: int8, and w4a4,
            which is int4 for a layer whose activations are quantized to 4 bits too.
        uint: the code itself.
        fp8: the bit pattern of the torch dtype of the same name.
        minifloat: sign, exponent and mantissa, with no infinity or NaN.
        codebook: the weight is entry `code` of the group's own table, which takes the place of its scale.
        grid: `round(levels[code] * scale)`, clamped to int8, times the row's outer scale. The layer has one table of
            levels. Above 4 bits that is always `code - 2**(bits-1)`, which kernels compute instead.
    """

    name: str
    kind: str
    bits: int
    signed: bool
    exponent: int = 0
    mantissa: int = 0
    subnormals: bool = True

    @property
    def integer(self) -> bool:
        return self.kind in ("int", "uint")

    def fits(self, codes: torch.dtype) -> bool:
        """Whether int8, or this fp8 type, holds every code exactly."""
        return self.integer and self.bits <= 8 if codes == torch.int8 else f"torch.{self.name}" == str(codes)

    @property
    def has_zero_point(self) -> bool:
        return not self.signed and self.kind != "codebook"

    @property
    def looks_up(self) -> bool:
        """Whether kernels must read a grid's levels."""
        return self.kind == "grid" and self.bits <= 4

    @property
    def flip(self) -> int:
        """The bit that turns narrow two's complement into an offset code."""
        return 8 if self.name == W4A4 else 0

    @property
    def offset(self) -> int:
        """What to subtract from an unpacked and flipped integer code to get its value."""
        return 2 ** (self.bits - 1) if self.kind in ("int", "grid") and self.bits != 8 else 0


@functools.cache
def encoding(name: str) -> Encoding:
    """Raises KeyError for an unknown name. The suffix `_nosub` marks a minifloat without subnormals."""
    if name in FP8_NAMES:
        return Encoding(name, "fp8", 8, True)
    if name == W4A4:
        return Encoding(name, "int", 4, True)
    if (match := _INTEGER.fullmatch(name)) and 1 + (match[1] == "int") <= int(match[2]) <= 16:
        return Encoding(name, match[1], int(match[2]), match[1] == "int")
    if match := _GRID.fullmatch(name):
        return Encoding(name, "grid", int(match[1]), True)
    if match := _MINIFLOAT.fullmatch(name):
        bits, exponent, mantissa, signed = int(match[1]), int(match[2]), int(match[3]), not match[4]
        if bits == signed + exponent + mantissa <= 16 and 1 <= exponent <= 7:
            return Encoding(name, "minifloat", bits, signed, exponent, mantissa, not match[6])
    raise KeyError(name)


@functools.cache
def value_table(name: str, device: torch.device) -> torch.Tensor:
    """The fp32 value of every code, [2**bits]. Bit patterns that mean NaN or infinity are never written, and read 0."""
    kind = encoding(name)
    codes = torch.arange(2**kind.bits, device="cpu")
    if kind.kind == "fp8":
        values = codes.to(torch.uint8).view(getattr(torch, name)).float().nan_to_num(0.0, 0.0, 0.0)
    elif kind.kind == "minifloat":
        fraction = (codes % 2**kind.mantissa).double() / 2**kind.mantissa
        power = (codes >> kind.mantissa) % 2**kind.exponent
        bias = 2 ** (kind.exponent - 1) - 1
        lowest = fraction * 2.0 ** (1 - bias) if kind.subnormals else (fraction > 0) * (1 + fraction) * 2.0**-bias
        values = torch.where(power > 0, (1 + fraction) * 2.0 ** (power - bias).double(), lowest)
        values = torch.where(codes >> (kind.exponent + kind.mantissa) > 0, -values, values)
    elif name == "int8":
        values = codes.to(torch.uint8).view(torch.int8)
    else:
        values = (codes ^ kind.flip) - kind.offset
    return values.to(device, torch.float32)


@functools.cache
def value_range(name: str) -> tuple[float, float]:
    values = value_table(name, torch.device("cpu"))
    return values.min().item(), values.max().item()
