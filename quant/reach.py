"""Whether a patch, however it is wrapped, still refers to modules of the tree that was copied."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

_DEPTH = 6


def holds(value: Any, modules: Container[int], harmless: tuple[type, ...] = ()) -> bool:
    """`modules` are ids. The search does not look into objects of the `harmless` types."""
    return _holds(value, modules, (*harmless, types.ModuleType, type), _DEPTH, set())


def _holds(value: Any, modules: Container[int], harmless: tuple[type, ...], depth: int, seen: set[int]) -> bool:
    if isinstance(value, harmless):
        return False
    if isinstance(value, nn.Module):
        return any(id(child) in modules for child in value.modules())
    if depth == 0 or id(value) in seen:
        return False
    seen.add(id(value))
    container = isinstance(value, (dict, list, tuple, set))
    return any(_holds(part, modules, harmless, depth - (not container), seen) for part in _parts(value))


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
