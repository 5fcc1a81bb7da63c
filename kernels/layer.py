"""What a kernel is told of a layer: everything that selects code, and no tensor."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .encodings import Encoding, encoding
from .formats import BY_BLOCKS
from .spec import Matrix, Spec

# Below this, time goes into reading the weights: quantizing activations would add error and save nothing.
FEW_ROWS = 32


class Geometry(NamedTuple):
    """A zero-padded convolution in one to three dimensions."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(size, *self[:4], strict=True))


class Layer(NamedTuple):
    """`activations` says what the kernel is given, beside the weight's `Matrix`:

    float            a float [M, K]
    int8, fp8        `Rows`, quantized by a step of their own
    int8_whole       a float [M, K], which the kernel rotates by `hadamard` and quantizes itself
    fp8_block, nvfp4 an input's `Segment`, quantized by a step of its own, and the weight's in place of its matrix
    int4             a float [M, K] and the weight's `Segment`. The kernel smooths, rotates and quantizes itself
    int8_conv        a float [B, I, ...]
    int8_joined, fp8_joined   `Rows`, and a list of `parts` matrices and one of their biases. It gives a list
    """

    activations: str
    encoding: Encoding
    outputs: int
    columns: int
    groups: int
    scale_dtype: torch.dtype
    dtype: torch.dtype  # of the result, the bias and the low-rank factors
    bias: bool
    few: bool = False  # under FEW_ROWS rows
    hadamard: int = 0
    parts: int = 1
    geometry: Geometry | None = None
    spec: Spec | None = None  # for activations in blocks

    @classmethod
    def of(
        cls,
        matrix: Matrix,
        activations: str,
        dtype: torch.dtype,
        bias: bool,
        few: bool = False,
        geometry: Geometry | None = None,
    ) -> Layer:
        sizes = matrix.rows, matrix.columns, matrix.groups
        return cls(activations, matrix.encoding, *sizes, matrix.scale.dtype, dtype, bias, few, geometry=geometry)

    @classmethod
    def stored_as(cls, spec: Spec, activations: str, dtype: torch.dtype, bias: bool) -> Layer:
        (outputs, columns), stored = spec.matrix_shape, spec.planes["scale"][1]
        as_stored = stored.is_floating_point or "levels" in spec.planes
        scale_dtype = stored if as_stored else torch.float32  # as `Segment.matrix` gives them
        layer = cls(
            activations, encoding(spec.dtype), outputs, columns, columns // spec.group, scale_dtype, dtype, bias
        )
        return layer._replace(spec=spec) if activations in BY_BLOCKS else layer

    def direct(self, codes: torch.dtype) -> bool:
        """Whether the codes enter a matmul of this type with no second quantization."""
        return self.encoding.fits(codes) and self.groups == 1

    def in_place(self, codes: torch.dtype) -> bool:
        """Whether such a matmul reads them as they are stored."""
        return self.direct(codes) and self.encoding.signed and self.encoding.bits == 8

    def has_zero(self, codes: torch.dtype) -> bool:
        """Whether that matmul adds a zero point, for which it needs each row's total."""
        return self.direct(codes) and self.encoding.has_zero_point
