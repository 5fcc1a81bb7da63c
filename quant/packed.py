"""A packed weight: row segments, each an immutable spec with named planes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..errors import QuenchError
from ..kernels.decoding import dense
from ..kernels.encodings import encoding
from ..kernels.formats import CODED_SCALES, ROW
from ..kernels.packing import pack, unpack
from ..kernels.reference import Backend
from ..kernels.spec import SHARED, Segment, Spec, logical_shape, segments_of


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Planes are contiguous and never written to, so weights may share them."""

    segments: tuple[Segment, ...]

    def __post_init__(self) -> None:
        for spec, planes in self.segments:
            found = {name: (tuple(plane.shape), plane.dtype) for name, plane in planes.items()}
            if found != spec.planes or not all(plane.is_contiguous() for plane in planes.values()):
                raise QuenchError(f"A {spec.dtype} weight of shape {spec.shape} needs {spec.planes}, not {found}.")

    @classmethod
    def from_planes(cls, specs: Sequence[Spec], planes: Sequence[torch.Tensor]) -> PackedWeight:
        return cls(segments_of(specs, planes))

    @classmethod
    def join(cls, weights: Sequence[PackedWeight]) -> PackedWeight:
        """Stack by rows, exactly. Neighbours that are stored alike become one segment, and so one matmul."""
        segments = [segment for weight in weights for segment in weight.segments]
        if len({(spec.kind, spec.shape[1:]) for spec, _ in segments}) > 1 or segments[0].spec.kind == "conv_transpose":
            raise QuenchError(f"Weights of shapes {[weight.shape for weight in weights]} cannot be joined by rows.")
        runs: list[list[Segment]] = []
        for segment in segments:
            if runs and _continues(runs[-1][-1], segment):
                runs[-1].append(segment)
            else:
                runs.append([segment])
        return cls(tuple(_merge(run) for run in runs))

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(segment.spec for segment in self.segments)

    @property
    def planes(self) -> list[torch.Tensor]:
        return [planes[name] for spec, planes in self.segments for name in spec.planes]

    @property
    def shape(self) -> tuple[int, ...]:
        return logical_shape(self.specs)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def to(self, device: torch.device | str) -> PackedWeight:
        return self.from_planes(self.specs, [plane.to(device) for plane in self.planes])

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The float weight, by the reference decode."""
        return dense(Backend(self.planes[0].device), self.segments, dtype)

    def rows(self, start: int, stop: int) -> PackedWeight:
        """Output channels `start` to `stop`, exactly, as views."""
        if self.specs[0].kind == "conv_transpose" or not 0 <= start < stop <= self.shape[0]:
            raise QuenchError(f"Rows {start} to {stop} cannot be cut from a weight of shape {self.shape}.")
        segments = []
        for segment in self.segments:
            count = segment.spec.shape[0]
            if span := range(count)[max(start, 0) : max(stop, 0)]:
                segments.append(segment.take(slice(span.start, span.stop)))
            start, stop = start - count, stop - count
        return PackedWeight(tuple(segments))

    def columns(self, start: int, stop: int) -> PackedWeight:
        """Input channels `start` to `stop` of a linear weight, exactly."""
        return self.take_columns([range(start, stop)])

    def take_columns(self, runs: Sequence[range]) -> PackedWeight:
        """Several runs of them, side by side."""
        return PackedWeight(tuple(_cut_columns(segment, runs) for segment in self.segments))


def _continues(above: Segment, below: Segment) -> bool:
    first, second = (dataclasses.replace(segment.spec, shape=(), rank=0) for segment in (above, below))
    if first != second or above.spec.shape[0] % first.block:
        return False
    common = above.planes.keys() & {"smooth", "levels"}
    return all(torch.equal(above.planes[name], below.planes[name]) for name in common)


def _merge(run: list[Segment]) -> Segment:
    if len(run) == 1:
        return run[0]
    first = run[0].spec
    shape, rank = logical_shape([spec for spec, _ in run]), sum(spec.rank for spec, _ in run)
    names = [name for name in first.planes if name not in ("up", *SHARED)]
    planes = {name: torch.cat([segment.planes[name] for segment in run]) for name in names}
    planes |= {name: plane for name, plane in run[0].planes.items() if name in ("smooth", "levels")}
    if rank:
        codes, dtype = planes["codes"], getattr(torch, first.factor_dtype)
        ups = [part.get("up", codes.new_empty(spec.shape[0], 0, dtype=dtype)) for spec, part in run]
        planes["up"] = torch.block_diag(*ups)
        planes["down"] = torch.cat([part["down"] for spec, part in run if spec.rank])
    return Segment(dataclasses.replace(first, shape=shape, rank=rank), planes)


def _cut_columns(segment: Segment, runs: Sequence[range]) -> Segment:
    spec, planes = segment
    width = spec.shape[1]
    unit = math.lcm(spec.column_unit, spec.group if spec.group < width else 1)
    for run in runs:
        if spec.kind != "linear" or not 0 <= run.start < run.stop <= width or run.start % unit or run.stop % unit:
            raise QuenchError(
                f"Columns {run.start} to {run.stop} cannot be cut from a {spec.kind} weight of shape {spec.shape}: "
                f"only linear weights can be cut, at multiples of {unit} (groups and rotation)."
            )

    def taken(plane: torch.Tensor, step: int = 1, dim: int = 1) -> torch.Tensor:
        return torch.cat([plane.narrow(dim, run.start // step, len(run) // step) for run in runs], dim)

    def repacked(plane: torch.Tensor, name: str, step: int) -> torch.Tensor:
        bits = encoding(name).bits
        return pack(taken(unpack(plane, bits, width // step), step), bits)

    outer, cut = CODED_SCALES.get(spec.scale_dtype), dict(planes, codes=repacked(planes["codes"], spec.dtype, 1))
    grouped, count = spec.group < width or spec.scale_dtype in CODED_SCALES, sum(map(len, runs))
    for name in planes.keys() & {"scale", "zero"} if grouped else ():
        cut[name] = repacked(cut[name], spec.scale_dtype, spec.group) if outer else taken(cut[name], spec.group)
    if outer and outer.columns != ROW:
        cut |= {name: taken(cut[name], outer.columns) for name in planes.keys() & {"outer", "outer_zero"}}
    cut |= {name: taken(cut[name], dim=-1) for name in planes.keys() & {"down", "smooth"}}
    return Segment(dataclasses.replace(spec, shape=(spec.shape[0], count), group=spec.group if grouped else count), cut)
