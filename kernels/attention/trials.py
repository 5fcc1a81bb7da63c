"""Made-up inputs on which a kernel must match float32 attention before it may run, and on which it is timed."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ..gpu.probe import brief, lost_context, out_of_memory
from ..gpu.random_inputs import Random
from ..gpu.tuning import capturing
from .kernel import FEW_TOKENS, AttentionKernel, Declined, Inputs, Tensor

SHORT, MEDIUM, LONG = 128, 1024, 4096  # each length stands for those near it
ODD_QUERIES = FEW_TOKENS + 13
_ODD_KEYS = {SHORT: 127, MEDIUM: FEW_TOKENS + 127, LONG: 1024 + 127}  # libraries have other code for each
_CHANNELS = 3072  # of all heads together, as in Flux


class AttentionForm(NamedTuple):
    """A class of calls, for which a kernel is checked and timed once."""

    device: torch.device
    dtype: torch.dtype
    width: int = 128
    queries: int = LONG
    keys: int = LONG
    mask: str = "none"
    mask_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, x: Inputs) -> AttentionForm:
        queries, keys = (
            SHORT if n < FEW_TOKENS else MEDIUM if n < 2048 else LONG for n in (x.q.shape[2], x.k.shape[2])
        )
        mask_dtype = None if x.mask is None else x.mask.dtype
        return cls(x.q.device, x.q.dtype, x.q.shape[3], queries, keys, x.mask_kind(), mask_dtype)

    def odd(self, keys: int = 0) -> Inputs:
        """Small, with grouped heads, and lengths that are no whole number of tiles."""
        keys = keys or _ODD_KEYS[self.keys]
        return self._masked(made_up(self.device, self.dtype, 4, 2, ODD_QUERIES, keys, self.width))

    def timed(self) -> Inputs:
        """Enough heads to fill a card."""
        heads = 1 if self.device.type == "cpu" else max(1, min(48, _CHANNELS // self.width))
        return self._masked(made_up(self.device, self.dtype, heads, heads, self.queries, self.keys, self.width))

    def _masked(self, x: Inputs) -> Inputs:
        if self.mask_dtype is None:
            return x
        mask = Random(self.device).normal(1, 1, x.q.shape[2] if self.mask == "full" else 1, x.k.shape[2])
        return x._replace(mask=mask > 0 if self.mask_dtype == torch.bool else mask.to(self.mask_dtype))


class Verdict(NamedTuple):
    error: float  # against float32 attention
    problem: str = ""  # why the kernel may not run


@functools.cache
def verdict(kernel: AttentionKernel, form: AttentionForm) -> Verdict:
    sample = form.odd()
    if refusal := kernel.refusal(sample):
        return Verdict(0, refusal)
    try:
        with torch._C._DisableAutocast():
            out = kernel.prepare(sample)(sample)
        found = error(out, form.odd())
        if written(sample, form.odd()):
            return Verdict(found, f"{kernel.name} wrote into its inputs in a trial")
    except Exception as failure:
        return Verdict(0, blame(kernel, failure, form.device))
    wrong = f"{kernel.name} gave a wrong result in a trial with heads {form.width} wide"
    return Verdict(found, wrong if found > kernel.bound else "")


def blame(kernel: AttentionKernel, failure: Exception, device: torch.device) -> str:
    """Why the next kernel takes over. It raises a failure that says nothing about this one, or that none can mend."""
    if out_of_memory(failure) or lost_context(failure) or capturing(device):
        raise failure
    return str(failure) if isinstance(failure, Declined) else f"{kernel.name} failed ({brief(failure)})"


def made_up(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, queries: int, keys: int, width: int
) -> Inputs:
    """Laid out as a model's projections leave them, and the same each time."""
    random, shapes = Random(device), ((queries, heads), (keys, key_heads), (keys, key_heads))
    q, k, v = (random.normal(1, *shape, width, dtype=dtype).transpose(1, 2) for shape in shapes)
    return Inputs(q, k.add_(random.normal(width, dtype=dtype)), v, None, width**-0.5)


def written(used: Inputs, fresh: Inputs) -> bool:
    pairs = zip(used[:4], fresh[:4], strict=True)
    return any(a is not None and b is not None and not torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


def error(out: Tensor, x: Inputs) -> float:
    """Relative, against the formula in float32 on the CPU. Infinite for a NaN or a wrong shape."""
    q, k, v = (part.cpu().float().repeat_interleave(x.q.shape[1] // part.shape[1], 1) for part in x[:3])
    with torch.autocast("cpu", enabled=False):
        scores = q @ k.mT * x.scale
        if (mask := x.additive_mask()) is not None:
            scores += mask.cpu()
        expected = (scores.softmax(-1) @ v).transpose(1, 2)
    if out.shape != expected.shape:
        return math.inf
    distance = float((out.cpu().float() - expected).norm() / expected.norm())
    return math.inf if math.isnan(distance) else distance
