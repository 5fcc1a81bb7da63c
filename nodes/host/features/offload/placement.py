"""Have the host load a MODEL without its streamed blocks."""

# mypy: disable-error-code="safe-super"
from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, cast

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP
from torch import nn

from .....compile.blocks import find_blocks
from .....errors import QuenchError
from .....quant.tree import frozen
from ...call.plan import plan_of
from ...patcher.layers import HostStorage, casts_weights
from ...patcher.mixins import PatcherMixin, mix_in
from ...protocols import HostLayer, LoadEntry, Patcher
from .choice import OffloadLimits, resident_blocks

KEY = "quench_offload"
RAM = torch.device("cpu")


class Placement(NamedTuple):
    blocks: tuple[str, ...]
    streamed: dict[str, int]  # bytes, by block
    resident_bytes: int

    @property
    def buffer_bytes(self) -> int:
        return 2 * max(self.streamed.values(), default=0)


class _Limited(Protocol):
    """The Offload feature; feature.py imports this file."""

    limits: OffloadLimits


def movable(block: nn.Module, prefix: str = "") -> Iterator[tuple[str, HostLayer]]:
    """The layers that can fetch their own weights, and so also work when something calls them outside their block."""
    for name, layer in block.named_modules(prefix=prefix):
        if casts_weights(layer) and not _has_layers(layer):
            yield name, layer


def _has_layers(module: nn.Module) -> bool:
    return any(list(child.parameters()) for child in module.children())


def placement_of(patcher: Patcher) -> Placement:
    """It is settled late, as quantizing and LoRAs may follow the node."""
    feature = cast("_Limited | None", plan_of(patcher).features.get("offload"))
    key = (patcher.patches_uuid, feature)
    if vars(patcher).get("_quench_placement", (None,))[0] != key:
        vars(patcher)["_quench_placement"] = (key, _place(patcher, feature))
    return vars(patcher)["_quench_placement"][1]


def _place(patcher: Patcher, feature: _Limited | None) -> Placement:
    blocks = find_blocks(patcher.model.diffusion_model)
    if feature is None or patcher.load_device == RAM:
        return Placement(tuple(blocks), {}, patcher.model_size())
    weights = {
        name: [weight for _, layer in movable(block) for weight in layer.parameters()] for name, block in blocks.items()
    }
    sizes = {name: sum(weight.nbytes for weight in tensors) for name, tensors in weights.items()}
    fixed = patcher.model_size() - sum(sizes.values())  # with the side branches, which stay on the device
    resident = resident_blocks(sizes, fixed, feature.limits)
    streamed = {
        name: comfy.memory_management.vram_aligned_size(weights[name]) for name in blocks if name not in resident
    }
    return Placement(tuple(blocks), streamed, fixed + sum(sizes[name] for name in resident))


def _streamed_layers(patcher: Patcher) -> Iterator[tuple[str, HostLayer]]:
    for name in placement_of(patcher).streamed:
        yield from movable(patcher.model.diffusion_model.get_submodule(name), f"diffusion_model.{name}")


class LeavesBlocksOut(PatcherMixin):
    """Mixed in ahead of the patcher's own class."""

    def partially_load(self, *args: Any, **kwargs: Any) -> int | None:
        try:
            placement_of(self)  # now, as a quantized MODEL hides its LoRAs while it loads
        except QuenchError:
            self.detach()  # the host has already stopped tracking what a sibling left on the device
            raise
        return super().partially_load(*args, **kwargs)

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
        **kwargs: object,
    ) -> None:
        if self.is_dynamic():
            _refuse_pages(self)
        elif reserved := placement_of(self).buffer_bytes:
            lowvram_model_memory = math.inf if full_load else max(lowvram_model_memory - reserved, 0.1)
            full_load = False  # that would move the whole model
        return super().load(device_to, lowvram_model_memory, force_patch_weights, full_load, **kwargs)

    def _load_list(self, *args: object, **kwargs: object) -> list[LoadEntry]:
        hidden = {} if self.is_dynamic() else dict(_streamed_layers(self))
        return [entry for entry in super()._load_list(*args, **kwargs) if entry[-3] not in hidden]


class _NoPages:
    """In place of dynamic VRAM's address range. No fault succeeds, so the host streams the layer on every call."""

    base_addr = 0

    def get_watermark(self) -> int:
        return -1

    def fault(self, offset: int, size: int) -> None:
        return None

    def unpin(self, offset: int, size: int) -> None:
        pass


def _refuse_pages(patcher: Patcher) -> None:
    """Other streamed blocks take a new range: gaps in the old one waste pages, and it is no longer than the card."""
    layers = [layer for layer in patcher.model.modules() if "_v" in vars(layer)]
    streamed = {layer for _, layer in _streamed_layers(patcher)}
    if any(isinstance(layer._v[0], _NoPages) != (layer in streamed) for layer in layers):
        patcher.partially_unload(None, 1e32)  # all of it; comfy-aimdo takes no infinity
        for layer in patcher.model.modules():
            for name in ("_v", "_v_signature", "_v_weight", "_v_bias", "_v_block"):
                vars(layer).pop(name, None)
        patcher.model.dynamic_vbars.pop(patcher.load_device, None)
    for layer in streamed:
        vars(layer).setdefault("_v", (_NoPages(), 0, 0))


def _settle_in_ram(patcher: Patcher, device: torch.device, *_: object) -> None:
    """Patch each streamed layer once, exactly as if it stayed on the device, and then put it away."""
    if patcher.is_dynamic() or not placement_of(patcher).streamed:
        return
    for name, layer in _streamed_layers(patcher):
        comfy.model_patcher.wipe_lowvram_weight(layer)
        layer.prev_comfy_cast_weights, layer.comfy_cast_weights = layer.comfy_cast_weights, True
        layer.comfy_force_cast_weights = patcher.force_cast_weights
        layer.weight_function = list(patcher.weight_wrapper_patches.get(f"{name}.weight", ()))
        layer.bias_function = list(patcher.weight_wrapper_patches.get(f"{name}.bias", ()))
        comfy.model_patcher.move_weight_functions(layer, device)
        if vars(layer).get("comfy_patched_weights"):
            continue
        keys = [f"{name}.{key}" for key, _ in layer.named_parameters()]
        for key in keys:
            patcher.unpin_weight(key)
            patcher.patch_weight_to_device(key, device_to=device)
        layer.to(RAM)
        if isinstance(layer, HostStorage):
            layer.quench_branch = layer.quench_branch.to(device)
        for key in keys:
            patcher.pin_weight_to_device(key)
        layer.comfy_patched_weights = True
    _bring_the_rest(patcher.model, device)
    patcher.model.model_lowvram = True
    patcher.model.model_offload_buffer_memory += placement_of(patcher).buffer_bytes
    management.soft_empty_cache()


def _bring_the_rest(model: nn.Module, device: torch.device) -> None:
    """Only a full load moves a module's parameters if it has layers too, as Wan's blocks have their modulation."""
    for module in model.modules():
        if _has_layers(module):
            own = module.named_parameters(recurse=False)
            module._parameters.update({name: frozen(value.to(device)) for name, value in own if value.device != device})


def leave_blocks_out(patcher: Patcher) -> None:
    mix_in(patcher, LeavesBlocksOut, KEY)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_LOAD, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_LOAD, KEY, _settle_in_ram)
