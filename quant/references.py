"""Find where a patch, however it is wrapped, holds modules of a tree that was copied, and point it at the copies."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import types
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")

_DEPTH = 6  # objects, not counting the containers between them
_FLAT = (dict, list, tuple, set, types.CellType)
_CLOSED = (types.ModuleType, type, torch.Tensor, types.FrameType, types.CodeType)


def holds(value: object, modules: Container[int], harmless: tuple[type, ...] = ()) -> bool:
    """`modules` are ids. The search does not look into objects of the `harmless` types."""
    return id(value) in _search(value, modules, harmless)[1]


def rebound(value: T, copies: Mapping[int, nn.Module], harmless: tuple[type, ...] = ()) -> T:
    """A copy of all in `value` that leads to an original. The rest is shared, and `value` stays as it is."""
    seen, holders = _search(value, copies, harmless)
    memo: dict[int, Any] = {key: found for key, found in seen.items() if key not in holders}
    memo |= {key: copies[key] for key in holders if key in copies}
    # deepcopy takes functions and their cells for constants. They get shells first, as they may refer to each other.
    cells, functions, methods = (
        [seen[key] for key in holders if type(seen[key]) is kind]
        for kind in (types.CellType, types.FunctionType, types.MethodType)
    )
    memo |= {id(cell): types.CellType() for cell in cells}
    for old in functions:
        closure = tuple(memo[id(cell)] for cell in old.__closure__ or ())
        new = memo[id(old)] = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, closure)
        new.__qualname__, new.__module__ = old.__qualname__, old.__module__
    for method in sorted(methods, key=lambda method: id(method.__self__) not in copies):
        memo[id(method)] = _bound(method, memo[id(method.__func__)], copy.deepcopy(method.__self__, memo))
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for old in functions:
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(memo[id(old)], name, copy.deepcopy(getattr(old, name), memo))
    return copy.deepcopy(value, memo)


def _bound(method: types.MethodType, function: Callable[..., object], owner: object) -> Callable[..., object]:
    """A layer's own method is looked up when it is called, as quantizing gives the copy another class."""
    name = getattr(function, "__name__", "")
    if isinstance(owner, nn.Module) and getattr(type(method.__self__), name, None) is method.__func__:
        return functools.partial(_call_method, owner, name)
    return types.MethodType(function, owner)


def _call_method(owner: nn.Module, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _search(value: object, modules: Container[int], harmless: tuple[type, ...]) -> tuple[dict[int, Any], set[int]]:
    """By id: all that was seen, and what of it leads to one of the modules."""
    seen, parents = {id(value): value}, collections.defaultdict(list)
    queue = collections.deque([(value, _DEPTH)])
    while queue:
        holder, depth = queue.popleft()
        if id(holder) in modules or isinstance(holder, (*_CLOSED, *harmless)):
            continue
        if (depth := depth - (not isinstance(holder, _FLAT))) < 0:
            continue
        for part in _parts(holder):
            parents[id(part)].append(id(holder))
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append((part, depth))
    holders, rest = set(), [key for key in seen if key in modules]
    while rest:
        if (key := rest.pop()) not in holders:
            holders.add(key)
            rest += parents[key]
    return seen, holders


def _parts(value: object) -> list[object]:
    if isinstance(value, types.FunctionType):  # without its globals
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, value.__dict__]
    return gc.get_referents(value)
