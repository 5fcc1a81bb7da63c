"""The low-rank side branch that carries LoRAs, as one flat tensor.

Every op takes a branch, empty when unused. The rank shows only in the tensor's length, and spare elements keep that
above 1, which the compiler would treat as a constant. So no rank and no choice of layers needs a new graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

_SPARE = 2

Factors = tuple[torch.Tensor, torch.Tensor]  # up [dim 0, r] and down [r, the rest]: the weight gains up @ down


def placed(factors: Factors, dim: int, start: int, shape: Sequence[int]) -> Factors:
    """Factors for a part of a weight's rows (dim 0) or columns (dim 1), padded with zeros to its whole shape."""
    up, down = factors
    if dim == 0:
        return F.pad(up, (0, 0, start, shape[0] - start - len(up))), down
    return up, F.pad(down, (start, shape[1] - start - down.shape[1]))


def with_branch(weight: torch.Tensor, factors: Factors | None) -> torch.Tensor:
    """A float weight of any shape plus its side branch, added in fp32."""
    if factors is None:
        return weight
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


def is_empty(branch: torch.Tensor | None) -> bool:
    return branch is None or branch.numel() <= _SPARE


def unpack_branch(branch: torch.Tensor | None, shape: Sequence[int]) -> Factors | None:
    if branch is None or (length := branch.numel()) <= _SPARE:
        return None
    rows, columns = shape[0], math.prod(shape[1:])
    rank, start = (length - _SPARE) // (rows + columns), branch.storage_offset()
    if rank * (rows + columns) != length - _SPARE:
        raise RuntimeError(f"A side branch of {length} values does not fit a weight of shape {tuple(shape)}.")
    return branch.as_strided((rows, rank), (rank, 1), start + rank * columns), branch.as_strided(
        (rank, columns), (columns, 1)
    )
