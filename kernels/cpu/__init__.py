"""The CPU backend. Its C kernels are built at first use; without a compiler it runs on torch alone."""

from __future__ import annotations

import logging
import threading

import torch

from ...errors import QuenchError
from . import build, probes
from .backend import CpuBackend
from .native import Kernels

_building = threading.Lock()


def create_backend(device: torch.device) -> CpuBackend:
    causes = []
    with _building:
        for compiler in build.compilers():
            try:
                kernels = Kernels(build.load(compiler))
            except QuenchError as error:
                causes.append(str(error))
                continue
            if not (wrong := probes.disagreement(CpuBackend(device, kernels, use_int_mm=False))):
                return CpuBackend(device, kernels)
            causes.append(f"{compiler[0]} built a wrong {wrong}")
    reason = f"the fast CPU kernels are not built: {build.explained(causes)}"
    logging.getLogger(__name__).warning("Quench: %s.", reason)
    return CpuBackend(device, None, reason)
