"""The GPU backend."""

from __future__ import annotations

import torch

from ..reference import Backend


def create_backend(device: torch.device) -> Backend:
    return Backend(device)
