"""Quench's attention on a GPU. The tuner checks each variant of the Triton kernel on the card before it runs."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import torch

from ..gpu.card import Card
from ..gpu.probe import triton_version
from ..gpu.trials import Random
from ..gpu.tuning import Trial, Tuner
from . import flash, trials
from .kernel import BOUND, FEW_TOKENS, Declined, Inputs, Kernel, Tensor, require_half, require_many_tokens


class TritonAttention(Kernel):
    name = "int8_triton"

    def __init__(self, device: torch.device, card: Card) -> None:
        self.version = f"Triton {triton_version()}"
        source = hashlib.sha256(Path(flash.__file__).read_bytes()).hexdigest()[:12]
        self.tuner = Tuner(device, f"{card.name} {card.arch} torch {torch.__version__} {self.version} {source}")
        self._tiles = {
            str(tile): functools.partial(flash.attend, tile=tile, half_sums=flash.sums_in_half(card))
            for tile in flash.tiles_for(card)
        }

    def __call__(self, x: Inputs) -> Tensor:
        require_half(x, 128)
        require_many_tokens(x)
        key = ("attention", x.q.shape[3], x.q.dtype, flash.mask_kind(x), None if x.mask is None else x.mask.dtype)
        if ran := self.tuner.run(key, self._tiles, functools.partial(_trial, x), (x,), x.q.shape[2]):
            return ran[1]
        raise Declined(f"its Triton kernel does not work here: {self.tuner.failure(key)}")


def _trial(like: Inputs) -> Trial:
    device, dtype, width = like.q.device, like.q.dtype, like.q.shape[3]

    def masked(x: Inputs) -> Inputs:
        if like.mask is None:
            return x
        mask = Random(device).normal(1, 1, x.q.shape[2] if flash.mask_kind(like) == "full" else 1, x.k.shape[2])
        return x._replace(mask=mask > 0 if like.mask.dtype == torch.bool else mask.to(like.mask.dtype))

    sample = masked(trials.odd(device, dtype, width, keys=FEW_TOKENS + 45))
    return Trial(
        (sample,),
        lambda out: trials.error(out, sample) <= BOUND,
        lambda tokens: (masked(trials.made_up(device, dtype, 16, 16, tokens, tokens, width)),),
    )
