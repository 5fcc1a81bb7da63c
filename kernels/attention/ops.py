"""`torch.ops.quench.attention`. It is opaque to the compiler, so a length or a fallback never needs a new graph."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from .choice import PYTORCH, Stock
from .kernel import Inputs, Tensor
from .plans import AttentionPlan, AttentionRequest, failures, make_plan, next_plan

_PLANS_KEPT = 1024  # each length of a prompt has its own


class AttentionWatch(NamedTuple):
    ran: dict[tuple[str, str | None], None]  # in order: each kernel that ran, and the reason for a fallback
    stock: Stock = PYTORCH


current_watch: ContextVar[AttentionWatch | None] = ContextVar("quench_attention", default=None)
_plans: dict[
    tuple[object, ...], tuple[AttentionPlan, float, bool]
] = {}  # with the scale, and whether inputs need converting


@functools.cache
def checksum_on(device: torch.device) -> Tensor:
    """One for the life of the process, because CUDA graphs write to it by address.

    It is a counter like a profiler's: no graph takes or returns it, and no result depends on it.
    """
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.float32, device=device)


@contextlib.contextmanager
def watching(device: torch.device, watch: AttentionWatch) -> Iterator[Tensor]:
    """Yields the sum of all results so far. It is on the device, so nothing waits for it, and a NaN stays in it."""
    token = current_watch.set(watch)
    try:
        yield checksum_on(device).zero_()
    finally:
        current_watch.reset(token)


def forget_plans() -> None:
    _plans.clear()
    failures.clear()


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, backend: str, precise: bool
) -> Tensor:
    """Takes [batch, heads, tokens, width] and gives [batch, tokens, heads, width]. It writes into no argument.

    What the backend refuses runs on the next kernel. So does a `precise` call, if the backend quantizes.
    """
    watch = current_watch.get()
    stock = watch.stock if watch else None
    key = (backend, precise, scale, stock, _layout(q), _layout(k), _layout(v), mask is not None and _layout(mask))
    with torch._C._DisableAutocast():
        if (found := _plans.get(key)) is None:
            x = _checked(q, k, v, mask, scale)
            if len(_plans) >= _PLANS_KEPT:
                _plans.clear()
            converts = x.q is not q or x.k is not k or x.v is not v or x.mask is not mask
            found = _plans[key] = make_plan(x, _request(x, backend, precise, stock)), x.scale, converts
        else:
            x = _checked(q, k, v, mask, scale) if found[2] else Inputs(q, k, v, mask, found[1])
        plan = found[0]
        while True:
            try:
                out = plan.apply(x).contiguous()
                break
            except Exception as failure:
                plan = next_plan(plan, failure, x, _request(x, backend, precise, stock))
                _plans.clear()  # others may hold that kernel
                _plans[key] = plan, *found[1:]
        if watch:
            watch.ran[plan.entry] = None
            if not plan.sums and q.is_cuda and torch.cuda.is_current_stream_capturing():
                checksum_on(q.device).add_(1)  # the only sign that a replay has reached this op
    return out


def _request(x: Inputs, backend: str, precise: bool, watched: Stock | None) -> AttentionRequest:
    return AttentionRequest(backend, precise, watched or PYTORCH, checksum_on(x.q.device) if watched else None)


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device


# Not `custom_op`, whose Python layers for autograd and aliasing take longer than a launch.
_library = torch.library.Library("quench", "FRAGMENT")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, str backend, bool precise) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("attention", _attention, "CompositeExplicitAutograd")
attention = torch.ops.quench.attention.default


@torch.library.register_fake("quench::attention", lib=_library)
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    batch, heads = (torch.sym_max(q.shape[dim], torch.sym_max(k.shape[dim], v.shape[dim])) for dim in (0, 1))
    return q.new_empty((batch, q.shape[2], heads, v.shape[3]))


def _checked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Inputs:
    """Kernels take raw pointers, so what torch would catch is caught here, and what it would broadcast is expanded."""
    given = (q, k, v) if mask is None else (q, k, v, mask)
    fits = all(part.ndim == 4 and part.device == q.device for part in given)
    if fits:
        batch = next((len(part) for part in (q, k, v) if len(part) != 1), 1)
        shared = math.lcm(k.shape[1], v.shape[1])  # heads of keys and values
        heads = shared if q.shape[1] == 1 else q.shape[1]
        fits = k.shape[2] == v.shape[2] and k.shape[3] == q.shape[3] and {len(q), len(k), len(v)} <= {1, batch}
        fits = fits and shared > 0 and heads % shared == 0 and heads == max(part.shape[1] for part in (q, k, v))
    if fits and mask is not None:
        scores = batch, heads, q.shape[2], k.shape[2]
        fits = all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True))
        fits = fits and (mask.dtype == torch.bool or mask.is_floating_point())
    if not fits:
        found = ", ".join(f"{part.dtype} {tuple(part.shape)} on {part.device}" for part in given)
        raise RuntimeError(f"Attention's query, key, value and mask do not fit each other: {found}.")
    q, k, v = _spread(q, batch, heads), _spread(k.to(q.dtype), batch, shared), _spread(v.to(q.dtype), batch, shared)
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):  # as autocast would
        lowest = torch.finfo(q.dtype).min
        mask = torch.where(mask.isneginf(), mask, mask.clamp(min=max(lowest, torch.finfo(mask.dtype).min))).to(q.dtype)
    return Inputs(q, k, v, mask, max(q.shape[3], 1) ** -0.5 if scale is None else scale)


def _spread(x: Tensor, batch: int, heads: int) -> Tensor:
    if x.shape[1] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[1], 1)
    return x if x.shape[:2] == (batch, heads) else x.expand(batch, heads, -1, -1)
