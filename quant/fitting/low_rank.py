"""The low-rank term that is kept in float beside the codes."""

from __future__ import annotations

from collections.abc import Callable

import torch

Factors = tuple[torch.Tensor, torch.Tensor]  # up [N, r] and down [r, K]

_ROUNDS = 20
_SEARCH_EVERY = 6
_OVERSHOOT = 2.8  # early rounds go this much further than they must, which frees codes that would stay stuck


def leading_factors(weight: torch.Tensor, rank: int) -> Factors:
    """A randomized SVD with a generator of its own: it repeats exactly and leaves the user's seed alone."""
    size = weight.abs().amax().clamp_min(1e-30)
    probe = torch.randn(weight.shape[1], min(rank + 8, *weight.shape), generator=torch.Generator().manual_seed(0))
    basis = probe.to(weight.device)
    for _ in range(4):
        basis = _orthonormal(weight.t() @ _orthonormal(weight @ basis / size) / size)
    parts = torch.linalg.svd(_factorable(weight @ basis / size), full_matrices=False)
    left, values, right = (part.to(weight.device) for part in parts)
    root = (values[:rank] * size).sqrt()
    return left[:, :rank] * root, root[:, None] * (right[:rank] @ basis.t())


def alternate(
    weight: torch.Tensor, factors: Factors, error_of: Callable[[torch.Tensor, bool], torch.Tensor]
) -> Factors:
    """Round what the factors leave, and fit the factors to what the codes leave, in turn.

    `error_of(rest, search)` overwrites `rest` with its rounding error, on new levels or on those of its last call.
    """
    size = weight.abs().amax().clamp_min(1e-30)
    up, down = factors
    rest = torch.empty_like(weight)
    for number in range(_ROUNDS):
        error = error_of(torch.addmm(weight, up, down, alpha=-1, out=rest), number % _SEARCH_EVERY == 0)
        pull = 1 + (_OVERSHOOT - 1) * (1 - (number / (_ROUNDS - 1)) ** 3)
        # One step of subspace iteration on `up @ down + pull * error`, which is never formed.
        basis = _orthonormal(down.t() / size)
        left = _orthonormal(torch.addmm(up @ (down @ basis), error, basis, alpha=pull) / size)
        up, down = left, torch.addmm((left.t() @ up) @ down, left.t(), error, alpha=pull)
    # The factors meet 16-bit activations, so neither may be much larger than the other.
    root = ((down / size).norm(dim=1) * size).sqrt().clamp_min(1e-30)
    return up * root, down / root[:, None]


def _orthonormal(tall: torch.Tensor) -> torch.Tensor:
    return torch.linalg.qr(_factorable(tall)).Q.to(tall.device)


def _factorable(tall: torch.Tensor) -> torch.Tensor:
    """Apple GPUs have no QR or SVD in torch 2.11."""
    return tall.cpu() if tall.is_mps else tall
