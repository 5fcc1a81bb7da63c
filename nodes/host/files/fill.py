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
from ....quant.budget import held_bytes
from ....quant.checkpoint.entry import decoded
from ....quant.keeping import recipe_keeping_codes
from ....quant.options import QuantOptions, one_of
from ....quant.packed import PackedWeight
from ....quant.recipe import Recipe, Weights
from ....quant.safeguards import FLOAT_ACTIVATIONS, PROTECTED, REMARKS, conv_hazard
from ....quant.selection import LayerInfo, check_matmul
from ....quant.sensitivity import column_sizes
from ....quant.tree import frozen
from ..features.quantize import adopt
from ..patcher.fork import seal
from ..patcher.layers import host_layer_kind, install
from ..patcher.record import Record
from ..patcher.stock_formats import ASKS_FOR_FLOATS
from ..patcher.weights import allocate
from ..protocols import Patcher
from .dry_run import Destination, Slot, slots_of
from .operations import is_bank, load_bank

AS_SAVED = "as_saved"


@dataclass(frozen=True)
class LoadOptions:
    quantize: bool
    given: dict[str, object]  # of QuantOptions, without those that are as saved
    sdnq_version: str | None

    @classmethod
    def parse(cls, sdnq_version: str | None = None, **options: Any) -> LoadOptions:
        one_of("matmul", options.get("matmul") or AS_SAVED, (AS_SAVED, *MATMULS))
        given = {name: value for name, value in options.items() if value not in (None, AS_SAVED)}
        parsed = QuantOptions.parse(**given)
        quantize = "weights_dtype" in given or parsed.algorithm != "none" or parsed.budget_gb > 0
        for name in () if quantize else given.keys() - {"matmul", "lora", "hadamard"}:  # its default has changed
            if getattr(parsed, name) != getattr(QuantOptions, name):
                raise QuenchError(f"{name} does nothing while weights_dtype is as_saved. Clear it, or choose a type.")
        return cls(quantize, given, (sdnq_version or "").strip() or None)


def fill(
    patcher: Patcher,
    root: str,
    placed: Mapping[str, Destination],
    options: QuantOptions,
    quantize: bool,
    dtype: torch.dtype,
    tables: Collection[str] = (),
    notes: Collection[str] = (),
) -> Record | None:
    """`dtype` is what the model computes in, and `tables` are the embeddings that may be packed.

    Returns the record that the patcher now has, or None if all of it is float.
    """
    network, record = patcher.model.get_submodule(root), Record(options.without_calibration(), 0, root)
    layers = {
        name: LayerInfo(kind, at.slot.shape)
        for key, at in placed.items()
        if (name := key.removesuffix(".weight")) != key
        and (kind := "linear" if name in tables or _is_packed_table(at) else host_layer_kind(at.slot.module))
    }
    if options.calibration is not None:
        options.calibration.check(network)
    stored = {name: held for name, layer in layers.items() if (held := _stored(placed[f"{name}.weight"], layer))}
    recipe = recipe_keeping_codes(_weights(patcher, placed, layers, stored), options, stored) if quantize else None
    specs = recipe.specs if recipe else {}
    _prepare(patcher, placed, recipe, options.matmul)
    if recipe:
        record.take(recipe)
    packed, widened = set(), 0
    progress = comfy.utils.ProgressBar(len(placed))
    for key, at in placed.items():
        management.throw_exception_if_processing_interrupted()
        slot, source, origin, _ = at
        name, was_packed = key.removesuffix(".weight"), _is_quantized(at)
        record.source_bytes += _float_bytes(slot)
        found = source.comfy_layer(origin)
        if found and is_bank(slot.module):
            load_bank(slot.module, found, patcher.offload_device)
            continue
        in_place = found and name in stored and name not in specs and management.is_device_cpu(patcher.offload_device)
        buffer = allocate(stored[name], torch.device("cpu")) if in_place else None
        value = source.read(origin, buffer) if in_place else _read(at, layers.get(name))
        record.adopted |= name in stored and source.adopted
        if recipe and name in specs:
            value = recipe.fit(name, decoded(value).to(patcher.load_device), f"{source.path}: {source.label(origin)}")
            protected = recipe.uses_gptq(name)
        else:
            record.remarks.pop(name, None)
            record.remarks |= {name: remark} if (remark := _saved(at, REMARKS)) else {}
            foreign = name in stored and source.adopted and not source.checkpoint.version
            protected = foreign or bool(_saved(at, PROTECTED))
        if protected:
            record.protected.add(f"{root}.{key}".lstrip("."))
        if isinstance(value, PackedWeight):
            install(slot.module, value, dtype, patcher.offload_device, buffer)
            packed.add(name)
            if why := _why_exact(name, at, None if name in specs else value):
                record.exact[name] = why
        else:
            _assign(slot, value, patcher.offload_device)
            widened += was_packed and name in layers
            if name in layers:
                why = "its type on disk, or a float part of it, has no packed form" if was_packed else None
                record.skipped[name] = record.skipped.get(name) or why or "it is float in the file"
        del value
        progress.update(1)
    _finish(network, placed, patcher.offload_device)
    files = {id(at.source): at.source.checkpoint for at in placed.values()}
    record.notes[:0] = [*(warning for file in files.values() for warning in file.warnings), *notes]
    if widened:
        record.notes.append(f"{widened} quantized layers have no packed form here, and take the memory of floats.")
    for note in record.notes:
        logging.warning("Quench: %s", note)
    if not packed:
        seal(patcher)
        return None
    adopt(patcher, record)
    return record


