"""The backend for a GPU on which Triton works. Every kernel goes through the tuner, which checks it on first use."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F

from .. import switches
from ..ops import FEW_ROWS
from ..reference import Geometry, LowRank, Ran, Rows, RowScaled, by_tap, is_direct
from ..spec import Matrix, Segment, Spec
from . import blocks, conv, library, matmul, rounding, trials, weights
from .backend import Candidates, GpuBackend
from .probe import triton_version

Tensor = torch.Tensor


def _format(matrix: Matrix) -> tuple[object, ...]:
    return matrix.encoding.name, matrix.columns, matrix.groups, matrix.scale.dtype


class TritonBackend(GpuBackend):
    name = "triton"

    def _toolchain(self) -> str:
        return f"Triton {triton_version()}"

    def _rare(self, matrix: Matrix) -> str | None:
        return None if weights.supported(matrix.encoding) else f"{matrix.encoding.name} has no Triton kernel"

    def _why_no_dot(self) -> str | None:
        if self.triton_mm is False:
            return f"{switches.TRITON_MM} is off"
        if 0 < self.card.sm < 80:
            return f"Triton has no int8 matmul for {self.card.arch}"
        return None

    def _why_no_conv(self) -> str | None:
        return self._why_no_dot() or (None if self.card.matrix_cores else f"{self.card.arch} has no matrix cores")

    def _finish(self, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None:
        matmul.finish(sums, rows, weight, bias, out)

    def matmul_candidates(self, codes: torch.dtype, dtype: torch.dtype, columns: int) -> Candidates:
        rivals = super().matmul_candidates(codes, dtype, columns)
        if self._why_no_dot() or codes not in (torch.int8, self.card.fp8):
            return rivals
        contiguous = bool(self.contiguous) and codes == torch.int8
        kernel = "int8_triton" if codes == torch.int8 else "fp8_triton"
        ours: Candidates = {
            f"{kernel}:{tile}": functools.partial(matmul.matmul, tile=tile, contiguous=contiguous)
            for tile in matmul.tiles_for(self.card, codes, columns, contiguous)
        }
        return ours if self.triton_mm else ours | rivals

    def quantize_rows(self, x: Tensor, dtype: torch.dtype, hadamard: int, smooth: Tensor | None = None) -> Rows:
        arguments = x, dtype, hadamard, smooth
        if abs(hadamard) <= rounding.WIDEST_ROTATION:
            key = ("quantize_rows", x.shape[1], x.dtype, dtype, hadamard, smooth is None)
            trial = functools.partial(trials.quantize_rows, *arguments)
            if ran := self.tuner.run(key, {"triton": rounding.quantize_rows}, trial, arguments):
                return ran[1]
        return super().quantize_rows(*arguments)

    def _why_no_blocks(self, activations: str) -> str | None:
        if activations == "nvfp4":
            return None
        if self.card.fp8 != torch.float8_e4m3fn:
            return f"{self.card.arch} multiplies another fp8 type than e4m3fn"
        return self._why_no_dot()

    def block_candidates(self, spec: Spec, dtype: torch.dtype) -> Candidates:
        """What may multiply this FP8_BLOCK_SCALES or NVFP4 weight into `dtype`, on a card that has the instruction."""
        kernel = "nvfp4_triton" if spec.algorithm == "NVFP4" else "fp8_block_triton"
        tiles = [] if self.triton_mm is False else blocks.tiles_for(self.card, spec)
        found: Candidates = {f"{kernel}:{tile}": functools.partial(blocks.matmul, tile=tile) for tile in tiles}
        if spec.algorithm == "NVFP4" and not self.triton_mm and (dtype == torch.bfloat16 or not found):
            found["nvfp4_scaled_mm"] = functools.partial(library.nvfp4_mm, finish=self._finish)
        return found

    def round_blocks(self, x: Tensor, spec: Spec) -> Segment:
        if spec.algorithm == "NVFP4":
            key, trial = ("round_blocks", x.shape[1], x.dtype), functools.partial(trials.round_blocks, x, spec)
            if ran := self.tuner.run(key, {"triton": blocks.quantize_nvfp4}, trial, (x, spec)):
                return ran[1]
        return super().round_blocks(x, spec)

    def block_matmul(
        self, x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        spec = weight.spec
        kind = (spec.algorithm, spec.shape, spec.group, spec.block, dtype)
        if kind not in self._candidates:
            self._candidates[kind] = self.block_candidates(spec, dtype)
        key, trial = ("block_matmul", *kind, bias is None), functools.partial(trials.block_matmul, weight, bias, dtype)
        arguments = (self.round_blocks(x, spec), weight, bias, low_rank, dtype)
        if ran := self.tuner.run(key, self._candidates[kind], trial, arguments, len(x)):
            return Ran(ran[1], ran[0].split(":")[0])
        reason = f"{spec.algorithm} runs with float activations here: {self.tuner.failure(key)}"
        return self.float_matmul(x.to(dtype), weight.matrix, bias, low_rank)._replace(reason=reason)

    def decode(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if weights.supported(matrix.encoding) and dtype in (torch.float32, torch.bfloat16, torch.float16):
            key, trial = ("decode", *_format(matrix), dtype), functools.partial(trials.decode, matrix, dtype)
            if ran := self.tuner.run(key, {"triton": weights.decode}, trial, (matrix, dtype)):
                return ran[1]
        return super().decode(matrix, dtype)

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        kind = matrix.encoding
        in_place = kind.signed and kind.bits == 8 and is_direct(matrix, dtype)
        if weights.supported(kind) and not in_place:
            key, trial = ("row_scaled", *_format(matrix), dtype), functools.partial(trials.row_scaled, matrix, dtype)
            if ran := self.tuner.run(key, {"triton": weights.row_scaled}, trial, (matrix, dtype)):
                return ran[1]
        return super().row_scaled(matrix, dtype)

    def float_matmul(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
        if rare := self._rare(matrix):
            return super().float_matmul(x, matrix, bias, low_rank)._replace(reason=rare)
        if len(x) < FEW_ROWS and self.card.matrix_cores:
            key = ("float_matmul", *_format(matrix), matrix.rows, x.dtype, bias is None)
            candidates: Candidates = {"fused": weights.few_rows_matmul, "decoded": self._decoded_matmul}
            trial = functools.partial(trials.few_rows, x, matrix, bias)
            if ran := self.tuner.run(key, candidates, trial, (x, matrix, bias, low_rank)):
                return Ran(ran[1], "weight_only_triton")
        return Ran(self._decoded_matmul(x, matrix, bias, low_rank), "weight_only_triton")

    def _decoded_matmul(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        return library.add_low_rank(F.linear(x, self.decode(matrix, x.dtype), bias), low_rank)

    def int8_conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Ran:
        reason = self._why_no_conv() or self._rare(matrix)
        if reason is None:
            key = ("int8_conv", *_format(matrix), matrix.rows % 16, geometry, x.dtype, bias is None)
            trial = functools.partial(trials.conv, x, matrix, bias, geometry)
            if ran := self.tuner.run(key, {"triton": self._conv}, trial, (x, matrix, bias, geometry)):
                return Ran(ran[1], "int8_conv_triton")
            reason = self.tuner.failure(key)
        return self._float_conv(x, matrix, bias, geometry, reason)

    def _conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Tensor:
        taps = self.row_scaled(by_tap(matrix, math.prod(geometry.kernel)), torch.int8)
        return conv.int8_conv(x, taps, bias, geometry, self.card)
