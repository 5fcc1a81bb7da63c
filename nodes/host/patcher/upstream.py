"""Earlier nodes may hold layers of the input MODEL. On a forked MODEL they would run those, or be lost, unnoticed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

import comfy.model_base
import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY, TORCH_COMPILE_KWARGS, set_torch_compile_wrapper
from torch import nn

from ....errors import QuenchError
from ....quant.references import holds, rebound
from ....quant.tree import Copies
from ..protocols import Patcher
from .record import Shared

# Many patches close over the whole MODEL only to read its settings. detours.py serves those that call its layers.
_HARMLESS = (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel, Shared)
_PATCHES = ("injections", "object_patches", "weight_wrapper_patches", "model_options", "attachments")
_KEYED = ("wrappers", "callbacks")
_ON_MODULES = ("forward", "_forward_hooks", "_forward_pre_hooks")


def carry_over(patcher: Patcher, copies: Copies, node: str) -> None:
    """Point the patches at the new tree. The input MODEL keeps its own."""
    for wrapper in patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        keys = inspect.getclosurevars(wrapper).nonlocals.get("compiled_module_dict")
        if keys and TORCH_COMPILE_KWARGS in patcher.model_options:
            set_torch_compile_wrapper(patcher, keys=list(keys), **patcher.model_options[TORCH_COMPILE_KWARGS])
    if patcher.get_additional_models_with_key("multigpu"):
        raise QuenchError(
            f"The multi-GPU node comes before {node}, and has copied the input model. Move that node after {node}."
        )
    inner = {key: copy for key, copy in copies.items() if copy is not patcher.model}
    weighted = {key for key, copy in inner.items() if next(copy.parameters(), None) is not None}
    for key, value in patcher.object_patches.items():
        if isinstance(value, nn.Module) and holds(value, weighted, _HARMLESS):
            raise QuenchError(
                f"{_maker(value)} comes before {node}, and its object patch {key!r} moves layers of the input model "
                f"into another module, where they could not be found. Move that node after {node}."
            )
    places = [(vars(patcher), name) for name in _PATCHES]
    places += [(keyed, key) for name in _KEYED for keyed in getattr(patcher, name).values() for key in _theirs(keyed)]
    for module in patcher.model.modules():
        places += [(vars(module), name) for name in _ON_MODULES if vars(module).get(name)]
    held = [store[key] for store, key in places]
    try:  # at once, so that what two of them share stays shared
        moved = rebound(held, inner, _HARMLESS)
    except TypeError as error:
        raise QuenchError(
            f"{_maker(next(each for each in held if holds(each, inner, _HARMLESS)))} comes before {node}, and holds "
            f"layers of the input model in something that cannot be copied ({error}). Move that node after {node}."
        ) from error
    for (store, key), value in zip(places, moved, strict=True):
        store[key] = value


def has_patches(patcher: Patcher) -> bool:
    """Whether other nodes have left it any code that could call a layer."""
    options = patcher.model_options | patcher.model_options.get("transformer_options", {})
    found = [value for key, value in options.items() if key not in ("transformer_options", TORCH_COMPILE_KWARGS)]
    found += [value for key, value in patcher.object_patches.items() if key != "model_sampling"]
    found += [keyed[key] for name in _KEYED for keyed in getattr(patcher, name).values() for key in _theirs(keyed)]
    found += [*patcher.injections.values(), *patcher.weight_wrapper_patches.values()]
    found += [vars(module).get(name) for module in patcher.model.modules() for name in _ON_MODULES]
    return any(
        value and not isinstance(value, (str, int, float, torch.dtype)) for value in found if not torch.is_tensor(value)
    )


def _theirs(keyed: Mapping[str, object]) -> list[str]:
    return [key for key in keyed if key != COMPILE_KEY and not str(key).startswith("quench")]


def _maker(patch: object) -> str:
    """The nodes that are defined beside a patch, or beside the first function or object in it."""
    import nodes

    while isinstance(patch, (dict, list, tuple)) and patch:
        patch = list(patch.values() if isinstance(patch, dict) else patch)[-1]
    home = getattr(patch, "__module__", None)
    found = [name for name, cls in nodes.NODE_CLASS_MAPPINGS.items() if cls.__module__ == home]
    return f"The node {' or '.join(found[:5])}" if found else f"A node that brings a {type(patch).__name__} from {home}"
