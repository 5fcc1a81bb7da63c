"""The levels of a `grid` encoding, and tables of what they come to under each e4m3 scale.

Weights are in units of their row's `outer` here, so a code decodes to `clamp(round(level * scale), -127, 127)`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...kernels.encodings import value_table
from ...kernels.floats import E4M3

TOP = 127
_EXTENT = 160  # of the tables, to each side
_FINE = 8  # bins of the error table for each unit

# Trained with this search on Gaussian rows, which rotated weights are: benchmarks/codebook.py. One table serves every
# layer, so that projections can be joined.
_CODEBOOKS = {
    3: (-1.0, -0.61, -0.333, -0.103, 0.109, 0.331, 0.598, 0.984),
    4: (
        *(-1.0, -0.77, -0.616, -0.485, -0.364, -0.251, -0.15, -0.055),
        *(0.035, 0.127, 0.227, 0.335, 0.455, 0.585, 0.74, 0.936),
    ),
}


def default_levels(bits: int) -> tuple[float, ...]:
    return _CODEBOOKS.get(bits) or tuple(float(code - 2 ** (bits - 1)) for code in range(2**bits))


def on_grid(levels: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (levels * scale).round_().clamp_(-TOP, TOP)


class Grid(NamedTuple):
    """C is the number of scales that are worth trying. A `choice` is an index among them."""

    levels: torch.Tensor  # [L], ascending: those that may be written
    level_codes: torch.Tensor  # uint8 [L]
    scales: torch.Tensor  # [C], ascending
    errors: torch.Tensor  # [fine bins, C]: the squared distance to the nearest value
    values: torch.Tensor  # [C * half bins]: that value
    codes: torch.Tensor  # uint8, likewise

    def costs(self, groups: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        """The squared error of each group of [..., g] under every scale, as [..., C], in one pass."""
        bins = _bins(groups, _FINE).view(-1, groups.shape[-1])
        weights = None if importance is None else importance.expand(bins.shape).contiguous()
        found = F.embedding_bag(bins, self.errors, mode="sum", per_sample_weights=weights)
        return found.view(*groups.shape[:-1], -1)

    @staticmethod
    def start(choice: torch.Tensor) -> torch.Tensor:
        """Where a scale's entries begin in `values` and `codes`."""
        return choice.int() * (4 * _EXTENT)

    @staticmethod
    def place(x: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """The entry that is nearest to `x`. Values are whole, so bins of a half decide that exactly."""
        return _bins(x, 2).add_(start)


def look_up(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, places.flatten()).view(places.shape)


@functools.lru_cache(maxsize=8)
def grid_for(table: tuple[float, ...], device: torch.device) -> Grid:
    with torch.inference_mode(False), torch.device("cpu"):
        levels, codes = torch.tensor(table, dtype=torch.float32).sort(stable=True)
        if len(table) > 16:  # comfy-kitchen never writes the lowest uniform code
            levels, codes = levels[1:], codes[1:]
        scales = value_table(E4M3, torch.device("cpu"))[1:127]
        # A smaller scale than the first has no other values, and from the last on both ends are clamped.
        first = max(int((scales * levels.diff().max() <= 1).sum()) - 1, 0)
        last = int((scales * torch.minimum(-levels[0], levels[-1]) < TOP - 0.5).sum())
        scales = scales[first : max(first, last) + 3]
        values = on_grid(levels, scales[:, None])
        nearest = torch.searchsorted((values[:, 1:] + values[:, :-1]) / 2, _centres(2).repeat(len(scales), 1))
        values = values.gather(1, nearest)
        errors = (values.repeat_interleave(_FINE // 2, 1) - _centres(_FINE)).square().t().contiguous()
        codes = codes.to(torch.uint8)
        parts = levels, codes, scales, errors, values.flatten(), codes[nearest].flatten()
        return Grid(*(part.to(device) for part in parts))


def _centres(count: int) -> torch.Tensor:
    return (torch.arange(2 * _EXTENT * count, dtype=torch.float32) + 0.5) / count - _EXTENT


def _bins(x: torch.Tensor, count: int) -> torch.Tensor:
    return (x + _EXTENT).mul_(count).clamp_(0, 2 * _EXTENT * count - 1).int()
