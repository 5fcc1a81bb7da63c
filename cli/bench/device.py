"""What a benchmark first finds out about a device: what it is, whether the kernels are right, and torch's top speed."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable
from typing import TypedDict

import torch

from ... import __version__
from ...errors import QuenchError
from ...kernels.cpu.probes import floats, processor
from ...kernels.dispatch import backend_for
from ...kernels.operands import LowRank
from ...kernels.reference import Backend, Geometry
from ...kernels.spec import Matrix
from ...quant.fit import fit
from ...quant.formats import make_spec
from .timing import Clock, relative_error, timed

CHECKED_TYPES = ("int8", "uint4", "int6", "uint3", "float8_e4m3fn")
BOUND = 1e-2  # a few roundings to bfloat16


class KernelCheck(TypedDict):
    weights_dtype: str
    kernel: str
    error: float | None
    passed: bool


def find_device(name: str | None) -> torch.device:
    """The accelerator if there is one, unless a device is named."""
    if name is None:
        name = str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise QuenchError(
            f"--device: {name!r} cannot be used ({cause}). Try cpu or cuda:0, or leave it out."
        ) from error
    return probe.device


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type that models run in there."""
    old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if old else torch.bfloat16


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def hardware(device: torch.device) -> dict[str, str]:
    versions = {"Quench": __version__, "torch": torch.__version__, "Triton": version("triton")}
    return {
        "device": f"{device}, {torch.cuda.get_device_name(device)}" if device.type == "cuda" else str(device),
        "processor": processor(),
        "threads": f"{torch.get_num_threads()}, torch's kernels for {torch.backends.cpu.get_cpu_capability()}",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "versions": ", ".join(f"{name} {number}" for name, number in versions.items() if number),
    } | dict(backend_for(device).describe())


def _results(backend: Backend, name: str, dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
    def given(*shape: int) -> torch.Tensor:
        return floats(*shape, dtype=dtype).to(backend.device)

    def packed(kind: str, *shape: int) -> Matrix:
        return fit(floats(*shape) / 16, [make_spec(shape, kind, name)]).to(backend.device).segments[0].matrix

    matrix, x, bias = packed("linear", 201, 384), given(77, 384), given(201)
    low_rank, window = LowRank(given(77, 8) / 4, given(201, 8)), Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return {
        "int8 matmul": lambda: (
            backend.matmul(backend.quantize_rows(x, torch.int8, 0), matrix, bias, low_rank, dtype).out
        ),
        "float matmul": lambda: backend.float_matmul(x, matrix, bias, low_rank).out,
        "one row": lambda: backend.float_matmul(x[:1], matrix, bias, None).out,
        "int8 conv": lambda: backend.int8_conv(given(2, 64, 9, 7), packed("conv", 201, 64, 3, 3), bias, window).out,
    }


def check(device: torch.device, dtype: torch.dtype) -> list[KernelCheck]:
    """The device's kernels against the reference on the CPU, at odd sizes. `error` is None for a NaN."""
    found: list[KernelCheck] = []
    for name in CHECKED_TYPES:
        actual, expected = (_results(side, name, dtype) for side in (backend_for(device), Backend(torch.device("cpu"))))
        for kernel in expected:
            error = relative_error(actual[kernel](), expected[kernel]())
            finite = error if error < float("inf") else None
            found.append({"weights_dtype": name, "kernel": kernel, "error": finite, "passed": error <= BOUND})
    return found


def _matmul(kind: str, size: int, device: torch.device) -> Callable[[], torch.Tensor]:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "int8": torch.int8}
    left, right = (
        (torch.randn(size, size, device=device) * 24).to(dtypes.get(kind, torch.float8_e4m3fn)) for _ in "ab"
    )
    if kind == "fp8":
        one = torch.ones((), device=device)
        return lambda: torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    multiply = torch._int_mm if kind == "int8" else torch.mm
    return functools.partial(multiply, left, right.t(), out=multiply(left, right.t()))


def ceilings(device: torch.device, half: str, largest: int, clock: Clock = time.perf_counter) -> dict[str, float]:
    """Operations a second of torch's own matmul in each type that it has, on squares that grow until they get slow."""
    rates: dict[str, float] = {}
    for kind in (half, "fp32", "int8", *(["fp8"] if device.type == "cuda" else [])):
        size, seconds = min(256, largest), 0.0
        while size <= largest and seconds < 0.06:
            try:
                call = _matmul(kind, size, device)
                seconds = min(timed(call, device, clock, 1 if device.type == "cpu" else 5)[0] for _ in range(5))
            except (RuntimeError, TypeError):  # torch has no such matmul for this device
                break
            rates[kind] = max(rates.get(kind, 0), 2 * size**3 / seconds)
            size *= 2
    return rates
