"""Run a batch one sample at a time, so that turning CFG on needs no new graph.

torch compiles a size of one as a constant, so no graph serves a batch of one and a batch of two alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .arguments import Dims
from .flatten import Unsupported, flatten, unflatten

# On a GPU, smaller samples leave the card idle between launches: there a batch is worth a graph of its own.
_FILLS_A_GPU = 1 << 22  # tokens times width


def samples_of(arguments: dict[str, Any], dims: Dims) -> list[dict[str, Any]] | None:
    """The arguments for each sample of a known, unpatched block. None if the batch should run whole."""
    lead = arguments.get(next(iter(dims)))
    if not isinstance(lead, torch.Tensor) or len(lead) < 2:
        return None
    if lead.device.type != "cpu" and lead[0].numel() < _FILLS_A_GPU:
        return None
    count, tensors = len(lead), []  # type: ignore[var-annotated]
    try:
        shape = flatten(arguments, tensors)
    except Unsupported:  # a patch, which may look across the batch
        return None
    if any(tensor.ndim < 2 or len(tensor) not in (1, count) for tensor in tensors):
        return None
    return [unflatten(shape, (t if len(t) == 1 else t[at : at + 1] for t in tensors)) for at in range(count)]


def run_each(run: Callable[[dict[str, Any]], Any], samples: list[dict[str, Any]]) -> Any:
    results: list[list[torch.Tensor]] = [[] for _ in samples]
    shapes = [flatten(run(sample), tensors) for sample, tensors in zip(samples, results, strict=True)]
    return unflatten(shapes[0], map(torch.cat, zip(*results, strict=True)))
