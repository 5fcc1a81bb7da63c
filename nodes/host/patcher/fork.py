"""Give a MODEL its own module tree and patcher over the same tensors. The input is only read."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import uuid
from collections.abc import Iterator, Mapping

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch import nn

from ....quant.tree import Copies, copy_tree, frozen, rebind
from ..protocols import Books, Patcher
from . import detours
from .hooks import copy_before_hooks
from .layers import HostStorage
from .upstream import carry_over, has_patches
from .weights import is_packed

LOAD_STATE = frozenset(
    {
        "comfy_cast_weights",
        "comfy_force_cast_weights",
        "comfy_patched_weights",
        "current_weight_patches_uuid",
        "lowvram_patch_counter",
        "model_loaded_weight_memory",
        "model_lowvram",
        "model_offload_buffer_memory",
        "prev_comfy_cast_weights",
        "seed_key",
        "weight_lowvram_function",
        "bias_lowvram_function",
        "dynamic_vbars",
        "dynamic_pins",
        "dynamic_patchers",
        *("quench_branched", "quench_loras", "quench_pages", "quench_pin", "quench_resident"),
        *("_v", "_v_signature", "_v_weight", "_v_bias", "_v_block", "_pins", "_pin_state", "_prefetch"),
        *("_v_block_faulted", "_comfy_graph"),
    }
)

_SHARED = (torch.Tensor, enum.Enum, comfy.model_patcher.ModelPatcher)


def fork(base: Patcher, settings: Patcher | None = None, node: str = "Quench Quantize") -> Patcher:
    """A MODEL with the unpatched weights of `base`, and the patches and options of `settings` (default: `base`).

    Call `seal` once its layers are final.
    """
    settings = base if settings is None else settings
    model, books = base.get_clone_model_override()
    copies = _copy_model(model, books, base.hook_backup, base.offload_device)
    out = settings.clone(model_override=(copies[id(model)], ({}, {}, {}, set())))
    out.parent = None  # it would keep the float model alive
    out.patches_uuid, out.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    out.hook_backup, out.cached_hook_patches, out.current_hooks = {}, {}, None
    out.is_injected = False
    if settings.model is not model:  # what is bound to that tree must move too
        paths = dict(out.model.named_modules())
        copies |= {id(module): paths[name] for name, module in settings.model.named_modules() if name in paths}
    out.object_patches = rebind(out.object_patches, copies)
    with _ejected(model, settings.model):  # or a bypass LoRA would be copied as one that is in place already
        carry_over(out, copies, node)
    for old in {model, settings.model} if has_patches(out) else ():
        detours.remember(out, old, copies)
    return out


def seal(patcher: Patcher) -> None:
    """Count the weights again, and let the host copy them: the inherited factory would reload the float file."""
    patcher.size = 0
    copy_before_hooks(patcher)
    devices = patcher.load_device, patcher.offload_device
    patcher.cached_patcher_init = (_reinit, (*patcher.get_clone_model_override(), *devices))


def _reinit(
    model: nn.Module, books: Books, load: torch.device, offload: torch.device, disable_dynamic: bool = False
) -> Patcher:
    cls = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    out = cls(_copy_model(model, books, {}, offload)[id(model)], load, offload)
    if not out.is_dynamic():
        _settle_dtypes(out.model)
    return out


def _copy_model(
    model: nn.Module, books: Books, hook_backup: Mapping[str, tuple[torch.Tensor, torch.device]], device: torch.device
) -> Copies:
    """Another MODEL's patches may be in the shared tree right now, so read through the backups."""
    weights, buffers, objects, _ = books
    buffers = {key: value for key, value in buffers.items() if key.rpartition(".")[0] not in objects}  # a patch's own
    originals: dict[str, object] = {key: entry[0] for key, entry in hook_backup.items()}
    originals |= {key: entry.weight for key, entry in weights.items()} | buffers | objects
    with _ejected(model):
        copies = copy_tree(model, originals, LOAD_STATE.__contains__)
    settings: dict[int, object] = {}
    for path, module in copies[id(model)].named_modules():
        _own_settings(vars(module), f"{path}." if path else "", objects, settings)
    for module in copies.values():
        state = vars(module)
        for name in [name for name, value in state.items() if value is comfy.utils.ATTR_UNSET]:
            del state[name]
        state.update({name: [] for name in ("weight_function", "bias_function") if name in state})
        if isinstance(module, HostStorage):
            module.quench_set_branch("load", [], device)
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and tensor.device != device and not tensor.is_meta:
                _replace(module, name, tensor.to(device))
    vars(copies[id(model)]).update(device=device, current_patcher=None)
    return copies


@contextlib.contextmanager
def _ejected(*models: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for loaded in comfy.model_management.current_loaded_models:
            if loaded.model is not None and any(loaded.model.model is model for model in models):
                stack.enter_context(loaded.model.use_ejected())
        yield


def _own_settings(
    state: dict[str, object], prefix: str, originals: dict[str, object], copies: dict[int, object]
) -> None:
    """Object patches reach into a module's objects of settings too, as Flux KV Cache does into `params`."""
    for name, value in state.items():
        if callable(value) or isinstance(value, _SHARED) or not hasattr(value, "__dict__"):
            continue
        if dataclasses.is_dataclass(value) or type(value).__module__.partition(".")[0] in ("comfy", "types"):
            if id(value) not in copies:
                copy, path = copies.setdefault(id(value), value.__new__(value.__class__)), f"{prefix}{name}."
                fields = {field: originals.get(path + field, current) for field, current in vars(value).items()}
                vars(copy).update(item for item in fields.items() if item[1] is not comfy.utils.ATTR_UNSET)
                _own_settings(vars(copy), path, originals, copies)
            state[name] = copies[id(value)]


def _settle_dtypes(model: nn.Module) -> None:
    """A dynamic load leaves tensors in the file's dtype and casts as it goes; the other patcher does not."""
    for module in model.modules():
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            dtype = getattr(module, f"{name}_comfy_model_dtype", None)
            if tensor is not None and dtype not in (None, tensor.dtype):
                _replace(module, name, tensor.to(dtype))
            elif tensor is None or is_packed(tensor) or torch.is_inference_mode_enabled():
                continue
            elif tensor.is_inference():
                _replace(module, name, tensor.clone())  # for training, whose backward cannot keep the original


def _replace(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    if name in module._parameters:
        module._parameters[name] = frozen(tensor)
    else:
        module._buffers[name] = tensor
