"""Profiler ranges for the layers that run as modules. Inside a graph, the ops mark their own (kernels/trace.py)."""

from __future__ import annotations

import contextlib
from collections.abc import Container

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..kernels.trace import named_range
from .blocks import holder_of


def mark_layers(root: nn.Module, units: Container[str]) -> list[RemovableHandle]:
    """Hook each layer with weights outside the `units`."""
    handles = []
    for name, module in root.named_modules():
        if holder_of(name, units) is None and not module._modules and (module._parameters or module._buffers):
            mark = _Mark(name)
            handles += [
                module.register_forward_pre_hook(mark.open),
                module.register_forward_hook(mark.close, always_call=True),
            ]
    return handles


class _Mark:
    def __init__(self, name: str) -> None:
        self.name, self.stack = name, contextlib.ExitStack()

    def open(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.stack.enter_context(named_range(self.name))

    def close(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.stack.close()


def unmark_layers(root: nn.Module) -> None:
    for module in root.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), _Mark)]:
                del hooks[key]
