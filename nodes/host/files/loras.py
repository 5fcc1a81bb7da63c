"""Adapters in a saved file. They are kept as they were given, so that saving quantizes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from comfy.weight_adapter import adapters

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint
from ..patcher import lora
from ..patcher.adapters import FIELDS, parts_of
from .dry_run import Slot

PREFIX = "quench_lora."

_CLASSES = {cls.name: cls for cls in adapters}
_BEFORE_FORMAT_3 = {"kind": "lora", "tensors": ["up", "down"]}


class SavedLora(TypedDict):
    key: str
    strength: float
    alpha: float | None
    offset: tuple[int, ...] | None
    kind: str
    tensors: list[str]


def export_loras(patches: Mapping[str, list[lora.Patch]]) -> tuple[list[SavedLora], dict[str, torch.Tensor]]:
    """The header's list, and the tensors that go with it."""
    records: list[SavedLora] = []
    tensors: dict[str, torch.Tensor] = {}
    for key, found in patches.items():
        lora.check_finite(found, key)
        for strength, adapter, _, offset, _ in found:
            kind, fields = parts_of(adapter)
            alpha = None if (alpha := fields.pop("alpha", None)) is None else float(alpha)
            fields = {name: value for name, value in fields.items() if value is not None}
            tensors |= {f"{PREFIX}{len(records)}.{name}": value for name, value in fields.items()}
            records.append(
                SavedLora(key=key, strength=float(strength), alpha=alpha, offset=offset, kind=kind, tensors=[*fields])
            )
    return records, tensors


def import_loras(
    checkpoint: Checkpoint, records: list[dict[str, Any]], slots: Mapping[str, Slot]
) -> dict[str, list[lora.Patch]]:
    patches: dict[str, list[lora.Patch]] = {}
    records = [_BEFORE_FORMAT_3 | record for record in records]
    names = {f"{PREFIX}{number}.{part}" for number, record in enumerate(records) for part in record["tensors"]}
    if odd := names ^ {key for key in checkpoint.entries if key.startswith(PREFIX)}:
        raise QuenchError(f"{checkpoint.path}: the LoRA tensor {min(odd)} is missing or leftover. Copy the file again.")
    for number, record in enumerate(records):
        fields: dict[str, torch.Tensor | float | None] = {
            part: checkpoint.read_dense(f"{PREFIX}{number}.{part}") for part in record["tensors"]
        }
        fields["alpha"] = None if record["alpha"] is None else float(record["alpha"])
        offset = None if record["offset"] is None else tuple(int(value) for value in record["offset"])
        weights = tuple(map(fields.get, FIELDS[record["kind"]]))
        adapter = _CLASSES[record["kind"]](set(), weights) if record["kind"] in _CLASSES else weights
        patch, key = (float(record["strength"]), adapter, 1.0, offset, None), record["key"]
        plain = record["tensors"] == _BEFORE_FORMAT_3["tensors"]
        if key not in slots or min(offset or [0]) < 0 or lora.split([patch], slots[key].shape, True, not plain).merged:
            raise QuenchError(f"{checkpoint.path}: its LoRA for {key!r:.200} does not fit. Copy the file again.")
        lora.check_finite([patch], f"{key} in {checkpoint.path}")
        patches.setdefault(key, []).append(patch)
    return patches
