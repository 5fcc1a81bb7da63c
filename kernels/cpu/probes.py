"""Small trials on made-up data: whether kernels are right, and which of two ways is faster on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..encodings import encoding
from ..operands import LowRank
from ..packing import row_bytes
from ..reference import Backend, Geometry
from ..spec import Matrix

CPU = torch.device("cpu")

_BUDGET = 0.25  # seconds of trials after which one comparison takes what it has
# This thread's CPU time does not count the moments when others have the core. Windows counts it in steps of 16 ms.
_clock = time.perf_counter if os.name == "nt" else time.thread_time
_timing = threading.RLock()


@functools.cache
def processor() -> str:
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0].splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        if "model name" in facts:  # a virtual machine may give one name to several generations
            return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return platform.processor() or platform.machine()


def machine() -> str:
    """What a stored decision depends on."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "")
    return f"{processor()} {torch.backends.cpu.get_cpu_capability()} {limit} torch {torch.__version__}"


def floats(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """From a generator of its own, so that the user's seed is left alone."""
    generator = torch.Generator(CPU).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU).to(dtype)


def matrix(name: str, rows: int, columns: int, groups: int = 1, dtype: torch.dtype = torch.float32) -> Matrix:
    kind = encoding(name)
    shape, generator = (rows, row_bytes(columns, kind.bits)), torch.Generator(CPU).manual_seed(0)
    codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=CPU)
    scale = floats(rows, groups).abs_().add_(0.5).div_(value_size := 2**kind.bits)
    zero = (scale * (-0.4 * value_size)).to(dtype) if kind.has_zero_point else None
    return Matrix(kind, columns, codes, scale.to(dtype), zero)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """One thread for a moment: on a busy machine, a team's time is mostly that of waiting for its last member."""
    with _timing, torch.autocast("cpu", enabled=False):
        threads = torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def speedup(candidate: Callable[[], object], baseline: Callable[[], object]) -> float:
    """How many times faster the candidate is: each one's best of up to 9 runs, and of at least 3."""
    best = [float("inf")] * 2
    with _alone():
        began = _clock()
        for turn in range(9):
            for index, work in enumerate((candidate, baseline)):
                start = _clock()
                work()
                best[index] = min(best[index], max(_clock() - start, 1e-7))
            if turn >= 2 and _clock() - began > _BUDGET:
                break
    return best[1] / best[0]


def disagreement(backend: Backend) -> str | None:
    """The first kernel whose result is not the reference's; None if all agree. It guards against a bad compiler."""
    reference, window = Backend(CPU), Geometry((3, 3), (1, 2), (1, 1), (1, 1), 1)
    cases = (("int8", 1, torch.float32), ("uint4", 9, torch.bfloat16), ("uint7", 1, torch.float16))
    with torch.autocast("cpu", enabled=False):
        for name, groups, dtype in (*cases, ("float8_e4m3fn", 9, torch.float32)):
            weight, x, bias = (
                matrix(name, 70, 216, groups, dtype),
                floats(13, 216, dtype=dtype),
                floats(70, dtype=dtype),
            )
            low_rank = LowRank(floats(13, 3, dtype=dtype), floats(70, 3, dtype=dtype))
            rows, image = reference.quantize_rows(x, torch.int8, 0), floats(1, 24, 5, 7)
            found, expected = (
                {
                    "quantizing": side.quantize_rows(x, torch.int8, 0).codes,
                    "rotation": side.quantize_rows(x, torch.int8, 8).scale,
                    "smoothing": side.quantize_rows(x, torch.int8, 0, floats(216)).codes,
                    "decode": side.decode(weight, dtype),
                    "int8 matmul": side.matmul(rows, weight, bias, low_rank, dtype).out,
                    "float matmul": side.float_matmul(x, weight, bias, low_rank).out,
                    "convolution": side.int8_conv(image, weight, None, window).out,
                }
                for side in (backend, reference)
            )
            for kernel, result in expected.items():
                distance = (found[kernel].float() - result.float()).norm() / result.float().norm()
                if not distance <= (1e-2 if result.element_size() == 2 else 1e-4):
                    return f"{name} {kernel}"
    return None
