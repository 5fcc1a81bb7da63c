"""Quench's attention on a GPU. The tuner checks each variant of the Triton kernel on the card before it runs."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import torch

from ..gpu.card import Card
from ..gpu.probe import triton_version
from ..gpu.tuning import KernelTrial, Tuner
from . import trials
from .kernel import (
    BOUND,
    FEW_TOKENS,
    Apply,
    AttentionKernel,
    Declined,
    Inputs,
    Tensor,
    gpu_backend,
    half_refusal,
    length_refusal,
)


class TritonAttention(AttentionKernel):
    name = "int8_triton"

    def __init__(self, device: torch.device, card: Card) -> None:
        from . import flash  # it imports Triton

        source = hashlib.sha256(Path(flash.__file__).read_bytes()).hexdigest()[:12]
        self.version = f"Triton {triton_version()} {source}"
        self.tuner = Tuner(device, f"{card.name} {card.arch} torch {torch.__version__} {self.version}")
        self._best: dict[trials.AttentionForm, str] = {}
        self._tiles = {
            str(tile): functools.partial(flash.prepare, tile=tile, half_sums=flash.sums_in_half(card))
            for tile in flash.tiles_for(card)
        }

    def refusal(self, x: Inputs) -> str | None:
        return half_refusal(x, 128) or length_refusal(x)

    def prepare(self, x: Inputs) -> Apply:
        return self._fastest(x)(x)

    def prepare_summing(self, x: Inputs, checksum: Tensor) -> Apply:
        return self._fastest(x)(x, checksum=checksum)

    def _fastest(self, x: Inputs) -> Callable[..., Apply]:
        form = trials.AttentionForm.of(x)
        if form not in self._best:  # so that other strides need no trial, which a CUDA graph could not capture
            self._best[form] = self._tune(form)
        return self._tiles[self._best[form]]

    def _tune(self, form: trials.AttentionForm) -> str:
        key, sample = ("attention", form.width, form.dtype, form.mask, form.mask_dtype), form.odd(FEW_TOKENS + 45)
        trial = KernelTrial(
            (sample,),
            lambda out: trials.error(out, sample) <= BOUND,
            lambda tokens: (form._replace(queries=tokens, keys=tokens).timed(),),
        )
        calls = {name: _prepared_once(prepare) for name, prepare in self._tiles.items()}
        if ran := self.tuner.run(key, calls, lambda: trial, (sample,), form.queries):
            return ran[0]
        raise Declined(f"its Triton kernel does not work here: {self.tuner.failure(key)}")


def _prepared_once(prepare: Callable[[Inputs], Apply]) -> Apply:
    """For each of the tuner's samples, so that it times the kernels alone."""
    ready: dict[torch.Size, Apply] = {}

    def call(x: Inputs) -> Tensor:
        if x.q.shape not in ready:
            ready[x.q.shape] = prepare(x)
        return ready[x.q.shape](x)

    return call


def create(device: torch.device) -> TritonAttention:
    if (gpu := gpu_backend(device)).problem:
        raise Declined(gpu.problem.message)
    return TritonAttention(device, gpu.card)
