"""The compiler settings under which blocks are traced. They hold for one call, never for the process."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import torch
import torch._dynamo
import torch._inductor.config as inductor_config
import torch.fx.experimental._config as shape_config

# Older versions of torch keep these settings for the process, not the thread, and the host samples on one thread for
# each GPU. There the first thread in sets them, and the last one out restores them.
_PER_THREAD = isinstance(torch._dynamo.config._config["recompile_limit"].user_override, ContextVar)  # type: ignore[attr-defined]
_lock, _shared, _inside = threading.Lock(), contextlib.ExitStack(), []  # type: ignore[var-annotated]


@contextlib.contextmanager
def tracing_rules() -> Iterator[None]:
    if _PER_THREAD:
        with _patched():
            yield
        return
    with _lock:
        if not _inside:
            _shared.enter_context(_patched())
        _inside.append(None)
    try:
        yield
    finally:
        with _lock:
            _inside.pop()
            if not _inside:
                _shared.close()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    dynamo = torch._dynamo.config.patch(
        # All blocks of a class share the limit, which is 8, and past it they would silently run eagerly.
        recompile_limit=1024,
        accumulated_recompile_limit=1 << 16,
        skip_nnmodule_hook_guards=False,  # else a hook in one block is lost in the graph that another made
        force_nn_module_property_static_shapes=False,  # the side branch's length varies
    )
    # Duck shapes would take two sizes to be equal for good because they are equal now.
    shapes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with dynamo, shapes, inductor_config.patch(_known_instructions()):
        yield


@functools.cache
def _known_instructions() -> dict[str, bool]:
    """Inductor spends seconds on trial builds of vector instructions. Of x86's, only AMX is too new for some GCCs."""
    plain = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and not torch.cpu._is_amx_tile_supported()
    trusted = plain and sys.platform == "linux" and inductor_config.cpp.vec_isa_ok is None
    return {"cpp.vec_isa_ok": True} if trusted else {}
