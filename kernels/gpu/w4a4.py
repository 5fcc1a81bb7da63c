"""comfy-kitchen's matmuls of 4-bit weights and activations, each with the step that quantizes its input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch

from ..hadamard import hadamard_matrix
from ..layer import Layer
from ..operands import LowRank
from ..spec import Segment
from ..table import Apply, MatmulKernel
from .kernel import Gpu
from .kitchen import find
from .library import add_low_rank, aligned

Tensor = torch.Tensor
Quantize = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]  # codes [M, K / 2], and scales [K / GROUP, M]

GROUP = 64
MOST_ELEMENTS = 2**31 - 1  # of an input or a result, as the kernels index in 32 bits
_MOST_ROWS = 32 * 65535  # a grid's second axis
_CUDA = "backends.cuda"


def _refusal(gpu: Gpu, layer: Layer, function: str) -> str | None:
    if not gpu.card.int4 or gpu.device.type != "cuda":
        return f"{gpu.card.arch} has no int4 matmul"
    if layer.columns % GROUP or layer.outputs % 8:
        return f"the int4 kernels need a multiple of {GROUP} inputs and of 8 outputs"
    if find(_CUDA, function) is None:
        return f"comfy-kitchen is not installed, or has no {function}"
    return None if find("registry", "registry").is_available("cuda") else "comfy-kitchen's GPU back end is off"


class SvdQuant(MatmulKernel[Gpu]):
    """Scales for each 64 columns on both sides. The bias and the low-rank term are added in its epilogue."""

    name, activations = "int4_kitchen", ("int4",)

    def refusal(self, layer: Layer) -> str | None:
        if layer.columns != GROUP * layer.groups:
            return f"the SVDQuant kernel takes groups of {GROUP}"
        if layer.dtype == torch.float32 or self.device.card.sm < 80:
            return "the SVDQuant kernel needs bfloat16 or float16, and Ampere or Ada"
        return _refusal(self.device, layer, "scaled_mm_svdquant_w4a4")

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        assert layer.spec is not None
        hadamard, quantizers = layer.spec.hadamard, dict[str, Quantize]()
        if self.device.name == "triton":
            from .quantize import WIDEST_ROTATION, int4_quantizer

            if abs(hadamard) <= WIDEST_ROTATION:
                quantizers["triton"] = int4_quantizer(layer.columns, hadamard)
        quantizers["steps"] = functools.partial(_kitchen_quantize, hadamard)
        multiply = find(_CUDA, "scaled_mm_svdquant_w4a4")
        return {name: _in_runs(layer, svdquant(quantize, multiply)) for name, quantize in quantizers.items()}


def svdquant(quantize: Quantize, multiply: Callable[..., Tensor]) -> Apply:
    def apply(x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        planes, (outputs, columns) = weight.planes, weight.spec.shape
        codes, scales = quantize(x, planes.get("smooth"))
        by_group = x.new_empty(columns // GROUP, outputs).copy_(planes["scale"].t())
        left, up = low_rank or (x.new_zeros(len(x), 1), x.new_zeros(outputs, 1))
        return multiply(codes, aligned(planes["codes"]), scales, by_group, left, up, bias)

    return apply


def _kitchen_quantize(hadamard: int, x: Tensor, smooth: Tensor | None) -> tuple[Tensor, Tensor]:
    """Past its Python wrapper, which keeps buffers for every size of input that it has met."""
    count, columns = x.shape
    x = x.contiguous() if smooth is None else torch.mul(x, smooth, out=x.new_empty(x.shape))
    if hadamard:
        x = torch.mm(x.view(-1, abs(hadamard)), hadamard_matrix(hadamard, x.device, x.dtype)).view(count, columns)
    codes, scales = x.new_empty((count, columns // 2), dtype=torch.uint8), x.new_empty(columns // GROUP, count)
    ones, unread = x.new_ones(columns), scales  # the kernel takes a low-rank term's buffers too
    given = map(find(_CUDA, "_wrap_for_dlpack"), (x, ones, unread, codes, scales, unread))
    find(_CUDA, "_C").svdquant_quantize_w4a4(*given, False, torch.cuda.current_stream(x.device).cuda_stream)
    return codes, scales


class ConvRot(MatmulKernel[Gpu]):
    """One scale for each row on both sides: the layer that stock ComfyUI runs for `convrot_w4a4`."""

    name, activations = "int4_kitchen_linear", ("int4",)

    def refusal(self, layer: Layer) -> str | None:
        spec = layer.spec
        if spec is None or layer.groups > 1 or spec.smooth or spec.hadamard not in (16, 64, 256):
            return "the ConvRot kernel takes rotated weights with a scale for each row"
        return _refusal(self.device, layer, "convrot_w4a4_linear")

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        return {"": _in_runs(layer, convrot(find(_CUDA, "convrot_w4a4_linear")))}


def convrot(linear: Callable[..., Tensor]) -> Apply:
    def apply(x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        codes, scale = aligned(weight.planes["codes"]).view(torch.int8), aligned(weight.planes["scale"].float())
        shift = None if bias is None else aligned(bias)
        return add_low_rank(linear(aligned(x), codes, scale.view(-1), shift, weight.spec.hadamard), low_rank)

    return apply


def _in_runs(layer: Layer, apply: Apply) -> Apply:
    """A long video has more tokens than one launch can take."""
    step = min(_MOST_ROWS, MOST_ELEMENTS // max(layer.columns, layer.outputs))

    def in_runs(x: Tensor, weight: Segment, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        if x.shape[0] <= step:
            return apply(x, weight, bias, low_rank)
        out = x.new_empty(len(x), layer.outputs)
        for run in (slice(start, start + step // 4) for start in range(0, len(x), step // 4)):
            out[run] = apply(x[run], weight, bias, low_rank and LowRank(low_rank.left[run], low_rank.up))
        return out

    return in_runs
