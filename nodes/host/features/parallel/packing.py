"""A block of a MODEL, with its patches, as the workers get it."""

from __future__ import annotations

import pickle
from collections.abc import Hashable

import comfy.float
import comfy.lora
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from .....errors import QuenchError
from .....kernels import ops
from .....kernels.spec import dump_specs
from .....parallel.shards import (
    ShardWeights,
    Slice,
    Weight,
    cut_weight,
    divide_the_rest,
    in_one_buffer,
    part_of,
    slice_of,
)
from .....quant.checkpoint.comfy.layer import ComfyLayer
from .....quant.fit import refit
from .....quant.layers import Kernel
from .....quant.selection import activations_for
from .....quant.tree import copy_tree, frozen
from ...call.blocks import ComfyHost
from ...call.plan import Layout
from ...patcher import lora
from ...patcher.record import known_record
from ...patcher.stock_formats import host_format, packed_form
from ...patcher.weights import is_packed, unwrap
from ...protocols import HostLayer, Patcher
from .checks import ROOT, known_anatomy, linears


def travelling_format(layer: HostLayer, weight: torch.Tensor | None = None) -> ComfyLayer | None:
    """Of a layer in one of the host's formats that goes to the workers packed."""
    return found if (found := host_format(layer, weight=weight)) and found.specs else None


def travelling_dtype(layer: HostLayer, weight: torch.Tensor, compute: torch.dtype) -> torch.dtype:
    """Of a weight that travels as floats. Under dynamic VRAM it has the file's dtype, whatever the loader chose."""
    if isinstance(weight, QuantizedTensor):
        return compute
    chosen = getattr(layer, "weight_comfy_model_dtype", None) or weight.dtype
    return next((dtype for dtype in (chosen, weight.dtype) if dtype.itemsize == 1), compute)


class Packer:
    """Plain LoRAs always run as side branches here, so that changing them sends no weight again."""

    def __init__(self, patcher: Patcher, name: str, block: nn.Module, tp: int) -> None:
        self._patcher, self._name, self._block, self._tp = patcher, name, block, tp
        self._anatomy = known_anatomy(block)
        self._dtype, self._layers = patcher.model.get_dtype_inference(), linears(block)
        self._formats = {
            path: travelling_format(each, self._original(self.key(path))) for path, each in self._layers.items()
        }
        self.loras = {path: self._split(path, layer) for path, layer in self._layers.items()}

    def key(self, path: str, parameter: str = "weight") -> str:
        return ".".join(part for part in (ROOT + self._name, path, parameter) if part)

    @property
    def merges(self) -> Hashable:
        """Equal for equal weights, as long as `loras` is kept."""
        merged = ((path, *patch) for path, split in self.loras.items() for patch in split.merged)
        return tuple((path, a, id(patch), b, offset, id(function)) for path, a, patch, b, offset, function in merged)

    def weights(self) -> tuple[list[ShardWeights], list[dict[str, str]]]:
        """For each rank of tp: the linear weights, and the specs of each."""
        whole, buffers, specs = {path: self._weight(path) for path in self._layers}, [], []
        for rank in range(self._tp):
            own = {path: w if self._tp == 1 else cut_weight(w, self._slice(path, rank)) for path, w in whole.items()}
            buffers.append(in_one_buffer(own))
            specs.append({path: "" if torch.is_tensor(w) else dump_specs(w.specs) for path, w in own.items()})
        return buffers, specs

    def rest(self, rank: int, specs: dict[str, str], layout: Layout) -> bytes:
        """The block without its linear weights: structure, norms, biases and side branches."""
        copy = copy_tree(self._block, drop=ComfyHost.is_load_state)[id(self._block)]
        for path, module in copy.named_modules():
            if path not in self._layers:
                for name in [name for name, value in module._parameters.items() if value is not None]:
                    module._parameters[name] = frozen(self._small(path, name))
        for path, layer in self._layers.items():
            route = layout.routes.get(f"{self._name}.{path}")
            kernel = self._host_kernel(path) if route is None else route.kernel._replace(label=f".{path}")
            bias = None if layer.bias is None else self._small(path, "bias")
            loras = [lora.factors(patch, tuple(layer.weight.shape)) for patch in self.loras[path].side]
            part = part_of(specs[path], bias, loras, kernel, self._slice(path, rank), (rank, self._tp), self._dtype)
            copy.set_submodule(path, part)
        divide_the_rest(copy, self._anatomy, rank, self._tp)
        try:
            return pickle.dumps(copy)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise QuenchError(
                f"Something that another node put on {self._name} cannot travel to Quench Parallel's workers "
                f"({error}). Remove that node or Quench Parallel."
            ) from error

    def _host_kernel(self, path: str) -> Kernel | None:
        if (found := self._formats[path]) is None:
            return None
        matmul = "auto" if found.matmul and not self._patcher.force_cast_weights else "off"
        return Kernel(activations_for(f"{self._name}.{path}", found.specs, 1, matmul)[0], f".{path}")

    def _slice(self, path: str, rank: int) -> Slice:
        return slice_of(self._block, self._anatomy, path, self._layers[path].weight.shape, rank, self._tp)

    def _split(self, path: str, layer: HostLayer) -> lora.Split:
        merges = is_packed(layer.weight) and known_record(self._patcher).options.lora == "merge"
        return lora.split(self._patcher.patches.get(self.key(path), []), tuple(layer.weight.shape), not merges)

    def _original(self, key: str) -> torch.Tensor:
        backup = self._patcher.backup.get(key)
        return comfy.utils.get_attr(self._patcher.model, key) if backup is None else backup.weight

    def _small(self, path: str, name: str) -> torch.Tensor:
        key = self.key(path, name)
        value = self._original(key).detach().to("cpu", torch.float32, copy=True)
        # The host patches nothing in a module whose children have parameters, such as the modulation of Wan's block.
        leaf = not any(True for child in self._block.get_submodule(path).children() for _ in child.parameters())
        patches = self._patcher.patches.get(key, []) if leaf else []
        return comfy.lora.calculate_weight(patches, value, key).to(self._dtype)

    def _weight(self, path: str) -> Weight:
        key, merged = self.key(path), self.loras[path].merged
        weight, seed = self._original(key), comfy.utils.string_to_seed(key)
        layer, found, device = self._layers[path], self._formats[path], self._patcher.load_device
        if found or is_packed(weight):
            packed = packed_form(found) if found else unwrap(weight)
            if not merged:
                return packed
            packed = packed.to(device)
            value = ops.decode(packed.planes, None, dump_specs(packed.specs), torch.float32, "")
            return refit(comfy.lora.calculate_weight(merged, value, key), packed, seed, key).to("cpu")
        dtype, quantized = travelling_dtype(layer, weight, self._dtype), isinstance(weight, QuantizedTensor)
        if not merged and not quantized:
            return weight.detach().to(dtype)
        weight = weight.to(device)
        value = weight.to(torch.float32).dequantize() if quantized else weight.to(torch.float32, copy=True)
        if (smoothing := getattr(layer, "pre_quant_scale", None)) is not None:
            value = value * smoothing.to(value)
        return comfy.float.stochastic_rounding(comfy.lora.calculate_weight(merged, value, key), dtype, seed).cpu()
