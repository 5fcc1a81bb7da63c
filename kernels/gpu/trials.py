"""The inputs on which a kernel must match the reference before it may run, and on which it is timed.

They keep every size that selects compiled code, so the kernel that is checked is the one that will run.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..hadamard import rotate as rotate_runs
from ..layer import Layer
from ..operands import InputFormat, JoinedRan, LowRank, Made, Rows, RowScaled, like_rows
from ..prologue import Prologue
from ..reference import Backend
from ..spec import Matrix, Segment, Spec
from .random_inputs import Random
from .tuning import KernelTrial

CPU = torch.device("cpu")
_REFERENCE = Backend(CPU)
_ROWS = 150  # more than one tile, and not a whole number of them
_END = 272  # outputs, likewise
_CODES = ("int8", "fp8")
_TIMED_OUTPUTS = 1 << 25  # tuning happens while a model fills the card


def _close(actual: torch.Tensor, expected: torch.Tensor, bound: float = 1e-2) -> bool:
    """The default allows a few roundings to bf16. A wrong index or scale is far beyond it, and NaN never passes."""
    expected = expected.float()
    return bool((actual.to(expected.device).float() - expected).norm() <= bound * expected.norm())


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Matrix | LowRank):
        return type(value)(*map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _same_codes(actual: Rows | RowScaled, expected: Rows | RowScaled) -> bool:
    """A tie may round the other way. Some types have many ties, and an fp8 step is an eighth of the value."""
    if not _close(actual.codes, expected.codes, 2e-2 if expected.codes.dtype == torch.int8 else 8e-2):
        return False
    return _close(actual.scale, expected.scale, 1e-4)


def quantize_rows(
    device: torch.device,
    columns: int,
    dtype: torch.dtype,
    codes: torch.dtype,
    hadamard: int,
    smooth: bool,
    totals: bool,
) -> KernelTrial:
    random = Random(device)
    sample, factors = random.normal(37, columns, dtype=dtype), random.scales(columns, size=1.0) if smooth else None

    def agrees(rows: Rows) -> bool:
        return rows_agree(rows, _REFERENCE.quantize_rows(sample.cpu(), codes, hadamard, _on_cpu(factors)), totals)

    return KernelTrial((sample, factors), agrees)


def rotate(device: torch.device, columns: int, dtype: torch.dtype, hadamard: int, smooth: bool) -> KernelTrial:
    random = Random(device)
    sample, factors = random.normal(37, columns, dtype=dtype), random.scales(columns, size=1.0) if smooth else None
    reference = _REFERENCE.rotator(columns, dtype, hadamard, smooth)
    return KernelTrial((sample, factors), lambda out: _close(out, reference(sample.cpu(), _on_cpu(factors))))


def rows_agree(rows: Rows, expected: Rows, totals: bool) -> bool:
    return _same_codes(rows, expected) and (not totals or _close(rows.total, rows.codes.float().sum(1) * rows.scale))


def decode(like: Matrix, dtype: torch.dtype, taps: int = 1) -> KernelTrial:
    matrix = Random(like.codes.device).like(like, 37)
    return KernelTrial((matrix,), lambda out: _close(out, _REFERENCE.decode_conv(_on_cpu(matrix), dtype, taps)))


def row_scaled(like: Matrix, dtype: torch.dtype) -> KernelTrial:
    matrix = Random(like.codes.device).like(like, 37)

    def agrees(weight: RowScaled) -> bool:
        expected = _REFERENCE.row_scaled(_on_cpu(matrix), dtype)
        if weight.zero is None or expected.zero is None:
            return weight.zero is expected.zero and _same_codes(weight, expected)
        return _close(weight.zero, expected.zero) and _same_codes(weight, expected)

    return KernelTrial((matrix,), agrees)


def quantize_blocks(x: torch.Tensor, spec: Spec) -> KernelTrial:
    sample = Random(x.device).normal(37, x.shape[1], dtype=x.dtype)
    expected = _decoded(_REFERENCE.quantize_blocks(sample.cpu(), spec))
    return KernelTrial(
        (sample, spec), lambda rows: _close(_decoded(rows), expected, 5e-2)
    )  # a tie may go the other way


def _decoded(segment: Segment) -> torch.Tensor:
    return _REFERENCE.decode(_on_cpu(segment.matrix), torch.float32)


def for_layer(backend: Backend, layer: Layer) -> KernelTrial:
    """A made-up weight of the layer's own size. `backend` gives the steps, which have trials of their own."""
    if layer.activations == "int4":
        return _int4(layer, Random(backend.device))
    make = _conv if layer.geometry else _blocks if layer.spec else _codes if layer.activations in _CODES else _floats
    return make(backend, layer, Random(backend.device))


