"""Put kernels and runners in place for the length of one call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from torch import nn

from ..quant.layers import Kernel, Storage
from .runner import Runner


@contextlib.contextmanager
def swapped(kernels: Sequence[tuple[Storage, Kernel]], runners: Sequence[tuple[nn.Module, Runner]]) -> Iterator[None]:
    """Module objects stay as they are: only a layer's implementation and a block's `forward` change."""
    try:
        for layer, kernel in kernels:
            vars(layer)["quench_kernel"] = kernel
        for block, runner in runners:
            runner.attach(block)
        yield
    finally:
        for layer, kernel in kernels:
            vars(layer)["quench_kernel"] = None
            if kernel.shared is not None:
                kernel.shared.held = None
        for block, _ in runners:
            Runner.detach(block)


@contextlib.contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., object]) -> Iterator[None]:
    """Calls of `module` go to `wrapper(forward, *args, **kwargs)`, where `forward` is what it has now.

    A block's runner stays inside, and does not see the wrapper. One on a part of a compiled block would be traced.
    """
    state = vars(module)
    earlier = state.get("forward")
    state["forward"] = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del state["forward"]
        if earlier is not None:
            state["forward"] = earlier
