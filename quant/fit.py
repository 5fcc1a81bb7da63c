"""Turn a float weight into a packed one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..kernels.spec import Spec
from .fitting.rounding import fit_segment
from .formats import make_spec
from .packed import PackedWeight


@torch.no_grad()
def fit(weight: torch.Tensor, specs: Sequence[Spec], name: str = "weight") -> PackedWeight:
    """Round `weight` on its own device, one segment for each spec."""
    parts = weight.detach().split([spec.shape[0] for spec in specs])
    return PackedWeight(tuple(fit_segment(part, spec, name) for part, spec in zip(parts, specs, strict=True)))


@torch.no_grad()
def refit(weight: torch.Tensor, previous: PackedWeight, seed: int, name: str = "weight") -> PackedWeight:
    """Round a patched copy of `previous` again, at the same size and with the same low-rank term.

    A weight that moved by less than a step is rounded stochastically, as rounding to nearest would erase the change.
    One that moved further is rounded to nearest, which has half the noise.
    """
    if weight.shape != previous.shape:  # some LoRAs add input channels
        first = previous.specs[0]
        return fit(weight, [make_spec(tuple(weight.shape), first.kind, first.dtype)], name)
    rng = torch.Generator(weight.device).manual_seed(seed)
    parts = zip(weight.detach().split([spec.shape[0] for spec in previous.specs]), previous.segments, strict=True)
    return PackedWeight(tuple(fit_segment(part, old.spec, name, rng, old) for part, old in parts))
