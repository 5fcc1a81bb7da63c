"""Load a MODEL."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from pathlib import Path

import comfy.model_detection
import comfy.model_management as management
import comfy.model_patcher
import comfy.supported_models
import comfy.utils

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint, Hint, open_checkpoint
from ....quant.options import QuantOptions
from ..call.plan import change_plan
from ..patcher.layers import host_layer_kind
from ..protocols import Patcher
from . import loras, unet
from .architecture import Architecture, matching_class
from .diffusers import family_of
from .dry_run import DryRun, slots_of
from .fill import LoadOptions, fill
from .keymaps import renamed
from .source import Source

ROOT = "diffusion_model"
STOCK = "ComfyUI's Load Diffusion Model may read it; follow that with Quench Quantize."

# Not weights: the host tells SDXL's variants by them. In a full checkpoint they lie outside the model's prefix.
_MARKERS = ("v_pred", "ztsnr", "edm_mean", "edm_std", "edm_vpred.sigma_max", "edm_vpred.sigma_min")
_UNUSED = rf"^({'|'.join(_MARKERS)}|__\w+__|model_sampling\..*|.*\.comfy_attention\.config)$"


def load_model(path: Path, options: LoadOptions, dtype: str = "auto") -> Patcher:
    checkpoint = open_checkpoint(path, None, options.sdnq_version, strict=False)
    dry_run = DryRun(checkpoint.path, len(checkpoint.entries))
    saved = checkpoint.settings if checkpoint.version else {}
    with dry_run.explaining():
        source, architecture = recognise(checkpoint, saved.get("architecture"))
        tensors = source.stand_ins()
        weight_dtype, parameters = comfy.utils.weight_dtype(tensors), comfy.utils.calculate_parameters(tensors)
        # The stock loader takes the device's best float type, and GGUF's F16 says nothing of the model's own.
        if checkpoint.format == "gguf" or (checkpoint.format.startswith("comfy") and not saved):
            weight_dtype = None
        with dry_run:
            model = architecture.build(tensors, weight_dtype, parameters, dtype)
        slots = slots_of(model.diffusion_model)
        kinds = {key: host_layer_kind(slot.module) for key, slot in slots.items() if slot.name == "weight"}
        source.hint({key: Hint(kind, slots[key].shape) for key, kind in kinds.items() if kind})
        tensors = dry_run.offer(source)
        if "architecture" not in saved:  # or they have the model's own names already
            tensors = model.model_config.process_unet_state_dict(tensors)
        for key in tensors.keys() & slots.keys() if "general.architecture" in checkpoint.metadata else ():
            if (1,) * (len(slots[key].shape) - tensors[key].ndim) + tensors[key].shape == slots[key].shape:
                tensors[key] = tensors[key].view(slots[key].shape)  # GGUF forgets leading sizes of 1
        with dry_run:
            model.diffusion_model.load_state_dict(tensors, strict=False)
        patches = loras.import_loras(checkpoint, saved.get("loras", []), slots)
        settings = QuantOptions.parse(**{name: saved.get(name) for name in ("matmul", "lora")} | options.given)
        left_out = [f"This model was saved without {name}." for name in saved.get("left_out", ())]
    placed = dry_run.placements(model.diffusion_model, optional="(?!)", unused=_UNUSED, remedy=STOCK)
    patcher = comfy.model_patcher.CoreModelPatcher(
        model, management.get_torch_device(), management.unet_offload_device()
    )
    record = fill(patcher, ROOT, placed, settings, options.quantize, model.get_dtype_inference(), notes=dry_run.notes)
    for key, found in patches.items():
        for strength, adapter, _, offset, _ in found:
            patcher.add_patches({(f"{ROOT}.{key}", offset): adapter}, strength)
    for note in left_out:
        logging.warning("Quench: %s", note)
    if record is not None:
        record.notes += left_out
        change_plan(patcher)
    return patcher


def recognise(checkpoint: Checkpoint, saved: Mapping[str, object] | None) -> tuple[Source, Architecture]:
    names = _without_prefix(checkpoint)
    if saved is not None:
        architecture = Architecture.from_json(saved, checkpoint.path)
        return Source(checkpoint, lambda key: None if key.startswith(loras.PREFIX) else key), architecture
    if unet.MARKER in names.values():
        architecture = unet.unet_architecture(checkpoint, Source(checkpoint, names.get).stand_ins())
        table = comfy.utils.unet_to_diffusers(architecture.settings)
        return Source(checkpoint, lambda key: names.get(key) and table.get(names[key], key)), architecture
    family = family_of(checkpoint, list(names.values()))
    rules = family.rules if family else ()
    source = Source(checkpoint, lambda key: names.get(key) and renamed(names[key], rules))
    tensors = source.stand_ins()
    settings = comfy.model_detection.detect_unet_config(tensors, "", metadata=checkpoint.metadata)
    if settings is not None and family is not None:
        settings |= family.host_settings(checkpoint)
    cls = settings and matching_class(settings, tensors)
    if not cls:
        source.refuse_unreadable()
        raise _unknown(checkpoint)
    if family is not None and family.host_class:
        cls = getattr(comfy.supported_models, family.host_class)
    return source, Architecture(cls, cls(settings).unet_config)


def _without_prefix(checkpoint: Checkpoint) -> dict[str, str]:
    """The keys of the diffusion model. A full checkpoint has a text encoder and a VAE beside them."""
    keys = checkpoint.entries
    for prefix in (comfy.model_detection.unet_prefix_from_state_dict(keys), f"{ROOT}."):
        if inside := {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}:
            return inside | {key: key for key in _MARKERS if key in keys}
    return {key: key for key in keys}


def _unknown(checkpoint: Checkpoint) -> QuenchError:
    named = checkpoint.config.get("_class_name") or checkpoint.config.get("model_type")
    named = named or checkpoint.metadata.get("general.architecture")
    largest = max(checkpoint.entries, key=lambda key: math.prod(checkpoint.entries[key].shape))
    holds = f"a {named!s:.80}" if named else f"tensors such as {largest}"
    return QuenchError(
        f"{checkpoint.path} is not a diffusion model that Quench recognises: it holds {holds}. Text encoders, VAEs and "
        "LoRAs have their own loaders. For a new model, update ComfyUI and use the file that is made for it."
    )
