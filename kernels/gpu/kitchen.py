"""comfy-kitchen's int8 kernels, which stock ComfyUI runs. As rows, they are a floor under our speed on any card."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..layer import Layer
from ..operands import LowRank, Rows, flat
from ..spec import Matrix
from ..table import Apply, MatmulKernel
from .kernel import Gpu, why_no_codes, why_only_triton
from .library import add_low_rank, aligned

Tensor = torch.Tensor

_GRIDS = "backends.eager.w4a8_int8"


def find(module: str, name: str) -> Any:
    """None where comfy-kitchen is absent or cannot be loaded, or this version of it has no such name."""
    try:
        return getattr(importlib.import_module(f"comfy_kitchen.{module}"), name)
    except Exception:  # a build for another torch raises anything
        return None


def version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("comfy-kitchen")
    return "none"


def _refusal(gpu: Gpu, layer: Layer, backends: tuple[str, ...]) -> str | None:
    if why := why_no_codes(gpu, layer) or why_only_triton(gpu):
        return why
    if gpu.device.type != "cuda" or gpu.card.needs_triton_mm:
        return f"comfy-kitchen has no int8 kernel for {gpu.card.arch}"
    if layer.has_zero(torch.int8):
        return "comfy-kitchen takes no zero points"
    if layer.columns % 16 or layer.outputs % 16:
        return "comfy-kitchen is given multiples of 16 only"
    if (registry := find("registry", "registry")) is None:
        return "comfy-kitchen is not installed"
    return None if any(map(registry.is_available, backends)) else "comfy-kitchen's GPU back end is off"


class Matmul(MatmulKernel[Gpu]):
    """The second half of its `int8_linear`, so that it can follow our own quantizing step, fused or not."""

    name, activations = "int8_kitchen", ("int8",)

    @property
    def _multiply(self) -> Callable[..., Tensor]:
        return find("backends.cuda", "_int4_linear_via_int8_values")

    def refusal(self, layer: Layer) -> str | None:
        if why := _refusal(self.device, layer, ("cuda",) if self.device.card.sm else ()):
            return why
        return "this comfy-kitchen has no matmul for quantized activations" if self._multiply is None else None

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        multiply, row_scaled = self._multiply, self.device.row_scaled

        def apply(rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            codes, scale, _ = row_scaled(matrix, torch.int8)
            shift = None if bias is None else aligned(bias)
            out = multiply(aligned(rows.codes), aligned(codes), aligned(rows.scale), aligned(scale), shift, layer.dtype)
            return add_low_rank(out, low_rank)

        return {"": apply}


class WholeLayer(MatmulKernel[Gpu]):
    """Its `int8_linear`, through the back end that stock ComfyUI would get."""

    name, activations = "int8_kitchen_linear", ("int8_whole",)

    def refusal(self, layer: Layer) -> str | None:
        if not layer.in_place(torch.int8):
            return "comfy-kitchen's layer takes int8 weights with a scale for each row"
        if layer.hadamard not in (0, 16, 64, 256):
            return f"comfy-kitchen has no rotation of size {layer.hadamard}"
        return _refusal(self.device, layer, ("cuda", "hip", "triton"))

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        registry, found = find("registry", "registry"), list[Callable[..., Tensor]]()
        fixed = {"out_dtype": layer.dtype, "convrot": bool(layer.hadamard), "convrot_groupsize": layer.hadamard or 256}

        def apply(x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            arguments = {
                "x": aligned(flat(x)),
                "weight": aligned(matrix.codes).view(torch.int8),
                "weight_scale": aligned(matrix.scale.float()),
                "bias": None if bias is None else aligned(bias),
                **fixed,
            }
            if not found:
                found.append(registry.get_implementation("int8_linear", kwargs=arguments))
            return add_low_rank(found[0](**arguments), low_rank)

        return {"": apply}


class GridLayer(MatmulKernel[Gpu]):
    """Its `w4a8_int8_linear`."""

    name, activations = "w4a8_kitchen_linear", ("int8_whole",)

    def refusal(self, layer: Layer) -> str | None:
        if layer.encoding.kind != "grid" or layer.hadamard not in (16, 64, 256):
            return "comfy-kitchen's W4A8 layer takes rotated grids"
        if layer.encoding.bits != 4 and layer.encoding.bits not in (find(_GRIDS, "_SUPPORTED_BITS") or ()):
            return f"this comfy-kitchen has no {layer.encoding.name}"
        return _refusal(self.device, layer, ("cuda", "hip", "triton"))

    def prepare(self, layer: Layer) -> Mapping[str, Apply]:
        registry, found = find("registry", "registry"), list[Callable[..., Tensor]]()
        group = layer.columns // layer.groups
        fixed = {"out_dtype": layer.dtype, "group_size": group, "convrot_groupsize": layer.hadamard, "correction": None}

        def apply(x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
            assert matrix.outer is not None and matrix.levels is not None
            scale = aligned(matrix.scale)
            arguments = {
                "x": aligned(flat(x)),
                "qdata": aligned(matrix.codes).view(torch.int8),
                "s_rel": scale if scale.is_floating_point() else scale.view(torch.float8_e4m3fn),
                "s_channel": aligned(matrix.outer).view(-1),
                "codebook": aligned(matrix.levels) if layer.encoding.looks_up else None,
                "bias": None if bias is None else aligned(bias),
                **fixed,
            }
            if not found:
                found.append(registry.get_implementation("w4a8_int8_linear", kwargs=arguments))
            return add_low_rank(found[0](**arguments), low_rank)

        return {"": apply}
