"""Projections that read the same input: quantize it once, or run them as one op."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from .. import families
from ..kernels import ops
from ..kernels.joined import Group, Member
from ..kernels.spec import Spec, dump_specs

# layers.py imports this file, so its types are described here: `Operands`, `Kernel` and a linear layer's `Storage`.
_Unpacked = tuple[str, list[torch.Tensor], torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


class _SharerOperands(Protocol):
    @property
    def planes(self) -> list[torch.Tensor]: ...
    @property
    def bias(self) -> torch.Tensor | None: ...
    @property
    def branch(self) -> torch.Tensor | None: ...
    @property
    def dense(self) -> torch.Tensor | None: ...


class _SharerKernel(Protocol):
    @property
    def activations(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def last(self) -> bool: ...
    def _replace(self, *, shared: SharedInput | None = ..., last: bool = ...) -> _SharerKernel: ...


class _Projection(Protocol):
    bias: torch.Tensor | None
    quench_kernel: _SharerKernel
    quench_operands: _SharerOperands | None
    quench_specs: tuple[Spec, ...]

    def quench_fetch(self, device: torch.device, dtype: torch.dtype) -> tuple[_SharerOperands, object]: ...


def can_share(specs: Sequence[Spec]) -> bool:
    """Whether layers with these first segments, and the same `activations`, round an input alike."""
    forms = {(spec.dtype, spec.hadamard, spec.algorithm) for spec in specs}
    return len(forms) == 1 and all(spec.kind == "linear" and not spec.smooth for spec in specs)


class SharedInput:
    """Holds one quantized input, from the first projection of a group that reads it until the group's last."""

    def __init__(self) -> None:
        self.held: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def linear(self, x: torch.Tensor, operands: _Unpacked, kernel: _SharerKernel) -> torch.Tensor:
        specs, planes, bias, branch, _ = operands
        if self.held is not None and self.held[0] is x:
            prequantized = self.held[1]
        else:
            prequantized = [] if kernel.last else ops.quantize_rows(x, specs, kernel.activations)
        self.held = None if kernel.last else (x, prequantized)
        return ops.call_linear(x, prequantized, planes, bias, branch, specs, kernel.activations, kernel.label)


@functools.cache
def _groups(specs: tuple[Spec, ...], activations: str, bias: bool) -> tuple[str, ...]:
    """The op's `group` for each choice of layers that have a side branch, as a binary number."""
    return tuple(
        Group(
            tuple(Member(dump_specs((spec,)), activations, bias, has) for spec, has in zip(specs, own, strict=True))
        ).dump()
        for own in itertools.product((False, True), repeat=len(specs))
    )


class FusedInput(SharedInput):
    """The first projection computes all of them. One that then gets another input after all runs by itself."""

    def __init__(self, layers: list[_Projection]) -> None:
        super().__init__()
        self.layers, self.labels = layers, [layer.quench_kernel.label for layer in layers]
        specs = tuple(layer.quench_specs[0] for layer in layers)
        self.groups = _groups(specs, layers[0].quench_kernel.activations, layers[0].bias is not None)

    def linear(self, x: torch.Tensor, operands: _Unpacked, kernel: _SharerKernel) -> torch.Tensor:
        index, held = self.labels.index(kernel.label), self.held
        if index == 0:
            every = [layer.quench_operands or layer.quench_fetch(x.device, x.dtype)[0] for layer in self.layers]
            weights = [part for each in every for part in (*each.planes, each.bias, each.branch) if part is not None]
            branches = sum([2**place for place, each in enumerate(every[::-1]) if each.branch is not None])
            held = (x, ops.joined_linear([x], weights, self.groups[branches], "+".join(self.labels)))
        self.held = None if kernel.last else held
        if held is not None and held[0] is x:
            return held[1][index]
        specs, planes, bias, branch, _ = operands
        return ops.call_linear(x, [], planes, bias, branch, specs, kernel.activations, kernel.label)


@contextlib.contextmanager
def fusing(block: nn.Module) -> Iterator[None]:
    """Fuse the block's projections for one call. Its weights must be fetched."""
    undo = []
    try:
        for name, parent in block.named_modules():
            for group in families.projections(parent):
                crossed = name.rpartition(".")[2] in families.CROSS_ATTENTION and len(group) == 3
                layers: list[Any] = [getattr(parent, child, None) for child in group[crossed:]]
                if _can_join(layers):
                    fused = FusedInput(layers)
                    for layer in fused.layers:
                        undo.append((layer, layer.quench_kernel))
                        layer.quench_kernel = layer.quench_kernel._replace(shared=fused, last=layer is layers[-1])
                    for child in group[:crossed]:
                        if kernel := getattr(alone := getattr(parent, child), "quench_kernel", None):
                            undo.append((alone, kernel))
                            alone.quench_kernel = kernel._replace(shared=None)
        yield
    finally:
        for layer, kernel in undo:
            layer.quench_kernel = kernel


def _can_join(layers: list[_Projection]) -> bool:
    if not all(getattr(layer, "quench_kernel", None) and len(layer.quench_specs) == 1 for layer in layers):
        return False
    forms = set()
    for layer in layers:
        spec, operands = layer.quench_specs[0], layer.quench_operands
        if spec.kind != "linear" or spec.rank or (operands is not None and operands.dense is not None):
            return False
        if spec.smooth or spec.shape[0] % spec.block:  # each has its own input, or a block would span two layers
            return False
        forms.add(
            (dataclasses.replace(spec, shape=spec.shape[1:]), layer.bias is None, layer.quench_kernel.activations)
        )
    return len(forms) == 1
