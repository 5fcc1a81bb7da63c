"""Find other packs' code in blocks. Workers get blocks without patches, and import the host's code afresh."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management
import folder_paths
from torch import nn

from .....compile.runner import INNER, is_runner
from .....quant.tree import is_own_method


def patched_forward(name: str, module: nn.Module) -> Iterator[str]:
    forward = vars(module).get("forward")
    while isinstance(forward, functools.partial) and _is_ours(forward.func):
        forward = forward.args[-1]  # what one of our wrappers has wrapped
    if is_runner(forward):
        forward = vars(module).get(INNER)
    if forward is not None and not is_own_method(module, "forward", forward):
        yield f"A patch of {name}.forward"


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("comfyui_quench.")


def patches_on(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[str]:
    for name, module in modules:
        if "forward" in vars(module):
            yield from patched_forward(name, module)
        hooks = module._forward_hooks, module._forward_pre_hooks
        if any(hooks) and not all(_is_ours(hook) for each in hooks for hook in each.values()):  # ours mark ranges
            yield f"A forward hook on {name}"


def replaced_code(blocks: Iterable[nn.Module]) -> Iterator[str]:
    """The `forward` of the host's classes, and the functions of the host's modules that those call."""
    classes = {cls for block in blocks for module in block.modules() for cls in type(module).__mro__}
    host = os.path.dirname(comfy.model_management.__file__) + os.sep
    packs = tuple(os.path.join(folder, "") for folder in folder_paths.get_folder_paths("custom_nodes"))
    waiting: list[types.FunctionType] = []
    for cls in classes:
        if cls.__module__.startswith("comfy.") and "forward" in vars(cls):
            waiting.append(vars(cls)["forward"])
            if not (file := _file_of(waiting[-1])).startswith(host):
                yield f"Another pack's {cls.__name__}.forward ({file})"
                return
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        for name in function.__code__.co_names:
            called: Any = function.__globals__.get(name)
            if (file := _file_of(called)).startswith(packs):
                yield f"Another pack's {function.__globals__['__name__']}.{name} ({file})"
            elif file.startswith(host) and called not in seen:
                seen.add(called)
                waiting.append(called)


def _file_of(function: object) -> str:
    return function.__code__.co_filename if isinstance(function, types.FunctionType) else "not a function"
