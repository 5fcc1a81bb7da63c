"""The little that a quantized MODEL's patcher does differently: it keeps plain LoRAs out of the codes.

Every method calls the host's own, showing it only the patches that should be merged. The side branch is kept on the
layer, like a merged weight, so a LoRA holds with or without our wrapper.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import comfy.hooks
import comfy.utils
import torch

from ...errors import QuenchError
from . import lora
from .layers import HostStorage
from .mixins import mix_in
from .record import KEY, record_of
from .weights import CANNOT_SAVE


class KeepsCodes:
    """Mixed in ahead of the patcher's own class."""

    model: Any
    patches: dict[str, list[lora.Patch]]
    backup: dict[str, Any]
    weight_wrapper_patches: dict[str, Any]
    load_device: torch.device
    offload_device: torch.device
    _held: dict[str, list[lora.Patch]] | None = None  # the patches of quantized weights, while the host loads

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        with self._holding_patches() as reserved:
            budget = max(lowvram_model_memory - reserved, 0.1) if lowvram_model_memory else 0
            return super().load(device_to, budget, *args, **kwargs)  # type: ignore[misc]

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.is_dynamic() else self._holding_patches():  # type: ignore[attr-defined]
            return super().partially_unload(*args, **kwargs)  # type: ignore[misc]

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        layer = self._quantized(key)
        if layer is not None and self._held is not None and key not in self.patches:
            if kwargs.get("force_cast"):  # dynamic VRAM moves small layers this way; the host would round them again
                self.backup.setdefault(key, _Backup(layer.weight))
                return comfy.utils.set_attr_param(self.model, key, layer.weight.to(device_to))
            if key in self._held:
                return self._settle(key, layer, self._held[key], resident=True)
        return super().patch_weight_to_device(key, device_to, *args, **kwargs)  # type: ignore[misc]

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> Any:
        result = super().unpatch_model(device_to, unpatch_weights)  # type: ignore[misc]
        if unpatch_weights:
            self._clear("load")
        return result

    def patch_hook_weight_to_device(self, hooks: Any, combined_patches: dict[str, Any], key: str, **kwargs: Any) -> Any:
        layer = self._quantized(key)
        if layer is not None and key in combined_patches and not self.is_dynamic():  # type: ignore[attr-defined]
            parts = self._split(key, layer, combined_patches[key], resident=False)  # hooks change at every step
            self._set_branch(layer, "hooks", parts.side, layer.quench_branch.device)
            if not parts.merged:
                return None
            combined_patches = {key: parts.merged}
        return super().patch_hook_weight_to_device(hooks, combined_patches, key, **kwargs)  # type: ignore[misc]

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> Any:
        self._clear("hooks")
        return super().unpatch_hooks(*args, **kwargs)  # type: ignore[misc]

    @property
    def hook_mode(self) -> Any:
        return comfy.hooks.EnumHookMode.MinVram  # the other mode caches float weights and copies them over ours

    @hook_mode.setter
    def hook_mode(self, mode: Any) -> None:
        pass

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuenchError(CANNOT_SAVE)

    @contextlib.contextmanager
    def _holding_patches(self) -> Iterator[int]:
        """Hide the patches of quantized weights from the host. Gives the bytes that their side branches may need."""
        everything = self.patches
        layers = {key: layer for key in everything if (layer := self._quantized(key)) is not None}
        held = {key: everything[key] for key in layers}
        visible = {key: patches for key, patches in everything.items() if key not in held}
        dynamic, reserved = self.is_dynamic(), 0  # type: ignore[attr-defined]
        if dynamic:
            self._clear("load")
        for key, layer in layers.items():
            parts = self._split(key, layer, held[key], resident=not dynamic)
            reserved += sum(tensor.nbytes for patch in parts.side for tensor in patch[1].weights[:2])
            if dynamic:  # it pages layers in and out by itself, and merges as it pages in
                self._set_branch(layer, "load", parts.side, self.load_device)
                record_of(self).loras[key] = parts.label
                visible |= {key: parts.merged} if parts.merged else {}
        self.patches, self._held = visible, {} if dynamic else held
        try:
            yield reserved
            for key, layer in layers.items():
                if not dynamic and not getattr(layer, "comfy_patched_weights", False):
                    self._settle(key, layer, held[key], resident=False)
        finally:
            self.patches, self._held = everything, None

    def _settle(self, key: str, layer: Any, patches: list[lora.Patch], resident: bool) -> None:
        """Merge once what must be merged, and put the rest in the side branch."""
        if vars(layer).get("quench_resident") is resident:
            return
        parts = self._split(key, layer, patches, resident)
        device = self.load_device if resident else self.offload_device
        if parts.merged or key in self.backup:
            self.unpin_weight(key)  # type: ignore[attr-defined]
            if key in self.backup:
                comfy.utils.set_attr_param(self.model, key, self.backup.pop(key).weight)
            if parts.merged:
                visible, self.patches = self.patches, {key: parts.merged}
                try:
                    super().patch_weight_to_device(key, device_to=self.load_device)  # type: ignore[misc]
                finally:
                    self.patches = visible
            if not resident:
                layer.to(device)
                self.pin_weight_to_device(key)  # type: ignore[attr-defined]
        self._set_branch(layer, "load", parts.side, device)
        layer.quench_resident = resident
        record_of(self).loras[key] = parts.label

    def _split(self, key: str, layer: Any, patches: list[lora.Patch], resident: bool) -> lora.Split:
        record = record_of(self)
        side_branch = lora.wants_side_branch(
            layer.quench_specs, record.options.lora, resident, key in record.compensated
        )
        # A weight wrapper must be handed the weight with its LoRAs in it.
        return lora.split(patches, tuple(layer.weight.shape), side_branch and key not in self.weight_wrapper_patches)

    def _set_branch(self, layer: Any, source: str, patches: list[lora.Patch], device: torch.device) -> None:
        factors = [lora.factors(patch, tuple(layer.weight.shape)) for patch in patches]
        layer.quench_set_branch(source, factors, layer.weight.dtype, device)
        vars(self.model).setdefault("quench_branched", {}).setdefault(source, []).append(layer)

    def _clear(self, source: str) -> None:
        for layer in vars(self.model).get("quench_branched", {}).pop(source, ()):
            layer.quench_set_branch(source, [], layer.weight.dtype, layer.quench_branch.device)
            if source == "load":
                vars(layer).pop("quench_resident", None)

    def _quantized(self, key: str) -> Any:
        path, _, name = key.rpartition(".")
        layer = comfy.utils.get_attr(self.model, path) if path and name == "weight" else None
        return layer if isinstance(layer, HostStorage) else None


class _Backup:
    inplace_update = False

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight


def keep_codes(patcher: Any) -> None:
    mix_in(patcher, KeepsCodes, KEY)
