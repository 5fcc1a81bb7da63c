"""Without a calibration: guess where a layer's inputs are loud, and keep rounding errors out of those directions.

The weights' error rises slightly, and the output's falls. The constants were chosen on T5-small, DistilBERT and
DistilGPT2.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...kernels.hadamard import rotate
from .low_rank import leading_factors

_SAMPLE = 1 << 21  # weights, but never under `_FEWEST_ROWS` rows
_FEWEST_ROWS = 512
_STEPS = 16
_SINGULAR, _CHANNELS = 4, 8  # directions of each kind
# A direction's power as a multiple of a usual one's. The first three are for each unit of evidence.
_PER_SINGULAR, _PER_SMALL, _PER_LARGE, _MEAN, _LOUDEST = 2.0, 8.0, 1.0, 20.0, 100.0


class FeedbackStep(NamedTuple):
    """With `debt` the errors so far times V, these groups are best moved by `-debt @ gain` before they are rounded."""

    groups: slice
    directions: torch.Tensor  # their rows of V
    gain: torch.Tensor


def loud_directions(weight: torch.Tensor, hadamard: int) -> torch.Tensor:
    """V, [K, r], such that the moments of the rotated inputs may be near `I + V @ V.T`.

    Training turns weights towards their inputs' main directions, and gives outlier channels unusually small or large
    ones. An activation function leaves all channels a common mean. What chance explains is no evidence.
    """
    sample = weight[:: math.ceil(len(weight) / max(_FEWEST_ROWS, _SAMPLE // weight.shape[1]))].float()
    sample = sample / sample.abs().amax().clamp_min(1e-30)
    rows, columns = sample.shape
    power = sample.square().sum(0).clamp_min_(1e-20)
    ratio, chance = power / power.median(), 1 + 5 * math.sqrt(2 / rows)
    evidence = torch.maximum(_PER_SMALL * (1 / ratio - chance), _PER_LARGE * (ratio - chance))
    loudness, channels = evidence.topk(min(_CHANNELS, columns))
    axes = sample.new_zeros(len(channels), columns).scatter_(1, channels[:, None], 1.0)
    down = leading_factors(sample, min(_SINGULAR, rows))[1]
    values = down.square().sum(1).clamp_min_(1e-20)
    edge = power.mean() * (1 + math.sqrt(columns / rows)) ** 2  # the most that random weights give
    mean = sample.new_full((1, columns), columns**-0.5)
    directions = torch.cat([axes, down / values.sqrt()[:, None], mean])
    powers = torch.cat([loudness, _PER_SINGULAR * (values.square() / edge - 1), mean.new_full((1,), _MEAN)])
    return (rotate(directions, hadamard) * powers.clamp_(0, _LOUDEST).sqrt_()[:, None]).t().contiguous()


def feedback_steps(directions: torch.Tensor, group: int) -> list[FeedbackStep]:
    """GPTQ for those moments, a run of groups at a time: as few directions matter, later runs can cancel them."""
    width = math.ceil(len(directions) / group / _STEPS)
    parts = directions.split(width * group)
    to_come = torch.stack([part.t() @ part for part in parts[::-1]]).to("cpu").double().cumsum(0).flip(0)
    inverses = torch.linalg.inv(to_come + torch.eye(directions.shape[1], device="cpu")).float().to(directions.device)
    return [
        FeedbackStep(slice(index * width, (index + 1) * width), part, inverse @ part.t())
        for index, (part, inverse) in enumerate(zip(parts, inverses, strict=True))
    ]
