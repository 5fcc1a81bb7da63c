"""A quantized layer that the host can count, move, patch and restore."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard, cast

import comfy.ops
import torch
from comfy_aimdo import model_vbar
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....compile.arguments import as_argument
from ....kernels.spec import Spec, load_specs
from ....quant.layers import Operands, Storage, layer_kind, quantized_class
from ....quant.packed import PackedWeight
from ....quant.tree import frozen
from ..contract import OwnForward
from ..protocols import HostLayer
from . import lora
from .branches import PagedBranches
from .weights import Exported, cut, moved, over, wrap

Fetched = tuple[
    QuantizedTensor | torch.Tensor, torch.Tensor | None
]  # a weight, packed unless a patch made it float, and a bias
Loans = list[tuple[Callable[..., None], tuple[object, ...]]]  # the calls that give back what a fetch has borrowed


class HostStorage(OwnForward, Storage, HostLayer):
    quench_frameworks = ("torch.nn.", "comfy.ops")
    comfy_cast_weights = False

    _parameters: dict[str, Any]  # it has a `weight`, and that is packed
    weight: QuantizedTensor
    quench_branch: torch.Tensor  # its own even when empty: the compiler notices a tensor that two layers share
    quench_loras: Mapping[str, list[lora.Patch]] = {}  # what is in the branch, by where it came from
    quench_resident: bool  # once its patches are settled
    quench_pages: PagedBranches | None = None  # if set, the branch may be read only while these are held

    @property
    def quench_specs(self) -> tuple[Spec, ...]:
        return load_specs(self.weight._params.specs)

    def quench_fetch(self, device: torch.device, dtype: torch.dtype, borrow: bool = True) -> tuple[Operands, Loans]:
        """`borrow` lets the host lend a transfer buffer, which its next fetch may overwrite."""
        comfy.ops.run_every_op()
        weight, bias = self._parameters["weight"], self._parameters.get("bias")
        specs = weight._params.specs
        loans: Loans = []
        if self.weight_function or self.bias_function:
            weight, bias = self._cast(device, dtype, borrow, loans)
        elif self.comfy_cast_weights:
            paged_in = self._paged_in(device, dtype, loans) if borrow and "_v" in self.__dict__ else None
            weight, bias = paged_in or self._cast(device, dtype, borrow, loans)
        if (pages := self.quench_pages) is not None and not pages.held:
            pages.hold()
            loans.append((PagedBranches.release, (pages,)))
        branch = self.quench_branch
        if branch.device != device:
            branch = branch.to(device, non_blocking=device.type == "cuda")
            if pages is None and not any(self.quench_loras.values()) and not torch.compiler.is_compiling():
                self.quench_branch = branch  # empty: it can stay, and no later call waits for a copy
        if not isinstance(weight, QuantizedTensor):
            return Operands(specs, [], bias, branch, weight), loans
        if torch.compiler.is_compiling():
            return Operands(specs, cut(weight._qdata, weight._params.places), bias, branch), loans
        # Kept on the tensor, not the layer, so that the views go when the host moves or replaces it.
        mode = "_quench_planes_inference" if torch.is_inference_mode_enabled() else "_quench_planes"
        if (planes := weight.__dict__.get(mode)) is None:
            planes = weight.__dict__[mode] = [as_argument(plane) for plane in cut(weight._qdata, weight._params.places)]
        return Operands(specs, planes, bias, branch), loans

    def quench_release(self, token: Loans) -> None:
        for give_back, arguments in token:
            give_back(*arguments)

    def _cast(self, device: torch.device, dtype: torch.dtype, borrow: bool, loans: Loans) -> Fetched:
        weight, bias, *rest = comfy.ops.cast_bias_weight(
            self, None, self.weight.dtype, device, dtype, borrow, compute_dtype=torch.float32, want_requant=True
        )
        if borrow:
            loans.append((comfy.ops.uncast_bias_weight, (self, None, None, rest[0])))
        return weight, bias

    def _paged_in(self, device: torch.device, dtype: torch.dtype, loans: Loans) -> Fetched | None:
        """What the host's cast would give, much sooner, if dynamic VRAM still has the layer on the card."""
        state = self.__dict__
        if state["_v_signature"] is None or "_prefetch" in state or state["_v_weight"]._qdata.device != device:
            return None
        if (signature := model_vbar.vbar_fault(state["_v"])) is None:
            return None
        if bytes(signature) != bytes(state["_v_signature"]):  # many times faster than the host's comparison
            model_vbar.vbar_unpin(state["_v"])
            return None
        loans.append((model_vbar.vbar_unpin, (state["_v"],)))
        bias = state["_v_bias"]
        return state["_v_weight"], bias if bias is None or bias.dtype == dtype else bias.to(dtype)

    def quench_set_branch(
        self, source: str, patches: list[lora.Patch], device: torch.device, work: torch.device | None = None
    ) -> None:
        self.quench_loras = {**self.quench_loras, source: patches}
        every = [patch for patches in self.quench_loras.values() for patch in patches]
        self.quench_branch = lora.packed(every, self.weight, device, work)

    def convert_weight(self, weight: torch.Tensor, **_: object) -> torch.Tensor:
        return weight.to(torch.float32).dequantize() if isinstance(weight, QuantizedTensor) else weight

    def set_weight(
        self, weight: torch.Tensor, seed: int = 0, return_weight: bool = False, **_: object
    ) -> QuantizedTensor | None:
        merged = self.weight.requantize_from_float(weight, stochastic_rounding=seed)
        merged = over(merged._qdata, merged._params, self.weight.dtype)
        if return_weight:
            return merged
        self.weight = frozen(merged)  # never in place: the host's backup, and other MODELs, hold the old buffer
        return None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.state_dict(self, *args, **kwargs)  # past the host's quantized Linear

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        destination[prefix + "weight"] = Exported.of(self.weight, None if self.quench_pages else self.quench_branch)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> HostStorage:
        """torch moves a parameter by assigning to `.data`, which would leave the buffer behind."""
        weight = self._parameters["weight"]
        self._parameters["weight"] = None
        try:
            nn.Module._apply(self, fn, recurse)
            if self.quench_pages is None:
                self.quench_branch = fn(self.quench_branch)
            buffer, dtype = moved(weight._qdata, fn), fn(torch.empty(0, dtype=weight.dtype)).dtype
            if buffer is not weight._qdata or dtype != weight.dtype:
                weight = frozen(over(buffer, weight._params, dtype))
        finally:
            self._parameters["weight"] = weight
        return self


