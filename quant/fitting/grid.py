"""Fit ComfyUI's W4A8 and its kin: codes into a table of levels, a scale for each group, and all on one int8 grid.

Scales are never negative, as comfy-kitchen's CUDA kernel has not been shown to take them.
"""

from __future__ import annotations

import torch

from ...kernels import floats
from ...kernels.encodings import encoding
from ...kernels.hadamard import rotate
from ...kernels.packing import pack, unpack
from ...kernels.spec import Segment, Spec
from ..statistics import LayerStats
from .feedback import FeedbackStep, feedback_steps, loud_directions
from .gptq import factored
from .grid_levels import TOP, Grid, default_levels, grid_for, look_up, on_grid
from .levels import chance
from .low_rank import leading_factors
from .segment import checked, chunks

Fitted = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # codes [N, G, g], fp32 scales [N, G, 1] and outer [N, 1, 1]

# Where a row's largest weight may lie on the grid. Each place sets the coarse e4m3 scales differently.
_PEAKS = {"fast": (127,), "auto": (127,), "best": (127, 123, 119, 131, 125, 121, 129, 117)}
_RIVALS = {"fast": 2, "auto": 4, "best": 8}  # scales of a group for which GPTQ is carried out
_PANEL = 128  # columns that get what the finished ones owe them in one product
_FITTED, _MERGED = 1 << 23, 1 << 21  # weights at a time on a GPU. In a merge each group holds all of its levels


def fit_grid(
    weight: torch.Tensor,
    spec: Spec,
    name: str,
    rng: torch.Generator | None = None,
    previous: Segment | None = None,
    *,
    effort: str = "auto",
    stats: LayerStats | None = None,
) -> Segment:
    """Like `fit_segment`. Every scale that is worth trying is tried. With `previous`, its levels stay."""
    weight, bits = checked(weight, spec, name, stats, effort), encoding(spec.dtype).bits
    table = default_levels(bits) if previous is None else tuple(previous.planes["levels"].tolist())
    grid = grid_for(table, weight.device)
    planes = {key: weight.new_empty(shape, dtype=dtype) for key, (shape, dtype) in spec.planes.items()}
    planes["levels"].copy_(torch.tensor(table, device="cpu"))
    guesses = effort != "fast" and stats is None and (previous is None or rng is None)
    steps = feedback_steps(loud_directions(weight, spec.hadamard), spec.group) if guesses else []
    most = _FITTED if rng is None else _MERGED
    if spec.rank:
        weight = rotate(weight, spec.hadamard).float()
        factors = (previous.planes["up"], previous.planes["down"]) if previous else leading_factors(weight, spec.rank)
        for key, factor in zip(("up", "down"), factors, strict=True):
            planes[key].copy_(factor)
        weight = torch.addmm(weight, planes["up"].float(), planes["down"].float(), alpha=-1)
    for rows, groups in chunks(weight, spec, 0 if spec.rank else spec.hadamard, stats is not None, most):
        if previous is not None and rng is not None:
            codes, scale, outer = _merged(groups, _stored(previous, rows, groups), planes["levels"], grid, rng)
        elif stats is not None:
            codes, scale, outer = _with_gptq(groups, spec, stats, grid, _RIVALS[effort])
        else:
            outer = _best_outer(groups, grid, _PEAKS[effort])
            codes, scale, outer = _steered(groups, outer, grid, steps) if steps else _nearest(groups, outer, grid)
        planes["codes"][rows], planes["outer"][rows] = pack(codes.flatten(1), bits), outer[:, 0]
        planes["scale"][rows] = (floats.encode(scale, floats.E4M3) if spec.scale_dtype == floats.E4M3 else scale)[
            ..., 0
        ]
    return Segment(spec, planes)


def _peak(groups: torch.Tensor) -> torch.Tensor:
    return torch.maximum(groups.amax((1, 2), keepdim=True), -groups.amin((1, 2), keepdim=True))


