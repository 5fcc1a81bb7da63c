"""Launch a Triton kernel without Triton's binder, which takes longer than a small layer runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

Tensor = torch.Tensor
Ready = tuple[Callable[..., None], tuple[object, ...], tuple[object, ...]]  # the launcher, its head and its tail


class Watcher(Protocol):
    def allocated(self, tensor: Tensor) -> None: ...
    def launched(
        self, ready: Ready | None, grid: tuple[int, ...], tensors: Sequence[Tensor | None], sizes: tuple[int, ...]
    ) -> None:
        """`ready` is None unless the launch could be issued again from its pointers and sizes."""


watcher: ContextVar[Watcher | None] = ContextVar("quench_launch_watcher", default=None)

# On the current device, past the dispatcher, as in Inductor's code.
allocate: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the device of `like`, which must be the current one."""
    if not like.is_cuda:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    tensor = allocate(shape, strides, dtype)
    if watching := watcher.get():
        watching.allocated(tensor)
    return tensor


class Launch:
    """A kernel whose arguments are tensors, then sizes that vary, then `fixed` ones. It runs on the current device.

    Every call must bring tensors of the same dtypes, and None in the same places. `views` names the tensors, by
    position, whose bytes the kernel reads as another type. `layers` is the grid's second axis.
    """

    def __init__(
        self, function: Any, views: Mapping[int, torch.dtype] | None = None, layers: int = 1, /, **fixed: object
    ) -> None:
        self.function, self.views, self.layers, self.fixed = function, views or {}, layers, fixed
        self._ready: dict[object, Ready] = {}
        self._hinted: list[int] = []  # the sizes on whose values Triton specializes

    def __call__(
        self, programs: int, tensors: Sequence[Tensor | None], *sizes: int, descriptors: Sequence[object] = ()
    ) -> None:
        """Tensor descriptors, if the kernel takes any, come before the tensors."""
        pointers = [tensor if tensor is None else tensor.data_ptr() for tensor in tensors]
        aligned = not functools.reduce(operator.or_, filter(None, pointers), 0) & 15
        ready, grid = None, (programs, self.layers, 1)
        if self._ready and aligned:
            device = torch._C._cuda_getDevice()
            ready = self._ready.get(self._key(device, sizes) if self._hinted else device)
        if watching := watcher.get():
            watching.launched(None if descriptors else ready, grid, tensors, sizes)
        if ready:
            stream = torch._C._cuda_getCurrentRawStream(device)
            ready[0](*grid, stream, *ready[1], *descriptors, *pointers, *sizes, *ready[2])
            return
        typed = [t.view(self.views[i]) if i in self.views and t is not None else t for i, t in enumerate(tensors)]
        built = self.function[grid](*descriptors, *typed, *sizes, **self.fixed)
        # On AMD cards Triton also specializes on the size of each tensor's storage. The interpreter builds nothing.
        if aligned and not torch.version.hip and hasattr(built, "packed_metadata"):
            self._remember(built, len(descriptors) + len(tensors), sizes)

    def _key(self, device: int, sizes: Sequence[int]) -> tuple[object, ...]:
        return device, *[(sizes[i] == 1, sizes[i] & 15 == 0, sizes[i] >> 31 != 0) for i in self._hinted]

    def _remember(self, built: Any, start: int, sizes: Sequence[int]) -> None:
        rest, device = self.function.params[start:], torch._C._cuda_getDevice()
        self._hinted = [index for index in range(len(sizes)) if not rest[index].do_not_specialize]
        tail = tuple(self.fixed[parameter.name] for parameter in rest[len(sizes) :])
        head = built.function, built.packed_metadata, None, None, None  # no launch metadata, and no hooks
        self._ready[self._key(device, sizes) if self._hinted else device] = built.run, head, tail
