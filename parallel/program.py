"""What the server asks of a worker in one round trip. Tensors have numbers, and stay on the worker unless wanted."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..compile.flatten import Shape


class Parcel(NamedTuple):
    """A tensor as numpy's bytes, which Ray hands to the workers of a machine through shared memory."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, copy: bool = False) -> Parcel:
        flat = tensor.detach().contiguous().to("cpu", copy=copy).view(-1)
        return cls(flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))

    def view(self) -> torch.Tensor:
        """Not to be written to."""
        if not self.data.size:
            return torch.empty(self.shape, dtype=self.dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


class RunBlock(NamedTuple):
    results: tuple[int, ...]
    reads: tuple[int, ...]
    name: str
    arguments: Shape  # its tensors are those that it `reads`
    runs: tuple[tuple[int, ...], ...]  # of each stream's tokens


class AddTo(NamedTuple):
    """Adds the second tensor to some tokens of the first, in place, as for a ControlNet's residual."""

    results: tuple[int, ...]
    reads: tuple[int, ...]
    tokens: slice

    def apply(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors[0][:, self.tokens] += tensors[1]
        return ()


class Join(NamedTuple):
    """Along the tokens."""

    results: tuple[int, ...]
    reads: tuple[int, ...]

    def apply(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (torch.cat(tensors, 1),)


class Pointwise(NamedTuple):
    """One of torch's functions of a tensor and numbers."""

    results: tuple[int, ...]
    reads: tuple[int, ...]
    function: str
    args: tuple[float, ...]
    kwargs: dict[str, float]

    def apply(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (getattr(torch, self.function)(*tensors, *self.args, **self.kwargs),)


class Spread(NamedTuple):
    """Gives each token its frame's entry. That makes Wan's timestep embedding six times the hidden state."""

    results: tuple[int, ...]
    reads: tuple[int, ...]
    frames: Parcel

    def apply(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (tensors[0].index_select(1, self.frames.view().to(tensors[0].device)),)


@dataclass
class Program:
    inputs: dict[int, Parcel] = field(default_factory=dict)
    steps: list[RunBlock | AddTo | Join | Pointwise | Spread] = field(default_factory=list)
    wanted: tuple[int, ...] = ()


class Answer(NamedTuple):
    outputs: dict[int, Parcel]
    exchanged: int  # bytes that this worker sent to the others
    status: dict[str, Any]
