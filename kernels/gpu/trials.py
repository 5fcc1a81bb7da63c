"""The inputs on which a kernel must match the reference before it may run, and on which it is timed.

They keep every size that selects compiled code, so the kernel that is checked is the one that will run.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ..encodings import encoding, value_range
from ..reference import Backend, Geometry, LowRank, Rows, RowScaled, like_rows, limit, round_to
from ..spec import Matrix, Segment, Spec
from .tuning import Trial

CPU = torch.device("cpu")
_REFERENCE = Backend(CPU)
_ROWS = 150  # more than one tile, and not a whole number of them
_TIMED_OUTPUTS = 1 << 25  # tuning happens while a model fills the card


class Random:
    """With a generator of its own, so that tuning leaves the user's seed alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def scales(self, *shape: int, size: float) -> torch.Tensor:
        return self.normal(*shape).abs_().add_(1).mul_(size)

    def bytes(self, *shape: int) -> torch.Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.device, generator=self.generator)

    def codes(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """A prime number of distinct rows, repeated, which needs no float copy of the whole."""
        distinct = round_to(self.normal(min(rows, 251), columns).mul_(limit(dtype) / 4), dtype).view(torch.uint8)
        return distinct.repeat(-(-rows // len(distinct)), 1)[:rows].view(dtype)

    def rows(self, count: int, columns: int, dtype: torch.dtype) -> Rows:
        return Rows(self.codes(count, columns, dtype), self.scales(count, size=1 / limit(dtype)), self.normal(count))

    def matrix(self, like: Matrix, rows: int) -> Matrix:
        size = like.columns**-0.5
        scale = self.scales(rows, like.groups, size=size / value_range(like.encoding.name)[1]).to(like.scale.dtype)
        zero = None if like.zero is None else self.scales(rows, like.groups, size=-size / 2).to(like.zero.dtype)
        return like._replace(codes=self.bytes(rows, like.codes.shape[1]), scale=scale, zero=zero)

    def direct_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        codes = self.codes(rows, columns, dtype).view(torch.uint8)
        scale = self.scales(rows, 1, size=columns**-0.5 / limit(dtype))
        return Matrix(encoding(str(dtype).removeprefix("torch.")), columns, codes, scale, None)

    def blocks(self, spec: Spec) -> Segment:
        """Of FP8_BLOCK_SCALES or NVFP4, at a size that gives products near 1."""
        size, shapes = spec.shape[1] ** -0.25, {name: shape for name, (shape, _) in spec.planes.items()}
        if spec.algorithm == "NVFP4":
            scale = self.bytes(*shapes["scale"]) % 24 + 96  # from 32 to 240
            planes = self.bytes(*shapes["codes"]), scale, self.scales(*shapes["outer"], size=size / 600)
            return Segment(spec, dict(zip(shapes, planes, strict=True)))
        codes = self.codes(spec.shape[0], spec.shape[1], torch.float8_e4m3fn).view(torch.uint8)
        return Segment(spec, {"codes": codes, "scale": self.scales(*shapes["scale"], size=size / 200)})

    def low_rank(self, rows: int, outputs: int, dtype: torch.dtype) -> LowRank:
        return LowRank(self.normal(rows, 24, dtype=dtype) / 8, self.normal(outputs, 24, dtype=dtype))


def _close(actual: torch.Tensor, expected: torch.Tensor, bound: float = 1e-2) -> bool:
    """The default allows a few roundings to bf16. A wrong index or scale is far beyond it, and NaN never passes."""
    expected = expected.float()
    return bool((actual.to(expected.device).float() - expected).norm() <= bound * expected.norm())


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Matrix | LowRank):
        return type(value)(*map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _like(count: int, most: int) -> int:
    """At most about `most`, and a multiple of 16 only if `count` is: Triton compiles the two cases apart."""
    return min(count, most + count % 16)


def _same_rounding(actual: Rows | RowScaled, expected: Rows | RowScaled) -> bool:
    """A tie may round the other way. Some types have many ties, and an fp8 step is an eighth of the value."""
    if not _close(actual.codes, expected.codes, 2e-2 if expected.codes.dtype == torch.int8 else 8e-2):
        return False
    return _close(actual.scale, expected.scale, 1e-4)


def quantize_rows(x: torch.Tensor, dtype: torch.dtype, hadamard: int, smooth: torch.Tensor | None = None) -> Trial:
    random = Random(x.device)
    sample = random.normal(37, x.shape[1], dtype=x.dtype)
    smooth = None if smooth is None else random.scales(x.shape[1], size=1.0)
    expected = _REFERENCE.quantize_rows(sample.cpu(), dtype, hadamard, _on_cpu(smooth))

    def agrees(rows: Rows) -> bool:
        return _same_rounding(rows, expected) and _close(rows.total, rows.codes.float().sum(1) * rows.scale)

    return Trial((sample, dtype, hadamard, smooth), agrees)


def decode(like: Matrix, dtype: torch.dtype) -> Trial:
    matrix = Random(like.codes.device).matrix(like, 37)
    expected = _REFERENCE.decode(_on_cpu(matrix), dtype)
    return Trial((matrix, dtype), lambda out: _close(out, expected))


def row_scaled(like: Matrix, dtype: torch.dtype) -> Trial:
    matrix = Random(like.codes.device).matrix(like, 37)
    expected = _REFERENCE.row_scaled(_on_cpu(matrix), dtype)

    def agrees(weight: RowScaled) -> bool:
        if weight.zero is None or expected.zero is None:
            return weight.zero is expected.zero and _same_rounding(weight, expected)
        return _close(weight.zero, expected.zero) and _same_rounding(weight, expected)

    return Trial((matrix, dtype), agrees)


def few_rows(x: torch.Tensor, like: Matrix, bias: torch.Tensor | None) -> Trial:
    random, outputs = Random(x.device), _like(like.rows, 48)
    sample, matrix = random.normal(19, like.columns, dtype=x.dtype), random.matrix(like, outputs)
    shift = None if bias is None else random.normal(outputs, dtype=x.dtype)
    arguments = (sample, matrix, shift, random.low_rank(len(sample), outputs, x.dtype))
    expected = _REFERENCE.float_matmul(sample.cpu().float(), *map(_on_cpu, arguments[1:])).out
    return Trial(arguments, lambda out: _close(out, expected), lambda _: (sample[:1], like, bias, None))


def matmul(like: RowScaled, bias: torch.Tensor | None, dtype: torch.dtype) -> Trial:
    random, (outputs, columns), kind = Random(like.codes.device), like.codes.shape, like.codes.dtype
    weight = RowScaled(
        random.codes(outputs, columns, kind),
        random.scales(outputs, size=4 * columns**-0.5 / limit(kind)),
        None if like.zero is None else random.normal(outputs),
    )
    rows, low_rank = random.rows(_ROWS, columns, kind), random.low_rank(_ROWS, outputs, dtype)
    shift = None if bias is None else random.normal(outputs, dtype=dtype)
    # Codes are exact in fp32, and in the narrower types that a user may have allowed torch to multiply it in.
    expected = torch.cat([rows.codes.float() @ part.float().t() for part in weight.codes.split(512)], 1)
    expected.mul_(rows.scale[:, None]).mul_(weight.scale).addmm_(low_rank.left.float(), low_rank.up.float().t())
    if weight.zero is not None:
        expected.addr_(rows.total, weight.zero)
    if shift is not None:
        expected += shift

    def timed(count: int) -> tuple[Any, ...]:
        count = min(count, max(1024, _TIMED_OUTPUTS // outputs // 256 * 256))
        return random.rows(count, columns, kind), weight, shift, None, dtype

    return Trial((rows, weight, shift, low_rank, dtype), lambda out: _close(out, expected), timed)


def conv(x: torch.Tensor, like: Matrix, bias: torch.Tensor | None, geometry: Geometry) -> Trial:
    random, outputs = Random(x.device), _like(like.rows, 16)
    reach = [d * (k - 1) + 1 + 3 * s for k, s, _, d in zip(*geometry[:4], strict=True)]
    size = [max(1, n - 2 * p) for n, p in zip(reach, geometry.padding, strict=True)]  # four outputs each way
    sample = random.normal(2, x.shape[1], *size, dtype=x.dtype)
    shift = None if bias is None else random.normal(outputs, dtype=x.dtype)
    arguments = (sample, random.matrix(like, outputs), shift, geometry)
    expected = _REFERENCE.int8_conv(*map(_on_cpu, arguments)).out
    return Trial(arguments, lambda out: _close(out, expected, 2e-2))


def round_blocks(x: torch.Tensor, spec: Spec) -> Trial:
    sample = Random(x.device).normal(37, x.shape[1], dtype=x.dtype)
    expected = _decoded(_REFERENCE.round_blocks(sample.cpu(), spec))
    return Trial((sample, spec), lambda rows: _close(_decoded(rows), expected, 5e-2))  # a tie may go the other way


def _decoded(segment: Segment) -> torch.Tensor:
    return _REFERENCE.decode(_on_cpu(segment.matrix), torch.float32)


def block_matmul(like: Segment, bias: torch.Tensor | None, dtype: torch.dtype) -> Trial:
    random, outputs = Random(like.planes["codes"].device), _like(like.spec.shape[0], 272)
    rows = random.blocks(like_rows(like.spec, _ROWS))
    weight = random.blocks(dataclasses.replace(like_rows(like.spec, outputs), block=like.spec.block))
    shift, low_rank = (
        None if bias is None else random.normal(outputs, dtype=dtype),
        random.low_rank(_ROWS, outputs, dtype),
    )
    left, up = (factor.cpu().float() for factor in low_rank)
    expected = _decoded(rows) @ _decoded(weight).t() + left @ up.t() + (0.0 if shift is None else shift.cpu())

    def timed(count: int) -> tuple[Any, ...]:
        count = min(count, max(1024, _TIMED_OUTPUTS // like.spec.shape[0] // 256 * 256))
        return random.blocks(like_rows(like.spec, count)), like, bias, None, dtype

    return Trial((rows, weight, shift, low_rank, dtype), lambda out: _close(out, expected), timed)
