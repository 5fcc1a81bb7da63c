"""Put kernels and runners in place for the length of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..quant.layers import Kernel
from .runner import Runner


@contextlib.contextmanager
def swapped(kernels: Sequence[tuple[Any, Kernel]], runners: Sequence[tuple[nn.Module, Runner]]) -> Iterator[None]:
    """Module objects stay as they are: only a layer's implementation and a block's `forward` change."""
    try:
        for layer, kernel in kernels:
            vars(layer)["quench_kernel"] = kernel
        for block, runner in runners:
            runner.attach(block)
        yield
    finally:
        for layer, kernel in kernels:
            vars(layer).pop("quench_kernel", None)
            if kernel.shared is not None:
                kernel.shared.held = None
        for block, _ in runners:
            Runner.detach(block)
