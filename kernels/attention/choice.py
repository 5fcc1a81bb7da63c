"""Which attention backends work on a device, and which of them `auto` takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...errors import QuenchError
from .. import dispatch
from ..cpu import probes
from ..gpu.backend import GpuBackend
from ..gpu.card import selected
from ..gpu.tuning import best_times
from ..store import remembered
from . import BACKENDS, cpu, trials
from .kernel import BOUND, Declined, Kernel, sdpa
from .libraries import Flash, Sage

KERNELS = BACKENDS[2:]
_MARGIN = 1.1  # by which a kernel must beat PyTorch's, so that noise does not decide
_TRTLLM = (
    "TensorRT-LLM's attention is private to that project, and its arguments change between releases, so Quench does "
    "not call it. Choose quench for int8 attention, flash for FlashAttention, or sdpa."
)


class Choice(NamedTuple):
    backend: str
    reason: str


class Probe(NamedTuple):
    kernel: Kernel | None
    error: float  # against float32 attention
    problem: str = ""  # why there is no kernel, with the remedy if there is one


def choose(device: torch.device, backend: str) -> Choice:
    """Never `auto`. Raises QuenchError for a backend that was asked for and cannot run."""
    if backend.lower() == "trtllm":
        raise QuenchError(f"backend: {_TRTLLM}")
    if backend not in BACKENDS:
        raise QuenchError(f"backend: {backend!r} is none of {', '.join(BACKENDS)}.")
    if backend == "auto":
        return _automatic(_indexed(device))
    if backend != "sdpa" and (problem := probe(device, backend).problem):
        raise QuenchError(f"Attention backend {backend} cannot run on {device}: {problem}. Or choose auto or sdpa.")
    return Choice(backend, "it was asked for")


def describe(device: torch.device) -> Iterator[tuple[str, str]]:
    yield "auto, attention", "{}, as {}".format(*choose(device, "auto"))
    for backend in KERNELS:
        kernel, error, problem = probe(device, backend)
        yield f"attention={backend}", f"runs {kernel.name}, error {error:.2%}" if kernel else f"refused: {problem}"


def probe(device: torch.device, backend: str) -> Probe:
    """The kernel, once it has given a right result on this device."""
    return _probe(_indexed(device), backend)


def _indexed(device: torch.device) -> torch.device:
    """One name for each device."""
    if device.type != "cuda":
        return device if device.type != "cpu" else probes.CPU
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _usual_dtype(device: torch.device) -> torch.dtype:
    return dispatch.backend_for(device).float_dtype(torch.bfloat16)


@functools.cache
def _probe(device: torch.device, backend: str) -> Probe:
    try:
        kernel, sample = _create(device, backend), trials.odd(device, _usual_dtype(device))
        error = trials.error(kernel(sample), sample)
    except Declined as why:
        return Probe(None, 0, str(why))
    if error > kernel.bound:
        return Probe(None, error, f"{kernel.name} gave a wrong result in a trial")
    return Probe(kernel, error)


def _create(device: torch.device, backend: str) -> Kernel:
    if not isinstance(gpu := dispatch.backend_for(device), GpuBackend):
        if backend == "quench" and device.type == "cpu":
            return cpu.create()
        raise Declined(f"it has no kernel for {device.type} devices")
    if not (card := gpu.card).matrix_cores:
        raise Declined(f"it needs an NVIDIA card from Ampere on, or AMD's RDNA3 or CDNA, and this is {card.arch}")
    if backend != "quench":
        return Sage() if backend == "sage" else Flash()
    if gpu.problem:
        raise Declined(gpu.problem.message)
    from .gpu import TritonAttention

    return TritonAttention(device, card)


@functools.cache
def _automatic(device: torch.device) -> Choice:
    found = {backend: probe(device, backend) for backend in KERNELS}
    kernels = {backend: each.kernel for backend, each in found.items() if each.kernel and each.error <= BOUND}
    if not kernels:
        return Choice("sdpa", f"quench cannot run: {found['quench'].problem}")
    gpu = dispatch.backend_for(device)
    machine = f"{gpu.card} torch {torch.__version__}" if isinstance(gpu, GpuBackend) else probes.machine()
    speedups = remembered(
        f"attention {machine} {[(kernel.name, kernel.version) for kernel in kernels.values()]}",
        lambda: {backend: _speedup(device, kernel) for backend, kernel in kernels.items()},
        lambda stored: set(stored) == set(kernels) and all(isinstance(stored[name], float) for name in kernels),
    )
    best = max(speedups, key=speedups.get)
    reason = f"{best} ran at {speedups[best]:.2f}x the speed of sdpa on this device"
    return Choice(best, reason) if speedups[best] > _MARGIN else Choice("sdpa", f"the best other, {reason}")


def _speedup(device: torch.device, kernel: Kernel) -> float:
    heads, tokens = (1, 1024) if device.type == "cpu" else (24, 4096)
    sample = trials.made_up(device, _usual_dtype(device), heads, heads, tokens, tokens, 128)
    calls = functools.partial(kernel, sample), functools.partial(sdpa, sample)
    if device.type == "cpu":
        return probes.speedup(*calls)
    try:
        with selected(device):
            ours, theirs = best_times(device, calls)
    except Declined:
        return 0.0
    return theirs / ours
