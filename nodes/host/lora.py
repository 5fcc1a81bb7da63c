"""Decide which of a layer's patches run as a side branch, and which are merged into its codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy.weight_adapter.lora import LoRAAdapter

from ...kernels.branch import Factors, branch_length, pack_branch, placed
from ...kernels.encodings import encoding
from ...kernels.spec import Spec

Patch = tuple[Any, ...]  # the host's: strength, adapter, strength of the weight, offset, function


class Split(NamedTuple):
    merged: list[Patch]
    side: list[Patch]

    @property
    def label(self) -> str:
        return " and ".join(name for name, part in (("merged", self.merged), ("side_branch", self.side)) if part)


def wants_side_branch(specs: Sequence[Spec], mode: str, resident: bool, compensated: bool = False) -> bool:
    """Rounding again costs narrow or compensated codes too much, and an offloaded merge is repeated on every call."""
    if mode != "auto":
        return mode == "side_branch"
    return compensated or not resident or any(encoding(spec.dtype).bits < 8 for spec in specs)


def split(patches: list[Patch], shape: tuple[int, ...], side_branch: bool) -> Split:
    """Only plain LoRAs at the end can be left out of the merge: other kinds read the weight that they are given."""
    count = len(patches)
    while side_branch and count and _is_plain(patches[count - 1], shape):
        count -= 1
    return Split(patches[:count], patches[count:])


def factors(patch: Patch, shape: tuple[int, ...], device: torch.device | None = None) -> Factors:
    """A plain LoRA over the whole weight: one aimed at a part of a fused layer is padded with zeros."""
    strength, adapter, _, offset, _ = patch
    up, down, alpha = adapter.weights[:3]
    up = up.to(device).flatten(1).float() * (strength * (1.0 if alpha is None else alpha / len(down)))
    down = down.to(device).flatten(1)
    return (up, down) if offset is None else placed((up, down), offset[0], offset[1], shape)


def packed(patches: Sequence[Patch], weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The side branch that holds these plain LoRAs."""
    return pack_branch([factors(patch, tuple(weight.shape), device) for patch in patches], weight.dtype, device)


def rank(patches: Sequence[Patch]) -> int:
    return sum(len(patch[1].weights[1]) for patch in patches)


def branch_bytes(patches: Sequence[Patch], weight: torch.Tensor) -> int:
    return branch_length(rank(patches), weight.shape) * weight.dtype.itemsize if patches else 0


def _is_plain(patch: Patch, shape: tuple[int, ...]) -> bool:
    _, adapter, weight_strength, offset, function = patch
    if type(adapter) is not LoRAAdapter or weight_strength != 1.0 or function is not None:
        return False
    up, down, _, *extras = adapter.weights  # a middle factor, DoRA's scale, a new shape
    size = [shape[0], math.prod(shape[1:])]
    if offset is not None:
        if offset[0] >= (2 if len(shape) == 2 else 1) or offset[1] + offset[2] > shape[offset[0]]:
            return False
        size[offset[0]] = offset[2]
    fits = up.flatten(1).shape == (size[0], len(down)) and down.flatten(1).shape[1] == size[1]
    return fits and all(extra is None for extra in extras)