def _timed_rows(layer: Layer, count: int) -> int:
    return 1 if layer.few else min(count, max(1024, _TIMED_OUTPUTS // layer.outputs // 256 * 256))


def _ends_agree(
    out: torch.Tensor, product: Callable[[slice], torch.Tensor], arguments: tuple[object, ...], bound: float
) -> bool:
    """On the CPU, for the first and the last outputs. `product` gives theirs, without bias and low-rank term."""
    (bias, (left, up)), outputs = map(_on_cpu, arguments[2:]), out.shape[1]
    for span in {(0, min(outputs, _END)), (max(0, outputs - _END), outputs)}:
        part = slice(*span)
        expected = product(part) + left.float() @ up[part].float().t() + (0.0 if bias is None else bias[part])
        if not _close(out[:, part], expected, bound):
            return False
    return True


def _floats(backend: Backend, layer: Layer, random: Random) -> KernelTrial:
    count, dtype = 19 if layer.few else _ROWS, layer.dtype
    x, matrix, bias = random.normal(count, layer.columns, dtype=dtype), random.matrix(layer), random.bias(layer)
    arguments = x, matrix, bias, random.low_rank(count, layer.outputs, dtype)
    whole = layer.activations == "int8_whole"

    def product(part: slice) -> torch.Tensor:
        weight = _on_cpu(matrix.narrow(part.start, part.stop))
        if not whole:
            return _REFERENCE.float_matmul(x.cpu().float(), weight, None, None).out
        rows = _REFERENCE.quantize_rows(x.cpu(), torch.int8, layer.hadamard)
        return _REFERENCE.matmul(rows, weight, None, None, torch.float32).out

    def timed(count: int) -> tuple[object, ...]:
        return random.normal(_timed_rows(layer, count), layer.columns, dtype=dtype), matrix, bias, None

    bound = 2e-2 if whole else 1e-2  # a kernel that rotates in 16 bits rounds some codes the other way
    return KernelTrial(arguments, lambda out: _ends_agree(out[0] if whole else out, product, arguments, bound), timed)


def _codes(backend: Backend, layer: Layer, random: Random) -> KernelTrial:
    kind, matrix, bias = backend.codes(layer.activations), random.matrix(layer), random.bias(layer)
    rows, low_rank = random.rows(_ROWS, layer.columns, kind), random.low_rank(_ROWS, layer.outputs, layer.dtype)

    @functools.cache
    def expected() -> torch.Tensor:
        """Codes are exact in fp32, and in the narrower types that a user may have allowed torch to multiply it in."""
        return Backend.matmul(backend, rows, matrix, bias, low_rank, torch.float32).out

    def timed(count: int) -> tuple[object, ...]:
        return random.rows(_timed_rows(layer, count), layer.columns, kind), matrix, bias, None

    return KernelTrial((rows, matrix, bias, low_rank), lambda out: _close(out, expected()), timed)


def joined(backend: Backend, layer: Layer) -> KernelTrial:
    random, kind = Random(backend.device), backend.codes(layer.activations.removesuffix("_joined"))
    matrices, biases = (
        [random.matrix(layer) for _ in range(layer.parts)],
        [random.bias(layer) for _ in range(layer.parts)],
    )
    rows = random.rows(_ROWS, layer.columns, kind)

    def agrees(ran: JoinedRan) -> bool:
        right = (Backend.matmul(backend, rows, *own, None, torch.float32) for own in zip(matrices, biases, strict=True))
        return all(_close(out, expected.out) for out, expected in zip(ran[0], right, strict=True))

    def timed(count: int) -> tuple[object, ...]:
        return random.rows(_timed_rows(layer, count), layer.columns, kind), matrices, biases, None

    return KernelTrial((rows, matrices, biases, None), agrees, timed)


def prologue(
    like: Sequence[torch.Tensor], steps: Prologue, input_format: InputFormat | None, totals: bool
) -> KernelTrial:
    random = Random(like[0].device)
    inputs = []
    for slot, x in enumerate(like):
        row = x.shape[-2 if slot in steps.by_heads else -1 :]
        lead = [min(size, most) for size, most in zip(x.shape[: -len(row)][::-1], (19, 2), strict=False)]
        sample = random.normal(*lead[::-1], *row, dtype=x.dtype)
        inputs.append(
            sample.abs_().add_(0.5) if row == (1,) else sample
        )  # one for a row may be a variance or a divisor

    def agrees(made: Made) -> bool:
        expected = _REFERENCE.prologue(steps, (), input_format, True)([x.cpu() for x in inputs], True)
        pairs = zip([made.x, *made.kept], [expected.x, *expected.kept], strict=True)
        floats = all(found is not None and right is not None and _close(found, right) for found, right in pairs)
        return floats and (not made.rows or not expected.rows or rows_agree(made.rows, expected.rows, totals))

    return KernelTrial((inputs, True), agrees)


def _blocks(backend: Backend, layer: Layer, random: Random) -> KernelTrial:
    spec = layer.spec
    assert spec is not None
    rows, bias = random.blocks(like_rows(spec, _ROWS)), random.bias(layer)
    weight = random.blocks(dataclasses.replace(like_rows(spec, layer.outputs), block=spec.block))
    arguments = rows, weight, bias, random.low_rank(_ROWS, layer.outputs, layer.dtype)

    def product(part: slice) -> torch.Tensor:
        return _decoded(rows) @ _decoded(weight.take(part)).t()

    def timed(count: int) -> tuple[object, ...]:
        return random.blocks(like_rows(spec, _timed_rows(layer, count))), weight, bias, None

    return KernelTrial(arguments, lambda out: _ends_agree(out, product, arguments, 1e-2), timed)


def _int4(layer: Layer, random: Random) -> KernelTrial:
    """The input is made to lie well between ties, as a 4-bit code that goes the other way would hide a fault."""
    assert layer.spec is not None
    spec, dtype = dataclasses.replace(layer.spec, rank=0), layer.dtype
    matrix, bias = random.matrix(layer), random.bias(layer)
    planes = {"codes": matrix.codes, "scale": matrix.scale}
    planes |= {"smooth": random.scales(layer.columns, size=0.5)} if spec.smooth else {}
    steps = random.normal(_ROWS, layer.groups, spec.group).mul_(3).round_().clamp_(-6, 6)
    steps += random.normal(*steps.shape).sign_() / 4
    steps[:, :, 5] = 7
    x = rotate_runs((steps * random.scales(_ROWS, layer.groups, 1, size=1 / 4)).flatten(1), spec.hadamard)
    x, weight = (x / planes.get("smooth", 1.0)).to(dtype), Segment(spec, planes)
    arguments = x, weight, bias, random.low_rank(_ROWS, layer.outputs, dtype)

    def product(part: slice) -> torch.Tensor:
        taken = weight.take(part)
        taken = Segment(taken.spec, {name: plane.cpu() for name, plane in taken.planes.items()})
        return _REFERENCE.block_matmul(x.cpu(), taken, None, None, torch.float32).out

    def timed(count: int) -> tuple[object, ...]:
        count = _timed_rows(layer, count)
        return (
            random.normal(count, layer.columns, dtype=dtype),
            weight,
            bias,
            random.low_rank(count, layer.outputs, dtype),
        )

    return KernelTrial(arguments, lambda out: _ends_agree(out, product, arguments, 1.5e-2), timed)


def _conv(backend: Backend, layer: Layer, random: Random) -> KernelTrial:
    geometry = layer.geometry
    assert geometry is not None
    span = [d * (k - 1) + 1 + 3 * s for k, s, _, d in zip(*geometry[:4], strict=True)]
    size = [max(1, n - 2 * p) for n, p in zip(span, geometry.padding, strict=True)]  # four outputs each way
    x = random.normal(2, layer.columns // math.prod(geometry.kernel), *size, dtype=layer.dtype)
    matrix, bias, start = random.matrix(layer), random.bias(layer), max(0, layer.outputs - 80)

    def agrees(out: torch.Tensor) -> bool:
        last = x, matrix.narrow(start, layer.outputs), None if bias is None else bias[start:], geometry
        return _close(out[:, start:], _REFERENCE.int8_conv(*map(_on_cpu, last)).out, 2e-2)

    return KernelTrial((x, matrix, bias, None), agrees)
