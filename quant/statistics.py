"""What calibration knows about the inputs of one layer.

Full second moments for Flux would take 67 GB, so it keeps diagonal blocks, a sketch and some sampled rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from torch import nn

_CHUNK = 1 << 24  # inputs that are widened to fp32 at a time
_FEWEST_ROWS = 256  # of one call that enter the products of columns, however much those cost


@dataclass(frozen=True, eq=False)
class LayerStats:
    """fp32, on the CPU. C is the layer's input channels, and K the columns of its codes (see `Spec`): taps times C.

    The groups of a grouped convolution are pooled, so its C is that of one group. For a convolution, `rows` is in the
    order of the codes (channels last), and `gram` in that of `weight.flatten(1)`, where a channel's taps adjoin.
    """

    count: int  # of the input rows seen
    peak: torch.Tensor  # [C]: the largest magnitude
    magnitude: torch.Tensor  # [C]: the mean magnitude
    mean: torch.Tensor  # [C]
    square: torch.Tensor  # [C]: the mean square
    gram: torch.Tensor | None  # [K / B, B, B]: the diagonal blocks of the mean of x^T x
    rows: torch.Tensor  # [R, K]: a uniform sample of the input rows
    shared: torch.Tensor | None = None  # [K, r]: outside those blocks, the mean of x^T x is near shared @ shared^T

    def scaled(self, factor: torch.Tensor) -> LayerStats:
        """The statistics of the same inputs times a positive `factor` [C], as after smoothing."""
        factor = factor.to("cpu", torch.float32)
        taps = self.rows.shape[1] // len(factor)
        wide, gram = factor.repeat_interleave(taps), self.gram
        if gram is not None:
            gram = gram * wide.view(len(gram), -1, 1) * wide.view(len(gram), 1, -1)
        return LayerStats(
            self.count,
            self.peak * factor,
            self.magnitude * factor,
            self.mean * factor,
            self.square * factor.square(),
            gram,
            self.rows * factor.repeat(taps),
            None if self.shared is None else self.shared * wide[:, None],
        )

    def moments(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """The mean of x^T x between columns `start` and `stop`, in the order of `gram`, as a new matrix."""
        if self.gram is None:
            taps = self.rows.shape[1] // len(self.square)
            return self.square.repeat_interleave(taps)[start:stop].to(device).diag()
        shared = torch.empty(stop - start, 0) if self.shared is None else self.shared[start:stop]
        shared, size = shared.to(device), self.gram.shape[1]
        out = shared @ shared.t()
        for at in range(start // size * size, stop, size):
            first, last = max(at, start), min(at + size, stop)
            inside, outside = slice(first - at, last - at), slice(first - start, last - start)
            out[outside, outside] = self.gram[at // size, inside, inside]
        return out


class Tally:
    """The running sums behind one `LayerStats`. It holds about `room` numbers for each column, however long it runs."""

    def __init__(self, channels: int, taps: int, room: int) -> None:
        columns = channels * taps
        self.kept = min(256, max(16, room // 8))
        room = max(room - self.kept, 2)
        rank = 0 if columns <= room else room // 2
        sizes = [taps * n for n in range(1, channels + 1) if channels % n == 0 and taps * n <= room - rank]
        block = max(sizes, default=1)
        self.count = self.positions = 0
        self.rng = torch.Generator().manual_seed(0)
        self.peak = torch.zeros(channels, device="cpu", dtype=torch.float32)
        self.sums = self.peak.new_zeros(3, channels, dtype=torch.float64)
        self.gram = self.peak.new_zeros(columns // block, block, block)
        self.sketch = self.peak.new_zeros(columns, rank)  # x^T x times a fixed random matrix
        self.rows, self.keys = self.peak.new_empty(0, columns), self.sums.new_empty(0)

    def add(self, pixels: torch.Tensor, patches: Patches, outputs: int) -> None:
        """`pixels` is [M, C]. `outputs` is the layer's width: the products cost about as much as the layer does."""
        for part in pixels.split(max(1, _CHUNK // pixels.shape[1])):
            part = part.float()
            size = part.abs()
            torch.maximum(self.peak, size.amax(0).cpu(), out=self.peak)
            self.sums += torch.stack([size.sum(0), part.sum(0), size.square_().sum(0)]).cpu()
        self.count += len(pixels)
        # The rows with the lowest random keys are a uniform sample, both of this call and of all calls.
        affordable = patches.count * outputs // (self.gram.shape[1] + 2 * self.sketch.shape[1])
        taken = min(patches.count, max(_FEWEST_ROWS, min(affordable, _CHUNK // len(self.sketch))))
        keys = torch.rand(patches.count, generator=self.rng, dtype=torch.float64, device="cpu")
        keys, chosen = keys.topk(taken, largest=False)
        rows, weight = patches.take(chosen).float(), patches.count / taken
        blocks = rows.unflatten(1, self.gram.shape[:2]).transpose(0, 1)
        self.gram.add_((blocks.mT @ blocks).cpu(), alpha=weight)
        if self.sketch.shape[1]:
            self.sketch.add_((rows.t() @ _fold(rows, self.sketch.shape[1])).cpu(), alpha=weight)
        self.positions += patches.count
        keys = torch.cat([self.keys, keys[: self.kept]])
        self.keys, order = keys.topk(min(self.kept, len(keys)), largest=False)
        self.rows = torch.cat([self.rows, rows[: self.kept].cpu()])[order]

    def finish(self) -> LayerStats:
        """Uses up the tally."""
        magnitude, mean, square = (self.sums / self.count).float()
        rows = self.rows.unflatten(1, (len(self.peak), -1)).transpose(1, 2).flatten(1)
        usable = self.sketch.shape[1] and self.sketch.isfinite().all()
        shared = _nystrom(self.sketch.double() / self.positions) if usable else None
        gram = self.gram.div_(self.positions)
        return LayerStats(self.count, self.peak, magnitude, mean, square, gram, rows, shared)


def _fold(rows: torch.Tensor, rank: int) -> torch.Tensor:
    """[M, K] times a fixed random matrix [K, rank] that has one sign in each row, so that it need not be stored."""
    rng, columns = torch.Generator().manual_seed(1), rows.shape[1]
    order = torch.randperm(columns, generator=rng, device="cpu").to(rows.device)
    signs = (torch.randint(2, (columns,), generator=rng, device="cpu") * 2 - 1).to(rows)
    mixed = nn.functional.pad(rows.index_select(1, order).mul_(signs), (0, -columns % rank))
    return mixed.unflatten(1, (-1, rank)).sum(1)


def _nystrom(sketch: torch.Tensor) -> torch.Tensor:
    """A factor of the part of x^T x that the sketch explains. What is left over is positive semidefinite."""
    core = _fold(sketch.t(), sketch.shape[1])
    size = core.diagonal().clamp_min(1e-300).rsqrt()
    values, vectors = torch.linalg.eigh(core * size * size[:, None])
    return (sketch @ (size[:, None] * vectors * (values.clamp_min(0) + 1e-4).rsqrt())).float()


class Patches:
    """The rows that a layer multiplies by `weight.flatten(1)`. Only those that are asked for are made."""

    def __init__(self, x: torch.Tensor, conv: nn.modules.conv._ConvNd | None = None) -> None:
        """`x` is [M, C], or [B, ..., C] for a convolution. Padding counts as zeros."""
        self.x, self.conv, self.shape = x, conv, [len(x)]
        if conv is not None:
            self.span = [step * (size - 1) for step, size in zip(conv.dilation, conv.kernel_size, strict=True)]
            named = {"same": [span // 2 for span in self.span], "valid": [0] * len(self.span)}
            self.padding = named[conv.padding] if isinstance(conv.padding, str) else conv.padding
            for size, pad, span, stride in zip(x.shape[1:-1], self.padding, self.span, conv.stride, strict=True):
                self.shape.append(max(size + 2 * pad - span - 1, 0) // stride + 1)  # a subclass may pad by itself
        self.count = math.prod(self.shape)

    def take(self, chosen: torch.Tensor) -> torch.Tensor:
        chosen, conv = chosen.to(self.x.device), self.conv
        if conv is None:
            return self.x[chosen]
        batch, *places = torch.unravel_index(chosen, self.shape)
        taps = torch.unravel_index(torch.arange(math.prod(conv.kernel_size), device=chosen.device), conv.kernel_size)
        index, inside = [batch[:, None]], torch.ones((), dtype=torch.bool, device=chosen.device)
        for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
            at = place[:, None] * conv.stride[axis] - self.padding[axis] + tap * conv.dilation[axis]
            index.append(at.clamp(0, self.x.shape[axis + 1] - 1))
            inside = inside & (at == index[-1])
        return (self.x[tuple(index)] * inside[..., None]).transpose(1, 2).flatten(1)
