"""The types that a user can ask for, and the spec that a weight gets from the settings."""

from __future__ import annotations

import dataclasses
import math

from ..errors import QuenchError, did_you_mean
from ..kernels.encodings import FP8_NAMES, encoding
from ..kernels.formats import FORMATS
from ..kernels.spec import Spec

# Saved workflows hold these names: only ever append.
WEIGHT_TYPES = (
    *(f"int{bits}" for bits in range(8, 1, -1)),
    *(f"uint{bits}" for bits in range(8, 0, -1)),
    *FP8_NAMES,
)
ALIASES = {"bool": "uint1"}
GRID_TYPES = {
    "w4a8": "uint4",
    "w6a8": "uint6",
}  # ComfyUI's layouts, and the plain type for layers that they cannot hold
TYPE_CHOICES = (*WEIGHT_TYPES, *ALIASES, *GRID_TYPES)

HADAMARD_BLOCK = 256
CONVROT_BLOCKS = (HADAMARD_BLOCK, 64, 16)  # the rotations that ComfyUI has too
SMALLEST_GROUP = 32  # of automatic groups: below it the scales outweigh the bit that was saved


def weight_type(name: object, field: str = "weights_dtype") -> str:
    """The canonical name of a type as a user may write it."""
    text = str(name).strip().lower().removeprefix("torch.")
    text, known = ALIASES.get(text, text), (*WEIGHT_TYPES, *GRID_TYPES)
    if text not in known:
        hint = did_you_mean(text, known)
        raise QuenchError(f"{field}: unknown type {name!r}.{hint} Choose one of {', '.join(known)}.")
    return text


def make_spec(
    shape: tuple[int, ...],
    kind: str,
    dtype: str,
    group_size: int = 0,
    svd_rank: int = 0,
    hadamard: bool = False,
    matmul: bool = True,
) -> Spec:
    """`matmul` says whether the weight may meet quantized activations. Nothing here depends on the device.

    `hadamard` rotates any layer, by the SDNQ format's rule; the option of that name is `rotated`. A grid type is always
    rotated, and gives way to a plain type where `grid_obstacle` says so.
    """
    bits = encoding(dtype).bits
    if encoding(dtype).kind == "grid":
        if grid_obstacle(shape, kind, dtype):
            return make_spec(shape, kind, f"uint{bits}", group_size, svd_rank, hadamard, matmul)
        form = FORMATS[dtype]
        usable = 0 < group_size < shape[1] and group_size % form.group == 0 and shape[1] % group_size == 0
        group = group_size if usable else form.group
        return rotated(Spec.of(form, tuple(shape), group=group, rank=min(svd_rank, *shape)))
    channels = shape[0] if kind == "conv_transpose" else shape[1]
    if group_size == 0 and not (bits >= 6 and matmul):  # one scale per row lets wide codes enter a matmul as they are
        group_size = max(SMALLEST_GROUP, 2 ** (bits + 1 + (kind == "linear")))
    group = _fit_group(channels, group_size)
    if kind == "conv" and group == channels < 16:
        group = math.prod(shape[1:])  # a scale for each tap of so few channels would outweigh the codes
    block = min(HADAMARD_BLOCK, shape[1] & -shape[1])
    return Spec(
        dtype,
        kind,
        tuple(shape),
        group,
        hadamard=block if hadamard and block >= 4 else 0,
        rank=min(svd_rank, shape[0], math.prod(shape[1:])),
        # Codes are quantized against the stored scale, so 16 bits cost narrow codes no accuracy. fp16 would underflow.
        scale_dtype="bfloat16" if bits <= 5 and group < channels else "float32",
    )


def rotated(spec: Spec) -> Spec:
    """With a rotation where that lowers the error and keeps the fast kernel.

    A rotated convolution has no int8 kernel, float codes have the same relative error at any size, and an algorithm
    stays as it was published, unless it has 4-bit activations.
    """
    if spec.kind != "linear" or (spec.algorithm and not spec.plain_factors) or not has_integer_values(spec.dtype):
        return spec
    return dataclasses.replace(spec, hadamard=next((size for size in CONVROT_BLOCKS if spec.shape[1] % size == 0), 0))


def has_integer_values(dtype: str) -> bool:
    kind = encoding(dtype)
    return kind.integer or kind.kind == "grid"


def grid_obstacle(shape: tuple[int, ...], kind: str, dtype: str) -> str | None:
    """Why comfy-kitchen's layout of this grid type cannot hold a layer."""
    if kind != "linear":
        return f"{dtype} is not defined for convolutions"
    unit = FORMATS[dtype].multiple
    return f"{dtype} needs a multiple of {unit} input channels" if shape[1] % unit else None


def _fit_group(channels: int, size: int) -> int:
    """`size` if it divides the channels, else the next larger size that does, by the SDNQ format's rule."""
    if size <= 0 or size >= channels:
        return channels
    if channels % size == 0:
        return size
    return channels // next((n for n in range(channels // size - 1, 1, -1) if channels % n == 0), 1)
