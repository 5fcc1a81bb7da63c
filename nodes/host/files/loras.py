"""Plain LoRAs in a saved file. They are kept as they were given, so that saving rounds nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from comfy.weight_adapter.lora import LoRAAdapter

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint
from .. import lora
from .rehearsal import Slot

PREFIX = "quench_lora."


def export_loras(patches: Mapping[str, list[lora.Patch]]) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """The header's list, and the tensors that go with it."""
    records: list[dict[str, Any]] = []
    tensors: dict[str, torch.Tensor] = {}
    for key, found in patches.items():
        for strength, adapter, _, offset, _ in found:
            up, down, alpha = adapter.weights[:3]
            tensors |= {f"{PREFIX}{len(records)}.up": up, f"{PREFIX}{len(records)}.down": down}
            alpha = None if alpha is None else float(alpha)
            records.append({"key": key, "strength": float(strength), "alpha": alpha, "offset": offset})
    return records, tensors


def import_loras(checkpoint: Checkpoint, records: list[Any], slots: Mapping[str, Slot]) -> dict[str, list[lora.Patch]]:
    patches: dict[str, list[lora.Patch]] = {}
    names = {f"{PREFIX}{number}.{part}" for number in range(len(records)) for part in ("up", "down")}
    if odd := names ^ {key for key in checkpoint.entries if key.startswith(PREFIX)}:
        raise QuenchError(f"{checkpoint.path}: the LoRA tensor {min(odd)} is missing or leftover. Copy the file again.")
    for number, record in enumerate(records):
        up, down = (checkpoint.read_dense(f"{PREFIX}{number}.{part}") for part in ("up", "down"))
        alpha = None if record["alpha"] is None else float(record["alpha"])
        offset = None if record["offset"] is None else tuple(int(value) for value in record["offset"])
        adapter = LoRAAdapter(set(), (up, down, alpha, None, None, None))
        patch, key = (float(record["strength"]), adapter, 1.0, offset, None), record["key"]
        if key not in slots or min(offset or [0]) < 0 or lora.split([patch], slots[key].shape, True).merged:
            raise QuenchError(f"{checkpoint.path}: its LoRA for {key!r:.200} does not fit. Copy the file again.")
        patches.setdefault(key, []).append(patch)
    return patches
