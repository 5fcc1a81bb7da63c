"""Time each attention backend that runs on a device against PyTorch's."""

from __future__ import annotations

import torch
from torch import nn

from ...kernels.attention import trials
from ...kernels.attention.choice import KERNELS, choose, probe
from ...kernels.attention.kernel import Apply, AttentionKernel, Inputs
from ...kernels.attention.ops import attention
from ...kernels.trace import record
from .timing import Benchmark, Contender, TimingLimits, race, summarize
from .work import NAMES

Tensor = torch.Tensor
Shape = tuple[int, int, int, int]  # heads, queries, keys, width


class AttentionBenchmark(Benchmark):
    auto: str
    refused: dict[str, str]


class Attend(nn.Module):
    def __init__(self, kernel: AttentionKernel | None = None) -> None:
        super().__init__()
        self.kernel = kernel
        self.prepared: Apply | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.kernel is None:
            return attention(q, k, v, None, None, "sdpa", False)
        record("attention", self.kernel.name, None)
        x = Inputs(q, k, v, None, q.shape[3] ** -0.5)
        self.prepared = self.prepared or self.kernel.prepare(x)
        return self.prepared(x).contiguous()


def shapes(device: torch.device, quick: bool) -> list[Shape]:
    """Of Flux and of SDXL."""
    if quick:
        return [(2, 256, 256, 64)]
    return [(24, 1280, 1280, 128)] if device.type == "cpu" else [(24, 4608, 4608, 128), (20, 4096, 4096, 64)]


def measure(shape: Shape, device: torch.device, dtype: torch.dtype, limits: TimingLimits) -> AttentionBenchmark:
    heads, queries, keys, width = shape
    sample = trials.made_up(device, dtype, heads, heads, queries, keys, width)
    inputs = sample[:3]
    by_head = zip(*(x.float().split(1, 1) for x in inputs), strict=True)  # unfused, all heads' scores would be large
    expected = torch.cat([Attend()(*head) for head in by_head], 2)
    contenders = [Contender(f"sdpa, {NAMES[dtype]}", Attend, dtype)]
    if device.type == "cpu":  # where models run in float32 unless told otherwise
        contenders.append(Contender("fp32", Attend, torch.float32))
    for backend in KERNELS:
        if (kernel := probe(device, backend).kernel) and not kernel.refusal(sample):
            contenders.append(Contender(backend, Attend(kernel).eval, dtype))
    return {
        "kind": "attention",
        "title": f"Attention, {heads} heads of {width}, {queries} queries and {keys} keys",
        "auto": choose(device, "auto").backend,
        "refused": {backend: problem for backend in KERNELS if (problem := probe(device, backend).problem)},
        "results": summarize(race(contenders, inputs, expected, limits)),
    }
