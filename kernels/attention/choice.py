"""Which attention backends work on a device, and how they compare with the attention that would run without Quench."""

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
from . import BACKENDS, table, trials
from .kernel import BOUND, AttentionKernel, Declined
from .pytorch import sdpa
from .trials import AttentionForm

KERNELS = BACKENDS[2:]
MARGIN = 1.1  # by which a kernel must beat the stock one, so that noise does not decide
_TRTLLM = (
    "TensorRT-LLM's attention is private to that project, and its arguments change between releases, so Quench does "
    "not call it. Choose quench for int8 attention, flash for FlashAttention, or sdpa."
)


class Stock(NamedTuple):
    """What the program around Quench brings."""

    sdpa: AttentionKernel  # PyTorch's attention, as that program calls it
    own: AttentionKernel  # what it would have run, which may be the same


PYTORCH = Stock(sdpa, sdpa)


class BackendChoice(NamedTuple):
    backend: str  # `host` if the stock attention stays
    reason: str


class BackendProbe(NamedTuple):
    kernel: AttentionKernel | None
    error: float  # against float32 attention
    problem: str = ""  # why there is no kernel, with the remedy if there is one


def choose(device: torch.device, backend: str, stock: Stock = PYTORCH) -> BackendChoice:
    """Never `auto`. Raises QuenchError for a backend that was asked for and cannot run."""
    if backend.lower() == "trtllm":
        raise QuenchError(f"backend: {_TRTLLM}")
    if backend not in BACKENDS:
        raise QuenchError(f"backend: {backend!r} is none of {', '.join(BACKENDS)}.")
    if backend == "auto":
        return _automatic(_indexed(device), stock)
    if backend != "sdpa" and (problem := probe(device, backend).problem):
        raise QuenchError(f"Attention backend {backend} cannot run on {device}: {problem}. Or choose auto or sdpa.")
    return BackendChoice(backend, "it was asked for")


def describe(device: torch.device) -> Iterator[tuple[str, str]]:
    yield "auto, attention", "{}, as {}".format(*choose(device, "auto"))
    for backend in KERNELS:
        kernel, error, problem = probe(device, backend)
        yield f"attention={backend}", f"runs {kernel.name}, error {error:.2%}" if kernel else f"refused: {problem}"


def probe(device: torch.device, backend: str) -> BackendProbe:
    """The kernel, once it has given a right result on this device."""
    return _probe(_indexed(device), backend)


def usual_form(device: torch.device) -> AttentionForm:
    """The calls by which a device's choice is made: those of Flux, and shorter ones on a CPU."""
    tokens = trials.MEDIUM if device.type == "cpu" else trials.LONG
    return AttentionForm(device, dispatch.backend_for(device).float_dtype(torch.bfloat16), 128, tokens, tokens)


def kernel_of(backend: str, device: torch.device, stock: Stock) -> AttentionKernel | None:
    return stock.sdpa if backend == "sdpa" else probe(device, backend).kernel


def baseline(form: AttentionForm, stock: Stock) -> AttentionKernel:
    """The stock attention, unless it fails its trial."""
    return stock.sdpa if stock.own is stock.sdpa or trials.verdict(stock.own, form).problem else stock.own


@functools.cache
def speedups(form: AttentionForm, stock: Stock) -> dict[str, float]:
    """Over the baseline, fastest first, for each backend that `auto` may take. It changes the picture, so it is stored.

    On a GPU, PyTorch's attention is none of them: the host or its user may have a reason against it, such as memory.
    """
    device, base = form.device, baseline(form, stock)
    bound = max(BOUND, trials.verdict(base, form).error if base.quantizes else 0)
    kernels: dict[str, AttentionKernel] = {}
    for backend in (*KERNELS, "sdpa") if device.type == "cpu" else KERNELS:
        if (kernel := kernel_of(backend, device, stock)) is not None and kernel is not base:
            error, problem = trials.verdict(kernel, form)
            kernels |= {} if problem or error > bound else {backend: kernel}
    if not kernels:
        return {}
    gpu = dispatch.backend_for(device)
    machine = f"{gpu.card} torch {torch.__version__}" if isinstance(gpu, GpuBackend) else probes.machine()
    found = remembered(
        f"attention {machine} {form[1:]} {[(kernel.name, kernel.version) for kernel in (base, *kernels.values())]}",
        lambda: {backend: _speedup(form, kernel, base) for backend, kernel in kernels.items()},
        lambda stored: set(stored) == set(kernels) and all(isinstance(stored[name], float) for name in kernels),
    )
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _indexed(device: torch.device) -> torch.device:
    """One name for each device."""
    if device.type != "cuda":
        return device if device.type != "cpu" else probes.CPU
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@functools.cache
def _probe(device: torch.device, backend: str) -> BackendProbe:
    try:
        kernel = table.create(backend, device)
    except Declined as why:
        return BackendProbe(None, 0, str(why))
    error, problem = trials.verdict(kernel, usual_form(device))
    return BackendProbe(None if problem else kernel, error, problem)


def _automatic(device: torch.device, stock: Stock) -> BackendChoice:
    form = usual_form(device)
    found, base = speedups(form, stock), baseline(form, stock)
    kept = "sdpa" if base is not stock.own or (base is stock.sdpa and device.type == "cpu") else "host"
    if not found:
        problem = probe(device, "quench").problem
        return BackendChoice(kept, f"quench cannot run: {problem}" if problem else "no other is exact enough")
    best = next(iter(found))
    reason = f"{best} ran at {found[best]:.2f}x the speed of {base.name} on this device"
    return BackendChoice(best, reason) if found[best] > MARGIN else BackendChoice(kept, f"the best other, {reason}")


def _speedup(form: AttentionForm, kernel: AttentionKernel, base: AttentionKernel) -> float:
    sample = form.timed()
    try:
        ours, theirs = (functools.partial(each.prepare(sample), sample) for each in (kernel, base))
        if form.device.type == "cpu":
            return probes.speedup(ours, theirs)
        with selected(form.device):
            # The op joins the heads, which is a copy for a kernel that gives them apart.
            times = best_times(form.device, [lambda: ours().contiguous(), lambda: theirs().contiguous()])
    except Exception as failure:
        trials.blame(kernel, failure, form.device)
        return 0.0
    return times[1] / times[0]
