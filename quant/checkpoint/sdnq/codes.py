"""SDNQ's code types, and the way it packs their bits."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

import numpy as np
import torch

from ....kernels.encodings import FP8_NAMES, encoding, value_table

_ALIASES = {"int1": "uint1", "bool": "uint1", "fp8": "float8_e4m3fn", "fp16": "float16", "bf16": "bfloat16"}
_ALIASES |= {"fp32": "float32", "fp1": "ufp1"}
_UNPACKED = ("int32", "uint32", "float16", "bfloat16", "float32", "float8_e8m0fnu")  # Quench has no encoding for them
_CHUNK = 1 << 16  # blocks at a time, to stay in cache

Piece = tuple[int, int, int]  # which value of the block, its first bit, and how many bits


def _blocks() -> dict[int, list[list[Piece]]]:
    """For each width, the words of a block, each from its lowest bit up."""
    # Word i starts with the whole of value i. These are the pieces above it.
    above: dict[int, list[list[Piece]]] = {
        1: [[(v, 0, 1) for v in range(1, 8)]],
        2: [[(v, 0, 2) for v in range(1, 4)]],
        3: [[(3, 0, 3), (6, 0, 2)], [(4, 0, 3), (7, 0, 2)], [(5, 0, 3), (6, 2, 1), (7, 2, 1)]],
        4: [[(1, 0, 4)]],
        5: [[(5, 0, 3)], [(6, 0, 3)], [(7, 0, 3)], [(5, 3, 2), (7, 4, 1)], [(6, 3, 2), (7, 3, 1)]],
        6: [[(3, 4 - 2 * i, 2)] for i in range(3)],
        7: [[(7, 6 - i, 1)] for i in range(7)],
        9: [[(8 + i, 0, 7)] for i in range(8)],
        10: [[(5, 0, 6)], [(6, 0, 6)], [(7, 0, 6)], [(5, 6, 4), (7, 8, 2)], [(6, 6, 4), (7, 6, 2)]],
        11: [[(8 + i, 0, 5)] for i in range(8)],
        12: [[(3, 8 - 4 * i, 4)] for i in range(3)],
        13: [[(13 + i % 3, i // 3 * 3, 3)] for i in range(12)] + [[(v, 12, 1) for v in (13, 14, 15)]],
        14: [[(7, 12 - 2 * i, 2)] for i in range(7)],
        15: [[(15, 14 - i, 1)] for i in range(15)],
    }
    blocks = {bits: [[(i, 0, bits), *word] for i, word in enumerate(words)] for bits, words in above.items()}
    blocks[9].append([(v, 7, 2) for v in range(8, 16)])
    for i, last in enumerate([[(14, 5, 4)], [(15, 5, 4)], [(14, 9, 2), (15, 9, 2)]]):
        blocks[11].append([(8 + i, 5, 6), (11 + i, 5, 6), *last])
    return blocks


_BLOCKS = _blocks()


@dataclass(frozen=True)
class CodeType:
    name: str
    bits: int
    signed: bool  # or else it has zero points
    integer: bool
    encoding: str | None  # Quench's name for the same codes
    storage: torch.dtype

    @property
    def flat(self) -> bool:
        """Whether codes are packed over the flattened tensor, which hides its shape."""
        return self.bits in _BLOCKS

    @property
    def minifloat(self) -> bool:
        return self.encoding is not None and encoding(self.encoding).kind == "minifloat"

    @property
    def block(self) -> int:
        """The number of codes must be a multiple of this."""
        return len(_BLOCKS[self.bits]) * _word_bits(self.bits) // self.bits if self.flat else 1

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not self.flat:
            return shape
        blocks, words = math.prod(shape) // self.block, len(_BLOCKS[self.bits])
        return (blocks,) if words == 1 else (blocks, words)

    def count(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """How many codes a stored tensor holds; 0 if it cannot be of this type."""
        count = shape[0] * self.block if self.flat and shape else math.prod(shape)
        fits = dtype == self.storage or (self.bits == 1 and dtype == torch.uint8)
        return count if fits and (not self.flat or shape == self.stored_shape((count,))) else 0

    def codes(self, stored: torch.Tensor) -> torch.Tensor:
        """Quench's unsigned codes, flat: uint8 up to 8 bits, int32 above."""
        if self.flat:
            return _unpack(stored, self.bits)
        if self.bits == 8:
            return stored.reshape(-1).view(torch.uint8)
        codes = stored.reshape(-1).view(torch.int16).int().bitwise_and_(0xFFFF)
        return codes.bitwise_xor_(0x8000) if self.name == "int16" else codes

    def values(self, stored: torch.Tensor) -> torch.Tensor:
        """What the codes stand for before scaling, flat, in fp32."""
        if self.encoding is None:
            return stored.reshape(-1).float()
        return value_table(self.encoding, stored.device)[self.codes(stored).int()]

    def store(self, codes: torch.Tensor) -> torch.Tensor:
        """The inverse of `codes`, for up to 8 bits and in the shape of the codes."""
        stored = _pack(codes, self.bits).to(self.storage) if self.flat else codes.contiguous().view(self.storage)
        return stored.view(self.stored_shape(tuple(codes.shape)))


