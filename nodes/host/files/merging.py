"""The weights of a MODEL's packed layers for a file that has no place for LoRAs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

import comfy.lora
import comfy.utils
import torch
from torch import nn

from ....kernels.spec import Spec
from ....quant.checkpoint.comfy.write import has_one_scale, needs_one_scale
from ....quant.fit import fit, refit
from ....quant.packed import PackedWeight
from ..patcher import lora
from ..patcher.fork import fork
from ..patcher.record import Record
from ..patcher.weights import unwrap
from ..protocols import Patcher

_NOTES = {
    "before": "{} layers have their LoRAs and other patches merged before rounding.",
    "calibrated": "{} layers have their LoRAs and other patches merged before rounding, with the calibration.",
    "uncalibrated": (
        "{} layers have their LoRAs and other patches merged before rounding, but lose the gain of the calibration. To "
        "keep it, save the patched float model with the format comfyui, and calibrate and quantize that file."
    ),
    "after": (
        "{} layers have their LoRAs and other patches merged into the codes, which adds a second rounding error, as "
        "their float weights are not in memory. For a better file, quantize the float model in the same workflow."
    ),
    "rescaled": "{} layers were rounded anew from their float weights, to one scale for the tensor as ComfyUI has it.",
}


class Merger:
    """Keys are the patcher's. `patcher` has a tree of its own, with unpatched weights."""

    def __init__(self, patcher: Patcher, record: Record) -> None:
        self._patcher, self._record = patcher, record
        self._base: Patcher | None = record.source() if record.source else None
        self._done: dict[str, str] = {}

    @functools.cached_property
    def _floats(self) -> nn.Module | None:
        return fork(self._base, node="Quench Save Model").model if self._base else None

    def has_floats(self, key: str) -> bool:
        """Codes of ComfyUI's are no better a start than ours."""
        weight = self._floats and comfy.utils.get_attr(self._floats, key)
        return type(weight) is torch.nn.Parameter and weight.is_floating_point()

    def dense(self, key: str) -> torch.Tensor:
        """With all of its patches, from the float weight if that is at hand."""
        patches: list[lora.Patch] = self._patcher.patches.get(key, [])
        if self.has_floats(key):
            weight = comfy.utils.get_attr(self._floats, key).detach()
            if self._base and (count := self._record.baked.get(key)):
                patches = self._base.patches.get(key, [])[:count] + self._record.baked_later[key] + patches
            weight = weight.to(self._patcher.load_device, torch.float32, copy=True)
        else:
            weight = self._held(key).to(self._patcher.load_device).decode()
        return comfy.lora.calculate_weight(patches, weight, key) if patches else weight

    def packed(self, key: str, specs: Sequence[Spec], stored: Spec) -> PackedWeight:
        """In `specs`, with the codes that it has if nothing changes them. `stored` is what the file makes of it."""
        held, patched, label = self._held(key), bool(self._patcher.patches.get(key)), f"Layer {key}"
        if not patched and _fits(held, stored):
            return held
        weight = self.dense(key)
        if self.has_floats(key):
            name = key.removeprefix(f"{self._record.root}.").removesuffix(".weight")
            stats = self._record.stats.get(name) if key in self._record.protected else None
            how = "calibrated" if stats else "uncalibrated" if key in self._record.protected else "before"
            self._done[key] = how if patched else "rescaled"
            smooth = held.segments[0].planes.get("smooth")
            return fit(weight, specs, label, effort=self._record.options.fit, stats=stats, smooth=smooth)
        self._done[key] = "after"
        merged = refit(weight, held.to(weight.device), comfy.utils.string_to_seed(key), label)
        if _fits(merged, stored):
            return merged
        return fit(weight, specs, label, smooth=held.segments[0].planes.get("smooth"))

    def notes(self) -> list[str]:
        return [_NOTES[how].format(count) for how, count in collections.Counter(self._done.values()).items()]

    def _held(self, key: str) -> PackedWeight:
        return unwrap(comfy.utils.get_attr(self._patcher.model, key))


def _fits(weight: PackedWeight, stored: Spec) -> bool:
    return not needs_one_scale(stored) or has_one_scale(weight.segments[0])
