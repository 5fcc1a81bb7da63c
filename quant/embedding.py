"""Rows of a packed table, decoded without the rest of it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..kernels.branch import unpack_branch, with_branch
from ..kernels.decoding import dense
from ..kernels.dispatch import backend_for
from ..kernels.spec import load_specs, logical_shape, segments_of
from ..kernels.stack import AdapterStack


def look_up(
    ids: torch.Tensor,
    specs: str,
    planes: Sequence[torch.Tensor],
    branch: torch.Tensor | None,
    table: torch.Tensor | None,
) -> torch.Tensor:
    """fp32 rows for `ids`. `table` is a float weight that a patch made, in place of the planes."""
    parsed, flat = load_specs(specs), ids.flatten()
    shape = logical_shape(parsed)
    if ((flat < 0) | (flat >= shape[0])).any():
        raise IndexError(f"A token lies outside the vocabulary of {shape[0]}: the tokenizer is for another model.")
    if isinstance(factors := unpack_branch(branch, shape), AdapterStack):  # its terms may mix rows
        table = dense(backend_for(ids.device), segments_of(parsed, planes), torch.float32) if table is None else table
        table, factors = with_branch(table, factors), None
    if table is not None:
        rows = table[flat].float()
    else:
        rows, start = torch.empty(len(flat), shape[1], dtype=torch.float32, device=ids.device), 0
        for segment in segments_of(parsed, planes):
            inside = (flat >= start) & (flat < start + segment.spec.shape[0])
            if len(chosen := flat[inside] - start):
                rows[inside] = dense(backend_for(ids.device), [segment.take(chosen)], torch.float32)
            start += segment.spec.shape[0]
    if factors:
        rows = torch.addmm(rows, factors[0][flat].float(), factors[1].float())
    return rows.view(*ids.shape, shape[1])
