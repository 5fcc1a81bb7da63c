"""Adapters that are more than a low-rank sum, as a stack of terms around a layer's own matmul.

A term changes the weight, flattened to [rows, columns], that the terms before it have made. It is applied to the
layer's input or output, so the codes stay as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

Tensor = torch.Tensor


class Term(NamedTuple):
    """What the part `W` of the weight gains, by `kind`, from tensors of the `shapes`:

    - `low_rank`: `up @ down`
    - `kronecker`: `kron(left, right)`, times a column or a row of scales if there is a third tensor
    - `dense`: the tensor
    - `rows`: `block_diag(*blocks) @ W`, where `W` has all columns. Blocks of 1x1 are scales
    - `columns`: `W * scales`, where `W` has all rows
    """

    kind: Literal["low_rank", "kronecker", "dense", "rows", "columns"]
    rows: range
    columns: range
    shapes: tuple[tuple[int, ...], ...]


class AdapterStack:
    def __init__(self, terms: Sequence[Term], tensors: Sequence[Sequence[Tensor]]) -> None:
        self._terms = list(zip(terms, tensors, strict=True))

    def inputs(self, x: Tensor) -> list[Tensor]:
        """[M, columns] as the layer's own matmul takes it, and then as each term does."""
        found = [x]
        for term, tensors in reversed(self._terms):
            if term.kind == "columns":
                x = x.clone()
                _part(x, 1, term.columns).addcmul_(_part(found[-1], 1, term.columns), tensors[0].to(x.dtype))
            found.append(x)
        return found[::-1]

    def add_to_output(self, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """`out` is [M, rows], from the first of `inputs` and without a bias."""
        for (term, stored), whole in zip(self._terms, inputs[1:], strict=True):
            y, x = _part(out, 1, term.rows), _part(whole, 1, term.columns)
            first, *rest = (tensor.to(out.dtype) for tensor in stored)
            if term.kind == "low_rank":
                y.addmm_(x @ rest[0].T, first.T)
            elif term.kind == "dense":
                y.addmm_(x, first.T)
            elif term.kind == "kronecker":
                y += _kronecker_linear(x, first, *rest)
            elif term.kind == "rows" and first.shape[1] == 1:
                y *= 1 + stored[0].flatten().float()
            elif term.kind == "rows":
                y += torch.einsum("bij,mbj->mbi", first, y.unflatten(1, first.shape[:2])).flatten(1)

    def add_to_weight(self, weight: Tensor) -> None:
        """`weight` is [rows, columns], in fp32."""
        for term, stored in self._terms:
            part = _part(_part(weight, 0, term.rows), 1, term.columns)
            first, *rest = (tensor.float() for tensor in stored)
            if term.kind == "low_rank":
                part.addmm_(first, rest[0])
            elif term.kind == "kronecker":
                part += torch.kron(first, rest[0]) * (rest[1] if rest[1:] else 1)
            elif term.kind == "rows":
                part += (first @ part.unflatten(0, first.shape[:2])).flatten(0, 1)
            else:
                part += first if term.kind == "dense" else part * first


def _part(x: Tensor, dim: int, span: range) -> Tensor:
    return x.narrow(dim, span.start, len(span))


def _kronecker_linear(x: Tensor, left: Tensor, right: Tensor, scales: Tensor | None = None) -> Tensor:
    if scales is not None and len(scales) == 1:
        x, scales = x * scales, None
    out = (left @ (x.unflatten(1, (left.shape[1], -1)) @ right.T)).flatten(1)
    return out if scales is None else out * scales.T
