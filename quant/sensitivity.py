"""How much quantizing changes a layer's output, measured on a sample of its rows so a large model takes seconds."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping

import torch

from ..families import MODULATION
from ..kernels.hadamard import rotate
from ..kernels.reference import Backend
from ..kernels.spec import Spec
from .fit import fit
from .formats import GRID_TYPES
from .patterns import matches
from .statistics import LayerStats

_WEIGHTS = 1 << 16  # in a sample, but never under `_OUTPUTS` rows
_OUTPUTS = 32
_INPUTS = 256
_FEWEST_ENTRIES = 16  # from which a size or a median means anything
_QUERIES_AND_KEYS = frozenset(
    {"q", "k", "to_q", "to_k", "q_proj", "k_proj", "add_q_proj", "add_k_proj", "k_img", "query", "key"}
)


def column_sizes(weight: torch.Tensor) -> torch.Tensor:
    """The RMS of the weights that read each input channel, as a multiple of the median. fp32, on the CPU."""
    channels = weight.shape[1]
    if weight.numel() < _FEWEST_ENTRIES * channels:
        return torch.ones(channels)
    sizes = weight.detach().to("cpu", torch.float32).square().sum((0, *range(2, weight.ndim))).sqrt()
    live = sizes[sizes > 0]
    return (sizes / live.median()).nan_to_num(1.0, 1.0) if len(live) else torch.ones(channels)


def influences(names: Iterable[str], stats: Mapping[str, LayerStats]) -> dict[str, float]:
    """How much of a layer's squared error reaches the result, beside a typical layer's.

    Errors in queries and keys pass through a softmax, and count for a quarter. Layers that work on many tokens or
    pixels count for more, which only calibration can tell; modulation has few rows, but every token depends on them.
    """
    found = {name: 0.25 if name.rpartition(".")[2] in _QUERIES_AND_KEYS else 1.0 for name in names}
    seen = [name for name in found if name in stats and not any(matches(pattern, name) for pattern in MODULATION)]
    typical = statistics.median(stats[name].count for name in seen) if seen else 1
    return found | {name: found[name] * min(max(math.sqrt(stats[name].count / typical), 0.25), 4.0) for name in seen}


class Probe:
    """Some outputs of one layer. Errors are relative; without `stats` they are those of the weights themselves.

    It works on the CPU, so that what is decided from it is the same wherever the weight resides.
    """

    def __init__(self, weight: torch.Tensor, kind: str, stats: LayerStats | None, name: str) -> None:
        dim = int(kind == "conv_transpose")
        width = weight.shape[dim]
        count = min(width, max(_OUTPUTS, _WEIGHTS * width // weight.numel()))
        chosen = torch.randperm(width, generator=torch.Generator().manual_seed(0))[:count]
        self.weight = weight.detach().movedim(dim, 0)[chosen].movedim(0, dim).to("cpu", torch.float32).contiguous()
        self.name = name
        self.inputs = None  # [rows, taps, channels]
        if stats is not None and kind != "conv_transpose":
            rows = stats.rows[:: math.ceil(len(stats.rows) / _INPUTS)]
            self.inputs = rows.float().unflatten(1, (-1, weight.shape[1]))
        outputs = self._outputs(self.inputs, self.weight)
        if len(outputs) >= _FEWEST_ENTRIES:  # what every token gets is only a bias, and can be most of the output
            centred = outputs - outputs.median(0).values
            outputs = centred if centred.norm(dim=1).median() > 0 else outputs
        self._energy = outputs.square().sum(1)

    def weight_error(self, spec: Spec, smooth: torch.Tensor | None = None) -> float:
        return self._relative(self._outputs(self.inputs, self._change(spec, smooth, "fast")))

    def cost(self, spec: Spec, smooth: torch.Tensor | None, effort: str) -> float:
        """The squared error of the weights, raised where it meets loud inputs.

        Against a model's gradients this ranks layers better than the error of their outputs does.
        """
        change, tiny = self._change(spec, smooth, effort), torch.finfo(torch.float32).tiny
        noise = change.square().sum()
        cost = noise / self.weight.square().sum().clamp_min(tiny)
        if self.inputs is not None and (size := self.inputs.square().mean().sqrt()) > 0:
            heard = self._outputs(self.inputs / size, change).square().sum(1).mean()
            cost *= (heard / noise.clamp_min(tiny)) ** 0.25
        return cost.item()

    def activation_error(self, spec: Spec, smooth: torch.Tensor | None = None) -> float:
        """Of int8 activations, with one scale for each token or pixel."""
        assert self.inputs is not None
        factor = 1.0 if smooth is None else smooth
        x = rotate(self.inputs * factor, spec.hadamard)
        step = (x.abs().amax(2, keepdim=True) / 127).clamp_min_(torch.finfo(torch.float32).tiny)
        noise = rotate((x / step).round_().mul_(step).sub_(x), spec.hadamard) / factor
        return self._relative(self._outputs(noise, self.weight))

    def four_bit_error(self, spec: Spec, smooth: torch.Tensor | None) -> float:
        """Of the 4-bit activations that `spec` is made for. The low-rank term, which they pass by, is not counted."""
        assert self.inputs is not None
        factor, reference = 1.0 if smooth is None else smooth, Backend(self.inputs.device)
        x = rotate(self.inputs[:, 0] * factor, spec.hadamard)
        noise = reference.decode(reference.quantize_blocks(x, spec).matrix, torch.float32).sub_(x)
        return self._relative((rotate(noise, spec.hadamard) / factor) @ self.weight.t())

    def _change(self, spec: Spec, smooth: torch.Tensor | None, effort: str) -> torch.Tensor:
        """The low-rank term is left out, as it would fit so few rows exactly."""
        spec = dataclasses.replace(spec, shape=tuple(self.weight.shape), rank=0)
        effort = "fast" if spec.dtype in GRID_TYPES else effort  # its other efforts trade weight error for the output's
        return fit(self.weight, [spec], self.name, effort=effort, smooth=smooth).decode() - self.weight

    @staticmethod
    def _outputs(inputs: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor:
        return weight.view(1, -1) if inputs is None else inputs.flatten(1) @ weight.movedim(1, -1).flatten(1).t()

    def _relative(self, change: torch.Tensor) -> float:
        """Token by token, or a few huge ones would hide the rest. Tiny ones count as if they were of median size."""
        energy = self._energy.clamp_min(self._energy.median().clamp_min(torch.finfo(torch.float32).tiny))
        return (change.square().sum(1) / energy).mean().sqrt().item()
