"""Undo what llama.cpp's converter does to tensors, when they are read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...packed import PackedWeight
from ..entry import Item, Value, decoded


def changed(item: Item, change: Callable[[torch.Tensor], torch.Tensor], **entry: Any) -> Item:
    """A function of the decoded tensor. `entry` says what it does to the Entry."""
    return Item(dataclasses.replace(item.entry, specs=(), **entry), lambda: change(decoded(item.read())))


def unshifted(item: Item) -> Item:
    """Gemma multiplies by 1 + weight, and the file holds that sum."""
    return changed(item, lambda weight: weight.float() - 1, dtype=torch.float32)


def unpermuted(item: Item, heads: int) -> Item:
    """In each head, the file alternates the rows of the two halves that the rotary embedding pairs."""

    def read() -> Value:
        value = item.read()
        order = torch.arange(value.shape[0]).view(heads, -1, 2).transpose(1, 2).flatten()
        return PackedWeight((value.segments[0].take(order),)) if isinstance(value, PackedWeight) else value[order]

    return Item(item.entry, read)


def joined(items: Sequence[Item]) -> Item:
    """Tensors of one shape, stacked by rows."""
    first = items[0].entry
    shape, size = (len(items) * first.shape[0], *first.shape[1:]), sum(item.entry.stored_bytes for item in items)
    entry = dataclasses.replace(first, shape=shape, stored_bytes=size, specs=())
    if first.packed and all(item.entry.specs == first.specs for item in items):
        entry = dataclasses.replace(entry, specs=(dataclasses.replace(first.specs[0], shape=shape),))
        return Item(entry, lambda: PackedWeight.join([item.read() for item in items]))  # type: ignore[misc]
    dtype = first.dtype if all(item.entry == first for item in items) else torch.float32
    return Item(
        dataclasses.replace(entry, dtype=dtype), lambda: torch.cat([decoded(item.read()).to(dtype) for item in items])
    )
