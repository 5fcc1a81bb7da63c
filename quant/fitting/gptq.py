"""Round one column after another, and let those to come make up for the error in the layer's output (GPTQ)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from ...kernels.encodings import Encoding, encoding
from ...kernels.hadamard import rotate
from ...kernels.spec import Spec
from ..statistics import LayerStats
from .levels import Scales, nearest_

Choose = Callable[[torch.Tensor, torch.Tensor], Scales]  # the levels for groups [N, G, g] with importance [G, g]

_SPAN = 4096  # columns that make up for each other. It bounds the memory and the time
_BLOCK = 128
_LATE_GROUPS = range(16, 257)  # these sizes get their levels only when their turn comes
# Every direction counts as if inputs had this much more power in it, as a share of a usual channel's power. Without
# it the error is pushed to where the calibration prompts happened to be quiet, and other prompts get worse.
_DAMPING = 0.5


def gptq(matrix: torch.Tensor, spec: Spec, stats: LayerStats, choose: Choose) -> Scales:
    """Overwrite the fp32 `matrix` with values that lie on the levels that it returns."""
    kind, size = encoding(spec.dtype), spec.group
    groups = matrix.unflatten(1, (-1, size))
    late = size in _LATE_GROUPS and size <= len(stats.square)
    scales: Scales
    if late:
        shape, dtype = (len(matrix), groups.shape[1], 1), getattr(torch, spec.scale_dtype)
        scales = {key: matrix.new_empty(shape, dtype=dtype) for key in ("scale", "zero") if key in spec.planes}
    else:
        power = torch.ones_like(stats.square) if spec.hadamard else stats.square
        power = (power / power.amax().clamp_min(1e-30)).to(matrix.device).repeat(matrix.shape[1] // len(power))
        scales = choose(groups, (power + _floor(power)).view(-1, size))
    for columns, factor in factored(spec, stats, size if late else 1, matrix.device):
        part = matrix.index_select(1, columns).t().contiguous()
        _sweep(part, factor, columns // size, scales, kind, size if late else _BLOCK, choose if late else None)
        matrix.index_copy_(1, columns, part.t())
    return scales


def factored(
    spec: Spec, stats: LayerStats, size: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Columns that make up for each other, with the Cholesky factor of their moments, in groups of `size`."""
    for columns, moments in _spans(spec, stats, size, device):
        # Columns are rounded from the last to the first. The most important go last in `order`, with their groups.
        power = moments.diagonal()
        if size > 1:
            members = columns.argsort().view(-1, size)
            order = members.gather(1, power[members].argsort(stable=True))[power[members].sum(1).argsort(stable=True)]
        else:
            order = power.argsort(stable=True)
        order = order.flatten()
        columns, factor = columns[order], _cholesky(moments[order][:, order])
        del moments, power
        yield columns, factor


def _spans(
    spec: Spec, stats: LayerStats, unit: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Runs of input channels with all their taps: their columns in the matrix, and the moments of what they meet."""
    channels = len(stats.square)
    taps = spec.matrix_shape[1] // channels
    block = 0 if spec.kind == "conv_transpose" else spec.hadamard  # a transposed convolution rotates its outputs
    unit = math.lcm(unit, abs(block) or 1)
    count = math.ceil(channels * taps / _SPAN)
    step = math.ceil(channels / count / unit) * unit
    columns = torch.arange(taps * channels, device=device).view(taps, channels).t()
    for start in range(0, channels, step):
        stop = min(start + step, channels)
        moments = stats.moments(start * taps, stop * taps, device)
        moments /= moments.diagonal().amax().clamp_min(1e-30)
        floor = _floor(moments.diagonal())
        moments = rotate(rotate(moments, block).t().contiguous(), block) if block else moments
        moments.diagonal().add_(floor)
        yield columns[start:stop].flatten(), moments


def _floor(power: torch.Tensor) -> torch.Tensor:
    """For powers of at most 1. Most channels may have been silent, as after a ReLU."""
    return (_DAMPING * torch.maximum(power.median(), power.mean() / 100)).clamp_min(1e-9)


def _cholesky(moments: torch.Tensor) -> torch.Tensor:
    """Rounding in fp32 may leave the moments just short of positive definite."""
    for extra in (1e-5, 1e-3, 1e-1):
        factor, failed = torch.linalg.cholesky_ex(moments)
        if not failed:
            return factor
        moments.diagonal().mul_(1 + extra)
    return moments.diagonal().abs().sqrt().diag()


def _sweep(
    weights: torch.Tensor,
    factor: torch.Tensor,
    group_of: torch.Tensor,
    scales: Scales,
    kind: Encoding,
    block: int,
    choose: Choose | None,
) -> None:
    """Round [K, N] in place. With `choose`, each block is one group, whose `scales` are filled in here.

    With moments `L @ L.T`, the output's error is the sum over k of `(errors[k:] * L[k:, k]).sum() ** 2`. Going
    backwards, term k has only one error left to choose, and that column is rounded to make the term least.
    """
    pivots = factor.diagonal().square()
    pulls = (factor / factor.diagonal()).t().contiguous()
    errors, indices = torch.zeros_like(weights), group_of.tolist()
    for start in reversed(range(0, len(weights), block)):
        here, done = slice(start, start + block), slice(start + block, None)
        inner, owed = pulls[here, here], pulls[here, done] @ errors[done]
        if choose is not None:
            wanted = weights[here] + torch.linalg.solve_triangular(inner, owed, upper=True)
            for key, plane in choose(wanted.t().unsqueeze(1), pivots[None, here]).items():
                scales[key][:, indices[start]] = plane[:, 0]
        scale = scales["scale"][:, group_of[here], 0].t().float().contiguous()
        base = weights[here] - scales["zero"][:, group_of[here], 0].t() if "zero" in scales else weights[here]
        targets, own = owed.add_(base), errors[here]
        rows = zip(targets, inner, scale, torch.where(scale == 0, 1.0, scale), base, own, strict=True)
        own = own.t()
        for target, pull, step, unit, weight, error in reversed(list(rows)):
            torch.addcmul(weight, nearest_(target.addmv_(own, pull).div_(unit), kind), step, value=-1, out=error)
    weights -= errors
