"""What a quantized MODEL's patcher does differently: it keeps adapters out of the codes, and counts their memory.

Every method calls the host's own, showing it only the patches that should be merged. The side branch is kept on the
layer, like a merged weight, so a LoRA holds with or without our wrapper.
"""

# mypy: disable-error-code="safe-super"
from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Iterator
from typing import Any, NoReturn

import comfy.hooks
import comfy.utils
import torch
from torch import nn

from ....errors import QuenchError
from ..contract import PIN_SUBSETS
from ..protocols import Patcher
from . import lora, pins
from .branches import Branched, Loras, PagedBranches
from .layers import HostStorage
from .mixins import PatcherMixin, mix_in
from .record import KEY, known_record, record_of
from .weights import CANNOT_SAVE, Exported, is_packed


class KeepsCodes(PatcherMixin):
    """Mixed in ahead of the patcher's own class."""

    patches: dict[str, list[lora.Patch]]
    _needed: tuple[Hashable, int] = (None, 0)  # the bytes of the side branches, and for which patches
    _large: tuple[Hashable, Container[str]] = (None, ())
    _held: dict[str, list[lora.Patch]] | None = None  # the patches of quantized weights, while the host loads

    def load(
        self, device_to: torch.device | None = None, lowvram_model_memory: float = 0, *args: object, **kwargs: object
    ) -> None:
        for key, patches in self.patches.items():
            lora.check_finite(patches, key)
        budget = max(lowvram_model_memory - self._branches_needed(), 0.1) if lowvram_model_memory else 0
        unmerged = _unmerged_pages(self.model)
        with self._holding_patches():
            result = super().load(device_to, budget, *args, **kwargs)
        if self.is_dynamic():
            pins.lend_pins(self.model)
            for layer, (pages, _) in _unmerged_pages(self.model).items():  # the host would send all again for a LoRA
                if layer in unmerged and unmerged[layer][0] is pages:
                    layer._v_signature = unmerged[layer][1]
        return result

    def partially_load(
        self, device_to: torch.device | None, extra_memory: float = 0, *args: object, **kwargs: object
    ) -> int | None:
        if extra_memory > 0:  # the host adds the weights that it has loaded, to get the budget for everything
            extra_memory += self._branches_loaded()
        return super().partially_load(device_to, extra_memory, *args, **kwargs)

    def partially_unload(
        self, device_to: torch.device | None, memory_to_free: float = 0, *args: object, **kwargs: object
    ) -> int:
        before = self._branches_loaded()
        with contextlib.nullcontext() if self.is_dynamic() else self._holding_patches():
            freed = super().partially_unload(device_to, memory_to_free, *args, **kwargs)
        if freed < memory_to_free and self._pages is not None:
            self._pages.evict()
        return freed + before - self._branches_loaded()

    def model_size(self) -> int:
        """While the host loads, it deals with the weights alone."""
        return super().model_size() + (self._branches_needed() if self._held is None else 0)

    def loaded_size(self) -> int:
        return super().loaded_size() + self._branches_loaded()

    def clone(self, *args: Any, **kwargs: Any) -> Patcher:
        clone = super().clone(*args, **kwargs)
        clone.size = weight_bytes(self)
        return clone

    def pin_weight_to_device(self, key: str) -> None:
        if (layer := self._quantized(key)) is None or (pin := pins.pin_of(layer)) is None:
            super().pin_weight_to_device(key)
        elif pin.pin():
            self.pinned.add(key)
        else:
            del layer.quench_pin

    def unpin_weight(self, key: str) -> None:
        layer = self._quantized(key)
        if layer is not None and (pin := vars(layer).pop("quench_pin", None)) is not None:
            pin.unpin()
            self.pinned.discard(key)
        super().unpin_weight(key)

    def unregister_inactive_pins(self, ram_to_unload: float, *args: object, **kwargs: object) -> int:
        freed = super().unregister_inactive_pins(ram_to_unload, *args, **kwargs)
        return freed + pins.unpin_layers(self.model, ram_to_unload - freed)

    def partially_unload_ram(self, ram_to_unload: float, *args: Any, **kwargs: Any) -> int:
        """Packed weights cannot be freed, but unpinned they can be swapped out."""
        freed = super().partially_unload_ram(ram_to_unload, *args, **kwargs)
        if self.is_dynamic() and {*kwargs.get("subsets", args[0] if args else PIN_SUBSETS)} & {*PIN_SUBSETS}:
            pins.unpin_layers(self.model, ram_to_unload - freed)
        return freed

    def patch_weight_to_device(
        self, key: str, device_to: torch.device | None = None, *args: object, **kwargs: object
    ) -> torch.Tensor | None:
        layer = self._quantized(key)
        if layer is not None and self._held is not None and key not in self.patches:
            if kwargs.get("force_cast"):  # dynamic VRAM moves small layers this way; the host would round them again
                self.backup.setdefault(key, _Backup(layer.weight))
                return comfy.utils.set_attr_param(self.model, key, layer.weight.to(device_to))
            if key in self._held:
                self._settle(key, layer, self._held[key], resident=True)
                return None
        weight = super().patch_weight_to_device(key, device_to, *args, **kwargs)
        return Exported.of(weight) if kwargs.get("return_weight") and is_packed(weight) else weight

    @torch.inference_mode()  # `POST /free` calls it outside, where the host would copy every weight that it restores
    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self._clear("load")
        return super().unpatch_model(device_to, unpatch_weights)

    def patch_hook_weight_to_device(
        self, hooks: object, combined_patches: dict[str, list[lora.Patch]], key: str, **kwargs: object
    ) -> None:
        layer = self._quantized(key)
        if layer is not None and key in combined_patches and not self.is_dynamic():
            lora.check_finite(combined_patches[key], key)
            parts = self._split(key, layer, combined_patches[key], resident=False)  # hooks change at every step
            if parts.merged:
                super().patch_hook_weight_to_device(hooks, {key: parts.merged}, key, **kwargs)
            return self._set_branch(layer, "hooks", parts.side, layer.quench_branch.device)
        return super().patch_hook_weight_to_device(hooks, combined_patches, key, **kwargs)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        self._clear("hooks")

    @property
    def hook_mode(self) -> object:
        return comfy.hooks.EnumHookMode.MinVram  # the other mode caches float weights and copies them over ours

    @hook_mode.setter
    def hook_mode(self, mode: object) -> None:
        pass

    def model_state_dict_for_saving(self, *args: object, **kwargs: object) -> NoReturn:
        raise QuenchError(CANNOT_SAVE)

    @property
    def _pages(self) -> PagedBranches | None:
        return vars(self.model).get("quench_pages")

    @property
    def _version(self) -> Hashable:
        return self.patches_uuid, len(self.patches), record_of(self)

    def too_large(self) -> Container[str]:
        """The keys whose adapters are merged for their size."""
        if self._held is None and self._large[0] != self._version:
            shapes = {key: tuple(layer.weight.shape) for key, layer in self._patched_layers().items()}
            self._large = self._version, lora.too_large(self.patches, shapes, known_record(self).options.lora)
        return self._large[1]

    def _branches_needed(self) -> int:
        """The bytes of the side branches when the whole MODEL is loaded."""
        if self._needed[0] != (patches := self._version):
            layers = self._patched_layers().items()
            sides = ((self._split(k, each, self.patches[k], not self.is_dynamic()).side, each) for k, each in layers)
            self._needed = patches, sum(lora.branch_bytes(side, layer.weight) for side, layer in sides)
        return self._needed[1]

    def _branches_loaded(self) -> int:
        if self._pages is not None:
            return self._pages.loaded_size()
        layers = vars(self.model).get("quench_branched", {}).get("load", ())
        return sum(lora.branch_bytes(each.quench_loras["load"], each.weight) for each in layers if each.quench_resident)

    def _patched_layers(self) -> dict[str, HostStorage]:
        return {key: layer for key in self.patches if (layer := self._quantized(key)) is not None}

    def _page(self, loras: Loras) -> None:
        """Like the host's own patches they stay attached after an unload, until a load brings others."""
        if (old := self._pages) is not None:
            if old.serves(loras, self.load_device):
                return
            del self.model.quench_pages
            old.detach()
        if loras:
            self.model.quench_pages = PagedBranches(loras, self.load_device)

    @contextlib.contextmanager
    def _holding_patches(self) -> Iterator[None]:
        """Hide the patches of quantized weights from the host."""
        everything, layers = self.patches, self._patched_layers()
        held = {key: everything[key] for key in layers}
        visible = {key: patches for key, patches in everything.items() if key not in held}
        dynamic = self.is_dynamic()
        self.too_large()  # while every patch is in view
        paged: dict[Branched, list[lora.Patch]] = {}
        for key, layer in layers.items() if dynamic else ():  # it pages layers by itself, and merges as it pages in
            parts = self._split(key, layer, held[key], resident=False)
            known_record(self).loras[key] = parts.label
            visible |= {key: parts.merged} if parts.merged else {}
            paged |= {layer: parts.side} if parts.side else {}
        self._page(paged)
        self.patches, self._held = visible, {} if dynamic else held
        try:
            yield
            for key, layer in layers.items():
                if not dynamic and not getattr(layer, "comfy_patched_weights", False):
                    self._settle(key, layer, held[key], resident=False)
        finally:
            self.patches, self._held = everything, None

    def _settle(self, key: str, layer: HostStorage, patches: list[lora.Patch], resident: bool) -> None:
        """Merge once what must be merged, and put the rest in the side branch."""
        if vars(layer).get("quench_resident") is resident:
            return
        parts = self._split(key, layer, patches, resident)
        device = self.load_device if resident else self.offload_device
        if parts.merged or key in self.backup:
            self.unpin_weight(key)
            if key in self.backup:
                comfy.utils.set_attr_param(self.model, key, self.backup.pop(key).weight)
            if parts.merged:
                visible, self.patches = self.patches, {key: parts.merged}
                try:
                    super().patch_weight_to_device(key, device_to=self.load_device)
                finally:
                    self.patches = visible
            if not resident:
                layer.to(device)
                self.pin_weight_to_device(key)
        self._set_branch(layer, "load", parts.side, device)
        layer.quench_resident = resident
        known_record(self).loras[key] = parts.label

    def _split(self, key: str, layer: HostStorage, patches: list[lora.Patch], resident: bool) -> lora.Split:
        record = known_record(self)
        side_branch = lora.wants_side_branch(layer.quench_specs, record.options.lora, resident, key in record.protected)
        # A weight wrapper must be handed the weight with its LoRAs in it.
        side_branch = side_branch and key not in self.weight_wrapper_patches
        return lora.split(patches, tuple(layer.weight.shape), side_branch, key not in self.too_large())

    def _set_branch(self, layer: HostStorage, source: str, patches: list[lora.Patch], device: torch.device) -> None:
        layer.quench_set_branch(source, patches, device, self.load_device)
        vars(self.model).setdefault("quench_branched", {}).setdefault(source, set()).add(layer)

    def _clear(self, source: str) -> None:
        for layer in vars(self.model).get("quench_branched", {}).pop(source, ()):
            layer.quench_set_branch(source, [], layer.quench_branch.device, self.load_device)
            if source == "load":
                vars(layer).pop("quench_resident", None)

    def _quantized(self, key: str) -> HostStorage | None:
        path, _, name = key.rpartition(".")
        layer = comfy.utils.get_attr(self.model, path) if path and name == "weight" else None
        return layer if isinstance(layer, HostStorage) else None


def _unmerged_pages(model: nn.Module) -> dict[HostStorage, tuple[object, bytes | None]]:
    """Dynamic VRAM's address and signature, for each packed layer into which it merges nothing."""
    states = {layer: vars(layer) for layer in model.modules() if isinstance(layer, HostStorage)}
    return {
        layer: (state["_v"], state.get("_v_signature"))
        for layer, state in states.items()
        if "_v" in state and not state.get("weight_lowvram_function") and not state.get("bias_lowvram_function")
    }


class _Backup:
    inplace_update = False

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight


def weight_bytes(patcher: Patcher) -> int:
    """The size of any MODEL without its side branches."""
    patcher.model_size()
    return patcher.size


def keep_codes(patcher: Patcher) -> None:
    mix_in(patcher, KeepsCodes, KEY)