def casts_weights(module: nn.Module) -> TypeGuard[HostLayer]:
    return hasattr(module, "comfy_cast_weights")


def is_paged(module: nn.Module) -> TypeGuard[HostLayer]:
    """Whether dynamic VRAM has given it an address."""
    return "_v" in vars(module)


def host_layer_kind(module: nn.Module) -> str | None:
    """The host's quantized Linear is not an nn.Linear."""
    mixed = any(cls.__module__ == "comfy.ops" and cls.__name__ == "Linear" for cls in type(module).__mro__)
    return "linear" if mixed else layer_kind(module)


def install(
    layer: nn.Module, packed: PackedWeight, dtype: torch.dtype, device: torch.device, buffer: torch.Tensor | None = None
) -> None:
    """Turn `layer` into a quantized layer on `device`, in place. `dtype` is what the model computes in."""
    for name in ("input_scale", "pre_quant_scale"):  # of the host's quantized Linear
        layer._parameters.pop(name, None)
    for name in ("weight", "weight_comfy_model_dtype", "layout_type", "quant_format", "comfy_gemv_optimized"):
        vars(layer).pop(name, None)
    layer.__class__ = quantized_class(type(layer), HostStorage, packed.specs[0].kind)
    layer._parameters["weight"] = frozen(wrap(packed, dtype, device, buffer))
    vars(layer).update(weight_function=[], bias_function=[], quench_loras={})
    cast(HostStorage, layer).quench_set_branch("load", [], device)
