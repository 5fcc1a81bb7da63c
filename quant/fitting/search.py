"""Search each group's scale and zero point for the least error, with each column's error weighted."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ...kernels.encodings import Encoding
from .levels import Scales, code_range

# The best evenly spaced levels for a Gaussian end this many deviations from its middle, by bits.
_GAUSSIAN_END = (0.0, 0.8, 1.49, 2.05, 2.51, 2.92, 3.28, 3.61, 3.92)
_CHUNK = 1 << 19


class ScaleSearch(NamedTuple):
    rounds: tuple[int, ...]  # how many ranges each round tries. A later one looks closer around the best so far
    clip: float  # the most that a weight may lie outside the levels, in steps of round-to-nearest
    lone: float = math.inf  # a group stays plain if one weight is this many deviations from the others


def column_importance(weight: torch.Tensor) -> torch.Tensor:
    """A guess at how much each column's error matters, without seeing inputs.

    Columns of large weights tend to meet large inputs. Round-to-nearest puts a level right on them, and a search that
    counted all columns alike would clip them first, for less error in the weight and more in the output.
    """
    low, high = torch.aminmax(weight)
    size = torch.maximum(high, -low).float().clamp_min(1e-30)
    parts = weight.split(max(1, _CHUNK // weight.shape[1]))
    power = functools.reduce(
        torch.Tensor.add_, (part.to(torch.float32, copy=True).div_(size).square_().sum(0) for part in parts)
    )
    return (power / power.median().clamp_min(1e-30)).clamp_(1, 1e4)


def search_scales(
    groups: torch.Tensor, importance: torch.Tensor, kind: Encoding, dtype: torch.dtype, search: ScaleSearch
) -> Scales:
    """For integer codes of up to 8 bits. `groups` is fp32 [N, G, g], and `importance` is positive, [G, g]."""
    # With the rows last, every operation below runs along whole vectors.
    work = groups.new_empty(3, *groups.shape[1:], len(groups))
    x = work[0]
    x.flatten(0, 1).copy_(groups.flatten(1).t())
    shares = (importance / importance.sum(1, keepdim=True)).unsqueeze(1)
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    bottom, top = code_range(kind)
    if kind.signed:  # there is one more negative code, so the scale's sign turns the largest weight that way
        step, middle = torch.maximum(high, -low) / top, torch.zeros_like(low)
        step = torch.where(high > -low, -step, step) if bottom < -top else step
    else:
        step, middle = high / top - low / top, shares @ x
        x -= middle
        bottom, top = bottom - top // 2, top - top // 2  # codes near zero keep the sums accurate
    unit = torch.where(step == 0, 1.0, step)
    ends = (low - middle) / unit, (high - middle) / unit
    x /= unit
    slope, shift = _best_line(work, shares, torch.minimum(*ends), torch.maximum(*ends), kind, search, bottom, top)
    scale, pivot = (slope * step).to(dtype), (top + bottom) / 2
    planes = {"scale": scale}
    if not kind.signed:  # rounding the scale turns the levels about their middle, not about the lowest one
        planes["zero"] = (middle + (shift + slope * pivot) * step + scale.float() * (bottom - pivot)).to(dtype)
    return {key: plane.permute(2, 0, 1).contiguous() for key, plane in planes.items()}


def _best_line(
    work: torch.Tensor,
    shares: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    kind: Encoding,
    search: ScaleSearch,
    bottom: float,
    top: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels are `slope * code + shift`.

    `work` is the weights [G, g, N] and two scratch copies. They are in plain steps, so the same tries suit all groups.
    """
    x, codes, scratch = work
    most_clip = min(search.clip, _likely_clip(kind.bits, x.shape[1]))
    none, better = torch.zeros_like(low), torch.empty_like(low)
    # The levels of round-to-nearest stay if no try explains more than `bar`. None can explain more than `extreme`.
    extreme, bar = torch.maximum(low.square(), high.square()), none + 1e-6
    if search.lone < math.inf and kind.bits > 2:  # with fewer levels, plain ones leave nothing for the others
        others = (torch.mul(x, x, out=scratch).sum(1, keepdim=True) - extreme) / max(x.shape[1] - 1, 1)
        bar.addcmul_(extreme, others.mul_(search.lone**2).lt_(extreme), value=2)
    best = torch.stack([bar, none + 1, none if kind.signed else low - bottom])
    for number, tries in enumerate(search.rounds):
        spots = _spots(tries, kind.signed, x.device)
        if number:
            cuts = (spots - 0.5) * most_clip * 0.6**number
            first, last = best[2] + best[1] * bottom + cuts[0], best[2] + best[1] * top - cuts[1]
        elif kind.signed:  # the plain range is always tried, so weights that lie on its levels stay exact
            first = last = torch.cat([none[None] + bottom, none - top - 0.5 + spots[0] * (most_clip + 0.5)])
        else:
            cuts = torch.nn.functional.pad(spots * most_clip, (0, 0, 0, 0, 0, 0, 1, 0))
            first, last = low + cuts[0], high - cuts[1]
        inverse = (bottom / first if kind.signed else (top - bottom) / (last - first)).nan_to_num_(1.0, 1.0, 1.0)
        offset = torch.zeros_like(inverse) if kind.signed else bottom - first * inverse
        product, square, mean = x.new_zeros(3, *inverse.shape)
        for index in range(len(inverse)):
            torch.addcmul(offset[index], x, inverse[index], out=codes).round_().clamp_(bottom, top)
            torch.bmm(shares, torch.mul(codes, x, out=scratch), out=product[index])
            if not kind.signed:
                torch.bmm(shares, codes, out=mean[index])
            torch.bmm(shares, codes.mul_(codes), out=square[index])
        # Least squares give each set of codes its best line, and say how much of x that line explains.
        slope = product / square.addcmul_(mean, mean, value=-1).clamp_min_(1e-4)
        shift = mean.mul_(slope).neg_()
        under, over = torch.add(shift, slope, alpha=bottom).sub_(low), torch.add(shift, slope, alpha=top).sub_(high)
        explained = product.mul_(slope).mul_(under.le_(search.clip)).mul_(over.ge_(-search.clip))
        for found in torch.stack([explained, slope, shift], 1):
            best.lerp_(found, torch.gt(found[0], best[0], out=better))  # a CPU does this far faster than `where`
    return best[1], best[2]


def _likely_clip(bits: int, size: int) -> float:
    """How far inside its extremes a group's best levels may end, in steps."""
    extreme = max(0.9 * math.sqrt(2 * math.log(size)), 1.0)
    return 0.55 + 0.75 * (2**bits - 1) * max(0.0, 1 - _GAUSSIAN_END[bits] / extreme) * (size > 32)


@functools.cache
def _spots(count: int, line: bool, device: torch.device) -> torch.Tensor:
    """Points spread evenly over the unit square, or along its first side, as [2, count, 1, 1, 1]."""
    index, side = torch.arange(count, device=device, dtype=torch.float32), count if line else math.isqrt(count)
    pair = (index % side + 0.5) / side, (index // side + 0.5) / side
    return torch.stack(pair).view(2, count, 1, 1, 1)
