"""Save a MODEL, with its LoRAs, in Quench's format or in ComfyUI's."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import comfy.lora
import comfy.model_management as management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor import QuantizedTensor

from ....errors import QuenchError
from ....quant.checkpoint import Entry, save_checkpoint
from ....quant.options import FILE_FORMATS, one_of
from ....quant.packed import PackedWeight
from ....quant.safeguards import FLOAT_ACTIVATIONS, PROTECTED, REMARKS
from ..call.plan import Plan, plan_of
from ..patcher import hooks, lora
from ..patcher.fork import fork
from ..patcher.layers import HostStorage
from ..patcher.record import KEY, Record, known_record, record_of
from ..patcher.weights import is_packed, unwrap
from ..protocols import Patcher
from .architecture import Architecture
from .detection import Undetectable
from .dry_run import DryRun, Slot, slots_of
from .export import ModelExport, in_host_format
from .load import ROOT
from .loras import export_loras
from .paths import write_numbered

_HOST_SCALES = ("input_scale", "pre_quant_scale")  # of the host's quantized Linear


def save_model(
    source: Patcher, prefix: str, format: str = "quench", tell: Callable[[str], None] = logging.info
) -> tuple[Path, list[str]]:
    """The file, and what it could not hold. `tell` gets each sentence on its format and on what was done."""
    format = one_of("format", format, FILE_FORMATS)
    if refused := list(_changes_weights(source)):
        raise QuenchError(
            f"A file cannot hold {', '.join(refused)}, and would load as another model. Move that node after Quench "
            "Save Model, or apply the LoRA with Load LoRA."
        )
    architecture, left_out = Architecture.of(source.model), list(_left_out(source))
    patcher = _weights_only(source)
    if name := next((name for name, module in patcher.model.named_modules() if "forward" in vars(module)), None):
        left_out.append(f"the patch of {name}.forward")
    ignored = _drop_ignored_patches(patcher)
    slots = _checked_slots(patcher, architecture)
    records, factors = export_loras({} if format == "comfyui" else _set_loras_aside(patcher, slots))
    entries = {key: _entry(key, slot, patcher) for key, slot in slots.items()}
    settings = {"left_out": left_out} | _settings(record_of(source))

    def sampled(key: str) -> torch.Tensor | PackedWeight:
        management.throw_exception_if_processing_interrupted()
        return _value(key, slots[key], patcher, entries[key])

    export = _choose(format, bool(records), functools.partial(ModelExport, patcher, slots, entries, sampled))
    if isinstance(export, ModelExport):
        left_out += export.lost
        path = _numbered(prefix, functools.partial(export.write, settings=settings))
        notes = ["It is in ComfyUI's format, which Load Diffusion Model reads without Quench.", *export.notes]
    else:
        if foreign := sum(in_host_format(slot.tensor) for slot in slots.values()):
            left_out.append(f"ComfyUI's own quantization of {foreign} layers, which are stored as floats")
        settings |= {"architecture": architecture.to_json(), "loras": records}
        write = functools.partial(save_checkpoint, tensors=entries | factors, settings=settings, produce=sampled)
        path = _numbered(prefix, write)
        notes = [f"It is in Quench's format, which only Quench Load Model reads{export and f', as {export}'}."]
    if ignored:
        notes.append(
            f"ComfyUI samples without the patches on {len(ignored)} tensors, such as {ignored[0]}, so the file is "
            "without them too."
        )
    for note in notes:
        tell(note)
    for name in left_out:
        logging.warning("Quench: %s was saved without %s.", path.name, name)
    return path, left_out


def _choose(format: str, has_loras: bool, export: Callable[[bool], ModelExport]) -> ModelExport | str:
    """The export to write, or else why `auto` takes Quench's format."""
    if format == "quench":
        return ""
    if has_loras:
        return "ComfyUI's formats cannot keep a LoRA beside the codes"
    try:
        found = export(format == "comfyui")
    except Undetectable as error:
        if format == "auto":
            return f"ComfyUI's loader {error}"
        raise QuenchError(f"ComfyUI's loader {error}, so no file is written. Choose the format quench.") from error
    if format == "auto":
        return found.difference or found
    found.export.check()
    return found


def _numbered(prefix: str, write: Callable[..., None]) -> Path:
    bar = comfy.utils.ProgressBar(1)
    return write_numbered(prefix, functools.partial(write, progress=bar.update_absolute))


def _settings(record: Record | None) -> dict[str, object]:
    if record is None:
        return {}
    settings: dict[str, object] = {"matmul": record.options.matmul, "lora": record.options.lora}
    for field, texts in (FLOAT_ACTIVATIONS, record.exact), (REMARKS, record.remarks):
        settings[field] = {f"{name}.weight": text for name, text in texts.items()}
    if record.protected:
        settings[PROTECTED] = {key.removeprefix(f"{record.root}."): "calibration" for key in sorted(record.protected)}
    return settings


def _changes_weights(patcher: Patcher) -> Iterator[str]:
    yield from ("a bypass LoRA" if key == "bypass_lora" else f"the injection {key!r}" for key in patcher.injections)
    yield from (f"the object patch {key!r}" for key in patcher.object_patches if key.split(".")[0] == ROOT)
    yield from (f"the weight wrapper on {key}" for key in list(patcher.weight_wrapper_patches)[:1])


