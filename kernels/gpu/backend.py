"""A GPU with torch's own matmuls: the whole backend where Triton is absent, and the base of the one where it works."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from .. import switches
from ..algorithms import BY_BLOCKS
from ..reference import THREE_BY_THREE, Backend, Geometry, LowRank, Ran, Rows, RowScaled, is_direct, tiles
from ..spec import Matrix
from ..store import remembered
from . import library, trials
from .card import Card, selected
from .probe import Problem, brief, out_of_memory
from .tuning import Tuner, Undecided, best_times, capturing

Tensor = torch.Tensor
Candidates = dict[str, Callable[..., Tensor]]  # by "kernel" or "kernel:variant"; the report shows the kernel

LONGEST_INT8_ROW = 2**31 // (127 * 128)  # beyond it the int32 sum can overflow
AUTO_SHAPE = (4096, 3072, 3072)  # M, K, N
AUTO_CONV = (640, 64)  # channels and side
_CONV = "int8 convolution"
AUTO_GAIN = 1.1  # rounding activations adds error, so a tie goes to float


class GpuBackend(Backend):
    def __init__(self, device: torch.device, card: Card, problem: Problem | None = None) -> None:
        super().__init__(device, problem.summary if problem else None)
        self.card, self.problem = card, problem
        self.triton_problem = problem.message if problem else None  # torch.compile needs Triton too
        self.fp8_dtype = card.fp8 or Backend.fp8_dtype
        self.triton_mm, self.tensorwise, self.contiguous = chosen = [switches.switch(name) for name in switches.ALL]
        self.machine = f"{card.name} {card.arch} torch {torch.__version__} {self._toolchain()} {chosen}"
        self.tuner = Tuner(device, self.machine)
        self._candidates: dict[tuple[object, ...], Candidates] = {}
        self._verdicts: dict[str, str | None] = {}

    def _toolchain(self) -> str:
        return "no Triton"

    def refusal(self, activations: str) -> str | None:
        if activations == "fp8" and self.card.fp8 is None:
            return (
                f"{self.card.name} ({self.card.arch}) has no fp8 matmul, which needs NVIDIA compute capability 8.9, "
                "RDNA4 or CDNA3. Set matmul to auto or int8: fp8 weights work with both"
            )
        return None

    def why_not_auto(self, activations: str) -> str | None:
        if activations not in self._verdicts:
            self._verdicts[activations] = self._obstacle(activations) or self._too_slow(activations)
        return self._verdicts[activations]

    def why_not_auto_conv(self) -> str | None:
        if _CONV not in self._verdicts:
            self._verdicts[_CONV] = self._why_no_conv() or self._obstacle("int8") or self._too_slow(_CONV)
        return self._verdicts[_CONV]

    def lacks(self, activations: str) -> str | None:
        card = f"{self.card.name} ({self.card.arch})"
        if activations == "nvfp4" and not self.card.nvfp4:
            return f"{card} has no nvfp4 matmul, which needs NVIDIA compute capability 10.0"
        if activations.startswith("fp8") and self.card.fp8 is None:
            return f"{card} has no fp8 matmul"
        return self._why_no_blocks(activations) if activations in BY_BLOCKS else self._obstacle(activations)

    def _why_no_blocks(self, activations: str) -> str | None:
        return f"rounding activations in blocks needs Triton ({self.reason})"

    @property
    def _half(self) -> torch.dtype:
        return torch.bfloat16 if self.card.matrix_cores else torch.float16

    def _codes(self, activations: str) -> torch.dtype:
        return self.fp8_dtype if activations == "fp8" else torch.int8

    def _obstacle(self, activations: str) -> str | None:
        if not self.matmul_candidates(self._codes(activations), self._half, AUTO_SHAPE[1]):
            return self.refusal(activations) or self._no_matmul(self._codes(activations))
        if self.card.needs_triton_mm and not self.triton_mm:
            return (
                f"int8 kernels are reported to hang on RDNA2, so on {self.card.arch} they run only on request. "
                f"Set matmul to int8, or {switches.TRITON_MM}=1, to try them"
            )
        return None

    def _too_slow(self, activations: str) -> str | None:
        try:
            gain = remembered(
                f"gpu auto {self.machine} {activations}",
                lambda: self._measure_gain(activations),
                lambda gain: isinstance(gain, float),
            )
        except Exception as error:
            if not isinstance(error, Undecided) and not out_of_memory(error):
                return f"{activations} could not be timed ({brief(error)})"
            # There is no room to measure now, so this process goes by the hardware.
            return self.reason or (None if self.card.matrix_cores else f"Triton has no fast matmul on {self.card.arch}")
        if gain >= AUTO_GAIN:
            return None
        because = f" ({self.reason})" if self.reason else ""
        return f"{activations} ran at {gain:.2f}x the speed of float on this card{because}"

    def _measure_gain(self, activations: str) -> float:
        """How much faster a layer is with rounded activations, their rounding included."""
        with selected(self.device), torch.autocast(self.device.type, enabled=False):
            if capturing(self.device):
                raise Undecided
            calls = self._conv_rivals() if activations == _CONV else self._matmul_rivals(self._codes(activations))
            _, ran = [call() for call in calls]  # compile and tune
            if ran.reason != self.reason:  # the time of a fallback is no fact about the card
                raise RuntimeError(ran.reason)
            plain, rounded = best_times(self.device, calls)
        return plain / rounded

    def _matmul_rivals(self, codes: torch.dtype) -> list[Callable[[], Ran]]:
        random, (count, columns, outputs) = trials.Random(self.device), AUTO_SHAPE
        x, matrix = random.normal(count, columns, dtype=self._half), random.direct_matrix(outputs, columns, codes)
        return [
            lambda: self.float_matmul(x, matrix, None, None),
            lambda: self.matmul(self.quantize_rows(x, codes, 0), matrix, None, None, x.dtype),
        ]

    def _conv_rivals(self) -> list[Callable[[], Ran]]:
        random, (channels, side) = trials.Random(self.device), AUTO_CONV
        x = random.normal(2, channels, side, side, dtype=self._half)
        matrix = random.direct_matrix(channels, 9 * channels, torch.int8)
        return [
            lambda: self._float_conv(x, matrix, None, THREE_BY_THREE, None),
            lambda: self.int8_conv(x, matrix, None, THREE_BY_THREE),
        ]

    def describe(self) -> list[tuple[str, str]]:
        lines = [("card", f"{self.card.name} ({self.card.arch})"), *super().describe()]
        lines += [("remedy", self.problem.remedy)] if self.problem else []
        for activations, dtype in (("int8", torch.int8), ("fp8", self.fp8_dtype)):
            names = dict.fromkeys(name.split(":")[0] for name in self.matmul_candidates(dtype, self._half, 3072))
            found = ", ".join(names) or f"none: {self.refusal(activations) or self._no_matmul(dtype)}"
            lines.append((f"{activations} matmul", found))
        refusal = self._why_no_conv()
        return [*lines, ("int8 convolution", f"none: {refusal}" if refusal else "int8_conv_triton")]

    def matmul_candidates(self, codes: torch.dtype, dtype: torch.dtype, columns: int) -> Candidates:
        """What may multiply `codes` of this row length into `dtype` here, given the card and the switches."""
        if codes == torch.int8:
            if self.card.needs_triton_mm:
                return {}
            contiguous = bool(self.contiguous)
            return {"int8_int_mm": functools.partial(library.unscaled_mm, finish=self._finish, contiguous=contiguous)}
        if codes != self.card.fp8:
            return {}
        found: Candidates = {}
        tensorwise = 0 < self.card.sm < 90 if self.tensorwise is None else self.tensorwise
        if not tensorwise and dtype == torch.bfloat16:
            found["fp8_scaled_mm"] = library.rowwise_mm
        if not found or self.tensorwise is None:
            found["fp8_scaled_mm_tensorwise"] = functools.partial(library.unscaled_mm, finish=self._finish)
        return found

    def _finish(self, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None:
        library.finish(sums, rows, weight, bias, out)

    def _no_matmul(self, codes: torch.dtype) -> str:
        if codes != torch.int8:
            return f"{self.card.arch} has no {str(codes).removeprefix('torch.')} matmul"
        return f"torch has no int8 matmul on {self.card.arch}, and {self.reason or f'{switches.TRITON_MM} is off'}"

    def _why_no_conv(self) -> str | None:
        return f"int8 convolution needs Triton ({self.reason})"

    def _rare(self, matrix: Matrix) -> str | None:
        """Why this weight is unpacked more slowly than it could be."""
        return self.reason

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        """In tiles, as the reference holds several fp32 copies of what it is given."""
        if is_direct(matrix, dtype):
            return super().row_scaled(matrix, dtype)
        codes = matrix.codes.new_empty((matrix.rows, matrix.columns), dtype=dtype)
        scale = matrix.scale.new_empty(matrix.rows, dtype=torch.float32)
        for span, part in tiles(matrix):
            codes[span], scale[span], _ = super().row_scaled(part, dtype)
        return RowScaled(codes, scale, None)

    def matmul(
        self, rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        codes = rows.codes.dtype
        kind = (codes, dtype, matrix.columns)
        if kind not in self._candidates:
            self._candidates[kind] = self.matmul_candidates(*kind)
        if not self._candidates[kind]:
            reason = self._no_matmul(codes)
        elif codes == torch.int8 and matrix.columns > LONGEST_INT8_ROW:
            reason = f"rows of {matrix.columns} could overflow an int32 sum"
        else:
            weight = self.row_scaled(matrix, codes)
            key = ("matmul", *kind, matrix.rows, weight.zero is None, bias is None)
            trial = functools.partial(trials.matmul, weight, bias, dtype)
            arguments = (rows, weight, bias, low_rank, dtype)
            if ran := self.tuner.run(key, self._candidates[kind], trial, arguments, len(rows.codes)):
                return Ran(ran[1], ran[0].split(":")[0], self._rare(matrix))
            reason = self.tuner.failure(key)
        return super().matmul(rows, matrix, bias, low_rank, dtype)._replace(reason=reason)

    def int8_conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Ran:
        return self._float_conv(x, matrix, bias, geometry, self._why_no_conv())

    def _float_conv(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry, reason: str | None
    ) -> Ran:
        """With no int8 kernel, rounding the input would only add error, time and fp32 copies."""
        return Ran(self.decoded_conv(x, matrix, bias, geometry), f"weight_only_{self.name}", reason)
