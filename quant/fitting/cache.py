"""Keep what was fitted, so that a node that runs again for another LoRA does not fit again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from ..statistics import LayerStats

T = TypeVar("T")
_CHUNK = 1 << 22


class _Entry(NamedTuple):
    settings: object
    fingerprint: torch.Tensor
    result: Any


_KEPT: weakref.WeakKeyDictionary[Any, dict[str, _Entry]] = weakref.WeakKeyDictionary()


def remembered(
    owner: object,
    name: str,
    weight: torch.Tensor,
    settings: object,
    make: Callable[[], T],
    stats: LayerStats | None = None,
) -> T:
    """`make()`, or what it gave the last time if the float weight, the settings and the statistics are the same.

    One result is kept for each layer `name`, for as long as `owner` lives: the float model, which the result must not
    refer to. The weight is known by its values, as the host moves it between devices.
    """
    layers = _KEPT.setdefault(owner, {})
    settings = (settings, weight.shape, stats and weakref.ref(stats))
    fingerprint, entry = _fingerprint(weight), layers.pop(name, None)
    if entry is None or entry.settings != settings or not torch.equal(entry.fingerprint, fingerprint):
        del entry
        entry = _Entry(settings, fingerprint, make())
    layers[name] = entry
    return entry.result


def _fingerprint(weight: torch.Tensor) -> torch.Tensor:
    """The exact sums of each row's and each column's bits."""
    weight = weight.detach().flatten(1)
    bits = weight.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()])
    parts = (part.long() for part in bits.split(max(1, _CHUNK // bits.shape[1])))
    rows, columns = [], bits.new_zeros(bits.shape[1], dtype=torch.int64)
    for part in parts:
        rows.append(part.sum(1))
        columns += part.sum(0)
    return torch.cat([*rows, columns]).cpu()
