"""The steps that make a layer's input, such as a norm, a modulation or a GELU, as data.

A kernel runs them on each row while it holds that row, and quantizes the result, which then never goes to memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor

MOST_INPUTS, MOST_KEPT = 8, 2
WIDEST = 16384  # columns that the registers of one program hold

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "rsqrt": torch.rsqrt,
    "relu": torch.relu,
    "mean": lambda x: x.mean(-1, keepdim=True),
}
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}


class Prologue(NamedTuple):
    """Each step is a name and its arguments. `a` and `b` are the positions of earlier steps:

    load, input, start, width      an input, which stands at these columns of the row; a width of 1 is broadcast
    heads, input, start, width, d  the same for one with a last dimension of `d` for each head, as attention gives it
    constant, value
    <UNARY>, a
    <BINARY>, a, b
    cat, a, b, start, split, stop  columns from `start` to `split` are a's, and those up to `stop` are b's

    All of it is computed in fp32. Inputs broadcast to [M, columns] or [B, M, columns].
    """

    steps: tuple[tuple[Any, ...], ...]
    result: int  # the step that is the layers' input
    kept: tuple[tuple[int, str], ...]  # steps that are needed elsewhere too, such as a residual sum, and their dtypes
    like: int  # an input with the result's leading sizes
    lead: int  # how many of those there are
    columns: int
    dtype: str  # of the result
    name: str  # for the report

    @classmethod
    def from_json(cls, value: Sequence[Any]) -> Prologue:
        steps, result, kept, *rest = value
        return cls(tuple(map(tuple, steps)), result, tuple(map(tuple, kept)), *rest)

    @property
    def by_heads(self) -> set[int]:
        """The inputs that have a dimension more."""
        return {step[1] for step in self.steps if step[0] == "heads"}

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The definition: the result in fp32, and then the kept values, each contiguous."""
        like, values = inputs[self.like], list[Tensor]()
        lead = like.shape[: self.lead]
        for name, *given in self.steps:
            if name == "load":
                value = inputs[given[0]].float()
            elif name == "heads":
                value = inputs[given[0]].float().flatten(-2)
            elif name == "constant":
                value = like.new_full((), given[0], dtype=torch.float32)
            elif name == "cat":
                a, b, start, split, stop = given
                value = torch.cat([values[a].expand(*lead, split - start), values[b].expand(*lead, stop - split)], -1)
            else:
                value = UNARY[name](values[given[0]]) if name in UNARY else BINARY[name](*(values[i] for i in given))
            values.append(value)
        return [
            like.new_empty((*lead, self.columns), dtype=getattr(torch, dtype)).copy_(values[step])
            for step, dtype in ((self.result, "float32"), *self.kept)
        ]
