"""The backend for a GPU on which Triton works. Every kernel goes through the tuner, which checks it on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import switches
from ..layer import Layer
from ..operands import InputFormat, Made, Maker, Quantizer, Rotator, Rows, RowScaled, flat, is_direct
from ..prologue import Prologue
from ..reference import Backend
from ..spec import Matrix, Segment, Spec
from . import blocks, matmul, trials, weights
from . import prologue as fused
from .backend import GpuBackend
from .card import Card
from .probe import triton_version
from .quantize import WIDEST_ROTATION, quantizer, rotator
from .recording import Recordings
from .tuning import KernelTrial

Tensor = torch.Tensor
T = TypeVar("T")


class TritonBackend(GpuBackend):
    name = "triton"

    def __init__(self, device: torch.device, card: Card) -> None:
        super().__init__(device, card)
        self._steps: dict[tuple[object, ...], Any] = {}
        if device.type == "cuda":
            self.run = Recordings().run  # type: ignore[method-assign]

    def _toolchain(self) -> str:
        return f"Triton {triton_version()}"

    def _rare(self, layer: Layer) -> str | None:
        return weights.refusal(layer.encoding)

    def why_no_dot(self) -> str | None:
        if self.triton_mm is False:
            return f"{switches.TRITON_MM} is off"
        if 0 < self.card.sm < 80:
            return f"Triton has no int8 matmul for {self.card.arch}"
        return None

    def _why_no_conv(self) -> str | None:
        return self._why_none(self._typical("int8_conv"))

    def _why_no_blocks(self, activations: str) -> str | None:
        return self._why_none(self._typical(activations))

    def finish(self, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None:
        matmul.finish(sums, rows, weight, bias, out)

    def quantizer(
        self, columns: int, dtype: torch.dtype, codes: torch.dtype, hadamard: int, smooth: bool, totals: bool
    ) -> Quantizer:
        kind = columns, dtype, codes, hadamard, smooth, totals
        if kind in self._steps:
            return self._steps[kind]
        fits = abs(hadamard) <= WIDEST_ROTATION
        candidates = {"quantize_triton": quantizer(columns, codes, hadamard, totals)} if fits else {}
        key, trial = ("quantize_rows", repr(kind)), functools.partial(trials.quantize_rows, self.device, *kind)

        def quantize(x: Tensor, factors: Tensor | None) -> Rows:
            if fits and (ran := self.tuner.run(key, candidates, trial, (x, factors))):
                return ran[1]
            return Backend.quantize_rows(self, flat(x), codes, hadamard, factors)

        return self._steps.setdefault(kind, quantize)

    def rotator(self, columns: int, dtype: torch.dtype, hadamard: int, smooth: bool) -> Rotator:
        kind, plain = (columns, dtype, hadamard, smooth), super().rotator(columns, dtype, hadamard, smooth)
        if abs(hadamard) > WIDEST_ROTATION:
            return plain
        key, trial = ("rotate", repr(kind)), functools.partial(trials.rotate, self.device, *kind)
        candidates = self._steps.setdefault(key, {"rotate_triton": rotator(columns, hadamard)})

        def rotate(x: Tensor, factors: Tensor | None) -> Tensor:
            ran = self.tuner.run(key, candidates, trial, (x, factors))
            return ran[1] if ran else plain(x, factors)

        return rotate

    def quantize_rows(self, x: Tensor, dtype: torch.dtype, hadamard: int, smooth: Tensor | None = None) -> Rows:
        return self.quantizer(x.shape[1], x.dtype, dtype, hadamard, smooth is not None, True)(x, smooth)

    def prologue(
        self, prologue: Prologue, dtypes: tuple[torch.dtype, ...], input_format: InputFormat | None, totals: bool
    ) -> Maker:
        kind, unfused = (
            (prologue, dtypes, input_format, totals),
            super().prologue(prologue, dtypes, input_format, totals),
        )
        if input_format and abs(input_format[1]) > WIDEST_ROTATION:
            return lambda *given: unfused(*given)._replace(reason="its rotation is too wide for a fused kernel")
        if kind not in self._steps:
            self._steps[kind] = {"fused_quantize_triton": fused.prepare(prologue, input_format, totals)}
        key, candidates = ("prologue", repr(kind)), self._steps[kind]

        def make(inputs: Sequence[Tensor], floats: bool) -> Made:
            trial = functools.partial(trials.prologue, inputs, prologue, input_format, totals)
            ran = self.tuner.run(key, candidates, trial, (inputs, floats))
            return ran[1] if ran else unfused(inputs, floats)._replace(reason=self.tuner.failure(key))

        return make

    def quantize_blocks(self, x: Tensor, spec: Spec) -> Segment:
        if spec.block_activations == "nvfp4":
            key, trial = ("round_blocks", x.shape[1], x.dtype), functools.partial(trials.quantize_blocks, x, spec)
            if ran := self.tuner.run(key, {"nvfp4_quantize_triton": blocks.quantize_nvfp4}, trial, (x, spec)):
                return ran[1]
        return super().quantize_blocks(x, spec)

    def _unpacked(
        self,
        step: str,
        prepare: Callable[..., Callable[[Matrix], T]],
        trial: Callable[..., KernelTrial],
        matrix: Matrix,
        *how: object,
    ) -> T | None:
        """A weight through one of the kernels of weights.py; None if that does not work."""
        key: tuple[Any, ...] = step, matrix.encoding.name, matrix.columns, matrix.groups, matrix.scale.dtype, *how
        if key not in self._steps:
            self._steps[key] = {} if weights.refusal(matrix.encoding) else {f"{step}_triton": prepare(matrix, *how)}
        ran = self._steps[key] and self.tuner.run(key, self._steps[key], lambda: trial(matrix, *how), (matrix,))
        return ran[1] if ran else None

    def decode(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        found = self._decoded(matrix, dtype, 1)
        return super().decode(matrix, dtype) if found is None else found

    def decode_conv(self, matrix: Matrix, dtype: torch.dtype, taps: int) -> Tensor:
        found = self._decoded(matrix, dtype, taps)
        return super().decode_conv(matrix, dtype, taps) if found is None else found

    def _decoded(self, matrix: Matrix, dtype: torch.dtype, taps: int) -> Tensor | None:
        served = dtype in (torch.float32, torch.bfloat16, torch.float16)
        return self._unpacked("decode", weights.decoder, trials.decode, matrix, dtype, taps) if served else None

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        in_place = matrix.encoding.signed and matrix.encoding.bits == 8 and is_direct(matrix, dtype)
        found = None if in_place else self._unpacked("row_scaled", weights.unpacker, trials.row_scaled, matrix, dtype)
        return found or super().row_scaled(matrix, dtype)
