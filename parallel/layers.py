"""The layers of a block on a worker. Their weights are views of the block's one buffer, and LoRAs are side branches."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels.branch import unpack_branch
from ..kernels.spec import Spec, load_specs
from ..quant.layers import Kernel, Operands, Storage, quantized_class
from .collectives import tp_gather, tp_sum

Place = tuple[int, int, tuple[int, ...], torch.dtype]  # a plane's start, stop, shape and dtype


@torch.library.custom_op("quench::float_linear", mutates_args=())
def float_linear(
    x: torch.Tensor, weight: torch.Tensor, stored: torch.dtype, bias: torch.Tensor | None, branch: torch.Tensor
) -> torch.Tensor:
    """Opaque, so that a LoRA needs no new graph. The weight comes as bytes: Inductor refuses fp8 on older cards."""
    weight, flat = weight.view(stored), x.reshape(-1, x.shape[-1])
    out = F.linear(flat, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if isinstance(factors := unpack_branch(branch, weight.shape), tuple):  # workers get no stacks
        out.addmm_(F.linear(flat, factors[1].to(x.dtype)), factors[0].to(x.dtype).t())
    return out.view(*x.shape[:-1], len(weight))


float_linear.register_fake(lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])))


class ParallelLinear(nn.Linear):
    """A linear layer, or one rank's part of it. It travels without its weight, which `bind` gives it."""

    comfy_force_forward = True  # or the host may read the weight, which it lacks, in place of calling it
    quench_operands: Operands
    branch: torch.Tensor
    padding: tuple[tuple[int, int, int], ...] = ()  # for each run of inputs: zeros before it, its length, zeros after

    def __init__(
        self,
        specs: str,
        bias: torch.Tensor | None,
        branch: torch.Tensor,
        kernel: Kernel | None,
        combine: str | None,
        ranks: int,
    ) -> None:
        """`specs` is empty for a float weight. `combine` is `sum` or `gather`, across the `ranks` of tp."""
        nn.Module.__init__(self)
        self.register_parameter("weight", None)
        self.register_buffer("bias", bias)
        self.register_buffer("branch", branch)
        self.specs, self.quench_kernel, self.combine, self.ranks = specs, kernel, combine, ranks

    def bind(self, buffer: torch.Tensor, places: list[Place]) -> None:
        if self.specs:
            self.__class__ = quantized_class(ParallelLinear, _Bound, "linear")
            planes = [buffer[start:stop].view(dtype).view(shape) for start, stop, shape, dtype in places]
        else:
            self.__class__ = _FloatPart
            start, stop, shape, self.stored = places[0]
            planes = [buffer[start:stop].view(shape[0], -1)]
        branch = self.branch
        torch._dynamo.maybe_mark_dynamic(branch, 0)
        self.quench_operands = Operands(self.specs, [plane.detach() for plane in planes], self.bias, branch)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.padding:
            runs = zip(input.split([length for _, length, _ in self.padding], -1), self.padding, strict=True)
            input = torch.cat([F.pad(run, (before, after)) for run, (before, _, after) in runs], -1)
        out = super().forward(input)
        if self.combine == "sum":
            return tp_sum(out)
        return tp_gather(out, self.ranks) if self.combine == "gather" else out


class _Bound(Storage):
    specs: str

    @property
    def quench_specs(self) -> tuple[Spec, ...]:
        return load_specs(self.specs)


class _Float(nn.Linear):
    quench_operands: Operands
    stored: torch.dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _, planes, bias, branch, _ = self.quench_operands
        return float_linear(input, planes[0], self.stored, bias, branch)


class _FloatPart(ParallelLinear, _Float):
    pass


class WideNorm(nn.Module):
    """One rank's channels of an RMS norm across all ranks' channels."""

    def __init__(self, weight: torch.Tensor, width: int, eps: float | None) -> None:
        super().__init__()
        self.weight, self.width, self.eps = nn.Parameter(weight, requires_grad=False), width, eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        mean = tp_sum(wide.square().sum(-1, keepdim=True)) / self.width
        eps = torch.finfo(x.dtype).eps if self.eps is None else self.eps
        return (wide * torch.rsqrt(mean + eps) * self.weight).to(x.dtype)
