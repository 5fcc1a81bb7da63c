"""A packed weight as floats, and its low-rank term as it meets an input."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .branch import Factors, with_branch
from .hadamard import rotate
from .reference import Backend
from .spec import Segment, logical_shape
from .stack import AdapterStack

Tensor = torch.Tensor


def dense(
    backend: Backend, segments: Sequence[Segment], dtype: torch.dtype, branch: Factors | AdapterStack | None = None
) -> torch.Tensor:
    """The float weight in its own shape, with the low-rank term, the rotation, the smoothing and the side branch."""
    parts = []
    for segment in segments:
        spec, planes = segment
        plain = not (spec.rank or spec.hadamard or spec.smooth or branch)
        matrix, wide = segment.matrix_by(backend.decode), dtype if plain else torch.float32
        if spec.kind == "conv":
            part = backend.decode_conv(matrix, wide, math.prod(spec.shape[2:]))
        else:
            part = spec.from_matrix(backend.decode(matrix, wide))
        part = unfolded(part, segment) if spec.plain_factors else part
        if spec.rank:
            part = torch.addmm(part, planes["up"].float(), planes["down"].float())
        parts.append(part if spec.plain_factors else unfolded(part, segment))
    weight = with_branch(parts[0] if len(parts) == 1 else torch.cat(parts), branch)
    return weight.to(dtype).contiguous().view(logical_shape([segment.spec for segment in segments]))


def unfolded(rows: Tensor, segment: Segment) -> Tensor:
    """Rows of [any, the rest] that meet a smoothed and rotated input, as they would meet the plain one."""
    spec, planes = segment
    rows = rotate(rows, spec.hadamard)
    return (rows.unflatten(1, (spec.shape[1], -1)) * planes["smooth"][:, None]).flatten(1) if spec.smooth else rows


def low_rank_factors(segment: Segment, branch: Factors | None, start: int, dtype: torch.dtype) -> Factors | None:
    """The segment's low-rank term and its rows of the side branch, stacked, for an input as it arrives."""
    spec, planes = segment
    found = []
    if spec.rank:
        found.append((planes["up"], planes["down"] if spec.plain_factors else unfolded(planes["down"], segment)))
    if branch is not None:
        found.append((branch[0][start : start + spec.shape[0]], branch[1]))
    if len(found) < 2:
        return (found[0][0].to(dtype), found[0][1].to(dtype)) if found else None
    return torch.cat([up.to(dtype) for up, _ in found], 1), torch.cat([down.to(dtype) for _, down in found])
