"""Other projects' attention, where the user has installed it."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from typing import Any, NamedTuple

import torch

from ..gpu.card import selected
from ..gpu.probe import brief, out_of_memory
from ..gpu.tuning import capturing
from . import trials
from .kernel import FEW_TOKENS, Declined, Inputs, Kernel, Tensor, dense_rows, require_half, require_many_tokens

_TILE = 64  # of keys, in SageAttention's Triton kernels


class Verdict(NamedTuple):
    right: bool
    counts_padding: bool  # SageAttention 1 lets the zeros that fill its last tile take part in the softmax


class Library(Kernel):
    """Such a library has other code for each width and type, so each is checked before it first runs."""

    title: str
    function: str
    package: str
    widest: int

    def __init__(self) -> None:
        try:
            self._attend: Any = getattr(importlib.import_module(self.name), self.function)
        except Exception as error:  # a build for another torch raises anything from OSError to AttributeError
            absent = isinstance(error, ModuleNotFoundError) and error.name == self.name
            cause = "is not installed" if absent else f"cannot be imported ({brief(error)})"
            command = f"{sys.executable} -m pip install {self.package}"
            raise Declined(f"{self.title} {cause}. Install a build for torch {torch.__version__}: {command}") from error
        self.version = " ".join(found.version for found in importlib.metadata.distributions(name=self.package))
        self._verdicts: dict[tuple[int, torch.dtype], Verdict] = {}

    def __call__(self, x: Inputs) -> Tensor:
        if x.mask is not None:
            raise Declined("it takes no mask")
        require_half(x, self.widest)
        if self.rounds:
            require_many_tokens(x)
        key, keys = (x.q.shape[3], x.q.dtype), x.k.shape[2]
        try:
            with selected(x.q.device):
                if key not in self._verdicts:
                    self._verdicts[key] = self._try(x.q.device, *key)
                right, counts_padding = self._verdicts[key]
                if right and not (counts_padding and -keys % _TILE > keys / 100):
                    return self._run(x)
        except Exception as error:
            if out_of_memory(error) or capturing(x.q.device):
                raise
            raise Declined(f"{self.title} failed ({brief(error)})") from error
        if right:
            raise Declined(f"this {self.title} counts its padding as keys, which matters at this length")
        raise Declined(f"{self.title} gave a wrong result in a trial with heads {key[0]} wide")

    def _try(self, device: torch.device, width: int, dtype: torch.dtype) -> Verdict:
        sample, ragged = trials.odd(device, dtype, width), trials.odd(device, dtype, width, keys=FEW_TOKENS + 1)
        ragged.v.fill_(1)
        usual, padded = (trials.error(self._run(x), x) for x in (sample, ragged))
        return Verdict(usual <= self.bound, padded > 0.05)

    def _run(self, x: Inputs) -> Tensor:
        q, k, v = (dense_rows(part).transpose(1, 2) for part in x[:3])
        return self._call(q, k, v, x.scale)

    def _call(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """[batch, tokens, heads, width] in and out."""
        raise NotImplementedError


class Sage(Library):
    name, title, function, package, widest = "sageattention", "SageAttention", "sageattn", "sageattention", 128
    bound = 0.08  # on some cards it rounds the weights and values to fp8 too

    def _call(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Version 1 subtracts the mean from `k` in place. All versions ignore a mask on some cards, without a word."""
        return self._attend(q, k.clone(), v, tensor_layout="NHD", is_causal=False, sm_scale=scale)


class Flash(Library):
    name, title, function, package, widest = "flash_attn", "FlashAttention", "flash_attn_func", "flash-attn", 256
    rounds = False

    def _call(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return self._attend(q, k, v, dropout_p=0.0, softmax_scale=scale, causal=False)
