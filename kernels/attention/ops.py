"""`torch.ops.quench.attention`. It is opaque to the compiler, so a length or a fallback never needs a new graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from .choice import choose, probe
from .kernel import Declined, Inputs, Tensor, sdpa


class Watch(NamedTuple):
    ran: dict[tuple[str, str | None], None]  # in order: each kernel that ran, and the reason for a fallback
    sdpa: Callable[[Inputs], Tensor]


current_watch: ContextVar[Watch | None] = ContextVar("quench_attention", default=None)


@functools.cache
def checksum_on(device: torch.device) -> Tensor:
    """One for the life of the process, because CUDA graphs write to it by address."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.float32, device=device)


@contextlib.contextmanager
def watching(device: torch.device, watch: Watch) -> Iterator[Tensor]:
    """Yields the sum of all results so far. It is on the device, so nothing waits for it, and a NaN stays in it."""
    token = current_watch.set(watch)
    try:
        yield checksum_on(device).zero_()
    finally:
        current_watch.reset(token)


@torch.library.custom_op("quench::attention", mutates_args=())
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    backend: str,
    precise: bool,
) -> torch.Tensor:
    """Takes [batch, heads, tokens, width] and gives [batch, tokens, heads, width].

    What the backend declines runs on PyTorch's attention. So does a `precise` call, if the backend rounds.
    """
    watch, x = current_watch.get(), _checked(q, k, v, mask, scale)
    backend, reason = choose(q.device, backend).backend, None
    kernel = None if backend == "sdpa" else probe(q.device, backend).kernel
    with torch._C._DisableAutocast():
        try:
            if kernel and precise and kernel.rounds:
                raise Declined("the model asks for full precision")
            if kernel and not (x.q.numel() and x.v.numel()):
                raise Declined("an input is empty")
            out = kernel(x) if kernel else None
        except Declined as why:
            out, kernel, reason = None, None, f"{backend}: {why}"
        out = ((watch.sdpa if watch else sdpa)(x) if out is None else out).contiguous()
        if watch:
            watch.ran[kernel.name if kernel else "sdpa", reason] = None
            checksum_on(q.device).add_(out.sum(dtype=torch.float32 if out.dtype == torch.float16 else None))
    return out


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


def _checked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Inputs:
    """Kernels take raw pointers, so what torch would catch is caught here."""
    given = (q, k, v) if mask is None else (q, k, v, mask)
    fits = all(part.ndim == 4 and part.device == q.device for part in given)
    fits = fits and k.shape[:3] == v.shape[:3] and k.shape[3] == q.shape[3] and len(k) in (1, len(q))
    fits = fits and k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    if fits and mask is not None:
        fits = all(size in (1, full) for size, full in zip(mask.shape, (*q.shape[:3], k.shape[2]), strict=True))
        fits = fits and (mask.dtype == torch.bool or mask.is_floating_point())
    if not fits:
        found = ", ".join(f"{part.dtype} {tuple(part.shape)} on {part.device}" for part in given)
        raise RuntimeError(f"Attention's query, key, value and mask do not fit each other: {found}.")
    k, v = (part.to(q.dtype).expand(len(q), -1, -1, -1) for part in (k, v))
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):  # as autocast would
        lowest = torch.finfo(q.dtype).min
        mask = torch.where(mask.isneginf(), mask, mask.clamp(min=max(lowest, torch.finfo(mask.dtype).min))).to(q.dtype)
    return Inputs(q, k, v, mask, max(q.shape[3], 1) ** -0.5 if scale is None else scale)
