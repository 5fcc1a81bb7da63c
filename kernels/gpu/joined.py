# mypy: allow-untyped-defs
"""Two or three matmuls of one input in one launch. Each reads its weight where it is, so nothing is concatenated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..layer import Layer
from ..operands import Rows
from ..spec import Matrix
from ..table import MatmulKernel
from .kernel import Gpu, why_no_codes
from .launch import Launch, empty
from .matmul import Tile, matmul_kernel, tiles_for

Tensor = torch.Tensor


@triton.jit
def _own(first, second, third):
    return tl.where(tl.program_id(1) == 0, first, tl.where(tl.program_id(1) == 1, second, third))


@triton.jit(do_not_specialize=["count", "rank"])
def joined_matmul_kernel(
    x, row_scales, w0, s0, b0, out0, w1, s1, b1, out1, w2, s2, b2, out2, count, rank, outputs, columns,
    INTEGER: tl.constexpr, WHOLE_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the layer. `rank` is zero."""
    bias = None
    if b0 is not None:
        bias = _own(b0, b1, b2)
    out = _own(out0, out1, out2)
    matmul_kernel(
        x, _own(w0, w1, w2), row_scales, None, _own(s0, s1, s2), None, bias, out, out, out, rank,
        count, outputs, columns, columns, 1, INTEGER, False, WHOLE_K, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip


class JoinedInt8(MatmulKernel[Gpu]):
    name, activations = "int8_triton_joined", ("int8_joined",)

    def refusal(self, layer: Layer) -> str | None:
        gpu, one = self.device, layer._replace(activations=layer.activations.removesuffix("_joined"))
        if layer.parts > 3 or not layer.in_place(gpu.codes(one.activations)) or gpu.contiguous:
            return "it joins up to three weights that are read as they are stored"
        return why_no_codes(gpu, one) or gpu.why_no_dot()

    def prepare(self, layer: Layer) -> Mapping[str, Any]:
        codes = self.device.codes(layer.activations.removesuffix("_joined"))
        tiles = tiles_for(self.device.card, codes, layer.columns, False)
        return {str(tile): self._apply(layer, codes, tile) for tile in tiles[:2]}

    def _apply(self, layer: Layer, codes: torch.dtype, tile: Tile) -> Callable[..., list[Tensor]]:
        outputs, dtype, across = layer.outputs, layer.dtype, -(-layer.outputs // tile.n)
        launch = Launch(
            joined_matmul_kernel, dict.fromkeys((2, 6, 10), codes), layer.parts, rank=0, outputs=outputs,
            columns=layer.columns, INTEGER=codes == torch.int8, WHOLE_K=layer.columns % tile.k == 0, **tile.options,
        )  # fmt: skip

        def apply(rows: Rows, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], _: None) -> list[Tensor]:
            count, tensors, outs = rows.codes.shape[0], list[Tensor | None](rows[:2]), []
            for matrix, bias in zip(matrices, biases, strict=True):
                outs.append(empty(rows.codes, (count, outputs), (outputs, 1), dtype))
                tensors += matrix.codes, matrix.scale, bias, outs[-1]
            launch(-(-count // tile.m) * across, tensors if layer.parts == 3 else tensors + tensors[-4:], count)
            return outs

        return apply


class JoinedFp8(JoinedInt8):
    name, activations = "fp8_triton_joined", ("fp8_joined",)
