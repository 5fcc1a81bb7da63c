"""Keep the closures that a block is given out of its graphs.

Qwen-Image 2.1 makes one for each block and call, around a cache of keys and values. Traced, each would be a new graph.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeGuard

import torch

from ..families.record import Arguments

_given: ContextVar[dict[object, Callable[..., object]]] = ContextVar("quench_closures")


def has_closure(args: tuple[object, ...], kwargs: Arguments) -> bool:
    return any(map(_is_closure, (*args, *kwargs.values())))


@contextlib.contextmanager
def outside_graphs(args: tuple[object, ...], kwargs: Arguments) -> Iterator[tuple[tuple[object, ...], Arguments]]:
    """Yields the arguments with a stand-in for each closure: always the same function, at which a graph ends."""
    given = {key: value for key, value in (*enumerate(args), *kwargs.items()) if _is_closure(value)}
    token = _given.set(given)
    try:
        yield (
            tuple(_stand_in(index) if index in given else value for index, value in enumerate(args)),
            {name: _stand_in(name) if name in given else value for name, value in kwargs.items()},
        )
    finally:
        _given.reset(token)


def _is_closure(value: object) -> TypeGuard[Callable[..., object]]:
    return type(value) is functools.partial or (type(value) is types.FunctionType and bool(value.__closure__))


@functools.cache
def _stand_in(key: int | str) -> Callable[..., object]:
    return torch.compiler.disable(lambda *args, **kwargs: _given.get()[key](*args, **kwargs))
