"""Read a file's tensors into an empty model, one at a time, packing float ones on the way if asked."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from torch import nn

from ....errors import QuenchError
from ....kernels.dispatch import MATMULS, choose_activations
from ....kernels.spec import Spec
from ....quant.fit import fit
from ....quant.options import QuantOptions, one_of
from ....quant.packed import PackedWeight
from ....quant.selection import LayerInfo, Selection, select
from ....quant.tree import frozen
from ..fork import seal
from ..layers import host_layer_kind, install
from ..quantize import adopt
from ..record import Record
from .rehearsal import Placement, Slot, slots_of
from .source import decoded

AS_SAVED = "as_saved"
_SCRATCH_BYTES_PER_WEIGHT = 16


@dataclass(frozen=True)
class LoadOptions:
    quantize: bool
    given: dict[str, Any]  # of QuantOptions, without those that are as saved
    sdnq_version: str | None

    @classmethod
    def parse(cls, sdnq_version: str | None = None, **options: Any) -> LoadOptions:
        one_of("matmul", options.get("matmul") or AS_SAVED, (AS_SAVED, *MATMULS))
        given = {name: value for name, value in options.items() if value not in (None, AS_SAVED)}
        parsed, quantize = QuantOptions.parse(**given), "weights_dtype" in given
        for name in () if quantize else given.keys() - {"matmul", "lora"}:
            if getattr(parsed, name) != getattr(QuantOptions, name):
                raise QuenchError(f"{name} does nothing while weights_dtype is as_saved. Clear it, or choose a type.")
        return cls(quantize, given, (sdnq_version or "").strip() or None)


def fill(
    patcher: Any,
    root: str,
    placed: Mapping[str, Placement],
    options: QuantOptions,
    quantize: bool,
    dtype: torch.dtype,
    tables: Collection[str] = (),
) -> Record | None:
    """`dtype` is what the model computes in, and `tables` are the embeddings that may be packed.

    Returns the record that the patcher now has, or None if all of it is float.
    """
    network, record = patcher.model.get_submodule(root), Record(options, 0, root)
    layers = {
        name: LayerInfo(kind, at.slot.shape)
        for key, at in placed.items()
        if (name := key.removesuffix(".weight")) != key
        and (kind := "linear" if name in tables else host_layer_kind(at.slot.module))
    }
    selection = select(layers, options) if quantize else Selection({}, {}, [])
    _prepare(patcher, placed, selection, options.matmul)
    packed, exact, again, widened = set(), set(), 0, 0
    progress = comfy.utils.ProgressBar(len(placed))
    for key, (slot, source, origin, view) in placed.items():
        management.throw_exception_if_processing_interrupted()
        name, value, entries = key.removesuffix(".weight"), source.read(origin), source.entries(origin)
        was_packed = any(entry.stored_type for entry in entries)
        record.source_bytes += math.prod(slot.shape) * slot.dtype.itemsize
        if view is not None:
            value = decoded(value).as_strided(view.shape, view.stride(), view.storage_offset())
        if isinstance(value, PackedWeight) and (name not in layers or value.specs[0].kind != layers[name].kind):
            value = value.decode()
        if (spec := selection.specs.get(name)) and not _stored_as(value, spec):
            again += was_packed
            value = fit(decoded(value).to(patcher.load_device), [spec], f"{source.path}: {source.label(origin)}")
        if isinstance(value, PackedWeight):
            install(slot.module, value, dtype, patcher.offload_device)
            packed.add(name)
            exact.update([] if all(entry.matmul for entry in entries) else [name])
        else:
            _assign(slot, value, patcher.offload_device)
            widened += was_packed and name in layers
            if name in layers:
                stored = "its type on disk, or a float part of it, has no packed form" if was_packed else None
                record.skipped[name] = selection.skipped.get(name) or stored or "it is float in the file"
        del value
        progress.update(1)
    _finish(network, placed, patcher.offload_device)
    record.exact = frozenset(exact)
    files = {id(at.source): at.source.checkpoint for at in placed.values()}
    record.notes += [*(warning for file in files.values() for warning in file.warnings), *selection.notes]
    if again:
        record.notes.append(f"{again} layers were quantized in the file already, so the two errors add up.")
    if widened:
        record.notes.append(f"{widened} quantized layers have no packed form here, and take the memory of floats.")
    for note in record.notes:
        logging.warning("Quench: %s", note)
    if not packed:
        seal(patcher)
        return None
    adopt(patcher, record)
    return record


def _prepare(patcher: Any, placed: Mapping[str, Placement], selection: Selection, matmul: str) -> None:
    """Refuse an impossible matmul before reading, not in the sampler; and make room to round on the device."""
    stored = [spec for at in placed.values() for entry in at.source.entries(at.name) for spec in entry.specs]
    if matmul in ("int8", "fp8") and not (stored or selection.specs):
        raise QuenchError(f"matmul={matmul} needs quantized weights, and these are float. Choose a weights_dtype too.")
    for weights_dtype in {spec.dtype for spec in (*stored, *selection.specs.values())}:
        choose_activations(patcher.load_device, matmul, weights_dtype)
    largest = max((math.prod(spec.shape) for spec in selection.specs.values()), default=0)
    if largest and not management.is_device_cpu(patcher.load_device):
        management.free_memory(largest * _SCRATCH_BYTES_PER_WEIGHT, patcher.load_device)


def _stored_as(value: torch.Tensor | PackedWeight, spec: Spec) -> bool:
    return isinstance(value, PackedWeight) and all(stored.dtype == spec.dtype for stored in value.specs)


def _assign(slot: Slot, value: torch.Tensor, device: torch.device) -> None:
    value = value.reshape(slot.shape).to(device, slot.dtype).contiguous()
    if slot.name in slot.module._buffers:
        slot.module._buffers[slot.name] = value
    else:
        setattr(slot.module, slot.name, frozen(value))


def _finish(network: nn.Module, placed: Mapping[str, Placement], device: torch.device) -> None:
    """Optional tensors that the file lacks become zeros. Nothing else may be left without values."""
    for key, slot in slots_of(network).items():
        if key not in placed and (slot.tensor is None or slot.tensor.is_meta):
            _assign(slot, torch.zeros(slot.shape), device)
    for path, module in network.named_modules():
        for name, value in itertools.chain(module._buffers.items(), vars(module).items()):
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise QuenchError(
                    f"This model computes {path}.{name} from tensors that Quench does not read ahead. Load it with "
                    "ComfyUI's own loader, and quantize it afterwards."
                )
    if not management.is_device_cpu(device):
        network.to(device)
