"""Have Inductor build its precompiled C++ header on another core, while the first block is still being traced."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading

import torch

from .options import CompileOptions
from .rules import tracing_rules

# Inductor picks the header's flags by whether the source names its vector types.
_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* out) { at::vec::Vectorized<float>(0.0f).store(out); }
"""


def prepare_headers(settings: CompileOptions, device: torch.device) -> None:
    """Only a head start: the real build waits on the same file lock, or does the work itself."""
    builds = settings.backend == "inductor" and not settings.save_packages and device.type == "cpu"
    if builds and sys.platform != "win32" and (os.cpu_count() or 1) > 1:
        _start()


@functools.cache
def _start() -> None:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def build() -> None:
        with contextlib.suppress(Exception), tracing_rules():  # the real build reports what is wrong
            CppPythonBindingsCodeCache.load_pybinding_async(["float*"], _KERNEL)  # it builds no more until asked to

    threading.Thread(target=build, name="quench-headers").start()
