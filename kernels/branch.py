"""The side branch that carries adapters, as one flat tensor: the factors of plain LoRAs, or a stack of terms.

Every op takes a branch, empty when unused. What it holds shows only in the tensor's length, and spare elements keep
that above 1, which the compiler would treat as a constant. So no kind, rank or choice of layers needs a new graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from .stack import AdapterStack, Term

_SPARE = 2
_ALIGNMENT = 8  # elements: matmul libraries are slower on other addresses

# By rows, columns and length. A stack is padded to a length that no rank gives, and no other stack of this process has.
_stacks: dict[tuple[int, int, int], tuple[Term, ...]] = {}

Factors = tuple[torch.Tensor, torch.Tensor]  # up [dim 0, r] and down [r, the rest]: the weight gains up @ down


def placed(factors: Factors, dim: int, start: int, shape: Sequence[int]) -> Factors:
    """Factors for a part of a weight's rows (dim 0) or columns (dim 1), padded with zeros to its whole shape."""
    up, down = factors
    if dim == 0:
        return F.pad(up, (0, 0, start, shape[0] - start - len(up))), down
    return up, F.pad(down, (start, shape[1] - start - down.shape[1]))


def with_branch(weight: torch.Tensor, factors: Factors | AdapterStack | None) -> torch.Tensor:
    """A float weight of any shape plus its side branch, added in fp32."""
    if factors is None:
        return weight
    if isinstance(factors, AdapterStack):
        factors.add_to_weight(matrix := weight.flatten(1).to(torch.float32, copy=True))
        return matrix.view(weight.shape)
    return torch.addmm(weight.flatten(1).float(), factors[0].float(), factors[1].float()).view(weight.shape)


def branch_length(rank: int, shape: Sequence[int]) -> int:
    return rank * (shape[0] + math.prod(shape[1:])) + _SPARE


def pack_branch(factors: Sequence[Factors], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    parts = [torch.zeros(_SPARE, dtype=dtype, device=device)]
    if factors:
        up = torch.cat([up.to(device, dtype) for up, _ in factors], dim=1)
        down = torch.cat([down.to(device, dtype) for _, down in factors])
        parts = [down.flatten(), up.flatten(), *parts]
    return torch.cat(parts)


@functools.cache
def stack_length(terms: tuple[Term, ...], shape: tuple[int, ...]) -> int:
    rows, columns = shape[0], math.prod(shape[1:])
    length = sum(_padded(math.prod(size)) for term in terms for size in term.shapes) + _SPARE
    while not (length - _SPARE) % (rows + columns) or _stacks.setdefault((rows, columns, length), terms) != terms:
        length += 1
    return length


def pack_stack(
    terms: tuple[Term, ...], tensors: Iterable[Sequence[torch.Tensor]], like: torch.Tensor, device: torch.device
) -> torch.Tensor:
    """`like` has the weight's shape and dtype."""
    branch = torch.zeros(stack_length(terms, tuple(like.shape)), dtype=like.dtype, device=device)
    for places, values in zip(_views(branch, terms), tensors, strict=True):
        for place, value in zip(places, values, strict=True):
            place.copy_(value)
    return branch


def _views(branch: torch.Tensor, terms: Sequence[Term]) -> list[list[torch.Tensor]]:
    found, start = list[list[torch.Tensor]](), 0
    for term in terms:
        found.append([])
        for size in term.shapes:
            found[-1].append(branch[start : start + math.prod(size)].view(size))
            start += _padded(math.prod(size))
    return found


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def is_empty(branch: torch.Tensor | None) -> bool:
    return branch is None or branch.numel() <= _SPARE


def unpack_branch(branch: torch.Tensor | None, shape: Sequence[int]) -> Factors | AdapterStack | None:
    if branch is None or (length := branch.numel()) <= _SPARE:
        return None
    rows, columns = shape[0], math.prod(shape[1:])
    rank, start = (length - _SPARE) // (rows + columns), branch.storage_offset()
    if rank * (rows + columns) != length - _SPARE:
        if terms := _stacks.get((rows, columns, length)):
            return AdapterStack(terms, _views(branch, terms))
        raise RuntimeError(f"A side branch of {length} values does not fit a weight of shape {tuple(shape)}.")
    return branch.as_strided((rows, rank), (rank, 1), start + rank * columns), branch.as_strided(
        (rank, columns), (columns, 1)
    )
