"""A GPU with torch's and comfy-kitchen's matmuls: the whole backend without Triton, and the base of the one with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import switches
from ..encodings import encoding
from ..formats import BY_BLOCKS
from ..layer import Layer
from ..operands import THREE_BY_THREE, Joined, JoinedRan, LowRank, Matmul, Ran, Rows, RowScaled, is_direct, tiles
from ..reference import Backend
from ..spec import Matrix, Segment
from ..store import remembered
from ..table import Apply, MatmulKernel, TableBackend
from . import kitchen, library, table, trials
from .card import Card, selected
from .kernel import Gpu
from .probe import Problem, brief, lost_context, out_of_memory
from .random_inputs import Random
from .tuning import Tuner, Undecided, best_times, capturing

Tensor = torch.Tensor

AUTO_SHAPE = (4096, 3072, 3072)  # M, K, N
AUTO_CONV = (640, 64)  # channels and side
_CONV, _OVER_FP8 = "int8 convolution", "int8 on fp8 weights"
AUTO_GAIN = 1.1  # quantizing activations adds error, so a tie goes to float


class GpuBackend(TableBackend):
    def __init__(self, device: torch.device, card: Card, problem: Problem | None = None) -> None:
        super().__init__(device, problem.summary if problem else None)
        self.card, self.problem = card, problem
        self.triton_problem = problem.message if problem else None  # torch.compile needs Triton too
        self.fp8_dtype = card.fp8 or Backend.fp8_dtype
        self.triton_mm, self.tensorwise, self.contiguous = chosen = [switches.switch(name) for name in switches.ALL]
        self.machine = f"{card.name} {card.arch} torch {torch.__version__} {self._toolchain()} {chosen}"
        self.tuner = Tuner(device, f"{self.machine} comfy-kitchen {kitchen.version()}")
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

    def why_int8_over_fp8(self) -> str | None:
        if self.why_not_auto("int8"):
            return None
        try:
            gain = self._gain(_OVER_FP8)
        except Exception as error:
            if lost_context(error):
                raise
            return None
        return f"int8 ran at {gain:.2f}x the speed of fp8 on this card" if gain >= AUTO_GAIN else None

    def why_not_auto_conv(self) -> str | None:
        if _CONV not in self._verdicts:
            self._verdicts[_CONV] = self._why_no_conv() or self._obstacle("int8") or self._too_slow(_CONV)
        return self._verdicts[_CONV]

    def lacks(self, activations: str) -> str | None:
        card = f"{self.card.name} ({self.card.arch})"
        if activations == "nvfp4" and not self.card.nvfp4:
            return f"{card} has no nvfp4 matmul, which needs NVIDIA compute capability 10.0"
        if activations == "int4":
            return None if self.card.int4 else f"{card} has no int4 matmul, which only Turing, Ampere and Ada have"
        if activations.startswith("fp8") and self.card.fp8 is None:
            return f"{card} has no fp8 matmul"
        return self._why_no_blocks(activations) if activations in BY_BLOCKS else self._obstacle(activations)

    def why_no_kernel(self, layer: Layer) -> str | None:
        return self.lacks(layer.activations) or self._why_none(layer)

    def _why_no_blocks(self, activations: str) -> str | None:
        return f"rounding activations in blocks needs Triton ({self.reason})"

    @property
    def _half(self) -> torch.dtype:
        return torch.bfloat16 if self.card.matrix_cores else torch.float16

    def _typical(self, activations: str) -> Layer:
        """A layer of the size on which `auto` is timed."""
        kind = encoding(str(self.codes(activations)).removeprefix("torch."))
        geometry = THREE_BY_THREE if activations == "int8_conv" else None
        return Layer(activations, kind, *AUTO_SHAPE[:0:-1], 1, torch.float32, self._half, False, geometry=geometry)

    def _why_none(self, layer: Layer) -> str | None:
        """Why no row takes a layer; None if one does."""
        refusals = self.refusals(layer).values()
        if None in refusals:
            return None
        return ", and ".join(dict.fromkeys(filter(None, [*refusals, self.reason])))

    def _obstacle(self, activations: str) -> str | None:
        if why := self._why_none(self._typical(activations)):
            return self.refusal(activations) or why
        if self.card.needs_triton_mm and not self.triton_mm:
            return (
                f"int8 kernels are reported to hang on RDNA2, so on {self.card.arch} they run only on request. "
                f"Set matmul to int8, or {switches.TRITON_MM}=1, to try them"
            )
        return None

    def _too_slow(self, activations: str) -> str | None:
        try:
            gain = self._gain(activations)
        except Exception as error:
            if lost_context(error):
                raise
            if not isinstance(error, Undecided) and not out_of_memory(error):
                return f"{activations} could not be timed ({brief(error)})"
            # There is no room to measure now, so this process goes by the hardware.
            return self.reason or (None if self.card.matrix_cores else f"Triton has no fast matmul on {self.card.arch}")
        if gain >= AUTO_GAIN:
            return None
        because = f" ({self.reason})" if self.reason else ""
        return f"{activations} ran at {gain:.2f}x the speed of float on this card{because}"

    def _gain(self, question: str) -> float:
        key = f"gpu auto {self.machine} {question}"
        return remembered(key, lambda: self._measure_gain(question), lambda gain: isinstance(gain, float))

    def _measure_gain(self, activations: str) -> float:
        """How much faster a layer is with quantized activations, their quantizing included."""
        with selected(self.device), torch.autocast(self.device.type, enabled=False):
            if capturing(self.device):
                raise Undecided
            calls = self._conv_rivals() if activations == _CONV else self._matmul_rivals(activations)
            _, ran = [call() for call in calls]  # compile and tune
            if ran.reason != self.reason:  # the time of a fallback is no fact about the card
                raise RuntimeError(ran.reason)
            plain, quantized = best_times(self.device, calls)
        return plain / quantized

    def _matmul_rivals(self, question: str) -> list[Callable[[], Ran]]:
        random, (count, columns, outputs) = Random(self.device), AUTO_SHAPE
        x, stored = (
            random.normal(count, columns, dtype=self._half),
            torch.int8 if question == "int8" else self.fp8_dtype,
        )
        matrix = random.direct_matrix(outputs, columns, stored)

        def quantized(codes: torch.dtype) -> Callable[[], Ran]:
            return lambda: self.matmul(self.quantize_rows(x, codes, 0), matrix, None, None, x.dtype)

        if question == _OVER_FP8:
            return [quantized(stored), quantized(torch.int8)]
        return [lambda: self.float_matmul(x, matrix, None, None), quantized(stored)]

    def _conv_rivals(self) -> list[Callable[[], Ran]]:
        random, (channels, side) = Random(self.device), AUTO_CONV
        x = random.normal(2, channels, side, side, dtype=self._half)
        matrix = random.direct_matrix(channels, 9 * channels, torch.int8)
        return [
            lambda: Ran(self.decoded_conv(x, matrix, None, THREE_BY_THREE), "float"),
            lambda: self.int8_conv(x, matrix, None, THREE_BY_THREE),
        ]

    def describe(self) -> list[tuple[str, str]]:
        lines = [("card", f"{self.card.name} ({self.card.arch})"), *super().describe()]
        lines += [("remedy", self.problem.remedy)] if self.problem else []
        for activations, title in (("int8", "int8 matmul"), ("fp8", "fp8 matmul"), ("int8_conv", _CONV)):
            layer = self._typical(activations)
            names = ", ".join(name for name, why in self.refusals(layer).items() if why is None)
            lines.append((title, names or f"none: {self.refusal(activations) or self._why_none(layer)}"))
        return lines

    def why_no_dot(self) -> str | None:
        """Why Triton multiplies no 8-bit codes here."""
        return self.reason

    def _why_no_conv(self) -> str | None:
        return f"int8 convolution needs Triton ({self.reason})"

    def _rare(self, layer: Layer) -> str | None:
        """Why this weight is unpacked more slowly than it could be."""
        return self.reason

    def finish(self, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None, out: Tensor) -> None:
        library.finish(sums, rows, weight, bias, out)

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        """In tiles, as the reference holds several fp32 copies of what it is given."""
        if is_direct(matrix, dtype):
            return super().row_scaled(matrix, dtype)
        codes = matrix.codes.new_empty((matrix.rows, matrix.columns), dtype=dtype)
        scale = matrix.scale.new_empty(matrix.rows, dtype=torch.float32)
        for span, part in tiles(matrix):
            codes[span], scale[span], _ = super().row_scaled(part, dtype)
        return RowScaled(codes, scale, None)

    def table(self) -> list[MatmulKernel[Gpu]]:
        return [row(self) for row in table.rows(with_triton=self.name == "triton")]

    def choose(self, layer: Layer, candidates: dict[str, Apply]) -> Matmul:
        if not candidates:
            return self._fallback(layer, self._why_none(layer))
        key, trial = ("matmul", repr(layer)), functools.partial(trials.for_layer, self, layer)
        names, quantized = {name: name.split(":")[0] for name in candidates}, layer.activations in ("int8", "fp8")
        spec, rare = (None, None) if layer.activations == "int4" else (layer.spec, self._rare(layer))

        def matmul(x: Any, weight: Any, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
            arguments = x if spec is None else self.quantize_blocks(weight.transformed(x), spec), weight, bias, low_rank
            if ran := self.tuner.run(key, candidates, trial, arguments, (x[0] if quantized else x).shape[0]):
                return Ran(ran[1], names[ran[0]], rare)
            return self._fallback(layer, self.tuner.failure(key))(x, weight, bias, low_rank)

        return matmul

    def prepare_whole(self, layer: Layer, steps: Matmul) -> Matmul:
        if not (rows := self.candidates(layer)):
            return steps
        key, trial = ("layer", repr(layer)), functools.partial(trials.for_layer, self, layer)
        candidates = {"steps": steps} | {name: functools.partial(_named, name, apply) for name, apply in rows.items()}

        def matmul(x: Tensor, *rest: Any) -> Ran:
            ran = self.tuner.run(key, candidates, trial, (x, *rest), x.numel() // layer.columns)
            return ran[1] if ran else steps(x, *rest)

        return matmul

    def prepare_joined(self, layer: Layer, single: Matmul) -> Joined | None:
        def separately(rows: Rows, matrices: list[Matrix], biases: list[Tensor | None], _: None = None) -> JoinedRan:
            rans = [single(rows, matrix, bias, None) for matrix, bias in zip(matrices, biases, strict=True)]
            return [ran.out for ran in rans], *rans[-1][1:]

        if not (ours := self.candidates(layer)):
            return None
        key, trial = ("joined", repr(layer)), functools.partial(trials.joined, self, layer)
        candidates: dict[str, Callable[..., Any]] = {
            name: functools.partial(_named, name.split(":")[0], apply) for name, apply in ours.items()
        }
        candidates["separately"] = functools.partial(separately)

        def matmuls(rows: Rows, matrices: list[Matrix], biases: list[Tensor | None]) -> JoinedRan:
            ran = self.tuner.run(key, candidates, trial, (rows, matrices, biases, None), rows.codes.shape[0])
            return ran[1] if ran else separately(rows, matrices, biases)

        return matmuls

    def _fallback(self, layer: Layer, reason: str | None) -> Matmul:
        """For convolutions and blocks, quantizing the input with no kernel for it would only add error and time."""
        if (geometry := layer.geometry) is not None:
            kernel, why = f"weight_only_{self.name}", self._why_no_conv() or reason
            return lambda x, matrix, bias, _: Ran(self.decoded_conv(x, matrix, bias, geometry), kernel, why)
        if layer.spec is None:
            return self.reference(layer, reason)
        why = f"{layer.spec.algorithm or layer.spec.dtype} runs with float activations here: {reason}"

        def in_floats(x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
            ran = self.float_matmul(weight.transformed(x).to(layer.dtype), weight.matrix, bias, low_rank)
            return ran._replace(reason=why)

        return in_floats


def _named(name: str, apply: Apply, *arguments: Any) -> Ran:
    return Ran(apply(*arguments), name)