def _left_out(patcher: Patcher) -> Iterator[str]:
    """Settings of the workflow, which the same nodes can apply to the loaded model."""
    yield from (f"the object patch {key!r}" for key in patcher.object_patches)
    yield from (f"the patch on {key}" for key in patcher.patches if not key.startswith(f"{ROOT}."))
    if any(patcher.hook_patches.values()) or patcher.forced_hooks:
        yield "its hooks"
    options = patcher.model_options | patcher.model_options.get("transformer_options", {})
    for key, value in options.items():
        if key in ("patches", "patches_replace"):
            yield from (f"the {name} patch" for name in value)
        elif key not in ("transformer_options", "torch_compile_kwargs"):
            yield f"the model option {key!r}"
    for kind, keyed in (patcher.wrappers | patcher.callbacks).items():
        theirs = (key for key, functions in keyed.items() if functions and key not in (KEY, hooks.KEY))
        yield from (f"the {kind} patch {key!r}" for key in theirs)
    yield from (f"the additional model {key!r}" for key in patcher.additional_models)
    plan, plain = vars(plan_of(patcher)), vars(Plan())
    for name in plan.keys() - {"record", "eager", "notes", "_layouts"}:
        if plan[name] is not plain[name] and plan[name] != plain[name]:
            yield f"Quench's {name} setting"
    if patcher.model.model_config.optimizations.get("fp8"):
        yield "the loader's fast fp8 setting"


def _weights_only(source: Patcher) -> Patcher:
    """A tree of our own, without the patches that another MODEL may have in the shared one right now."""
    bare = source.clone()
    bare.object_patches, bare.wrappers, bare.additional_models = {}, {}, {}
    bare.callbacks, bare.model_options = {}, {"transformer_options": {}}
    return fork(bare)


def _drop_ignored_patches(patcher: Patcher) -> list[str]:
    """Returns their keys. The host patches no buffer, and no parameter of a module whose children have parameters.

    Under dynamic VRAM it patches only its own kinds of layer.
    """
    applied = {
        f"{path}.{name}"
        for *_, path, module, names in ModelPatcher._load_list(patcher)  # Quench Offload would hide its layers
        if hasattr(module, "comfy_cast_weights") or not patcher.is_dynamic()
        for name in names
    }
    ignored = [key for key in patcher.patches if key.startswith(f"{ROOT}.") and key not in applied]
    for key in ignored:
        del patcher.patches[key]
    return [key.removeprefix(f"{ROOT}.") for key in ignored]


def _checked_slots(patcher: Patcher, architecture: Architecture) -> dict[str, Slot]:
    """Build the model as the loader will, so that no file is written that it would refuse."""
    slots = slots_of(patcher.model.diffusion_model)
    slots = {key: slot for key, slot in slots.items() if slot.name not in _HOST_SCALES}
    dry_run = DryRun("This MODEL", len(slots))
    with dry_run.explaining("It could not be loaded again, so it is not saved."), dry_run:
        rebuilt = Architecture.from_json(architecture.to_json(), "This MODEL").build({}, None, 0)
    needed = slots_of(rebuilt.diffusion_model)
    shapes = {
        key: tuple(comfy.lora.calculate_shape(patcher.patches.get(f"{ROOT}.{key}", []), slot.tensor, key))
        for key, slot in slots.items()
    }
    odd = [key for key in shapes | needed if key not in needed or shapes.get(key) != needed[key].shape]
    odd += [key for key, _ in patcher.model.named_parameters() if not key.startswith(f"{ROOT}.")]
    odd += [key for key, slot in slots.items() if type(slot.tensor.data) not in (torch.Tensor, QuantizedTensor)]
    if odd:
        raise QuenchError(
            f"This MODEL could not be loaded again, so it is not saved: {odd[0]} is not as a plain "
            f"{architecture.cls.__name__} has it. Move the LoRA or node that changed it after Quench Save Model."
        )
    return slots


def _set_loras_aside(patcher: Patcher, slots: dict[str, Slot]) -> dict[str, list[lora.Patch]]:
    """Take the adapters of packed layers out of the patcher. What stays is merged, as the sampler would merge it."""
    shapes = {f"{ROOT}.{key}": slot.shape for key, slot in slots.items() if is_packed(slot.tensor)}
    if not (shapes := {key: shape for key, shape in shapes.items() if patcher.patches.get(key)}):
        return {}
    aside, record = {}, known_record(patcher)
    large = lora.too_large(patcher.patches, shapes, record.options.lora)
    for key, shape in shapes.items():
        patches, name = patcher.patches.pop(key), key.removeprefix(f"{ROOT}.")
        parts = lora.split(patches, shape, side_branch=True)
        if parts.merged:
            specs, protected = cast(HostStorage, slots[name].module).quench_specs, key in record.protected
            storable = key not in large and not any(function for *_, function in patches)
            parts = lora.split(
                patches, shape, lora.wants_side_branch(specs, record.options.lora, True, protected), storable
            )
            patcher.patches[key] = parts.merged
        aside[name] = parts.side
    return aside


def _entry(key: str, slot: Slot, patcher: Patcher) -> Entry:
    if not is_packed(slot.tensor):
        return Entry(slot.shape, slot.dtype)
    return Entry.of(
        unwrap(slot.tensor), slot.tensor.dtype, key.removesuffix(".weight") not in known_record(patcher).exact
    )


def _value(key: str, slot: Slot, patcher: Patcher, entry: Entry) -> torch.Tensor | PackedWeight:
    value = patcher.patch_weight_to_device(f"{ROOT}.{key}", device_to=patcher.load_device, return_weight=True)
    if entry.packed:
        return unwrap(value)
    if isinstance(value, QuantizedTensor):
        value = value.dequantize()
        if (smoothing := getattr(slot.module, "pre_quant_scale", None)) is not None:
            value = value * smoothing.to(value)
    return value.detach().to(entry.dtype)
