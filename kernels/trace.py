"""Which kernel each layer really ran, and profiler ranges. The ops do both, so they work inside a compiled graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

Trace = dict[str, tuple[str, str | None]]  # layer name -> kernel, and the reason for a fallback

AFTER = " after "  # between a matmul and the fused kernel that made its input, where there was one

_current: ContextVar[tuple[Trace, str] | None] = ContextVar("quench_trace", default=None)
marked_block: ContextVar[str | None] = ContextVar("quench_marked_block", default=None)


class CountingTrace(Trace):
    """It also keeps how many rows, or pixels, each layer's last call had."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}


@contextlib.contextmanager
def recording(trace: Trace, prefix: str = "") -> Iterator[None]:
    """A graph that blocks share knows a layer only by its name inside the block; `prefix` completes it."""
    token = _current.set((trace, prefix))
    try:
        yield
    finally:
        _current.reset(token)


def record(label: str, kernel: str, reason: str | None, rows: int = 0) -> None:
    if (current := _current.get()) is not None:
        trace, prefix = current
        for name in label.split("+"):  # layers that ran as one
            trace[prefix + name] = (kernel, reason)
            if isinstance(trace, CountingTrace):
                trace.rows[prefix + name] = rows


@contextlib.contextmanager
def named_range(name: str) -> Iterator[None]:
    """Shown by torch.profiler, and by Nsight on a GPU."""
    nvtx = torch.cuda.nvtx.range(name.replace("{", "{{").replace("}", "}}")) if torch.cuda.is_initialized() else None
    with torch.profiler.record_function(name), nvtx or contextlib.nullcontext():
        yield


@contextlib.contextmanager
def marking(block: str) -> Iterator[None]:
    """A range for the block, in which each op opens one for its layer."""
    token = marked_block.set(block)
    try:
        with named_range(block or "model"):
            yield
    finally:
        marked_block.reset(token)
