"""While a forked MODEL samples, a call of the input MODEL's layers goes to its own.

No search finds every patch that holds a layer: it may do so through the patcher, a global or a weak reference.
"""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

from torch import nn

from ....quant.tree import Copies
from ..protocols import Patcher

_KEY = "quench_detours"


class _OldTree(NamedTuple):
    model: weakref.ref[nn.Module]
    layers: list[tuple[weakref.ref[nn.Module], str]]  # with their paths


class _Detour:
    """Ahead of an old layer's class. It yields to the old MODEL if that samples too, as under a guider for two."""

    _quench_detour: tuple[
        nn.Module, weakref.ref[nn.Module], type
    ]  # the new layer, the old model and the layer's own class

    def _twin(self) -> nn.Module | None:
        twin, model, _ = self._quench_detour
        return twin if getattr(model(), "current_patcher", None) is None else None

    def forward(self, *args: object, **kwargs: object) -> object:
        twin = self._twin()
        return super().forward(*args, **kwargs) if twin is None else twin(*args, **kwargs)  # type: ignore[misc]


class _CastingDetour(_Detour):
    """A `forward` that was bound earlier is still the host's, which asks these."""

    @property
    def comfy_cast_weights(self) -> bool:
        own = vars(self).get("comfy_cast_weights", self._quench_detour[2].comfy_cast_weights)  # type: ignore[attr-defined]
        return own or self._twin() is not None

    @comfy_cast_weights.setter
    def comfy_cast_weights(self, value: bool) -> None:
        vars(self)["comfy_cast_weights"] = value

    def forward_comfy_cast_weights(self, *args: object, **kwargs: object) -> object:
        if (twin := self._twin()) is None:
            return super().forward_comfy_cast_weights(*args, **kwargs)  # type: ignore[misc]
        return type(twin).forward(twin, *args, **kwargs)  # not a patch on it, which may be the caller


def remember(patcher: Patcher, model: nn.Module, copies: Copies) -> None:
    """`model` is a tree from which the patcher's was copied."""
    paths = {id(module): path for path, module in patcher.model.named_modules()}
    layers = [
        (weakref.ref(module), paths[id(copies[id(module)])])
        for module in model.modules()
        if module._parameters and not module._modules and id(copies.get(id(module))) in paths
    ]
    trees = [tree for tree in patcher.get_attachment(_KEY) or () if tree.model() is not model]
    patcher.set_attachments(_KEY, (*trees, _OldTree(weakref.ref(model), layers)))


def open_detours(patcher: Patcher) -> None:
    if not (trees := patcher.get_attachment(_KEY)):
        return
    twins = dict(patcher.model.named_modules())
    for model, layers in trees:
        for reference, path in layers:
            layer, twin = reference(), twins.get(path)
            if layer is not None and twin not in (None, layer) and not isinstance(layer, _Detour):
                vars(layer)["_quench_detour"] = twin, model, type(layer)
                layer.__class__ = _with_detour(type(layer))  # type: ignore[arg-type]


def close_detours(patcher: Patcher) -> None:
    for tree in patcher.get_attachment(_KEY) or ():
        for reference, _ in tree.layers:
            if isinstance(layer := reference(), _Detour):
                layer.__class__ = vars(layer).pop("_quench_detour")[2]


@functools.cache
def _with_detour(cls: type) -> type:
    casts = hasattr(cls, "forward_comfy_cast_weights") and hasattr(cls, "comfy_cast_weights")
    return type(cls.__name__, (_CastingDetour if casts else _Detour, cls), {})
