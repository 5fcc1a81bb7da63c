"""Which kernel each layer really ran. The ops write it, so it also works from inside a compiled graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

Trace = dict[str, tuple[str, str | None]]  # layer name -> kernel, and the reason for a fallback

_current: ContextVar[tuple[Trace, str] | None] = ContextVar("quench_trace", default=None)


@contextlib.contextmanager
def recording(trace: Trace, prefix: str = "") -> Iterator[None]:
    """A graph that blocks share knows a layer only by its name inside the block; `prefix` completes it."""
    token = _current.set((trace, prefix))
    try:
        yield
    finally:
        _current.reset(token)


def record(label: str, kernel: str, reason: str | None) -> None:
    if (current := _current.get()) is not None:
        trace, prefix = current
        trace[prefix + label] = (kernel, reason)
