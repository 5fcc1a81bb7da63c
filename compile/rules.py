"""The compiler settings under which blocks are traced. They hold for one call, never for the process."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
import torch._dynamo
import torch._inductor.config as inductor_config
import torch.fx.experimental._config as shape_config
from torch._dynamo.utils import specialize_symnode
from torch._dynamo.variables.misc import StringFormatVariable

from .fusion import FuseQuantize

if TYPE_CHECKING:
    from torch._dynamo.variables.base import VariableTracker

# What `sdpa_kernel` leaves in a graph. Their arguments say all that they do, but torch takes them for foreign code,
# and would trace each of ComfyUI's blocks again after every restart.
_CACHEABLE = {f"torch.nn.attention.{name}": str(torch.__version__) for name in ("_sdpa_kernel", "_backend_from_string")}

# Older versions of torch keep these settings for the process, not the thread, and the host samples on one thread for
# each GPU. Of what holds for the process, the first thread in sets it, and the last one out restores it.
_PER_THREAD = isinstance(torch._dynamo.config._config["recompile_limit"].user_override, ContextVar)  # type: ignore[attr-defined]
_lock, _shared, _inside = threading.Lock(), contextlib.ExitStack(), []  # type: ignore[var-annotated]
_lazy_format = vars(StringFormatVariable)["create"]


@contextlib.contextmanager
def tracing_rules() -> Iterator[None]:
    with _lock:
        if not _inside:
            _shared.enter_context(_formatting_at_once())
            _shared.enter_context(contextlib.nullcontext() if _PER_THREAD else _patched())
        _inside.append(None)
    try:
        with _patched() if _PER_THREAD else contextlib.nullcontext():
            yield
    finally:
        with _lock:
            _inside.pop()
            if not _inside:
                _shared.close()


@contextlib.contextmanager
def _formatting_at_once() -> Iterator[None]:
    """Dynamo puts off formatting an integer that varies, and meanwhile finds the string in no dict, with no guard.

    So a patch that keeps state under its block's index would never find it again. `specialize_int` would mend that
    too, but at the price of a graph for each value of every counter and length.
    """
    StringFormatVariable.create = _format  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        StringFormatVariable.create = _lazy_format  # type: ignore[method-assign]


def _format(template: str, args: list[VariableTracker], kwargs: dict[str, VariableTracker]) -> VariableTracker:
    kwargs = {name: specialize_symnode(value) for name, value in kwargs.items()}
    return _lazy_format.__func__(StringFormatVariable, template, [specialize_symnode(arg) for arg in args], kwargs)


@contextlib.contextmanager
def tolerating_errors() -> Iterator[None]:
    """A part that fails to compile runs eagerly. For a block in several graphs, which cannot start over."""
    earlier, torch._dynamo.config.suppress_errors = torch._dynamo.config.suppress_errors, True
    try:
        yield
    finally:
        torch._dynamo.config.suppress_errors = earlier


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    """Not torch's `config.patch`: that defines a class on every use, and leaves a variable in the thread's context."""
    earlier = [(config, name, getattr(config, name)) for config, name, _ in _rules()]
    try:
        for config, name, value in _rules():
            setattr(config, name, value)
        yield
    finally:
        for config, name, value in earlier:
            setattr(config, name, value)


@functools.cache
def _rules() -> list[tuple[object, str, object]]:
    dynamo, cacheable = torch._dynamo.config, inductor_config.unsafe_marked_cacheable_functions
    return [
        # All blocks of a class share the limit, which is 8, and past it they would silently run eagerly.
        (dynamo, "recompile_limit", 1024),
        (dynamo, "accumulated_recompile_limit", 1 << 16),
        (dynamo, "skip_nnmodule_hook_guards", False),  # else a hook in one block is lost in the graph that another made
        (dynamo, "force_nn_module_property_static_shapes", False),  # the side branch's length varies
        # Duck shapes would take two sizes to be equal for good because they are equal now.
        (shape_config, "use_duck_shape", False),
        (inductor_config, "unsafe_marked_cacheable_functions", cacheable | _CACHEABLE),
        (inductor_config, "post_grad_custom_post_pass", FuseQuantize()),
        # A kernel's name lists its ops and becomes a file's name, and Windows ends a path at 260 characters.
        *([(inductor_config, "triton.descriptive_names", False)] if sys.platform == "win32" else []),
        # On a CPU, GELU is several times faster with tanh taken from exp. Its absolute error is one fp32 rounding.
        (inductor_config, "cpp.use_decompose_tanh", True),
        *([(inductor_config, "cpp.vec_isa_ok", True)] if _instructions_are_known() else []),
    ]


def _instructions_are_known() -> bool:
    """Inductor spends seconds on trial builds of vector instructions. Of x86's, only AMX is too new for some GCCs."""
    plain = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and not torch.cpu._is_amx_tile_supported()
    return plain and sys.platform == "linux" and inductor_config.cpp.vec_isa_ok is None