def _is_quantized(at: Destination) -> bool:
    return any(entry.stored_type for entry in at.source.entries(at.name))


def _is_packed_table(at: Destination) -> bool:
    """ComfyUI keeps any embedding as its file has it, not only a vocabulary's."""
    return isinstance(at.slot.module, nn.Embedding) and at.source.adopted and _is_quantized(at)


def _stored(at: Destination, layer: LayerInfo) -> tuple[Spec, ...]:
    """From the headers: the specs of what `_read` gives, if that is packed."""
    entries = at.source.entries(at.name)
    whole = at.view is None and all(entry.packed and entry.specs[0].kind == layer.kind for entry in entries)
    return tuple(spec for entry in entries for spec in entry.specs) if whole else ()


def _read(at: Destination, layer: LayerInfo | None) -> torch.Tensor | PackedWeight:
    """Packed only if the layer can hold it so."""
    value, view = at.source.read(at.name), at.view
    if view is not None:
        return decoded(value).as_strided(view.shape, view.stride(), view.storage_offset())
    if isinstance(value, PackedWeight) and (layer is None or value.specs[0].kind != layer.kind):
        return value.decode()
    return value


def _weights(
    patcher: Patcher,
    placed: Mapping[str, Destination],
    layers: Mapping[str, LayerInfo],
    stored: Mapping[str, tuple[Spec, ...]],
) -> Weights:
    def read(name: str) -> torch.Tensor | PackedWeight:
        management.throw_exception_if_processing_interrupted()
        return _read(placed[f"{name}.weight"], layers[name])

    def sizes() -> tuple[int, dict[str, int]]:
        total, each = sum(map(_float_bytes, slots_of(patcher.model).values())), {}
        for name in layers:
            at = placed[f"{name}.weight"]
            each[name] = held_bytes(stored.get(name, ())) or _float_bytes(at.slot)
            total += each[name] - _float_bytes(at.slot)
        return total, each

    def dense(name: str) -> torch.Tensor:
        return decoded(read(name)).reshape(layers[name].shape)

    return Weights(layers, dense, sizes, device=patcher.load_device)


def _float_bytes(slot: Slot) -> int:
    return math.prod(slot.shape) * slot.dtype.itemsize


def _saved(at: Destination, field: str) -> str | None:
    texts = at.source.checkpoint.settings.get(field)
    text = texts.get(at.source.parts[at.name][0]) if isinstance(texts, dict) else None
    return text if isinstance(text, str) else None


def _why_exact(name: str, at: Destination, unseen: PackedWeight | None) -> str | None:
    """A file that Quench examined says which layers keep float activations. Convolutions of others are examined now."""
    examined = FLOAT_ACTIVATIONS in at.source.checkpoint.settings
    if not all(entry.matmul for entry in at.source.entries(at.name)):
        return _saved(at, FLOAT_ACTIVATIONS) or ASKS_FOR_FLOATS
    if not examined and unseen is not None and unseen.specs[0].kind == "conv" and not unseen.specs[0].smooth:
        return conv_hazard(name, column_sizes(unseen.decode()))
    return None


def _prepare(patcher: Patcher, placed: Mapping[str, Destination], recipe: Recipe | None, matmul: str) -> None:
    """Refuse an impossible matmul before reading, not in the sampler; and make room to round on the device."""
    specs = recipe.specs if recipe else {}
    stored = [spec for at in placed.values() for entry in at.source.entries(at.name) for spec in entry.specs]
    if matmul in ("int8", "fp8") and not (stored or specs):
        raise QuenchError(f"matmul={matmul} needs quantized weights, and these are float. Choose a weights_dtype too.")
    check_matmul(matmul, (*stored, *specs.values()))
    for weights_dtype in {spec.dtype for spec in (*stored, *specs.values())}:
        choose_activations(patcher.load_device, matmul, weights_dtype)
    if recipe and specs and not management.is_device_cpu(patcher.load_device):
        management.free_memory(recipe.scratch_bytes, patcher.load_device)


def _assign(slot: Slot, value: torch.Tensor, device: torch.device) -> None:
    value = value.reshape(slot.shape).to(device, slot.dtype).contiguous()
    if slot.name in slot.module._buffers:
        slot.module._buffers[slot.name] = value
    else:
        setattr(slot.module, slot.name, frozen(value))


def _finish(network: nn.Module, placed: Mapping[str, Destination], device: torch.device) -> None:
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
