"""The run-time bit layout of codes.

A width is split into fields of 8, 4, 2 and 1 bits, widest first, and the first field holds a code's lowest bits:
7 bits are 4 + 2 + 1. A row stores each field whole, one after the other. Inside a field, a byte holds consecutive
columns from its lowest bit up. Rows are padded to a multiple of 8 columns unless the width is whole bytes.
So a code takes its true width, rows are independent, and unpacking needs only shifts and masks.
"""

from __future__ import annotations

import torch

_WORDS = {4: torch.int16, 2: torch.int32, 1: torch.int64}  # one byte for each code that a packed byte holds


def fields(bits: int) -> list[int]:
    return [8] * (bits // 8) + [width for width in (4, 2, 1) if bits & width]


def padded_columns(columns: int, bits: int) -> int:
    return columns if bits % 8 == 0 else -(-columns // 8) * 8


def row_bytes(columns: int, bits: int) -> int:
    return padded_columns(columns, bits) * bits // 8


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned codes [N, K], of any integer dtype, to uint8 [N, row_bytes]."""
    if extra := padded_columns(codes.shape[1], bits) - codes.shape[1]:
        codes = torch.nn.functional.pad(codes, (0, extra))
    if bits in (8, 4, 2, 1):
        return _gather(codes.to(torch.uint8), bits)
    parts, shift = [], 0
    for width in fields(bits):
        parts.append(_gather(((codes >> shift) & (2**width - 1)).to(torch.uint8), width))
        shift += width
    return torch.cat(parts, dim=1)


def unpack(packed: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """Unsigned codes [N, columns]: uint8 up to 8 bits, int32 above. At 8 bits this is `packed` itself."""
    parts = packed.split([padded_columns(columns, bits) * width // 8 for width in fields(bits)], dim=1)
    dtype = torch.uint8 if bits <= 8 else torch.int32
    shift, *rest = fields(bits)
    codes = _spread(parts[0], shift).to(dtype)
    for part, width in zip(parts[1:], rest, strict=True):
        codes |= _spread(part, width).to(dtype) << shift
        shift += width
    return codes[:, :columns]


def _gather(codes: torch.Tensor, width: int) -> torch.Tensor:
    if width == 8:
        return codes.contiguous()
    words = codes.contiguous().view(_WORDS[width])
    step = 8 - width
    while step < (8 - width) * words.element_size():
        words = words | (words >> step)
        step *= 2
    return words.to(torch.uint8)


def _spread(packed: torch.Tensor, width: int) -> torch.Tensor:
    """Widen each byte to a word and halve its runs of bits until each code has a byte: no strided writes."""
    if width == 8:
        return packed
    words = packed.to(_WORDS[width], memory_format=torch.contiguous_format)
    size, run = 8 * words.element_size(), 4
    while run >= width:
        spacing = run * 8 // width
        words |= words << (spacing - run)
        words &= sum((2**run - 1) << at for at in range(0, size, spacing))
        run //= 2
    return words.view(torch.uint8)
