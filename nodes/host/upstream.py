"""Earlier nodes may hold layers of the input MODEL. On a forked MODEL they would run those, or be lost, unnoticed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import comfy.model_base
import comfy.model_patcher
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY, TORCH_COMPILE_KWARGS, set_torch_compile_wrapper
from torch import nn

from ...errors import QuenchError
from ...quant.tree import Copies
from .layers import host_layer_kind
from .record import KEY

_DEPTH = 6


def carry_over(patcher: Any, copies: Copies) -> None:
    """Point the stock compile node at the new tree, and refuse whatever else still holds the old one."""
    for wrapper in patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        keys = inspect.getclosurevars(wrapper).nonlocals.get("compiled_module_dict")
        if keys and TORCH_COMPILE_KWARGS in patcher.model_options:
            set_torch_compile_wrapper(patcher, keys=list(keys), **patcher.model_options[TORCH_COMPILE_KWARGS])
    if patcher.get_additional_models_with_key("multigpu"):
        raise _refusal("The multi-GPU node")
    old = {key for key, copy in copies.items() if any(host_layer_kind(child) for child in copy.modules())}
    for name, holder in _attached(patcher):
        if _holds(holder, old, _DEPTH, set()):
            raise _refusal(name)


def _refusal(name: str) -> QuenchError:
    return QuenchError(
        f"{name} comes before Quench Quantize and holds layers of the unquantized model, so it would be lost or "
        "would run those. Move that node after Quench Quantize."
    )


def _attached(patcher: Any) -> Iterator[tuple[str, Any]]:
    for key, injections in patcher.injections.items():
        yield "A bypass LoRA" if key == "bypass_lora" else f"The injection {key!r}", injections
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


def _holds(value: Any, old: set[int], depth: int, seen: set[int]) -> bool:
    # Many patches close over the whole MODEL only to read its settings.
    if isinstance(value, (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel, types.ModuleType, type)):
        return False
    if isinstance(value, nn.Module):
        return any(id(child) in old for child in value.modules())
    if depth == 0 or id(value) in seen:
        return False
    seen.add(id(value))
    container = isinstance(value, (dict, list, tuple, set))
    return any(_holds(part, old, depth - (not container), seen) for part in _parts(value))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple, set)):
        yield from list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a cell that is still empty
                yield cell.cell_contents
    else:
        yield from list(getattr(value, "__dict__", {}).values())
