"""Present a block's arguments so that one graph serves every block, prompt and size."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.fx.experimental.sym_node import DynamicInt

from ..families.record import Arguments
from .blocks import find_blocks
from .flatten import fields_of, from_fields

Leaf = Callable[[str, object], object]  # is told the name of the argument that holds the value

_LARGEST_COUNT = 1 << 31
_kinds: dict[type, bool] = {}


def takes_tokens(block: nn.Module) -> bool:
    """Whether it is one of the host's transformer blocks. Other programs' may keep state in their arguments.

    A part that holds blocks is none: the patches around them run inside it.
    """
    if (kind := type(block)) not in _kinds:
        convolves = any(isinstance(module, (nn.Conv2d, nn.Conv3d)) for module in block.modules())
        _kinds[kind] = kind.__module__.startswith("comfy.") and not convolves and not find_blocks(block)
    return _kinds[kind]


def by_name(block: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> tuple[tuple[object, ...], Arguments]:
    """Unless its forward takes *args."""
    names = _positions(type(block).forward)
    return (args, kwargs) if len(args) > len(names) else ((), dict(zip(names, args, strict=False)) | kwargs)


def mapped(
    leaf: Leaf, args: tuple[object, ...], kwargs: Arguments, lists: bool = True
) -> tuple[tuple[object, ...], Arguments]:
    """Through tuples and records. A block may write into a dict, so those stay as they are, and `lists` may too."""

    def through(name: str, value: Any) -> Any:
        if type(value) is tuple or (lists and type(value) is list):
            return type(value)([through(name, item) for item in value])
        if (changed := leaf(name, value)) is not value or (fields := fields_of(value)) is None:
            return changed
        return from_fields(type(value), {key: through(name, item) for key, item in fields.items()})

    return through("", args), {name: through(name, value) for name, value in kwargs.items()}


def varying_dims(name: str, tensor: torch.Tensor) -> tuple[int, ...]:
    """All that may count samples or tokens. One that is a width after all meets a weight, which fixes it."""
    if tensor.ndim > 3 and tensor.shape[-2:] == (2, 2):  # a rotation for each pair of channels
        return tuple(range(tensor.ndim - 3))
    ends_in_width = tensor.ndim < 4 and tensor.is_floating_point() and "mask" not in name
    return tuple(range(tensor.ndim - ends_in_width))


def is_count(value: object) -> TypeGuard[int]:
    """As with sizes, 0 and 1 are constants."""
    return type(value) is int and 1 < value < _LARGEST_COUNT


def varying(name: str, value: object) -> object:
    """A count or a tensor, marked as what will change. A tensor also gets the one memory layout."""
    if is_count(value):
        return DynamicInt(value)
    if type(value) is not torch.Tensor or value.requires_grad:
        return value
    if any(step == 0 and size > 1 for step, size in zip(value.stride(), value.shape, strict=True)):
        value = as_argument(value)  # written out, a broadcast mask could fill the card
    else:
        if value.storage_offset() or not value.is_contiguous():
            value = value.clone(memory_format=torch.contiguous_format)
        value = as_argument(value.view(-1).view(value.shape))  # until now, a dimension of size 1 had any stride
    torch._dynamo.maybe_mark_dynamic(value, list(varying_dims(name, value)))
    return value


def as_argument(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with no history: the compiler tells parameters, views and inference tensors apart.

    Nor has it an offset. One that differs between blocks becomes a variable, and kernels then assume no alignment.
    """
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return tensor.detach()
    offset = tensor.storage_offset()
    if offset and tensor.device.type in ("cpu", "cuda"):  # elsewhere a storage is a handle, not an address
        storage, offset = tensor.untyped_storage()[offset * tensor.element_size() :], 0
    elif torch.is_inference_mode_enabled() and not tensor.is_inference():
        storage = tensor.untyped_storage()
    else:
        return tensor.detach()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, offset, tensor.shape, tensor.stride())


@functools.cache
def signature(forward: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(forward)


@functools.cache
def _positions(forward: Callable[..., object]) -> list[str]:
    parameters = list(signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
