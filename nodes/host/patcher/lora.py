"""Decide which of a layer's patches run as a side branch, and which are merged into its codes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from comfy.weight_adapter.lora import LoRAAdapter

from ....errors import QuenchError
from ....kernels.branch import Factors, branch_length, pack_branch, pack_stack, placed, stack_length
from ....kernels.encodings import encoding
from ....kernels.spec import Spec
from ....kernels.stack import Term
from ..protocols import Patch
from .adapters import parts_of, tensors_of, terms_of

MOST_BYTES = 2 * 10**9  # that `auto` spends on branches that are about as large as their weights


class Split(NamedTuple):
    merged: list[Patch]
    side: list[Patch]

    @property
    def label(self) -> str:
        return " and ".join(name for name, part in (("merged", self.merged), ("side_branch", self.side)) if part)


def wants_side_branch(specs: Sequence[Spec], mode: str, resident: bool, protected: bool = False) -> bool:
    """Quantizing again costs narrow or protected codes too much, and an offloaded merge is repeated on every call."""
    if mode != "auto":
        return mode == "side_branch"
    return protected or not resident or any(encoding(spec.dtype).bits < 8 for spec in specs)


def split(patches: list[Patch], shape: tuple[int, ...], side_branch: bool, any_kind: bool = False) -> Split:
    """Beside a merge only the plain LoRAs at the end can run, as other kinds read the weight that they are given."""
    if side_branch and any_kind and all(terms_of(patch, shape) for patch in patches):
        return Split([], patches)
    count = len(patches)
    while side_branch and count and _is_plain(patches[count - 1], shape):
        count -= 1
    return Split(patches[:count], patches[count:])


def too_large(patches: Mapping[str, list[Patch]], shapes: Mapping[str, tuple[int, ...]], mode: str) -> set[str]:
    """The keys whose adapters `auto` merges after all: a full diff of a large model would undo the quantizing."""
    sides = {key: split(patches[key], shape, mode == "auto", True).side for key, shape in shapes.items()}
    lengths = {key: _length(side, shapes[key]) for key, side in sides.items() if _terms(side, shapes[key])}
    large = {key for key, length in lengths.items() if 2 * length > math.prod(shapes[key])}
    return large if 2 * sum(lengths[key] for key in large) > MOST_BYTES else set()


def check_finite(patches: Sequence[Patch], key: str) -> None:
    for strength, adapter, *_ in patches:
        for name, value in {"strength": strength, **parts_of(adapter)[1]}.items():
            if not _is_finite(value):
                raise QuenchError(
                    f"A LoRA on {key} has NaN or infinite values in its {name!r}, which would give a black image. "
                    "Remove that LoRA, or use another copy of it."
                )


def factors(patch: Patch, shape: tuple[int, ...], device: torch.device | None = None) -> Factors:
    """A plain LoRA over the whole weight: one aimed at a part of a fused layer is padded with zeros."""
    strength, adapter, _, offset, _ = patch
    up, down, alpha = adapter.weights[:3]
    up = up.to(device).flatten(1).float() * (strength * (1.0 if alpha is None else alpha / len(down)))
    down = down.to(device).flatten(1)
    return (up, down) if offset is None else placed((up, down), offset[0], offset[1], shape)


def packed(
    patches: Sequence[Patch], weight: torch.Tensor, device: torch.device, work: torch.device | None = None
) -> torch.Tensor:
    """The side branch that holds these patches of a packed weight. It is computed on `work`, if that is given."""
    shape = tuple(weight.shape)
    if terms := _terms(patches, shape):
        decoded = weight.to(work or device).to(torch.float32).dequantize()
        return pack_stack(terms, tensors_of(patches, decoded), weight, device)
    return pack_branch([factors(patch, shape, device) for patch in patches], weight.dtype, device)


def branch_bytes(patches: Sequence[Patch], weight: torch.Tensor) -> int:
    return _length(patches, tuple(weight.shape)) * weight.dtype.itemsize if patches else 0


def _length(patches: Sequence[Patch], shape: tuple[int, ...]) -> int:
    if terms := _terms(patches, shape):
        return stack_length(terms, shape)
    return branch_length(sum(len(patch[1].weights[1]) for patch in patches), shape)


def _terms(patches: Sequence[Patch], shape: tuple[int, ...]) -> tuple[Term, ...]:
    """Empty for plain LoRAs alone, whose factors the kernels take as they are."""
    if all(_is_plain(patch, shape) for patch in patches):
        return ()
    return tuple(term for patch in patches for term in terms_of(patch, shape) or ())


def _is_finite(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, float) or math.isfinite(value)
    if "quench_finite" not in vars(value):  # hooks are patched in at every step
        wide = value.float() if value.itemsize == 1 else value
        vars(value)["quench_finite"] = not wide.numel() or all(end.isfinite() for end in wide.aminmax())
    return vars(value)["quench_finite"]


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
