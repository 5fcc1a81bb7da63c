"""GGUF's blocks as our planes, with the same codes and scales.

Both split a code into the same fields, such as 4 + 1 bits. Only the order of the columns in a field differs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ....errors import QuenchError
from ....kernels.encodings import encoding, value_table
from ....kernels.formats import FORMATS
from ....kernels.packing import pack
from ....kernels.spec import Segment, Spec
from ...packed import PackedWeight
from ..entry import Entry, Item, checked_weight
from .file import GgufTensor

Tensor = torch.Tensor

PLAIN = {
    "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip

_CHUNK = 1 << 20  # weights that are repacked at once: their temporaries stay in the cache
_WORDS = {4: torch.int32, 8: torch.int64}


class _Field(NamedTuple):
    """Some bits of every code. Byte i of a run holds columns i, i + run, i + 2 * run..., from its lowest bit up."""

    start: int
    width: int
    run: int  # in bytes. Runs of 1 are in our order


class _Layout(NamedTuple):
    """A block. Positions count bytes."""

    weights: int
    size: int
    fields: tuple[_Field, ...]  # lowest bits first
    d: int  # where its fp16 scale is
    m: int | None = None  # its fp16 zero point; in a K type, what the groups' minima are multiplied by
    groups: Callable[[Tensor], tuple[Tensor, ...]] | None = None  # K types: the codes of the scales, and of the minima


def _q2_groups(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks[:, :16] & 15, blocks[:, :16] >> 4


def _q3_groups(blocks: Tensor) -> tuple[Tensor, ...]:
    first, second, high = _words(blocks, 96, 3)
    lows = (first, second, first >> 4, second >> 4)
    return (_bytes([low & 0x0F0F0F0F | (high >> 2 * n & 0x03030303) << 4 for n, low in enumerate(lows)]),)


def _q4_groups(blocks: Tensor) -> tuple[Tensor, ...]:
    """Four scales, four minima, and the low halves of four more of each, whose top bits lie above the first."""
    scales, minima, rest = _words(blocks, 4, 3)
    pairs = ((scales, rest), (minima, rest >> 4))
    return tuple(_bytes([word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030]) for word, low in pairs)


def _words(blocks: Tensor, start: int, count: int) -> tuple[Tensor, ...]:
    return _cut(blocks, start, 4 * count).view(torch.int32).unbind(1)


def _bytes(words: list[Tensor]) -> Tensor:
    return torch.stack(words, 1).view(torch.uint8)


_LAYOUTS = {
    "Q8_0": _Layout(32, 34, (_Field(2, 8, 1),), 0),
    "Q4_0": _Layout(32, 18, (_Field(2, 4, 16),), 0),
    "Q4_1": _Layout(32, 20, (_Field(4, 4, 16),), 0, 2),
    "Q5_0": _Layout(32, 22, (_Field(6, 4, 16), _Field(2, 1, 1)), 0),
    "Q5_1": _Layout(32, 24, (_Field(8, 4, 16), _Field(4, 1, 1)), 0, 2),
    "Q2_K": _Layout(256, 84, (_Field(16, 2, 32),), 80, 82, _q2_groups),
    "Q3_K": _Layout(256, 110, (_Field(32, 2, 32), _Field(0, 1, 32)), 108, None, _q3_groups),
    "Q4_K": _Layout(256, 144, (_Field(16, 4, 32),), 0, 2, _q4_groups),
    "Q5_K": _Layout(256, 176, (_Field(48, 4, 32), _Field(16, 1, 32)), 0, 2, _q4_groups),
    "Q6_K": _Layout(256, 210, (_Field(0, 4, 64), _Field(128, 2, 32)), 208, None, lambda blocks: (blocks[:, 192:208],)),
}
_FORMATS = {record.gguf: record for record in FORMATS.values() if record.gguf}


def gguf_item(tensor: GgufTensor, dtype: torch.dtype) -> Item:
    """`dtype` is the float type that a packed weight stands for."""
    shape, size = tensor.shape, tensor.data.nbytes
    if tensor.type in PLAIN:
        stored = dataclasses.replace(tensor.data, shape=shape, dtype=PLAIN[tensor.type])
        return Item(Entry(shape, stored.dtype, stored_bytes=size), stored.read)
    if tensor.type not in _LAYOUTS:
        raise QuenchError(
            f"{tensor.what} has the GGUF type {tensor.type}, which Quench does not read. Use a file of the model that "
            f"has only {', '.join(_LAYOUTS)} and floats."
        )
    if spec := _spec(tensor):
        return Item(Entry(shape, dtype, (spec,), True, size, tensor.type), functools.partial(_packed, tensor, spec))
    return Item(Entry(shape, torch.float32, (), True, size, tensor.type), functools.partial(_decoded, tensor))


def _spec(tensor: GgufTensor) -> Spec | None:
    """None where the groups cross rows, or the taps of a convolution: our groups run along the channels of one tap."""
    shape, record = tensor.shape, _FORMATS[tensor.type]
    if not tensor.name.endswith("weight") or not 2 <= len(shape) <= 5 or 0 in shape or math.prod(shape[2:]) > 1:
        return None
    spec = Spec.of(record, (shape[0], _LAYOUTS[tensor.type].weights))
    if shape[1] % spec.group:
        return None
    if shape[1] % spec.shape[1]:  # only the blocks of a K type do, so each group gets its scale as a number
        spec = Spec(spec.dtype, "linear", shape, spec.group)
    return dataclasses.replace(spec, kind="linear" if len(shape) == 2 else "conv", shape=shape)


def _packed(tensor: GgufTensor, spec: Spec) -> PackedWeight:
    planes = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in spec.planes.items()}
    for rows, parts in _chunks(tensor, spec):
        for name, part in parts.items():
            planes[name][rows] = part
    return checked_weight([Segment(spec, planes)], tensor.what)


def _decoded(tensor: GgufTensor) -> Tensor:
    out = torch.empty(tensor.shape, dtype=torch.float32)
    blocks = out.view(-1, _LAYOUTS[tensor.type].weights)
    spec = Spec.of(_FORMATS[tensor.type], tuple(blocks.shape))
    for rows, parts in _chunks(tensor, spec):
        part = dataclasses.replace(spec, shape=tuple(blocks[rows].shape))
        blocks[rows] = checked_weight([Segment(part, parts)], tensor.what).decode()
    return out


def _chunks(tensor: GgufTensor, spec: Spec) -> Iterator[tuple[slice, dict[str, Tensor]]]:
    layout, (rows, columns) = _LAYOUTS[tensor.type], spec.matrix_shape
    step = 16 * max(1, _CHUNK // (16 * columns))  # 16 rows of whole groups are whole blocks
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        first, last = (row * columns // layout.weights * layout.size for row in (start, stop))
        yield (
            slice(start, stop),
            _planes(tensor.bytes(first, last).view(-1, layout.size), tensor.type, spec, stop - start),
        )


def _planes(blocks: Tensor, kind: str, spec: Spec, rows: int) -> dict[str, Tensor]:
    layout = _LAYOUTS[kind]
    fields = [_in_order(blocks, field, layout.weights).view(rows, -1) for field in layout.fields]
    planes = {"codes": torch.cat(fields, 1) if fields[1:] else fields[0]}
    halves = [_cut(blocks, at, 2).view(torch.float16) for at in (layout.d, layout.m) if at is not None]
    if layout.groups is None:
        return planes | {name: half.view(rows, -1) for name, half in zip(("scale", "zero"), halves, strict=False)}
    coding = _FORMATS[kind].scale_dtype
    names, outers = (("scale", "outer"), ("zero", "outer_zero")), [halves[0], *(-half for half in halves[1:])]
    for (name, outer_name), codes, outer in zip(names, layout.groups(blocks), outers, strict=False):
        if outer_name in spec.planes:
            planes[name] = pack(codes.reshape(rows, -1), encoding(coding).bits)
            planes[outer_name] = outer.view(rows, -1)
        else:
            planes[name] = (value_table(coding, codes.device)[codes.int()] * outer.float()).view(rows, -1)
    return planes


def _in_order(blocks: Tensor, field: _Field, weights: int) -> Tensor:
    """One field of every block, with consecutive columns in each byte."""
    start, width, run = field
    data = _cut(blocks, start, weights * width // 8)
    if run == 1:
        return data
    words, mask = data.view(-1, run).view(torch.int64), (2**width - 1) * 0x0101010101010101
    wide = _WORDS[min(8, run * width // 8)]
    parts = [pack((words >> shift).bitwise_and_(mask).view(torch.uint8), width) for shift in range(0, 8, width)]
    return torch.cat([part.view(wide) for part in parts], 1).view(torch.uint8)


def _cut(blocks: Tensor, start: int, size: int) -> Tensor:
    """A new tensor, so that it is aligned for any type."""
    return torch.empty(len(blocks), size, dtype=torch.uint8).copy_(blocks[:, start : start + size])
