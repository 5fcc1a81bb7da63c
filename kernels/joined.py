"""The plan of several layers that read one input, which is made, rotated and quantized once."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .branch import is_empty
from .operands import Made
from .plans import LinearPlan, QuantizedInputs, linear_plan
from .prologue import Prologue
from .reference import Backend
from .spec import Matrix, load_specs, logical_shape
from .trace import AFTER

Tensor = torch.Tensor
Operands = tuple[Sequence[Tensor], Tensor | None, Tensor | None]  # planes, bias and side branch


class Member(NamedTuple):
    """One of the layers. In the op's `weights` it has its planes, and then its bias and side branch if it has them."""

    specs: str
    activations: str
    bias: bool
    branch: bool


class Group(NamedTuple):
    members: tuple[Member, ...]
    prologue: Prologue | None = None  # without one, the op's only input is the layers' own

    def dump(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def shapes(self) -> list[tuple[int, ...]]:
        return [logical_shape(load_specs(member.specs)) for member in self.members]


@functools.cache
def load_group(text: str) -> Group:
    members, prologue = json.loads(text)
    return Group(tuple(Member(*member) for member in members), prologue and Prologue.from_json(prologue))


class Results(NamedTuple):
    outputs: list[Tensor]  # each layer's, as [M, N]
    kept: list[Tensor]  # the prologue's
    kernels: list[tuple[str, str | None]]


class GroupPlan:
    def __init__(
        self, backend: Backend, text: str, plans: tuple[LinearPlan, ...], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        (members, self.prologue), self.plans, dtype = load_group(text), plans, plans[0].dtype
        self.columns, self._places, at = self.plans[0].shape[1], [], 0
        for member, plan in zip(members, self.plans, strict=True):
            stop = at + sum(len(part.spec.planes) for part in plan.parts)
            self._places.append((slice(at, stop), member.bias and stop, member.branch and stop + member.bias))
            at = stop + member.bias + member.branch
        if any(plan.shape[1] != self.columns for plan in self.plans):
            raise RuntimeError(f"Layers of shapes {[plan.shape for plan in self.plans]} cannot read one input.")
        self._input_format = input_format = next((plan.input_format for plan in self.plans if plan.input_format), None)
        self._reads_floats = any(plan.reads_floats or plan.input_format != input_format for plan in self.plans)
        totals = any(plan.totals for plan in self.plans)
        if self.prologue:
            self._make = backend.prologue(self.prologue, dtypes, input_format, totals)
        elif input_format:
            quantize = backend.quantizer(self.columns, dtype, *input_format, False, totals)
            self._make = lambda inputs, floats: Made(inputs[0], quantize(inputs[0], None), [])
        else:
            self._make = lambda inputs, floats: Made(inputs[0], None, [])
        self._together = None
        if len(self.plans) > 1 and not self._reads_floats and len({_form(plan) for plan in self.plans}) == 1:
            first = self.plans[0].parts[0]
            layer = first.layer._replace(activations=f"{first.activations}_joined", parts=len(self.plans))
            self._together = backend.prepare_joined(layer, first.matmul) if len(self.plans[0].parts) == 1 else None

    def operands(self, weights: Sequence[Tensor]) -> list[Operands]:
        return [
            (weights[planes], weights[bias] if bias else None, weights[branch] if branch else None)
            for planes, bias, branch in self._places
        ]

    def __call__(self, inputs: Sequence[Tensor], every: Sequence[Operands]) -> Results:
        floats = self._reads_floats or not all(is_empty(branch) for _, _, branch in every)
        x, rows, kept, reason = self._make(inputs, floats)
        if self._together and rows and not floats:
            outputs, kernel, why = self._together(rows, *self._weights(every))
            kernels = [(kernel, self.plans[0].parts[0].reason or why)] * len(every)
        else:
            prequantized: QuantizedInputs = {self._input_format: rows} if self._input_format and rows else {}
            given = inputs[0] if x is None else x  # without floats, no plan reads it
            rans = [plan(given, *operands, prequantized) for plan, operands in zip(self.plans, every, strict=True)]
            outputs, kernels = [ran.out for ran in rans], [(ran.kernel, ran.reason) for ran in rans]
        if reason:
            kernels = [(kernel, why or f"its input is made in separate steps: {reason}") for kernel, why in kernels]
        elif self.prologue:
            kernels = [(kernel + AFTER + self.prologue.name, why) for kernel, why in kernels]
        return Results(outputs, kept, kernels)

    def _weights(self, every: Sequence[Operands]) -> tuple[list[Matrix], list[Tensor | None]]:
        plan = self.plans[0]
        return [plan.parts[0].matrix(planes) for planes, _, _ in every], [plan.bias(bias) for _, bias, _ in every]


def _form(plan: LinearPlan) -> tuple[object, ...]:
    return tuple((part.layer, part.spec) for part in plan.parts)


_group_plan = functools.cache(GroupPlan)


def group_plan(backend: Backend, text: str, few: bool, *dtypes: torch.dtype) -> GroupPlan:
    """`dtypes` are those of the op's inputs."""
    members, prologue = load_group(text)
    dtype = getattr(torch, prologue.dtype) if prologue else dtypes[0]
    plans = [linear_plan(backend, one.specs, one.activations, dtype, one.bias, few) for one in members]
    return _group_plan(backend, text, tuple(plans), dtypes)
