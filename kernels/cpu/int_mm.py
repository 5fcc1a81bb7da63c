"""The int8 matmul on `torch._int_mm`: the fastest with AMX, and the only fast one without a C compiler."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..operands import LowRank, Rows, RowScaled, tiles
from ..spec import Matrix
from ..switches import CONTIGUOUS_MM, switch

Tensor = torch.Tensor

SHALLOWEST = 2  # with VNNI, oneDNN gives wrong sums for a single column
DEEPEST = (2**31 - 1) // (128 * 128)  # columns whose products an int32 can always hold

# One tile of sums is reused, and stays in cache: torch's speed halves when it writes to a large fresh result.
_HEIGHT, _WIDTH = 1024, 512


def scale_sums(out: Tensor, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None) -> None:
    """Scale int32 `sums`, which it overwrites, into `out`."""
    tile = sums.view(torch.float32).copy_(sums).mul_(weight.scale).mul_(rows.scale[:, None])
    if weight.zero is not None:
        tile.addr_(rows.total, weight.zero)
    out.copy_(tile if bias is None else tile.add_(bias))


def matmul(
    rows: Rows,
    matrix: Matrix,
    bias: Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
    row_scaled: Callable[[Matrix, torch.dtype], RowScaled],
    finish: Callable[[Tensor, Tensor, Rows, RowScaled, Tensor | None], None] = scale_sums,
) -> Tensor:
    count, contiguous = len(rows.codes), switch(CONTIGUOUS_MM)
    height = -(-count // -(-count // _HEIGHT))
    width = _WIDTH * max(1, _HEIGHT // height // 2)
    out = rows.codes.new_empty((count, matrix.rows), dtype=dtype)
    buffer = rows.codes.new_empty(height * min(width, matrix.rows), dtype=torch.int32)
    for span, part in tiles(matrix, width * matrix.columns):
        weight, shift = row_scaled(part, torch.int8), None if bias is None else bias[span].float()
        right = weight.codes.t().contiguous() if contiguous else weight.codes.t()
        for top in range(0, count, height):
            band = Rows(*(plane[top : top + height] for plane in rows))
            sums = buffer[: len(band.codes) * part.rows].view(-1, part.rows)
            finish(out[top : top + height, span], torch._int_mm(band.codes, right, out=sums), band, weight, shift)
    return out if low_rank is None else out.addmm_(low_rank.left, low_rank.up.t())
