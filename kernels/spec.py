"""A packed weight as the ops take it: immutable specs, one for each row segment, and their named planes."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .encodings import Encoding, encoding
from .floats import E2M1, E8M0, values_of
from .formats import CODED_SCALES, FORMATS, FOUR_BITS, ROW, Format
from .hadamard import rotate
from .packing import row_bytes, unpack

SHARED = ("down", "smooth", "levels")  # the planes that all rows share


@dataclass(frozen=True)
class Spec:
    """How one segment of a weight is stored.

    Codes form a matrix whose rows are cut into groups of `group` columns, each with its own scale:

        linear          [O, I]        the weight itself
        conv            [O, taps * I] channels last, so a group stays inside one kernel tap
        conv_transpose  [O * taps, I]

    As in the SDNQ format, the low-rank term and then the rotation apply to the weight viewed as [dim 0, the rest].
    The smoothing comes last: each input channel of the weight is multiplied by its factor. So a kernel multiplies
    its input by the factors, rotates it, and then meets the codes. With `plain_factors` the low-rank term is added
    after all of that instead, so that a call need not transform it.
    """

    dtype: str  # the name of an encoding
    kind: str
    shape: tuple[int, ...]  # of the float weight
    group: int
    hadamard: int = 0  # block size; see hadamard_matrix
    rank: int = 0
    scale_dtype: str = "float32"  # or the encoding of coded scales: a key of CODED_SCALES
    factor_dtype: str = "bfloat16"
    smooth: bool = False  # never on a transposed convolution
    block: int = 1  # rows that share their scales
    algorithm: str = ""  # a key of FORMATS. It decides how the weight is quantized and what `auto` runs

    @classmethod
    def of(cls, form: Format, shape: tuple[int, ...], **changes: Any) -> Spec:
        """A linear weight in a named format."""
        group, algorithm = shape[1] if form.group == ROW else form.group, "" if form.activations is None else form.name
        spec = cls(form.dtype, "linear", shape, group, 0, 0, form.scale_dtype, block=form.block, algorithm=algorithm)
        return dataclasses.replace(spec, **changes)

    @property
    def block_activations(self) -> str:
        """For a format whose activations are quantized in its own blocks: their name."""
        return self.four_bits or (FORMATS[self.algorithm].activations or ("",))[0]

    @property
    def four_bits(self) -> str:
        """The 4-bit activations that it is made for, if any. Float codes of other origins have no such kernel."""
        return FOUR_BITS.get(self.dtype, "") if self.algorithm or self.dtype != E2M1 else ""

    @property
    def plain_factors(self) -> bool:
        return bool(self.algorithm and FORMATS[self.algorithm].rank)

    @property
    def outer_group(self) -> int:
        """The columns that share an outer scale; 0 without one."""
        if (outer := CODED_SCALES.get(self.scale_dtype)) is None and encoding(self.dtype).kind != "grid":
            return 0
        return self.matrix_shape[1] if outer is None or outer.columns == ROW else outer.columns

    @property
    def column_unit(self) -> int:
        """The columns that the rotation or the coded scales hold together."""
        outer = CODED_SCALES.get(self.scale_dtype)
        shared = 1 if outer is None or outer.columns == ROW else outer.columns
        return math.lcm(self.group if self.scale_dtype in CODED_SCALES else 1, abs(self.hadamard) or 1, shared)

    @functools.cached_property
    def matrix_shape(self) -> tuple[int, int]:
        first, rest = self.shape[0], math.prod(self.shape[1:])
        return (rest, first) if self.kind == "conv_transpose" else (first, rest)

    @functools.cached_property
    def planes(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each plane, in the order that the ops take them."""
        kind, (rows, columns) = encoding(self.dtype), self.matrix_shape
        scales = (-(-rows // self.block), columns // self.group, *([2**kind.bits] if kind.kind == "codebook" else []))
        planes: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        planes["codes"] = ((rows, row_bytes(columns, kind.bits)), torch.uint8)
        if self.scale_dtype in CODED_SCALES:
            bits = 8 if self.scale_dtype == E8M0 else encoding(self.scale_dtype).bits
            planes["scale"] = ((scales[0], row_bytes(scales[1], bits)), torch.uint8)
        else:
            planes["scale"] = (scales, getattr(torch, self.scale_dtype))
        if self.outer_group:
            outer = CODED_SCALES.get(self.scale_dtype)
            planes["outer"] = ((rows, columns // self.outer_group), outer.dtype if outer else torch.float32)
        if kind.kind == "grid":
            planes["levels"] = ((2**kind.bits,), torch.float32)
        if kind.has_zero_point:
            planes |= {"zero": planes["scale"]} | ({"outer_zero": planes["outer"]} if self.outer_group else {})
        if self.rank:
            planes["up"] = ((self.shape[0], self.rank), getattr(torch, self.factor_dtype))
            planes["down"] = ((self.rank, math.prod(self.shape[1:])), getattr(torch, self.factor_dtype))
        if self.smooth:
            planes["smooth"] = ((self.shape[1],), torch.float32)
        return planes

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.planes.values())

    def to_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """A weight, or a run of its dim 0, in the order of the codes."""
        weight = weight.reshape(len(weight), self.shape[1], -1)
        return weight.flatten(1).t() if self.kind == "conv_transpose" else weight.transpose(1, 2).flatten(1)

    def from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_matrix`, as [dim 0, the rest]."""
        if self.kind == "conv_transpose":
            return matrix.t()
        return matrix.reshape(len(matrix), -1, self.shape[1]).transpose(1, 2).flatten(1)


class Matrix(NamedTuple):
    """The codes and scales of an [N, K] matrix: what a backend multiplies by. Planes are contiguous."""

    encoding: Encoding
    columns: int
    codes: torch.Tensor  # uint8 [N, row_bytes]
    scale: torch.Tensor  # fp32, bf16 or fp16 [N, groups]; a codebook's is [N, groups, 2**bits]
    zero: torch.Tensor | None  # like scale
    outer: torch.Tensor | None = None  # of a grid, fp32 [N, 1]. Its `scale` may be e4m3 bytes
    levels: torch.Tensor | None = None  # of a grid

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def groups(self) -> int:
        return self.scale.shape[1]

    def narrow(self, start: int, stop: int) -> Matrix:
        codes, scale = self.codes[start:stop], self.scale[start:stop]
        zero, outer = (None if plane is None else plane[start:stop] for plane in (self.zero, self.outer))
        return Matrix(self.encoding, self.columns, codes, scale, zero, outer, self.levels)


class Segment(NamedTuple):
    spec: Spec
    planes: Mapping[str, torch.Tensor]

    @property
    def matrix(self) -> Matrix:
        """With scales for every row and group, however they are stored."""
        return self.matrix_by(_decoded_scales)

    def matrix_by(self, decode: Callable[[Matrix, torch.dtype], torch.Tensor]) -> Matrix:
        """Coded scales are a matrix of their own, so a backend's `decode` gives them in one kernel."""
        spec, planes = self
        kind, columns = encoding(spec.dtype), spec.matrix_shape[1]
        codes, scale, zero = planes["codes"], planes["scale"], planes.get("zero")
        if kind.kind == "grid":
            return Matrix(kind, columns, codes, scale, None, planes["outer"], planes["levels"])
        if spec.block > 1:
            scale = scale.repeat_interleave(spec.block, 0)[: spec.shape[0]]
        if spec.scale_dtype == E8M0:
            scale = values_of(scale, E8M0)
        elif "outer" in planes:
            coded = encoding(spec.scale_dtype), columns // spec.group
            scale = decode(Matrix(*coded, scale, planes["outer"], None), torch.float32)
            zero = None if zero is None else decode(Matrix(*coded, zero, planes["outer_zero"], None), torch.float32)
        return Matrix(kind, columns, codes, scale, zero)

    def smoothed(self, x: torch.Tensor) -> torch.Tensor:
        """An input with its channels in dim 1, times the smoothing, in one pass and in its own dtype."""
        if not self.spec.smooth:
            return x
        return torch.mul(x, self.planes["smooth"].view(-1, *[1] * (x.ndim - 2)), out=torch.empty_like(x))

    def transformed(self, x: torch.Tensor) -> torch.Tensor:
        """An input [M, K] as it meets the codes. A rotation gives fp32."""
        return rotate(self.smoothed(x.float()), self.spec.hadamard) if self.spec.hadamard else self.smoothed(x)

    def take(self, rows: slice | torch.Tensor) -> Segment:
        """Some output channels, exactly. Blocks of scales are kept if the rows start at the edge of one."""
        spec, planes = self
        cut = {name: p if name in (*SHARED, "scale") else p[rows] for name, p in planes.items()}
        count, block = len(cut["codes"]), spec.block
        if block == 1:
            cut["scale"] = planes["scale"][rows]
        elif isinstance(rows, slice) and rows.start % block == 0:
            cut["scale"] = planes["scale"][rows.start // block : -(-(rows.start + count) // block)]
        else:
            cut["scale"], block = self.matrix.scale[rows].clone(), 1
        return Segment(dataclasses.replace(spec, shape=(count, *spec.shape[1:]), block=block), cut)


def _decoded_scales(coded: Matrix, dtype: torch.dtype) -> torch.Tensor:
    values = values_of(unpack(coded.codes, coded.encoding.bits, coded.columns), coded.encoding.name)
    return values.unflatten(1, (coded.groups, -1)).mul_(coded.scale.unsqueeze(2)).flatten(1).to(dtype)


def format_of(spec: Spec) -> Format | None:
    """The named format whose codes and scales a spec has."""
    if spec.algorithm or encoding(spec.dtype).kind == "grid":
        return FORMATS.get(spec.algorithm or spec.dtype)
    for form in FORMATS.values():
        group = spec.matrix_shape[1] if form.group == ROW else form.group
        if form.activations is None and (form.dtype, group, form.scale_dtype) == (
            spec.dtype,
            spec.group,
            spec.scale_dtype,
        ):
            return form
    return None


def logical_shape(specs: Sequence[Spec]) -> tuple[int, ...]:
    return (sum(spec.shape[0] for spec in specs), *specs[0].shape[1:])


@functools.cache
def dump_specs(specs: tuple[Spec, ...]) -> str:
    """Specs as one string: a constant to the compiler, and equal for layers that can share a graph."""
    return json.dumps([dataclasses.astuple(spec) for spec in specs], separators=(",", ":"))


@functools.cache
def load_specs(text: str) -> tuple[Spec, ...]:
    return tuple(Spec(dtype, kind, tuple(shape), *rest) for dtype, kind, shape, *rest in json.loads(text))


def segments_of(specs: Sequence[Spec], planes: Sequence[torch.Tensor]) -> tuple[Segment, ...]:
    """Name a flat list of planes."""
    remaining = iter(planes)
    return tuple(Segment(spec, {name: next(remaining) for name in spec.planes}) for spec in specs)
