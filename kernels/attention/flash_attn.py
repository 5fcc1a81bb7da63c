"""FlashAttention 2."""

from __future__ import annotations

from .kernel import Tensor
from .library import LibraryKernel


class FlashAttn(LibraryKernel):
    name = module = "flash_attn"
    title, function, package, widest = "FlashAttention", "flash_attn_func", "flash-attn", 256
    quantizes = False

    def call(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return self.attend(q, k, v, dropout_p=0.0, softmax_scale=scale, causal=False)
