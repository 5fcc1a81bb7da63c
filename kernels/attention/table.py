"""The attention kernels. A new one is a file with a `AttentionKernel`, and a row here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import cpu, gpu
from .flash_attn import FlashAttn
from .kernel import AttentionKernel
from .kitchen import Kitchen
from .pytorch import sdpa
from .sage import Sage


class Row(NamedTuple):
    backend: str  # the node's choice
    create: Callable[[torch.device], AttentionKernel]
    device_type: str | None = None  # if it is only for one


# A backend takes the first of its rows that is for the device.
ROWS = (
    Row("sdpa", lambda device: sdpa),
    Row("quench", cpu.create, "cpu"),
    Row("quench", gpu.create),
    Row("sage", Sage),
    Row("flash", FlashAttn),
    Row("kitchen", Kitchen),
)


def create(backend: str, device: torch.device) -> AttentionKernel:
    """Raises Declined where it cannot run."""
    return next(row for row in ROWS if row.backend == backend and row.device_type in (None, device.type)).create(device)
