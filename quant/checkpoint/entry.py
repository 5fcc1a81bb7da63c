"""What a checkpoint says about one tensor before it is read, and what an architecture can add."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...errors import QuenchError
from ...kernels.encodings import encoding, value_table
from ...kernels.floats import E4M3, E8M0
from ...kernels.spec import Segment, Spec
from ..packed import PackedWeight
from ..storage.tensorfile import AGAIN, Stored, total_bytes

Value = torch.Tensor | PackedWeight

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_CPU = torch.device("cpu")
_PARTS = {
    **dict.fromkeys(("scale", "outer"), "scales"),
    **dict.fromkeys(("zero", "outer_zero"), "zero points"),
    **dict.fromkeys(("up", "down"), "low-rank factors"),
    "smooth": "smoothing factors",
    "levels": "levels",
}


class Hint(NamedTuple):
    """A layer as its architecture has it."""

    kind: str  # linear, embedding, conv or conv_transpose
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]  # of the float weight, if it is packed
    dtype: torch.dtype  # likewise
    specs: tuple[Spec, ...] = ()  # empty unless it is read as a PackedWeight
    matmul: bool = True  # False where the file says that the layer should keep float activations
    stored_bytes: int = 0  # on disk, with its scales and factors
    stored_type: str = ""  # the name of the type on disk, if it is quantized there
    doubt: str | None = None  # why `shape` is not certain without a Hint

    @classmethod
    def of(cls, value: Value, dtype: torch.dtype = torch.float32, matmul: bool = True) -> Entry:
        """`dtype` is the float type that a packed weight stands for."""
        if isinstance(value, PackedWeight):
            return cls(value.shape, dtype, value.specs, matmul)
        return cls(tuple(value.shape), value.dtype)

    @property
    def packed(self) -> bool:
        return bool(self.specs)

    @property
    def nbytes(self) -> int:
        """In memory, once read."""
        parts = [spec.planes for spec in self.specs] or [{"": (self.shape, self.dtype)}]
        return sum(total_bytes(part) for part in parts)


class Item(NamedTuple):
    entry: Entry
    read: Callable[[], Value]


@dataclass
class Contents:
    """What the reader of one format finds."""

    format: str
    items: dict[str, Item]
    config: dict[str, Any]
    metadata: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    version: int = 0  # of Quench's own format
    comfy_layers: dict[str, Any] = field(default_factory=dict)  # a ComfyLayer for each weight that is one


def decoded(value: Value) -> torch.Tensor:
    return value.decode() if isinstance(value, PackedWeight) else value


def plain_items(tensors: Mapping[str, Stored]) -> dict[str, Item]:
    return {
        name: Item(Entry(tensor.shape, tensor.dtype, stored_bytes=tensor.nbytes), tensor.read)
        for name, tensor in tensors.items()
    }


def model_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    """The float type of a quantized model: that of most of its other weights."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in tensors:
        if tensor.dtype in FLOAT_DTYPES:
            sizes[tensor.dtype] += tensor.numel
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def _finite(plane: torch.Tensor, coded: str) -> bool:
    if plane.dtype != torch.uint8:
        return all(extreme.isfinite() for extreme in torch.aminmax(plane))
    return bool((plane & 127).max() < 127) if coded == E4M3 else coded != E8M0 or bool(plane.max() < 255)


def check_finite(planes: Mapping[str, torch.Tensor], what: str, scale_dtype: str = E4M3) -> None:
    """`scale_dtype` says what scales mean that are bytes."""
    for name, plane in planes.items():
        if name != "codes" and not _finite(plane, scale_dtype):
            raise QuenchError(f"{what} has NaN or infinite {_PARTS[name]}, which would give a black image. {AGAIN}")


def savable(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """`tensor`, unless it holds NaN or infinity."""
    if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
        parts = (part.float() for part in tensor.reshape(-1).split(1 << 22)) if tensor.itemsize == 1 else [tensor]
        if not all(_finite(part, "") for part in parts):
            raise QuenchError(
                f"{name} has NaN or infinite values, which would give a black image, so no file is written. Use "
                "another copy of the model, or leave out the LoRA or merge that brings them."
            )
    return tensor


def checked_weight(segments: Iterable[Segment], what: str) -> PackedWeight:
    weight = PackedWeight(tuple(segments))
    for spec, planes in weight.segments:
        check_finite(planes, what, spec.scale_dtype)
        kind = encoding(spec.dtype)
        if "levels" in planes and not kind.looks_up and not planes["levels"].equal(value_table(kind.name, _CPU)):
            raise QuenchError(f"{what} has uneven levels, which {kind.name} cannot have. {AGAIN}")
    return weight
