"""What the kernels of other projects have in common. Each runs only where the user has installed it."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from collections.abc import Callable

import torch

from ..gpu.card import selected
from ..gpu.probe import brief
from .kernel import AttentionKernel, Declined, Inputs, Tensor, dense_rows, gpu_backend, half_refusal, length_refusal


class LibraryKernel(AttentionKernel):
    title: str
    module: str
    function: str
    package: str
    widest: int
    masks = False
    matrix_cores = True  # whether it needs those of Ampere, RDNA3 or CDNA

    def __init__(self, device: torch.device) -> None:
        gpu_backend(device, self.matrix_cores)
        try:
            self.attend: Callable[..., Tensor] = getattr(importlib.import_module(self.module), self.function)
        except Exception as error:  # a build for another torch raises anything from OSError to AttributeError
            absent = isinstance(error, ModuleNotFoundError) and error.name == self.module
            cause = "is not installed" if absent else f"cannot be imported ({brief(error)})"
            command = f"{sys.executable} -m pip install {self.package}"
            raise Declined(f"{self.title} {cause}. Install a build for torch {torch.__version__}: {command}") from error
        self.version = installed(self.package)

    def refusal(self, x: Inputs) -> str | None:
        if x.mask is not None and not self.masks:
            return "it takes no mask"
        return half_refusal(x, self.widest) or (length_refusal(x) if self.quantizes else None)

    def __call__(self, x: Inputs) -> Tensor:
        with selected(x.q.device):
            return self.call(dense_rows(x.q), dense_rows(x.k), dense_rows(x.v), x.mask, x.scale)

    def call(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        raise NotImplementedError


def installed(package: str) -> str:
    """Its version, or nothing."""
    return " ".join(found.version for found in importlib.metadata.distributions(name=package))
