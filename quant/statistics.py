"""What calibration knows about the inputs of one layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class LayerStats:
    """fp32, on the CPU. C is the layer's input channels, and K the columns of its codes (see `Spec`): taps times C."""

    count: int  # of the input rows seen
    peak: torch.Tensor  # [C]: the largest magnitude
    magnitude: torch.Tensor  # [C]: the mean magnitude
    mean: torch.Tensor  # [C]
    square: torch.Tensor  # [C]: the mean square
    gram: torch.Tensor | None  # [K / B, B, B]: the diagonal blocks of the mean of x^T x
    rows: torch.Tensor  # [R, K]: a uniform sample of the input rows
