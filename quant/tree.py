"""A second module tree over the same tensors, so that the first is never changed."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import QuenchError
from .references import holds

Copies = dict[int, nn.Module]  # by the id of the original


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    with torch.inference_mode(tensor.is_inference()):  # or a tensor subclass would fail to detach, now or later
        return nn.Parameter(tensor.detach(), requires_grad=False)


def copy_tree(
    root: nn.Module, originals: Mapping[str, object] | None = None, drop: Callable[[str], bool] = lambda name: False
) -> Copies:
    """New modules and parameters for `root` and everything in it. Parameters need no gradient.

    `originals` holds, by dotted path, values to copy in place of those that are there now. Attributes for which
    `drop` is true are left out.
    """
    copies: Copies = {}
    _copy(root, "", originals or {}, drop, copies, {})
    for module in copies.values():
        for name, value in list(vars(module).items()):
            value = rebind(value, copies)
            if is_own_method(module, name, value):
                del vars(module)[name]  # it would hide the method that the layer gets when it is quantized
            else:
                vars(module)[name] = value
    return copies


def own_copy(root: nn.Module) -> nn.Module:
    """`copy_tree` for the Python API. It refuses a module whose copy would go on calling the original."""
    copies = copy_tree(root)
    for name, module in copies[id(root)].named_modules():
        if holds([vars(module).get(call) for call in ("forward", "_compiled_call_impl")], copies):
            raise QuenchError(
                f"{name or 'The module'} is wrapped by torch.compile, a decorator or a hook that would go on calling "
                "the original. Apply Quench first, and wrap its result."
            )
    return copies[id(root)]


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """Whether an instance attribute only repeats the class's method, as a patch that was undone leaves it."""
    bound = isinstance(value, types.MethodType) and value.__self__ is module
    return bound and value.__func__ is getattr(type(module), name, None)


def rebind(value: Any, copies: Copies) -> Any:
    """`value` with the copies in place of the modules that it holds or is bound to. Containers are copied."""
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) is functools.partial:
        return functools.partial(rebind(value.func, copies), *rebind(value.args, copies), **value.keywords)
    if type(value) in (list, tuple, set):
        return type(value)(rebind(item, copies) for item in value)
    if type(value) in (dict, collections.OrderedDict):
        return type(value)((key, rebind(item, copies)) for key, item in value.items())
    return value


def _copy(
    module: nn.Module,
    prefix: str,
    originals: Mapping[str, object],
    drop: Callable[[str], bool],
    copies: Copies,
    parameters: dict[int, nn.Parameter],
) -> None:
    if id(module) in copies:
        return
    new = copies[id(module)] = object.__new__(type(module))

    def read(store: Mapping[str, object]) -> dict[str, Any]:
        return {name: originals.get(prefix + name, value) for name, value in store.items()}

    vars(new).update({name: value for name, value in read(vars(module)).items() if not drop(name)})
    vars(new).update(_buffers=read(module._buffers), _modules=read(module._modules), _parameters={})
    for name, value in read(module._parameters).items():
        if value is not None and id(value) not in parameters:  # tied weights stay tied
            parameters[id(value)] = frozen(value)
        new._parameters[name] = None if value is None else parameters[id(value)]
    for name, child in new._modules.items():
        if child is not None:
            _copy(child, f"{prefix}{name}.", originals, drop, copies, parameters)
