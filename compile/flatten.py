"""A block's call as a flat list of tensors, and a constant that describes the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, slice)
_PLAIN = (torch.Tensor, nn.Parameter, FakeTensor)

Shape = tuple[Any, ...]  # a nesting of containers, with its constants
Modes = tuple[torch.dtype | bool, torch.dtype, bool]


class Unsupported(Exception):
    """This call cannot run as a fixed graph. The text says why."""


def flatten(value: Any, tensors: list[torch.Tensor], path: str = "") -> Shape:
    """Appends the tensors in `value` to `tensors`."""
    if type(value) in _PLAIN:
        tensors.append(value)
        return (torch.Tensor,)
    if isinstance(value, _CONSTANTS) or getattr(value, "quench_stateless", False):
        return (None, repr(value) if isinstance(value, _CONSTANTS) else value.__qualname__, _Constant(value))
    if type(value) in (tuple, list):
        items: Iterable[tuple[object, object]] = enumerate(value)
    elif type(value) is dict:
        items = value.items()
    elif (fields := fields_of(value)) is not None:
        items = fields.items()
    else:
        raise Unsupported(
            f"{path.lstrip('.') or 'its result'} is a {type(value).__name__}, which a fixed graph cannot honour"
        )
    return (type(value), *((key, flatten(item, tensors, f"{path}.{key}")) for key, item in items))


def unflatten(shape: Shape, tensors: Iterator[torch.Tensor]) -> Any:
    kind, *items = shape
    if kind is torch.Tensor:
        return next(tensors)
    if kind is None:
        return items[1].value
    values = {key: unflatten(item, tensors) for key, item in items}
    return kind(values.values()) if kind in (tuple, list) else values if kind is dict else from_fields(kind, values)


def fields_of(value: object) -> dict[str, object] | None:
    """Of a record: a dataclass, or an object of the host's that has nothing but slots."""
    names = _field_names(type(value))  # type: ignore[arg-type]
    return None if names is None else {name: getattr(value, name) for name in names if hasattr(value, name)}


def from_fields(kind: type, fields: dict[str, object]) -> object:
    if dataclasses.is_dataclass(kind):
        return kind(**fields)
    record: object = object.__new__(kind)
    for name, value in fields.items():
        setattr(record, name, value)
    return record


@functools.cache
def _field_names(kind: type) -> Sequence[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return vars(kind).get("__slots__") if kind.__module__.startswith("comfy.") and kind.__base__ is object else None


@dataclasses.dataclass(frozen=True)
class _Constant:
    value: object = dataclasses.field(compare=False, repr=False)  # the text beside it does the comparing


def modes(device: torch.device) -> Modes:
    """Global settings that end up in a graph."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return autocast, torch.get_default_dtype(), torch.backends.cuda.matmul.allow_tf32


def weights_of(block: nn.Module) -> list[torch.Tensor]:
    """Everything that the block reads from its modules, in a fixed order. Its weights must be fetched."""
    found: list[Any] = []
    for module in block.modules():
        if (operands := module.__dict__.get("quench_operands")) is not None:
            if operands.dense is not None:
                raise Unsupported("another node's patch makes one of its weights on every call")
            found += [*operands.planes, operands.bias, operands.branch]
        else:
            found += [*module._parameters.values(), *module._buffers.values()]
    found = [tensor for tensor in found if tensor is not None]
    if odd := next((type(tensor) for tensor in found if type(tensor) not in _PLAIN), None):
        raise Unsupported(f"it holds a {odd.__name__} as a weight")
    return found


@contextlib.contextmanager
def with_weights(block: nn.Module, weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """Put `weights` in the places that `weights_of` reads."""
    remaining, undo = iter(weights), []

    def take(old: torch.Tensor | None) -> torch.Tensor | None:
        return None if old is None else next(remaining)

    try:
        for module in block.modules():
            state = vars(module)
            if (old := state.get("quench_operands")) is not None:
                undo.append((state, {"quench_operands": old}))
                planes = [take(plane) for plane in old.planes]
                state["quench_operands"] = old._replace(planes=planes, bias=take(old.bias), branch=take(old.branch))
                continue
            for store in (state["_parameters"], state["_buffers"]):
                undo.append((store, dict(store)))
                store.update({name: take(tensor) for name, tensor in store.items()})
        yield
    finally:
        for store, values in undo:
            store.update(values)
