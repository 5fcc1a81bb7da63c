"""PyTorch's attention. It takes every call, so it ends every chain of kernels."""

from __future__ import annotations

import torch.nn.functional as F

from .kernel import AttentionKernel, Inputs, Tensor


class Sdpa(AttentionKernel):
    name, quantizes = "sdpa", False

    def __call__(self, x: Inputs) -> Tensor:
        q, k, v, mask, scale = x
        if (group := q.shape[1] // k.shape[1]) > 1:  # not all of torch's fused kernels take grouped heads
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


sdpa = Sdpa()