def _best_outer(groups: torch.Tensor, grid: Grid, places: tuple[int, ...]) -> torch.Tensor:
    peak = _peak(groups)
    if len(places) == 1:
        return peak / places[0]
    costs = [grid.costs(floats.over(groups, peak / place)).amin(2).sum(1) / place**2 for place in places]
    outers = torch.cat([peak / place for place in places], 1)
    return outers.gather(1, torch.stack(costs, 1).argmin(1).view(-1, 1, 1))


def _nearest(groups: torch.Tensor, outer: torch.Tensor, grid: Grid) -> Fitted:
    x = floats.over(groups, outer)
    choice = grid.costs(x).argmin(2, keepdim=True)
    return look_up(grid.codes, grid.place(x, grid.start(choice))), look_up(grid.scales, choice), outer


def _steered(groups: torch.Tensor, outer: torch.Tensor, grid: Grid, steps: list[FeedbackStep]) -> Fitted:
    """Each run of groups makes up for the errors of those before it, in the loud directions only."""
    debt, places, choices = groups.new_zeros(len(groups), steps[0].directions.shape[1]), [], []
    for run, directions, gain in steps:
        x = floats.over(groups[:, run], outer)
        wanted = torch.addmm(x.flatten(1), debt, gain, alpha=-1).view(x.shape)
        choices.append(grid.costs(wanted).argmin(2, keepdim=True))
        places.append(grid.place(wanted, grid.start(choices[-1])))
        debt.addmm_(look_up(grid.values, places[-1]).sub_(x).flatten(1), directions)
    return look_up(grid.codes, torch.cat(places, 1)), look_up(grid.scales, torch.cat(choices, 1)), outer


