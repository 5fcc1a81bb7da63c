"""The GPU backend. Importing this package loads no Triton and starts no CUDA context."""

from __future__ import annotations

import torch

from ..reference import Backend
from .backend import GpuBackend
from .card import Card
from .probe import triton_problem, warn_once


def create_backend(device: torch.device) -> Backend:
    card = Card.of(device)
    if problem := triton_problem(device):
        warn_once(f"Quench goes on with PyTorch's own kernels, which are slower. {problem.message}")
        return GpuBackend(device, card, problem)
    from .triton_backend import TritonBackend

    return TritonBackend(device, card)
