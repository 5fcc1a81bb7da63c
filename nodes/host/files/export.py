"""Save a MODEL in ComfyUI's format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....kernels.encodings import encoding
from ....kernels.spec import Spec
from ....quant.checkpoint import Entry
from ....quant.checkpoint.comfy.write import FLOAT_INPUTS, ROW_SCALES, has_one_scale, needs_one_scale, stored_spec
from ....quant.checkpoint.entry import Value
from ....quant.checkpoint.export import Export
from ....quant.checkpoint.native import Progress
from ....quant.safeguards import FLOAT_ACTIVATIONS, PROTECTED, REMARKS
from ..patcher.record import known_record, record_of
from ..patcher.stock_formats import ASKS_FOR_FLOATS
from ..patcher.weights import is_packed, unwrap
from ..protocols import Patcher
from . import detection
from .architecture import Architecture
from .dry_run import Slot
from .load import ROOT
from .merging import Merger


def in_host_format(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor) and not is_packed(tensor)


class ModelExport:
    """Raises `detection.Undetectable`. Layers that are in ComfyUI's formats already are written as the host has them.

    `sampled(key)` is a weight as the sampler gets it. With `adapt`, packed layers get the best merge of their patches
    instead, and whatever quantizing ComfyUI's formats need.
    """

    def __init__(
        self,
        patcher: Patcher,
        slots: Mapping[str, Slot],
        entries: Mapping[str, Entry],
        sampled: Callable[[str], Value],
        adapt: bool,
    ) -> None:
        self._patcher, self._slots, self._sampled = patcher, slots, sampled
        self.notes: list[str] = []  # on what `write` has done
        self._merger = Merger(patcher, record) if adapt and (record := record_of(patcher)) else None
        self._hosts = {key for key, slot in slots.items() if in_host_format(slot.tensor)}
        self._parts: dict[str, tuple[str, torch.Tensor]] = {}  # their tensors, each with the key of its weight
        for key in filter(self._hosts.__contains__, slots):
            stem, tensors = key.removesuffix("weight"), slots[key].module.state_dict()
            self._parts |= {stem + name: (key, part) for name, part in tensors.items() if name != "bias"}
        self._merged: tuple[str, dict[str, torch.Tensor]] = "", {}
        stand_ins = {
            key: slot.tensor.detach() if len(slot.shape) < 2 else torch.empty(slot.shape, device="meta")
            for key, slot in slots.items()
        }
        narrow = Export(entries, adapt=adapt).narrow | {key: tuple(self._parts[key][1].shape) for key in self._hosts}
        self._found = found = detection.prepare(Architecture.of(patcher.model), stand_ins, narrow)
        if odd := found.full_width & self._hosts:
            raise detection.Undetectable(f"would take the stored width of {min(odd)} for a size of the model")
        lacking = {
            found.prefix + k: lack for k, each in entries.items() if each.packed and (lack := self._lack(k, each))
        }
        self._entries = {key: entry for key, entry in entries.items() if key not in self._hosts}
        self._entries |= {name: Entry.of(part) for name, (_, part) in self._parts.items()}
        self._entries |= {name: Entry.of(marker) for name, marker in found.markers.items()}
        prefixed = {found.prefix + key: entry for key, entry in self._entries.items()}
        self.export = Export(prefixed, {found.prefix + key for key in found.full_width}, lacking, adapt)

    @property
    def lost(self) -> list[str]:
        return self._found.lost

    @property
    def difference(self) -> str | None:
        """Why the file would not hold exactly this MODEL."""
        return f"ComfyUI's loader would not find {self.lost[0]}" if self.lost else self.export.difference

    def write(self, path: Path, settings: Mapping[str, Any], progress: Progress) -> None:
        prefix, kept, metadata = self._found.prefix, dict(settings), self._found.metadata
        for field in settings.keys() & {FLOAT_ACTIVATIONS, REMARKS, PROTECTED}:
            kept[field] = {prefix + key: text for key, text in settings[field].items()}
        self.notes = self.export.write(path, kept, self._produce, prefix=prefix, metadata=metadata, progress=progress)
        self.notes += self._merger.notes() if self._merger else []
        if count := sum(bool(self._patcher.patches.get(f"{ROOT}.{key}")) for key in self._hosts):
            self.notes.append(f"{count} layers have their patches merged into the codes by ComfyUI, as in sampling.")

    def _lack(self, key: str, entry: Entry) -> str | None:
        """What the specs do not show."""
        if not isinstance(stored := stored_spec(entry.specs), Spec):
            return None
        by_rows = stored.group == stored.shape[1] and encoding(stored.dtype).bits == 8
        if key not in self._found.quantizable or (isinstance(self._slots[key].module, nn.Embedding) and not by_rows):
            return "place for this kind of layer"
        why = known_record(self._patcher).exact.get(key.removesuffix(".weight"), ASKS_FOR_FLOATS)
        if self._merger and not stored.algorithm and why != ASKS_FOR_FLOATS:  # a calibration has found them harmful
            return FLOAT_INPUTS
        if not needs_one_scale(stored):
            return None
        if self._patcher.patches.get(full := f"{ROOT}.{key}"):  # the sampler's merge may raise some rows' scales
            return None if self._merger else ROW_SCALES
        if has_one_scale(unwrap(self._slots[key].tensor).segments[0]):
            return None
        return None if self._merger and self._merger.has_floats(full) else ROW_SCALES

    def _produce(self, name: str) -> Value:
        management.throw_exception_if_processing_interrupted()
        key, written = name.removeprefix(self._found.prefix), self.export.entries[name]
        if key in self._found.markers:
            return self._found.markers[key]
        if key in self._parts:
            return self._part(key)
        if self._merger is None or not self._entries[key].packed:
            return self._sampled(key)
        if not written.packed:
            return self._merger.dense(f"{ROOT}.{key}")
        specs = written.specs if written.specs[0].algorithm else self._entries[key].specs
        return self._merger.packed(f"{ROOT}.{key}", specs, written.specs[0])

    def _part(self, name: str) -> torch.Tensor:
        key, part = self._parts[name]
        if not self._patcher.patches.get(full := f"{ROOT}.{key}"):
            return part
        if self._merged[0] != key:
            weight = self._patcher.patch_weight_to_device(full, self._patcher.load_device, return_weight=True)
            self._merged = key, weight.state_dict(key)
        return self._merged[1].get(name, part)
