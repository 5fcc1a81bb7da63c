"""Cut a block for one rank of tp: its linear weights as one buffer, and the rest as a module that travels by pickle.

DTensor cannot do this. It shards one tensor along one dimension, but a packed weight is several planes whose bits are
packed again when columns are cut, and Flux's fused layers are cut in several ranges.
"""

from __future__ import annotations

import fnmatch
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import QuenchError
from ..families.record import Anatomy
from ..kernels.branch import Factors, pack_branch
from ..kernels.spec import Spec, load_specs
from ..quant.layers import Kernel
from ..quant.packed import PackedWeight
from .layers import ParallelLinear, Place, WideNorm
from .program import Parcel

Weight = PackedWeight | torch.Tensor
_ALIGNMENT = 256


class Slice(NamedTuple):
    """What one rank has of a linear layer: ranges of its outputs (dim 0) or of its inputs (dim 1)."""

    dim: int
    ranges: list[range]
    combine: str | None

    def of(self, x: torch.Tensor) -> torch.Tensor:
        parts = [x.narrow(self.dim, each.start, len(each)) for each in self.ranges]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)


class ShardWeights(NamedTuple):
    buffer: Parcel
    places: dict[str, list[Place]]  # by layer


def among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def slice_of(block: nn.Module, anatomy: Anatomy, name: str, shape: Sequence[int], rank: int, size: int) -> Slice:
    if size == 1:
        return Slice(0, [range(shape[0])], None)
    dim = int(among(name, anatomy.closes))
    widths = anatomy.sections(block, name, shape[dim])
    if any(width % size for width in widths):
        raise QuenchError(f"tp_size {size} does not divide the {shape[dim]} channels of {name}. Choose one that does.")
    starts = itertools.accumulate(widths, initial=0)
    ranges = [range(at + rank * n // size, at + (rank + 1) * n // size) for at, n in zip(starts, widths, strict=False)]
    return Slice(dim, ranges, "sum" if dim else None if among(name, anatomy.opens) else "gather")


def check_groups(name: str, specs: Sequence[Spec], cut: Slice, size: int) -> None:
    for spec in specs if cut.dim else ():
        unit = spec.group if spec.group < spec.shape[1] else 1
        if any(each.start % unit or len(each) % unit for each in covering(cut, specs).ranges):
            raise QuenchError(
                f"tp_size {size} would cut {name} inside one of its groups of {unit} channels. Lower tp_size, "
                "change group_size in Quench Quantize, or use fsdp_size, which cuts anywhere."
            )


def covering(cut: Slice, specs: Sequence[Spec]) -> Slice:
    """Inputs that a rotation holds together go to each rank that has any of them. It feeds zeros to the others."""
    unit = math.lcm(*(spec.column_unit for spec in specs)) if cut.dim else 1
    return cut._replace(ranges=[range(each.start // unit * unit, -(-each.stop // unit) * unit) for each in cut.ranges])


def cut_weight(weight: Weight, cut: Slice) -> Weight:
    if isinstance(weight, torch.Tensor):
        return cut.of(weight)
    if cut.dim:
        return weight.take_columns(covering(cut, weight.specs).ranges)
    if len(cut.ranges) == 1:
        return weight.rows(cut.ranges[0].start, cut.ranges[0].stop)
    rows, segments = cut.of(torch.arange(weight.shape[0], device=weight.planes[0].device)), []
    for segment in weight.segments:  # by index, as joining slices would repeat a low-rank term for each
        count = segment.spec.shape[0]
        if len(own := rows[(rows >= 0) & (rows < count)]):
            segments.append(segment.take(own))
        rows = rows - count
    return PackedWeight(tuple(segments))


def in_one_buffer(weights: Mapping[str, Weight]) -> ShardWeights:
    planes = {name: [w] if isinstance(w, torch.Tensor) else w.planes for name, w in weights.items()}
    places: dict[str, list[Place]] = {name: [] for name in planes}
    end = 0
    for name, each in planes.items():
        for plane in each:
            places[name].append((end, end + plane.nbytes, tuple(plane.shape), plane.dtype))
            end += -(-plane.nbytes // _ALIGNMENT) * _ALIGNMENT
    buffer = torch.zeros(end, dtype=torch.uint8)
    for name, each in planes.items():
        for plane, (start, stop, shape, dtype) in zip(each, places[name], strict=True):
            buffer[start:stop].view(dtype).view(shape).copy_(plane)
    return ShardWeights(Parcel.of(buffer), places)


def part_of(
    specs: str,
    bias: torch.Tensor | None,
    loras: Sequence[Factors],
    kernel: Kernel | None,
    cut: Slice,
    place: tuple[int, int],
    dtype: torch.dtype,
) -> ParallelLinear:
    """`place` is the rank and the size of tp."""
    if bias is not None:  # where outputs are summed, one rank adds it
        bias = cut.of(bias).clone() if not cut.dim else bias if place[0] == 0 else torch.zeros_like(bias)
    held = covering(cut, load_specs(specs) if specs else ())
    factors = [(up, held.of(down)) if cut.dim else (cut.of(up), down) for up, down in loras]
    part = ParallelLinear(specs, bias, pack_branch(factors, dtype, torch.device("cpu")), kernel, cut.combine, place[1])
    if held != cut:
        pairs = zip(cut.ranges, held.ranges, strict=True)
        part.padding = tuple((own.start - wide.start, len(own), wide.stop - own.stop) for own, wide in pairs)
    return part


def divide_the_rest(block: nn.Module, anatomy: Anatomy, rank: int, size: int) -> None:
    """Changes `block`, whose linear layers are parts already."""
    for path in anatomy.counts:
        holder, _, name = path.rpartition(".")
        setattr(block.get_submodule(holder), name, operator.attrgetter(path)(block) // size)
    norm: Any
    for name, norm in list(block.named_modules()) if size > 1 else ():
        if among(name, anatomy.wide_norms) and not isinstance(norm, nn.Identity):
            own = norm.weight.detach().chunk(size)[rank].clone()
            block.set_submodule(name, WideNorm(own, len(norm.weight), norm.eps))
