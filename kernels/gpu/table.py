"""The GPU's rows of the table of kernels, safest first. All that take a layer are checked, and then timed."""

from __future__ import annotations

from ..table import MatmulKernel
from . import kitchen, library, w4a4
from .kernel import Gpu


def rows(with_triton: bool) -> list[type[MatmulKernel[Gpu]]]:
    others = [
        library.IntMm,
        library.RowwiseScaledMm,
        library.TensorwiseScaledMm,
        library.Nvfp4ScaledMm,
        kitchen.Matmul,
        kitchen.WholeLayer,
        kitchen.GridLayer,
        w4a4.SvdQuant,
        w4a4.ConvRot,
    ]
    if not with_triton:
        return others
    from . import blocks, conv, joined, matmul, packed

    return [
        matmul.TritonInt8,
        matmul.TritonFp8,
        joined.JoinedInt8,
        joined.JoinedFp8,
        packed.PackedInt8,
        packed.PackedFp8,
        packed.PackedWeightOnly,
        blocks.Fp8Block,
        blocks.Nvfp4,
        conv.TritonInt8Conv,
        *others,
    ]
