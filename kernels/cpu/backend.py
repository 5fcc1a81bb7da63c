"""The CPU backend: C kernels where they could be built, torch's where those are faster or all there is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..layer import Layer
from ..operands import THREE_BY_THREE, Matmul, Ran, Rows, RowScaled
from ..spec import Matrix
from ..store import remembered
from ..table import Apply, MatmulKernel, TableBackend
from . import probes
from .native import DTYPES, Kernels, serves
from .table import ROWS, Cpu

Tensor = torch.Tensor

_MARGIN = 1.1  # by which a way must win, so that noise does not decide
_TRIAL = (384, 1536, 512)  # M, K and N of timed matmuls
_CONV_TRIAL = (192, 32)  # channels and side


class CpuBackend(TableBackend):
    """Without `kernels`, `reason` says why there are none. `use_int_mm` overrides the timed choice of matmul."""

    def __init__(
        self, device: torch.device, kernels: Kernels | None, reason: str | None = None, use_int_mm: bool | None = None
    ) -> None:
        super().__init__(device, reason)
        self.kernels = kernels
        self.name = "cpu" if kernels else "torch"
        self._use_int_mm = use_int_mm
        self._speedups: dict[str, float] = {}

    def _speedup(self, question: str, measure: Callable[[], float]) -> float:
        if question not in self._speedups:
            key = f"cpu: {question}; kernels {self.kernels and self.kernels.variant}; {probes.machine()}"
            self._speedups[question] = remembered(key, measure, lambda value: isinstance(value, float) and value >= 0)
        return self._speedups[question]

    def float_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16):
            return dtype

        def measure() -> float:
            wide = probes.floats(128, 512), probes.floats(256, 512)
            narrow = [part.to(dtype) for part in wide]
            return probes.speedup(lambda: F.linear(*wide), lambda: F.linear(*narrow))

        return torch.float32 if self._speedup(f"float32 over {dtype}", measure) > 1.5 else dtype

    def uses_int_mm(self) -> bool:
        if self._use_int_mm is None:
            self._use_int_mm = self._speedup("_int_mm over the other int8 matmul", self._time_int_mm) > _MARGIN
        return self._use_int_mm

    def _time_int_mm(self) -> float:
        """Zero if it is missing or wrong. Without VNNI it is a plain loop, so a small trial comes first."""
        theirs, ours = (CpuBackend(self.device, self.kernels, use_int_mm=choice) for choice in (True, False))
        for count, columns, width in ((64, 512, 256), _TRIAL):
            rows = self.quantize_rows(probes.floats(count, columns).sign_(), torch.int8, 0)  # large, to show saturation
            arguments = rows, probes.matrix("int8", width, columns), None, None, torch.float32
            first, second = (functools.partial(side.matmul, *arguments) for side in (theirs, ours))
            try:
                if not torch.allclose(first().out, second().out, rtol=1e-4, atol=1e-3):
                    return 0.0
            except RuntimeError:
                return 0.0
            if (ratio := probes.speedup(first, second)) < 0.1:
                break
        return ratio

    def int8_speedup(self) -> float:
        """Over decoding to float, in the faster of bfloat16 and float32."""

        def measure() -> float:
            count, columns, width = _TRIAL
            x = probes.floats(count, columns, dtype=self.float_dtype(torch.bfloat16))
            weight = probes.matrix("int8", width, columns)
            return probes.speedup(
                lambda: self.matmul(self.quantize_rows(x, torch.int8, 0), weight, None, None, x.dtype),
                lambda: self.float_matmul(x, weight, None, None),
            )

        return self._speedup("int8 over float", measure)

    def why_not_auto(self, activations: str) -> str | None:
        if activations != "int8":
            return "CPUs have no fp8 matmul"
        if self.kernels is None and not self.uses_int_mm():
            return self.reason or "torch has no fast int8 matmul for this CPU"
        if (speedup := self.int8_speedup()) <= _MARGIN:
            return f"on this CPU the int8 matmul runs at {speedup:.2f}x the speed of the float one"
        return None

    def why_not_auto_conv(self) -> str | None:
        if self.kernels is None:
            return super().why_not_auto_conv()

        def measure() -> float:
            channels, side = _CONV_TRIAL
            x = probes.floats(1, channels, side, side, dtype=self.float_dtype(torch.bfloat16))
            weight = probes.matrix("int8", channels, 9 * channels, 9)
            return probes.speedup(
                lambda: self.int8_conv(x, weight, None, THREE_BY_THREE),
                lambda: self.decoded_conv(x, weight, None, THREE_BY_THREE),
            )

        if (speedup := self._speedup("int8 over float convolution", measure)) <= _MARGIN:
            return f"on this CPU the int8 convolution runs at {speedup:.2f}x the speed of the float one"
        return None

    def lacks(self, activations: str) -> str | None:
        if activations != "int8":
            return f"CPUs have no {activations.removesuffix('_block')} matmul"
        return None if self.kernels or self.uses_int_mm() else self.why_not_auto(activations)

    def describe(self) -> list[tuple[str, str]]:
        own = f"C, {self.kernels.variant}, on {self.kernels.threads}" if self.kernels else None
        matmul = "torch._int_mm in tiles" if self.uses_int_mm() else "Quench's own" if own else "in float32"
        wide = [str(dtype).removeprefix("torch.") for dtype in DTYPES if self.float_dtype(dtype) != dtype]
        return [
            ("processor", probes.processor()),
            ("kernels", own or f"torch ({self.reason})"),
            ("int8 matmul", f"{matmul}, {self.int8_speedup():.1f}x the speed of decoding to float"),
            ("float matmul", f"{' and '.join(wide)} widened to float32, which is faster" if wide else "as given"),
        ]

    def decode(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if self.kernels and serves(matrix) and dtype in DTYPES:
            return self.kernels.decode(matrix, dtype)
        return super().decode(matrix, dtype)

    def row_scaled(self, matrix: Matrix, dtype: torch.dtype) -> RowScaled:
        as_stored = matrix.encoding.name == "int8" and matrix.groups == 1
        if self.kernels and serves(matrix) and dtype == torch.int8 and not as_stored:
            return self.kernels.row_scaled(matrix)
        return super().row_scaled(matrix, dtype)

    def quantize_rows(self, x: Tensor, dtype: torch.dtype, hadamard: int, smooth: Tensor | None = None) -> Rows:
        if self.kernels and dtype == torch.int8 and x.dtype in DTYPES and x.numel():
            return self.kernels.quantize_rows(x, hadamard, smooth)
        return super().quantize_rows(x, dtype, hadamard, smooth)

    def table(self) -> list[MatmulKernel[Cpu]]:
        return [row(self) for row in ROWS]

    def choose(self, layer: Layer, candidates: dict[str, Apply]) -> Matmul:
        if not candidates:
            refusals = list(self.refusals(layer).values())
            why = "CPUs have no fp8 matmul" if layer.activations == "fp8" else self.reason
            return self.reference(layer, refusals[-1] if refusals else why)
        (name, apply), nothing = next(iter(candidates.items())), self.reference(layer, self.reason)

        def matmul(x: Rows | Tensor, *rest: Any) -> Ran:
            filled = (x.codes if isinstance(x, Rows) else x).numel() and layer.outputs
            return Ran(apply(x, *rest), name, self.reason) if filled else nothing(x, *rest)

        return matmul
