"""What the kernels of every backend take and give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .encodings import W4A4, Encoding, value_range
from .layer import Geometry
from .spec import Matrix, Spec

TILE = 1 << 22  # weights that are decoded at a time, so that no float copy of a whole layer is made


class Rows(NamedTuple):
    """Activations quantized per token: row m is `codes[m] * scale[m]`."""

    codes: torch.Tensor  # int8 or fp8 [M, K], contiguous
    scale: torch.Tensor  # fp32 [M]; not finite for a row that is not finite, so that a NaN stays visible
    total: torch.Tensor  # fp32 [M], the sum of the quantized row, which multiplies a weight's zero point


class RowScaled(NamedTuple):
    """A weight in the matmul's type: row n is `codes[n] * scale[n] + zero[n]`."""

    codes: torch.Tensor  # int8 or fp8 [N, K]
    scale: torch.Tensor  # fp32 [N]
    zero: torch.Tensor | None


class LowRank(NamedTuple):
    """`left @ up.T` is added to the result. Both have the result's dtype and are contiguous."""

    left: torch.Tensor  # [M, r]
    up: torch.Tensor  # [N, r]


THREE_BY_THREE = Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)  # on which `auto` times convolutions


class Ran(NamedTuple):
    """A result with the kernel that made it, for the report. `reason` says why it was not the fastest one."""

    out: torch.Tensor
    kernel: str
    reason: str | None = None


Matmul = Callable[[Any, Any, torch.Tensor | None, LowRank | None], Ran]  # input and weight as `Layer` says, and bias
Quantizer = Callable[[torch.Tensor, torch.Tensor | None], Rows]  # a float [..., K], and its smoothing
Rotator = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]  # the same for a `flat` input, kept in float
InputFormat = tuple[torch.dtype, int]  # the type of an input's codes, and the rotation before them
JoinedRan = tuple[list[torch.Tensor], str, str | None]  # as `Ran`, with a result for each layer
Joined = Callable[[Rows, list[Matrix], list[torch.Tensor | None]], JoinedRan]


class Made(NamedTuple):
    """What a `Prologue` gives. `reason` says why it did not run as one kernel."""

    x: torch.Tensor | None  # the result in floats, if that was asked for
    rows: Rows | None  # the same quantized, likewise
    kept: list[torch.Tensor]
    reason: str | None = None


class Outcome(NamedTuple):
    """Of a call of an op: its results, and each layer's kernel with the reason for a fallback."""

    results: list[torch.Tensor]
    kernels: list[tuple[str, str | None]]


Maker = Callable[[Sequence[torch.Tensor], bool], Made]  # from a prologue's inputs, and whether floats are wanted


def flat(x: torch.Tensor) -> torch.Tensor:
    """[..., K] as [M, K] with a contiguous last dimension."""
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def limit(dtype: torch.dtype) -> float:
    return 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def round_to(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Nearest value, ties to even. Overwrites `x`."""
    x = x.round_() if dtype == torch.int8 else x
    return x.clamp_(-limit(dtype), limit(dtype)).to(dtype)


def is_direct(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether the codes enter a matmul of this type with no second quantization."""
    return matrix.encoding.fits(dtype) and matrix.groups == 1


def by_peaks(kind: Encoding, dtype: torch.dtype) -> bool:
    """Whether a row's own peak sets its scale. An fp8 row may use a sliver of the range that its scales allow."""
    return kind.kind == "fp8" and dtype == torch.int8


def row_bounds(matrix: Matrix) -> torch.Tensor:
    """The largest magnitude that each row's scales allow, fp32 [N]. It needs no look at the codes."""
    if matrix.outer is not None:
        return 127 * matrix.outer[:, 0].abs()
    scale = matrix.scale.float()
    if matrix.encoding.kind == "codebook":
        return scale.abs().amax((1, 2))
    low, high = value_range(matrix.encoding.name)
    zero = 0.0 if matrix.zero is None else matrix.zero.float()
    return torch.maximum((scale * low + zero).abs(), (scale * high + zero).abs()).amax(1)


def like_rows(spec: Spec, count: int) -> Spec:
    """How `count` rows of activations are stored to meet a weight whose format rounds them in blocks."""
    shape, scales = (count, spec.shape[1]), "float32" if spec.dtype == W4A4 else spec.scale_dtype
    return Spec(spec.dtype, "linear", shape, spec.group, scale_dtype=scales, algorithm=spec.algorithm)


def tiles(matrix: Matrix, size: int = TILE) -> Iterator[tuple[slice, Matrix]]:
    step = max(32, size // matrix.columns // 32 * 32)
    for start in range(0, matrix.rows, step):
        yield slice(start, start + step), matrix.narrow(start, start + step)
