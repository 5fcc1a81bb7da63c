"""Keep hook LoRAs out of tensors that a forked MODEL does not own."""

# mypy: disable-error-code="safe-super"
from __future__ import annotations

import comfy.utils

from ..protocols import Patch, Patcher
from .layers import HostStorage
from .mixins import PatcherMixin, mix_in

KEY = "quench_hooks"


class CopiesBeforeHooks(PatcherMixin):
    """The host writes hooks into float tensors. A fork's are the input MODEL's too, or a file mapped read-only."""

    def patch_hook_weight_to_device(
        self, hooks: object, combined_patches: dict[str, list[Patch]], key: str, **kwargs: object
    ) -> None:
        _own(self, key)
        return super().patch_hook_weight_to_device(hooks, combined_patches, key, **kwargs)

    def patch_cached_hook_weights(self, cached_weights: object, key: str, **kwargs: object) -> None:
        _own(self, key)
        return super().patch_cached_hook_weights(cached_weights, key, **kwargs)


def _own(patcher: Patcher, key: str) -> None:
    layer, name = comfy.utils.resolve_attr(patcher.model, key)
    weight = getattr(layer, name)
    if getattr(weight, "quench_own", False) or (isinstance(layer, HostStorage) and name == "weight"):
        return
    if pinned := key in patcher.pinned:
        patcher.unpin_weight(key)
    comfy.utils.set_attr_param(patcher.model, key, weight.clone())
    getattr(layer, name).quench_own = True
    if pinned:
        patcher.pin_weight_to_device(key)


def copy_before_hooks(patcher: Patcher) -> None:
    mix_in(patcher, CopiesBeforeHooks, KEY)
