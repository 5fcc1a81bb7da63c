"""A layer's plan: its activations, its kernels and its sizes, worked out once. A call looks it up and launches."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F

from .branch import Factors, unpack_branch
from .decoding import dense, low_rank_factors
from .dispatch import activations_of, conv_activations
from .formats import BY_BLOCKS, CODED_SCALES
from .layer import FEW_ROWS, Geometry, Layer
from .operands import InputFormat, LowRank, Matmul, Ran, Rows, flat
from .reference import Backend
from .spec import Matrix, Segment, Spec, load_specs, logical_shape, segments_of
from .stack import AdapterStack

Tensor = torch.Tensor
Verdict = tuple[str, str | None]  # the activations that a device gives a segment, and the reason for a fallback
QuantizedInputs = dict[InputFormat, Rows]  # what layers with one input share

FEW_ROWS_REASON = f"fewer than {FEW_ROWS} rows run faster with float activations"


class _Part:
    """One segment of a linear weight."""

    def __init__(
        self, backend: Backend, spec: Spec, start: int, verdict: Verdict, dtype: torch.dtype, bias: bool, few: bool
    ) -> None:
        self.spec, self.start, self.dtype, self.wide = spec, start, dtype, backend.float_dtype(dtype)
        self.activations, self.reason = verdict
        if few and self.activations != "float":
            self.activations, self.reason = "float", FEW_ROWS_REASON
        self.layer = layer = Layer.stored_as(spec, self.activations, dtype, bias)._replace(few=few)
        self.backend, self.codes = backend, backend.codes(self.activations)
        emulated = self.activations in BY_BLOCKS and self.reason
        self.matmul: Matmul = (
            functools.partial(Backend.block_matmul, backend, dtype=dtype) if emulated else backend.prepare(layer)
        )
        self.quantized, self.totals = self.activations in ("int8", "fp8"), layer.has_zero(self.codes)
        self.input_format = (self.codes, spec.hadamard) if self.quantized and not spec.smooth else None
        self._plain = spec.block == 1 and spec.scale_dtype not in CODED_SCALES and not spec.outer_group
        self._zero = "zero" in spec.planes
        if self.quantized:
            self._quantize = backend.quantizer(
                layer.columns, dtype, self.codes, spec.hadamard, spec.smooth, self.totals
            )
            self._whole: Matmul = self._steps
        elif spec.hadamard and self.activations == "float":
            self._rotate = backend.rotator(layer.columns, dtype, spec.hadamard, spec.smooth)
        if self.input_format and self.activations == "int8":
            whole = layer._replace(activations="int8_whole", hadamard=spec.hadamard)
            self._whole = backend.prepare_whole(whole, self._steps)

    def _steps(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Ran:
        return self.matmul(self._quantize(x, None), matrix, bias, low_rank)

    def _segment(self, planes: Sequence[Tensor]) -> Segment:
        return Segment(self.spec, dict(zip(self.spec.planes, planes, strict=True)))

    def matrix(self, planes: Sequence[Tensor]) -> Matrix:
        if not self._plain:
            return self._segment(planes).matrix_by(self.backend.decode)
        return Matrix(self.layer.encoding, self.layer.columns, planes[0], planes[1], planes[2] if self._zero else None)

    def _low_rank(self, x: Tensor, planes: Sequence[Tensor], side: Factors | None) -> LowRank | None:
        if self.spec.rank or side is None or side[0].shape[0] != self.layer.outputs or side[0].dtype != self.dtype:
            side = low_rank_factors(self._segment(planes), side, self.start, self.dtype)
        if side is None:
            return None
        if self.wide == self.dtype:
            return LowRank(F.linear(flat(x), side[1]), side[0].contiguous())
        return LowRank(F.linear(flat(x).to(self.wide), side[1].to(self.wide)).to(self.dtype), side[0].contiguous())

    def __call__(
        self,
        x: Tensor,
        planes: Sequence[Tensor],
        bias: Tensor | None,
        side: Factors | None,
        prequantized: QuantizedInputs | None,
    ) -> Ran:
        spec = self.spec
        low_rank = self._low_rank(x, planes, side) if side or spec.rank else None
        if self.activations in BY_BLOCKS:
            return self.matmul(flat(x), self._segment(planes), bias, low_rank)
        matrix = self.matrix(planes)
        if self.input_format is None:
            if self.quantized:
                return self.matmul(self._quantize(x, planes[-1]), matrix, bias, low_rank)
            x = flat(x)
            if spec.hadamard:
                x = self._rotate(x, planes[-1] if spec.smooth else None)
            elif spec.smooth:
                x = self._segment(planes).smoothed(x)
            return self.matmul(x, matrix, bias, low_rank)
        if prequantized is None:  # a whole-layer kernel would add the low-rank term in a pass of its own
            return (self._whole if low_rank is None else self._steps)(x, matrix, bias, low_rank)
        if self.input_format not in prequantized:
            prequantized[self.input_format] = self.backend.quantize_rows(flat(x), *self.input_format)
        return self.matmul(prequantized[self.input_format], matrix, bias, low_rank)


class LinearPlan:
    def __init__(
        self, backend: Backend, specs: str, verdicts: tuple[Verdict, ...], dtype: torch.dtype, bias: bool, few: bool
    ) -> None:
        self.shape, self.parts, self.dtype = logical_shape(load_specs(specs)), list[_Part](), dtype
        for spec, verdict in zip(load_specs(specs), verdicts, strict=True):
            start = sum(part.layer.outputs for part in self.parts)
            self.parts.append(_Part(backend, spec, start, verdict, dtype, bias, few))
        self.input_format = self.parts[0].input_format
        self.totals = any(part.totals for part in self.parts)
        # Whether, without a side branch, it needs more of its input than the first part's `input_format`.
        self.reads_floats = any(
            part.input_format != self.input_format or not part.input_format or part.spec.rank for part in self.parts
        )

    def bias(self, bias: Tensor | None) -> Tensor | None:
        """As kernels read it."""
        fit = bias is None or (bias.dtype is self.dtype and bias.is_contiguous())
        return bias if bias is None or fit else bias.to(self.dtype).contiguous()

    def __call__(
        self,
        x: Tensor,
        planes: Sequence[Tensor],
        bias: Tensor | None,
        branch: Tensor | None,
        prequantized: QuantizedInputs | None,
    ) -> Ran:
        """The result is [M, N]. With `prequantized`, the input is quantized and added only if that lacks it."""
        side, first, bias = unpack_branch(branch, self.shape), self.parts[0], self.bias(bias)
        if isinstance(side, AdapterStack):
            inputs = side.inputs(x := flat(x))
            ran = self(inputs[0], planes, None, None, prequantized if inputs[0] is x else None)
            side.add_to_output(ran.out, inputs)
            return ran if bias is None else ran._replace(out=ran.out.add_(bias))
        if len(self.parts) == 1:
            ran = first(x, planes, bias, side, prequantized)
            return ran if first.reason is None else Ran(ran.out, ran.kernel, first.reason)
        outputs, at, prequantized = [], 0, {} if prequantized is None else prequantized
        for part in self.parts:
            shift = None if bias is None else bias[part.start : part.start + part.layer.outputs]
            ran = part(x, planes[at : (at := at + len(part.spec.planes))], shift, side, prequantized)
            outputs.append(ran.out)
        return Ran(torch.cat(outputs, 1), ran.kernel, first.reason or ran.reason)


class ConvPlan:
    def __init__(
        self, backend: Backend, specs: str, verdict: Verdict, dtype: torch.dtype, bias: bool, *window: object
    ) -> None:
        """`window` is the stride, the padding, the dilation and the groups."""
        self.backend, self.specs = backend, load_specs(specs)
        self.shape, spec = logical_shape(self.specs), self.specs[0]
        self.geometry = Geometry._make((self.shape[2:], *window))
        activations, self.reason = verdict
        layer = Layer.stored_as(spec, "int8_conv", dtype, bias)._replace(geometry=self.geometry)
        self.int8 = None if activations == "float" else backend.prepare(layer)

    def __call__(self, x: Tensor, planes: Sequence[Tensor], bias: Tensor | None, branch: Tensor | None) -> Ran:
        backend, geometry = self.backend, self.geometry
        segments, side = segments_of(self.specs, planes), unpack_branch(branch, self.shape)
        bias = None if bias is None else bias.to(x.dtype).contiguous()
        if (
            self.int8 is None
            or isinstance(side, AdapterStack)
            or not x.numel()
            or min(geometry.output_size(x.shape[2:])) < 1
        ):
            weight = dense(backend, segments, backend.float_dtype(x.dtype), side)
            out = backend.float_conv(x, weight, bias, geometry)
            return Ran(out, f"weight_only_{backend.name}", self.reason or backend.reason)
        ran = self.int8(segments[0].smoothed(x), segments[0].matrix_by(backend.decode), bias, None)
        if factors := low_rank_factors(segments[0], side, 0, x.dtype):
            left = backend.float_conv(x, factors[1].view(-1, *self.shape[1:]), None, geometry)
            ran.out.flatten(2).baddbmm_(factors[0].expand(len(x), -1, -1), left.flatten(2))
        return ran


_linear_plan, _conv_plan = functools.cache(LinearPlan), functools.cache(ConvPlan)


def linear_plan(
    backend: Backend, specs: str, activations: str, dtype: torch.dtype, bias: bool, few: bool
) -> LinearPlan:
    """`few` is whether the input has under FEW_ROWS rows. Settings that come to the same share a plan."""
    verdicts = tuple([activations_of(backend.device, activations, spec, dtype) for spec in load_specs(specs)])
    return _linear_plan(backend, specs, verdicts, dtype, bias, few)


def conv_plan(
    backend: Backend, specs: str, activations: str, dtype: torch.dtype, bias: bool, *window: Hashable
) -> ConvPlan:
    verdict = conv_activations(backend.device, activations, load_specs(specs)[0].dtype)
    return _conv_plan(backend, specs, verdict, dtype, bias, *window)
