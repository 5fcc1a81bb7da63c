"""Keep what was fitted, so that a node that runs again for another LoRA does not fit again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from ..statistics import LayerStats

T = TypeVar("T")
_CHUNK = 1 << 22
_WIDTH = 4096


class _CachedFit(NamedTuple):
    settings: object
    fingerprint: torch.Tensor
    result: Any


_KEPT: weakref.WeakKeyDictionary[object, dict[str, _CachedFit]] = weakref.WeakKeyDictionary()


def remembered(
    owner: object,
    name: str,
    held: Sequence[torch.Tensor],
    settings: object,
    make: Callable[[], T],
    stats: LayerStats | None = None,
) -> T:
    """`make()`, or what it gave the last time if the weight, the settings and the statistics are the same.

    One result is kept for each layer `name`, for as long as `owner` lives: the float model, which the result must not
    refer to. The weight is known by the values of the tensors that it is `held` in: the host moves those between
    devices, and decoding them is slow.
    """
    layers = _KEPT.setdefault(owner, {})
    settings = (settings, [tensor.shape for tensor in held], stats and weakref.ref(stats))
    fingerprint, entry = torch.cat([_fingerprint(tensor) for tensor in held]), layers.pop(name, None)
    if entry is None or entry.settings != settings or not torch.equal(entry.fingerprint, fingerprint):
        del entry
        entry = _CachedFit(settings, fingerprint, make())
    layers[name] = entry
    return entry.result


def forget(owner: object, name: str) -> None:
    _KEPT.get(owner, {}).pop(name, None)


def forget_all(owner: object) -> None:
    _KEPT.pop(owner, None)


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """The exact sums of each row's and each column's bits, were it a matrix of `_WIDTH` columns."""
    flat = tensor.detach().flatten()
    bits = flat.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[flat.element_size()])
    width = max(1, min(_WIDTH, len(bits)))
    rows, columns = [], bits.new_zeros(width, dtype=torch.int64)
    for part in bits.split(_CHUNK):
        part = F.pad(part, (0, -len(part) % width)).long().view(-1, width)
        rows.append(part.sum(1))
        columns += part.sum(0)
    return torch.cat([*rows, columns]).cpu()
