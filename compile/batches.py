"""Run a batch one sample at a time, so that turning CFG on needs no new graph.

torch compiles a size of one as a constant, so no graph serves a batch of one and a batch of two alike.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ..families.record import Arguments
from .flatten import Shape, Unsupported, flatten, unflatten

# On a GPU, smaller samples leave the card idle between launches: there a batch is worth a graph of its own.
_FILLS_A_GPU = 1 << 22  # tokens times width
_SAME = 4e-3  # a relative error of about one rounding in bfloat16

Run = Callable[[tuple[object, ...], Arguments], object]  # calls the block


class Batch(NamedTuple):
    shape: Shape
    tensors: list[torch.Tensor]
    repeats: tuple[int, ...]  # how often each tensor holds the batch: 0 if all samples share it
    size: int

    @classmethod
    def of(cls, args: tuple[object, ...], kwargs: Arguments, stacked: tuple[str, ...]) -> Batch | None:
        """None if the call should run whole. Its first tensor is taken to have the batch."""
        lead = next(iter(args or kwargs.values()), None)
        lead = lead[0] if type(lead) is tuple and lead else lead
        if not isinstance(lead, torch.Tensor) or lead.ndim < 3 or len(lead) < 2:
            return None
        if lead.device.type != "cpu" and lead[0].numel() < _FILLS_A_GPU:
            return None
        count, tensors = len(lead), []  # type: ignore[var-annotated]
        try:
            shape = flatten({"args": args} | kwargs, tensors)
        except Unsupported:  # a patch, which may look across the batch
            return None
        twice = [id(kwargs.get(name)) for name in stacked]
        repeats = []
        for tensor in tensors:
            rows = len(tensor) if tensor.ndim > 1 else 0
            if rows == count or (rows == 2 * count and id(tensor) in twice):
                repeats.append(rows // count)
            elif rows == 1 or (tensor.ndim == 2 and rows == lead.shape[1]):  # the second has a row for each token
                repeats.append(0)
            else:
                return None
        return cls(shape, tensors, tuple(repeats), count)

    @property
    def form(self) -> Hashable:
        return self.repeats, tuple(tensor.ndim for tensor in self.tensors)

    def per_sample(self, run: Run) -> object:
        results: list[list[torch.Tensor]] = [[] for _ in range(self.size)]
        for at, tensors in enumerate(results):
            own = [t[at :: self.size] if n else t for t, n in zip(self.tensors, self.repeats, strict=True)]
            shape = flatten(self._call(run, own), tensors)
        return unflatten(shape, map(torch.cat, zip(*results, strict=True)))

    def comes_apart(self, run: Run) -> bool:
        """Whether the samples in turn give what the whole batch gives. It runs on copies, as blocks write into them."""
        whole: list[torch.Tensor] = []
        samplewise: list[torch.Tensor] = []
        try:
            shape = flatten(self._call(run, [tensor.clone() for tensor in self.tensors]), whole)
            copy = self._replace(tensors=[tensor.clone() for tensor in self.tensors])
            return shape == flatten(copy.per_sample(run), samplewise) and all(map(_same, whole, samplewise))
        except (Unsupported, RuntimeError, ValueError, IndexError, AssertionError):  # an argument was cut wrongly
            return False

    def _call(self, run: Run, tensors: list[torch.Tensor]) -> object:
        kwargs = unflatten(self.shape, iter(tensors))
        return run(kwargs.pop("args"), kwargs)


def _same(whole: torch.Tensor, samplewise: torch.Tensor) -> bool:
    if whole.shape != samplewise.shape or not whole.is_floating_point():
        return torch.equal(whole, samplewise)
    error, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (whole - samplewise, whole))
    return bool(error <= _SAME * size)
