"""SageAttention 1 and 2."""

from __future__ import annotations

import functools

from . import trials
from .kernel import FEW_TOKENS, Apply, Declined, Inputs, Tensor
from .library import LibraryKernel

_TILE = 64  # of keys, in its Triton kernels


class Sage(LibraryKernel):
    name = module = package = "sageattention"
    title, function, widest = "SageAttention", "sageattn", 128
    bound = 0.08  # on some cards it quantizes the weights and values to fp8 too

    def prepare(self, x: Inputs) -> Apply:
        keys = x.k.shape[2]
        if -keys % _TILE > keys / 100 and _counts_padding(self, trials.AttentionForm.of(x)):
            raise Declined("this SageAttention counts its padding as keys, which matters at this length")
        return self

    def call(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """Version 1 subtracts the mean from `k` in place. All versions ignore a mask on some cards, without a word."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2).clone(), v.transpose(1, 2)
        return self.attend(q, k, v, tensor_layout="NHD", is_causal=False, sm_scale=scale)


@functools.cache
def _counts_padding(kernel: Sage, form: trials.AttentionForm) -> bool:
    """Version 1 lets the zeros that fill its last tile take part in the softmax."""
    ragged = form.odd(keys=FEW_TOKENS + 1)
    ragged.v.fill_(1)
    return trials.error(kernel(ragged), ragged) > 0.05
