"""The CPU backend: C kernels where they could be built, torch's where those are faster or all there is."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..reference import THREE_BY_THREE, Backend, Geometry, LowRank, Ran, Rows, RowScaled
from ..spec import Matrix
from ..store import remembered
from . import int_mm, probes
from .native import DTYPES, Kernels, serves

Tensor = torch.Tensor

GEMV_ROWS = 32  # from here on, decoding tiles for torch's float matmul is faster
_MARGIN = 1.1  # by which a way must win, so that noise does not decide
_TRIAL = (384, 1536, 512)  # M, K and N of timed matmuls
_CONV_TRIAL = (192, 32)  # channels and side


class CpuBackend(Backend):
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

    def matmul(
        self, rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Ran:
        if rows.codes.dtype != torch.int8:
            return super().matmul(rows, matrix, bias, low_rank, dtype)._replace(reason="CPUs have no fp8 matmul")
        if rows.codes.numel() and matrix.rows and dtype in DTYPES:
            if self.uses_int_mm() and matrix.columns <= int_mm.DEEPEST:
                finish = self.kernels.scale_sums if self.kernels else int_mm.scale_sums
                out = int_mm.matmul(rows, matrix, bias, low_rank, dtype, self.row_scaled, finish)
                return Ran(out, "int8_cpu_int_mm", self.reason)
            if self.kernels and serves(matrix):
                return Ran(self.kernels.gemm(rows, matrix, bias, low_rank, dtype), f"int8_cpu_{self.kernels.variant}")
        return self._explained(super().matmul(rows, matrix, bias, low_rank, dtype), matrix)

    def float_matmul(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
        if not (self.kernels and serves(matrix) and x.dtype in DTYPES):
            return self._explained(super().float_matmul(x, matrix, bias, low_rank), matrix)
        if 0 < len(x) < GEMV_ROWS:
            return Ran(self.kernels.gemv(x, matrix, bias, low_rank), "weight_only_cpu")
        return Ran(super().float_matmul(x, matrix, bias, low_rank).out, "weight_only_cpu")

    def int8_conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Ran:
        if self.kernels and serves(matrix) and x.dtype in DTYPES and x.numel():
            return Ran(self.kernels.conv(x, matrix, bias, geometry), f"int8_conv_cpu_{self.kernels.variant}")
        return self._explained(super().int8_conv(x, matrix, bias, geometry), matrix)

    def _explained(self, ran: Ran, matrix: Matrix) -> Ran:
        return ran._replace(reason=self.reason or f"the CPU kernels do not read {matrix.encoding.name} weights")
