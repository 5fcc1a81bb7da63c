"""Earlier nodes may hold layers of the input MODEL. On a forked MODEL they would run those, or be lost, unnoticed."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import comfy.model_base
import comfy.model_patcher
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY, TORCH_COMPILE_KWARGS, set_torch_compile_wrapper

from ...errors import QuenchError
from ...quant.reach import holds
from ...quant.tree import Copies
from .layers import host_layer_kind
from .record import KEY

# Many patches close over the whole MODEL only to read its settings.
_HARMLESS = (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel)


def carry_over(patcher: Any, copies: Copies, node: str) -> None:
    """Point the stock compile node at the new tree, and refuse whatever else still holds the old one."""
    for wrapper in patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        keys = inspect.getclosurevars(wrapper).nonlocals.get("compiled_module_dict")
        if keys and TORCH_COMPILE_KWARGS in patcher.model_options:
            set_torch_compile_wrapper(patcher, keys=list(keys), **patcher.model_options[TORCH_COMPILE_KWARGS])
    if patcher.get_additional_models_with_key("multigpu"):
        raise _refusal("The multi-GPU node", node)
    old = {key for key, copy in copies.items() if any(host_layer_kind(child) for child in copy.modules())}
    for name, holder in _attached(patcher):
        if holds(holder, old, _HARMLESS):
            raise _refusal(name, node)


def _refusal(name: str, node: str) -> QuenchError:
    return QuenchError(
        f"{name} comes before {node} and holds layers of the input model, so it would be lost or would run those. "
        f"Move that node after {node}."
    )


def _attached(patcher: Any) -> Iterator[tuple[str, Any]]:
    for key, injections in patcher.injections.items():
        yield "A bypass LoRA" if key == "bypass_lora" else f"The injection {key!r}", injections
    for name, module in patcher.model.named_modules():
        if "forward" in vars(module):
            yield f"A patch of {name}.forward", module.forward
    for key, value in patcher.object_patches.items():
        yield f"The object patch {key!r}", value
    for kind, keyed in (patcher.wrappers | patcher.callbacks).items():
        for key, functions in keyed.items():
            if key != KEY:
                yield f"The {kind} patch {key!r}", functions
    options = patcher.model_options
    for key, value in (options | options.get("transformer_options", {})).items():
        if key != "transformer_options":
            yield f"The model option {key!r}", value