@functools.lru_cache(maxsize=512)
def code_type(name: str, subnormals: bool = True) -> CodeType:
    """Raises KeyError for a name that sdnq does not have."""
    name = _ALIASES.get(name, name)
    if match := re.fullmatch(r"(u?)fp([1-9][0-9]?)", name):
        bits = int(match[2])
        exponent = min(max(bits // 2, 1), 5)
        name = f"float{bits}_e{exponent}m{bits - exponent - (not match[1])}fn{match[1]}"
        name += "_sdnq" if name in FP8_NAMES else ""
    if name in _UNPACKED:
        dtype = getattr(torch, name)
        return CodeType(name, 8 * dtype.itemsize, name != "uint32", not dtype.is_floating_point, None, dtype)
    if len(name) > 32 or name.startswith("codebook") or name.endswith("_nosub") or re.search(r"int0|[^ -~]", name):
        raise KeyError(name)
    kind = encoding(name)
    if kind.kind == "fp8" or (kind.integer and kind.bits % 8 == 0):
        storage = getattr(torch, name)
    else:
        storage = {1: torch.int64, 16: torch.uint16}.get(kind.bits, torch.uint8 if kind.bits <= 8 else torch.int16)
    ours = name + "_nosub" if kind.kind == "minifloat" and not subnormals else name
    return CodeType(name, kind.bits, kind.signed, kind.integer, ours, storage)


def rows_at_a_time(columns: int) -> int:
    """Few enough to stay in cache, and a multiple of 16, as any 16 rows fill whole blocks."""
    return max(1, 2**19 // columns // 16) * 16


def _word_bits(bits: int) -> int:
    return 8 if bits < 8 else 16


def _unpack(stored: torch.Tensor, bits: int) -> torch.Tensor:
    layout = _BLOCKS[bits]
    blocks = (stored.to(torch.uint8).numpy() if bits < 8 else stored.numpy().view(np.uint16)).reshape(-1, len(layout))
    size = len(layout) * _word_bits(bits) // bits
    codes = np.empty((len(blocks), size), np.uint8 if bits < 8 else np.int32)
    for start in range(0, len(blocks), _CHUNK):
        part = blocks[start : start + _CHUNK]
        values = np.zeros((size, len(part)), blocks.dtype)
        for word, pieces in zip(part.T, layout, strict=True):
            word = word.copy()
            for value, first, count in pieces:
                values[value] |= (word & (2**count - 1)) * 2**first
                word >>= count
        for value in range(size):
            codes[start : start + _CHUNK, value] = values[value]
    return torch.from_numpy(codes).view(-1)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    layout = _BLOCKS[bits]
    blocks = codes.contiguous().numpy().reshape(-1, len(layout) * 8 // bits)
    words = np.empty((len(blocks), len(layout)), np.uint8)
    for start in range(0, len(blocks), _CHUNK):
        values = [column.copy() for column in blocks[start : start + _CHUNK].T]
        for index, pieces in enumerate(layout):
            word, at = np.zeros_like(values[0]), 0
            for value, first, count in pieces:
                word |= ((values[value] >> first) & (2**count - 1)) * 2**at
                at += count
            words[start : start + _CHUNK, index] = word
    return torch.from_numpy(words)
