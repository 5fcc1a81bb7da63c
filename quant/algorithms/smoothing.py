"""Move the size of large input channels into the weights: SmoothQuant's formula, AWQ's search, or a balance.

A layer computes `(x * smooth) @ (W / smooth).T`, so `smooth` is the inverse of what both papers call s.
"""

from __future__ import annotations

import dataclasses

import torch

from ...kernels.decoding import dense
from ...kernels.dispatch import backend_for
from ...kernels.formats import FORMATS
from ...kernels.spec import Spec
from ..fitting.segment import fit_segment
from ..statistics import LayerStats

AWQ_GRID = 20  # exponents from 0 up to 1
_SEARCHED_ROWS = 512  # of the weight: the loss is a sum over them, so an even sample ranks the exponents alike
_FLOOR = 1e-4  # of the largest channel: one that was silent in calibration may not be in use
_QUIETEST = 0.1  # of the median channel, likewise


def derive(weight: torch.Tensor, spec: Spec, stats: LayerStats, name: str, effort: str) -> torch.Tensor:
    """The smoothing that the spec's algorithm asks for; SmoothQuant's if it has none."""
    rule = spec.algorithm and FORMATS[spec.algorithm].smoothing
    if rule == "awq":
        return awq(weight, spec, stats, name)
    return balanced(weight, stats) if rule == "balance" else smoothquant(weight, stats, cautious=effort != "fast")


def balanced(weight: torch.Tensor, stats: LayerStats) -> torch.Tensor:
    """s = (rms(x) / rms(W)) ** 0.5, for a linear layer.

    Each side's noise grows with its own power, and is then multiplied by the other side. So the error
    goes with the product of the two powers, which this makes least.
    """
    inputs, weights = (
        stats.square.to(weight.device).sqrt(),
        torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32),
    )
    inputs, weights = (sizes.clamp_min(_QUIETEST * sizes.median()) for sizes in map(_floored, (inputs, weights)))
    return _levelled((weights / inputs).sqrt(), stats)


def smoothquant(weight: torch.Tensor, stats: LayerStats, alpha: float = 0.5, cautious: bool = False) -> torch.Tensor:
    """s = max|x| ** alpha / max|W| ** (1 - alpha), for each input channel.

    A channel that was quiet in calibration is raised the most, and is an outlier once it fires. `cautious` counts none
    as quieter than the median one.
    """
    inputs = stats.peak.to(weight.device)
    inputs = inputs.clamp_min(inputs.median()) if cautious else inputs
    weights = weight.reshape(*weight.shape[:2], -1).abs().amax((0, 2)).float()
    return _levelled(_floored(weights) ** (1 - alpha) / _floored(inputs) ** alpha, stats)


def awq(weight: torch.Tensor, spec: Spec, stats: LayerStats, name: str = "weight") -> torch.Tensor:
    """s = mean|x| ** alpha, with the alpha at which the rounded weight gives the least output error."""
    sample = weight[:: -(-len(weight) // _SEARCHED_ROWS)].float()
    trial = dataclasses.replace(spec, shape=tuple(sample.shape), rank=0, smooth=False, algorithm="")
    rows, magnitude = stats.rows.to(weight.device), _floored(stats.magnitude.to(weight.device))
    rows = rows / rows.abs().amax().clamp_min(1e-30)

    def loss(smooth: torch.Tensor) -> float:
        segment = fit_segment(divided(sample, smooth), trial, name)
        error = divided(dense(backend_for(weight.device), [segment], torch.float32), 1 / smooth) - sample
        return (trial.to_matrix(error) @ rows.t()).norm().item()

    return min((_levelled(magnitude ** -(step / AWQ_GRID), stats) for step in range(AWQ_GRID)), key=loss)


def divided(weight: torch.Tensor, smooth: torch.Tensor) -> torch.Tensor:
    """The fp32 weight that meets the smoothed input."""
    return weight.float() / smooth.view(-1, *[1] * (weight.ndim - 2))


def _floored(sizes: torch.Tensor) -> torch.Tensor:
    return (sizes / sizes.amax().clamp_min(1e-30)).clamp_min(_FLOOR)


def _levelled(smooth: torch.Tensor, stats: LayerStats) -> torch.Tensor:
    """A common factor changes no result. For float16's sake, centre them on 1 unless the largest input would grow."""
    growth = (smooth * _floored(stats.peak.to(smooth.device))).amax()
    return smooth / torch.maximum((smooth.amax() * smooth.amin()).sqrt(), growth)
