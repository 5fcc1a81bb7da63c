"""Choose and prepare the kernel for one kind of call, once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..gpu.probe import warn_once
from . import choice, trials
from .choice import Stock
from .kernel import Apply, AttentionKernel, Declined, Inputs, Tensor
from .trials import AttentionForm


class AttentionRequest(NamedTuple):
    backend: str
    precise: bool  # whether the model asks for full precision
    stock: Stock
    checksum: Tensor | None  # where the watch for NaN wants the sum of each result


class AttentionPlan(NamedTuple):
    kernel: AttentionKernel
    apply: Apply
    entry: tuple[str, str | None]  # for the report: the kernel's name, and why no better one runs
    sums: bool


# How a kernel has failed on calls of some shapes. Other strides, as in a CUDA graph, must not try it again.
failures: dict[tuple[object, ...], str] = {}


def make_plan(x: Inputs, request: AttentionRequest) -> AttentionPlan:
    """With the first kernel that takes the call, has passed its trial and can be prepared. PyTorch's is the last."""
    backend, precise, stock, _ = request
    reasons: list[str] = []
    for label, kernel, objection in _candidates(x, backend, precise, stock):
        objection = objection or failures.get(_case(kernel, x)) or _refusal(kernel, x, precise)
        if not objection and (objection := trials.verdict(kernel, AttentionForm.of(x)).problem):
            _warn(x, objection)
        if not objection:
            try:
                return _prepared(kernel, x, request, reasons)
            except Exception as failure:
                objection = trials.blame(kernel, failure, x.q.device)
                if not isinstance(failure, Declined):
                    _warn(x, objection)
        reasons.append(f"{label}: {objection}")
    return _prepared(stock.sdpa, x, request, reasons)


def _prepared(kernel: AttentionKernel, x: Inputs, request: AttentionRequest, reasons: list[str]) -> AttentionPlan:
    """A call that falls back to an exact stock kernel gives what it would without Quench, so it is not summed."""
    entry = kernel.name, next(iter(reasons), None)
    if request.checksum is None or (kernel in request.stock and not kernel.quantizes and request.backend != "sdpa"):
        return AttentionPlan(kernel, kernel.prepare(x), entry, False)
    return AttentionPlan(kernel, kernel.prepare_summing(x, request.checksum), entry, True)


def next_plan(plan: AttentionPlan, failure: Exception, x: Inputs, request: AttentionRequest) -> AttentionPlan:
    """After the plan's kernel has raised."""
    if plan.kernel is request.stock.sdpa:
        raise failure
    _warn(x, reason := trials.blame(plan.kernel, failure, x.q.device))
    failures[_case(plan.kernel, x)] = reason
    return make_plan(x, request)


def _case(kernel: AttentionKernel, x: Inputs) -> tuple[object, ...]:
    return kernel, AttentionForm.of(x), x.q.shape, x.v.shape


def _candidates(
    x: Inputs, backend: str, precise: bool, stock: Stock
) -> Iterator[tuple[str, AttentionKernel, str | None]]:
    """Those before PyTorch's, best first, each with its backend and what the timing has against it."""
    device = x.q.device
    choice.choose(device, backend, stock)
    if backend != "auto":
        if backend != "sdpa" and (kernel := choice.probe(device, backend).kernel):
            yield backend, kernel, None
        return
    form = choice.usual_form(device)
    usual = {name: choice.kernel_of(name, device, stock) for name in choice.speedups(form, stock)}
    # On a GPU, launches weigh most in a short call and matmuls in a long one, so each form has its own winner.
    if device.type != "cpu" and any(kernel and not _refusal(kernel, x, precise) for kernel in usual.values()):
        form = AttentionForm.of(x)
    for name, speedup in choice.speedups(form, stock).items():
        if (kernel := choice.kernel_of(name, device, stock)) is not None:
            slow = f"it ran at {speedup:.2f}x the speed of {choice.baseline(form, stock).name} on such calls"
            yield name, kernel, _refusal(kernel, x, precise) or (None if speedup > choice.MARGIN else slow)
    if stock.own is not stock.sdpa:
        yield "host", stock.own, None


def _refusal(kernel: AttentionKernel, x: Inputs, precise: bool) -> str | None:
    if precise and kernel.quantizes:
        return "the model asks for full precision"
    return kernel.refusal(x) if x.q.numel() and x.v.numel() else "an input is empty"


def _warn(x: Inputs, reason: str) -> None:
    warn_once(f"Quench: attention goes on with the next kernel on {x.q.device}, as {reason}.")
