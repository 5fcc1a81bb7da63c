"""Present a block's arguments so that one graph serves every block, prompt and size."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import families

Dims = Mapping[str, tuple[int, ...]]  # for each argument, the dimensions that vary


def varying_dims(block: nn.Module) -> Dims | None:
    """None for a block class that is not in the table."""
    return families.BLOCK_ARGUMENTS.get(f"{type(block).__module__}.{type(block).__qualname__}")


def by_name(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """For a class in the table, none of which takes *args."""
    return dict(zip(_positions(type(block).forward), args, strict=False)) | kwargs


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


def varying(value: Any, dims: tuple[int, ...]) -> Any:
    """Tensors in one memory layout, with `dims` marked as sizes that will change."""
    if isinstance(value, (tuple, list)):
        return type(value)(varying(item, dims) for item in value)
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(**{name: varying(getattr(value, name), dims) for name in value.__dataclass_fields__})
    if type(value) is not torch.Tensor or value.requires_grad:
        return value
    if value.storage_offset() or not value.is_contiguous():
        value = value.clone(memory_format=torch.contiguous_format)
    value = as_argument(value.view(-1).view(value.shape))  # the stride of a dimension of size 1 is arbitrary until now
    torch._dynamo.maybe_mark_dynamic(value, [dim for dim in dims if dim < value.ndim])
    return value


@functools.cache
def signature(forward: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(forward)


@functools.cache
def _positions(forward: Callable[..., Any]) -> list[str]:
    return list(signature(forward).parameters)[1:]
