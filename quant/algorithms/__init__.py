"""The `algorithm` setting: its names, and the spec and activations that it gives a layer. `fit` does the quantizing.

Activation scales never span tokens, so that no prompt is clipped and a token's result does not depend on its batch.
"""

from __future__ import annotations

import dataclasses
import math

from ...errors import QuenchError, did_you_mean
from ...kernels.algorithms import TABLE
from ...kernels.encodings import W4A4
from ...kernels.formats import CODED_SCALES, FORMATS
from ...kernels.spec import Spec
from ..formats import make_spec, rotated

ALGORITHMS = ("none", *TABLE)


def algorithm_name(name: object) -> str:
    """The canonical name of an algorithm as a user may write it."""
    text = str(name).strip().upper()
    if found := next((known for known in ALGORITHMS if known.upper() == text), None):
        return found
    hint = did_you_mean(text, ALGORITHMS)
    raise QuenchError(f"algorithm: unknown value {name!r}.{hint} Choose one of {', '.join(ALGORITHMS)}.")


def needs_calibration(name: str) -> bool:
    return (name := algorithm_name(name)) != "none" and bool(TABLE[name].smoothing)


def uncalibrated(name: str) -> QuenchError:
    return QuenchError(
        f"algorithm {name} needs calibration and has none. Connect a Quench Calibrate node to the calibration input "
        "(in Python, pass calibration=), or choose FP8, FP8_BLOCK_SCALES or NVFP4, which need none."
    )


def algorithm_spec(
    name: str,
    shape: tuple[int, ...],
    kind: str,
    group_size: int = 0,
    svd_rank: int = 0,
    hadamard: bool = False,
    calibrated: bool = True,
) -> tuple[Spec, str | None]:
    """A layer that the algorithm cannot hold gets a plain type of the same width, and the reason comes with it.

    `calibrated` says whether there are statistics for this layer. Only AWQ leaves the group size open.
    """
    algorithm = FORMATS[name]
    if obstacle := _obstacle(name, shape, kind, calibrated):
        # With no low-rank term to carry them, 4 bits in its convolutions would cost a UNet the picture.
        dtype = "int8" if algorithm.rank and kind != "linear" else algorithm.fallback or algorithm.dtype
        spec = make_spec(shape, kind, dtype, group_size, svd_rank, hadamard)
        return spec, f"{obstacle}, so it is plain {spec.dtype}"
    group = group_size if algorithm.smoothing == "awq" and group_size else algorithm.group
    spec = make_spec(shape, kind, algorithm.dtype, group, svd_rank or algorithm.rank, hadamard)
    spec = dataclasses.replace(spec, algorithm=name, smooth=bool(algorithm.smoothing))
    if algorithm.block > 1:  # where the last block is narrower, each scale is stored several times
        return dataclasses.replace(spec, group=_block_width(shape[1], group), block=algorithm.block), None
    fixed = algorithm.scale_dtype in CODED_SCALES or algorithm.rank
    return dataclasses.replace(spec, scale_dtype=algorithm.scale_dtype) if fixed else spec, None


def for_int8_activations(spec: Spec, hadamard: bool) -> Spec:
    """For a layer that 4-bit activations would harm: the same recipe in plain int4. NVFP4 as published has none."""
    if spec.four_bits == "nvfp4" and spec.plain_factors:
        (name,) = (form.name for form in TABLE.values() if form.twin == spec.algorithm)
        spec = algorithm_spec(name, spec.shape, spec.kind, svd_rank=spec.rank)[0]
        spec = rotated(spec) if hadamard else spec
    return dataclasses.replace(spec, dtype="int4") if spec.dtype == W4A4 else spec


def algorithm_activations(spec: Spec, matmul: str) -> str:
    """What the ops get as `activations` for a layer that has an algorithm.

    For a linear layer `auto` stays: the op reads the algorithm from the spec, and reports a device that lacks its
    instruction. A convolution has only an int8 kernel, and is still subject to `conv_refusal`.
    """
    if matmul == "off":
        return "float"
    if spec.kind == "linear":
        return matmul
    own = FORMATS[spec.algorithm].activations or ()
    return "int8" if matmul == "int8" or (matmul == "auto" and "int8" in own) else "float"


def _block_width(columns: int, size: int) -> int:
    return columns if columns <= size else math.gcd(columns, size)


def _obstacle(name: str, shape: tuple[int, ...], kind: str, calibrated: bool) -> str | None:
    algorithm = FORMATS[name]
    if kind == "conv_transpose":
        return f"{name} is not defined for transposed convolutions"
    if algorithm.smoothing and not calibrated:
        return f"{name} needs statistics, and this layer did not run during calibration"
    if (algorithm.block > 1 or algorithm.rank) and kind != "linear":
        return f"{name} is not defined for convolutions"
    one_block = algorithm.block > 1 and shape[1] <= algorithm.group
    if shape[1] % algorithm.multiple and not one_block:
        return f"{name} needs a multiple of {algorithm.multiple} input channels"
    return None