def _with_gptq(groups: torch.Tensor, spec: Spec, stats: LayerStats, grid: Grid, rivals: int) -> Fitted:
    """As in `gptq`. Overwrites `groups`."""
    outer, size = _peak(groups) / TOP, spec.group
    matrix = groups.div_(torch.where(outer == 0, 1.0, outer)).flatten(1)
    codes, scale = torch.empty_like(matrix, dtype=torch.uint8), matrix.new_empty(groups.shape[:2])
    for columns, factor in factored(spec, stats, size, matrix.device):
        found = _sweep(matrix.index_select(1, columns).t().contiguous(), factor, size, grid, rivals)
        codes[:, columns], scale[:, columns[::size] // size] = (part.t() for part in found)
    return codes.view(groups.shape), scale.unsqueeze(2), outer


def _sweep(
    weights: torch.Tensor, factor: torch.Tensor, size: int, grid: Grid, rivals: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes [K, N] and scales [K / size, N] for `weights`, which it overwrites with their errors."""
    pivots, pulls = factor.diagonal().square(), (factor / factor.diagonal()).t().contiguous()
    codes = torch.empty_like(weights, dtype=torch.uint8)
    scale, panel = weights.new_empty(len(weights) // size, weights.shape[1]), max(1, _PANEL // size) * size
    for first in reversed(range(0, len(weights), panel)):
        last = min(first + panel, len(weights))
        owed = pulls[first:last, last:] @ weights[last:]
        for start in reversed(range(first, last, size)):
            here, done = slice(start, start + size), slice(start + size, last)
            due = owed[start - first :][:size].addmm_(pulls[here, done], weights[done])
            places, choice = _round_group(weights[here], due, pulls[here, here], pivots[here], grid, rivals)
            codes[here], scale[start // size] = look_up(grid.codes, places), look_up(grid.scales, choice)
            weights[here] -= look_up(grid.values, places)
    return codes, scale


def _round_group(
    weights: torch.Tensor, owed: torch.Tensor, pulls: torch.Tensor, pivots: torch.Tensor, grid: Grid, rivals: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Places [g, N] in the grid's tables, and the choices of scale [N].

    Each rounding moves the targets of those that follow, so the most promising scales are all played out.
    """
    wanted = weights + torch.linalg.solve_triangular(pulls, owed, upper=True)
    costs = grid.costs(wanted.t().contiguous(), pivots)
    choices = costs.topk(min(rivals, costs.shape[1]), largest=False).indices.t()
    starts, targets = grid.start(choices).flatten(), wanted.repeat(1, len(choices))
    errors, places = torch.zeros_like(targets), []
    for target, pull, error in reversed(list(zip(targets, pulls, errors, strict=True))):
        places.append(grid.place(torch.addmv(target, errors.t(), pull), starts))
        torch.sub(target, grid.values.index_select(0, places[-1]), out=error)
    best = (pivots @ (pulls @ errors).square_()).view(choices.shape).t().argmin(1)[None]
    chosen = torch.stack(places[::-1]).unflatten(1, choices.shape).gather(1, best.expand(len(weights), 1, -1))
    return chosen[:, 0], choices.gather(0, best)[0]


def _stored(previous: Segment, rows: slice, like: torch.Tensor) -> Fitted:
    spec = previous.spec
    codes, scale, outer = (previous.planes[key][rows].to(like.device) for key in ("codes", "scale", "outer"))
    codes = unpack(codes, encoding(spec.dtype).bits, spec.shape[1]).reshape(like.shape)
    scale = floats.values_of(scale, floats.E4M3) if spec.scale_dtype == floats.E4M3 else scale
    return codes, scale.unsqueeze(2), outer.unsqueeze(2)


def _merged(groups: torch.Tensor, old: Fitted, table: torch.Tensor, grid: Grid, rng: torch.Generator) -> Fitted:
    """For weights that lay on the `old` grid. Where they moved by under half a step, the expected result is exact.

    Groups that moved further are fitted anew and rounded to nearest, which has half the noise.
    """
    codes, scale, outer = old
    moved = (groups - on_grid(look_up(table, codes.int()), scale) * outer).abs_().mean(2, keepdim=True)
    step = (scale * grid.levels.diff().mean()).clamp_min_(1.0) * outer
    near = (moved < step / 2) & (scale > 0)
    needed = _peak(groups) / TOP
    outer = torch.where((needed > outer * (1 + 1e-5)) | ~near.any(1, keepdim=True), needed, outer)
    scale, x = _covering(floats.over(groups, outer), scale, grid, rng)
    values = on_grid(grid.levels, scale)
    above = torch.searchsorted(values, x).clamp_(1, values.shape[2] - 1)
    low, high = values.gather(2, above - 1), values.gather(2, above)
    above -= (x < low.lerp_(high, chance(x, rng))).long()
    fresh = _nearest(groups, outer, grid)
    return torch.where(near, look_up(grid.level_codes, above), fresh[0]), torch.where(near, scale, fresh[1]), outer


def _covering(
    x: torch.Tensor, scale: torch.Tensor, grid: Grid, rng: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """New scales, and what to round under them, for groups whose weights may have left their levels.

    Clipping would drop a part of the change, and a wider scale rounds the whole group again. So a group takes one only
    with the least chance that keeps the mean, and its outer weights then go that much further.
    """
    ends = grid.levels[:: len(grid.levels) - 1]
    extent, edges = on_grid(ends[:, None], grid.scales), on_grid(ends, scale)
    inside = x.clamp(edges[..., :1], edges[..., 1:])
    beyond = x - inside
    extremes = torch.cat([x.amin(2, keepdim=True), x.amax(2, keepdim=True)], 2).mul_(1 - 1e-4)
    index = torch.maximum(
        torch.bucketize(-extremes[..., :1], -extent[0]), torch.bucketize(extremes[..., 1:].contiguous(), extent[1])
    )
    wider = torch.maximum(look_up(grid.scales, index.clamp_(max=len(grid.scales) - 1)), scale)
    share = floats.over(extremes - edges, on_grid(ends, wider) - edges).amax(2, keepdim=True).clamp_(0, 1)
    widened = chance(share, rng) < share
    return torch.where(widened, wider, scale), inside.add_(floats.over(beyond, share * widened))
