"""The types that a user can ask for, and the spec that a weight gets from the settings."""

from __future__ import annotations

import difflib
import math

from ..errors import QuenchError
from ..kernels.encodings import FP8_NAMES, encoding
from ..kernels.spec import Spec

# Saved workflows hold these names: only ever append.
WEIGHT_TYPES = (
    *(f"int{bits}" for bits in range(8, 1, -1)),
    *(f"uint{bits}" for bits in range(8, 0, -1)),
    *FP8_NAMES,
)
ALIASES = {"bool": "uint1"}

HADAMARD_BLOCK = 256
SMALLEST_GROUP = 32  # of automatic groups: below it the scales outweigh the bit that was saved


def weight_type(name: object, field: str = "weights_dtype") -> str:
    """The canonical name of a type as a user may write it."""
    text = str(name).strip().lower().removeprefix("torch.")
    text = ALIASES.get(text, text)
    if text not in WEIGHT_TYPES:
        near = difflib.get_close_matches(text, WEIGHT_TYPES, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise QuenchError(f"{field}: unknown type {name!r}.{hint} Choose one of {', '.join(WEIGHT_TYPES)}.")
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
    """`matmul` says whether the weight may meet rounded activations. Nothing here depends on the device."""
    bits = encoding(dtype).bits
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
        # Codes are rounded against the stored scale, so 16 bits cost narrow codes no accuracy. fp16 would underflow.
        scale_dtype="bfloat16" if bits <= 5 and group < channels else "float32",
    )


def _fit_group(channels: int, size: int) -> int:
    """`size` if it divides the channels, else the next larger size that does, by the SDNQ format's rule."""
    if size <= 0 or size >= channels:
        return channels
    if channels % size == 0:
        return size
    return channels // next((n for n in range(channels // size - 1, 1, -1) if channels % n == 0), 1)
