"""Fetch a whole block's weights before its graph runs.

The graph then sees plain tensors on its device, wherever the host keeps them and whatever is patched into them. So
offload and LoRAs never recompile, and dynamic VRAM, whose native calls cannot be traced, stays on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management as management
import comfy.model_prefetch
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...compile.arguments import as_argument
from ...quant.layers import Operands
from .layers import HostStorage

_ABSENT = object()

Undo = list[tuple[dict[str, Any], str, Any]]


@contextlib.contextmanager
def holding(block: nn.Module, modules: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """`modules` are the block and everything in it; `dtype` is what the model computes in."""
    management.throw_exception_if_processing_interrupted()  # compiled code has no such check
    paged = [m for m in modules if "_v" in m.__dict__ and "_prefetch" not in m.__dict__]
    if management.is_device_cpu(device):
        paged = []
    undo: Undo = []
    stream = None
    try:
        if paged:  # all at once: layers fetched one by one take turns in the same transfer buffers
            non_blocking = management.device_supports_non_blocking(device)
            stream = comfy.ops.cast_modules_with_vbar(paged, None, device, None, non_blocking)
            management.sync_stream(device, stream)
        for module in modules:
            _bind(module, device, dtype, undo)
        yield
    finally:
        for store, name, value in reversed(undo):
            if value is _ABSENT:
                store.pop(name, None)
            else:
                store[name] = value
        if stream is not None:
            stream.wait_stream(management.current_stream(device))
        if paged:
            comfy.model_prefetch.cleanup_prefetched_modules(block, paged)


def _bind(module: Any, device: torch.device, dtype: torch.dtype, undo: Undo) -> None:
    state, fetched = vars(module), {}
    if isinstance(module, HostStorage):
        _set(state, "quench_operands", _operands(module, device, dtype), undo)
        return
    if hasattr(module, "comfy_cast_weights"):
        if module._parameters.get("weight") is not None:
            fetched = _fetch_float(module, device, dtype)
        # One state for resident and offloaded layers, in which the host's forward only matches the input's dtype.
        for name, value in (("comfy_cast_weights", True), ("weight_function", []), ("bias_function", [])):
            _set(state, name, value, undo)
        if "_v" in state:
            undo.append((state, "_v", state.pop("_v")))
    for name, value in module._parameters.items():
        if value is not None:
            tensor = fetched[name] if name in fetched else _on(value, device, dtype)
            if (
                tensor is not value
                or tensor.is_inference() != torch.is_inference_mode_enabled()
                or tensor.requires_grad
            ):
                _set(module._parameters, name, nn.Parameter(as_argument(tensor), requires_grad=False), undo)
    for name, value in module._buffers.items():
        if value is not None and value.device != device:
            _set(module._buffers, name, value.to(device), undo)


def _operands(layer: HostStorage, device: torch.device, dtype: torch.dtype) -> Operands:
    (specs, planes, bias, branch, dense), _ = layer.quench_fetch(device, dtype, borrow=False)
    assert branch is not None
    branch = as_argument(branch)
    torch._dynamo.maybe_mark_dynamic(branch, 0)
    return Operands(specs, planes, None if bias is None else as_argument(bias.to(dtype)), branch, dense)


def _fetch_float(module: Any, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    weight, bias = module.weight, getattr(module, "bias", None)
    if not (module.comfy_cast_weights or module.weight_function or module.bias_function):
        return {}
    # A layer with a quantized matmul of the host's own must get its weight as it is.
    native = isinstance(weight, QuantizedTensor) or isinstance(module, comfy.ops.fp8_ops.Linear)
    stored = getattr(module, "weight_comfy_model_dtype", None) or weight.dtype
    wanted = weight.dtype if native and not module.weight_function else _widened(stored, dtype)
    weight, bias = comfy.ops.cast_bias_weight(
        module, None, wanted, device, _widened(stored, dtype), compute_dtype=dtype, want_requant=native
    )
    return {"weight": weight, "bias": bias}


def _on(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    tensor = tensor.to(device)  # alone: given a dtype as well, one of the host's quantized tensors decodes itself
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _widened(stored: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """fp8 is cast here, outside the graph: Triton refuses the type on cards before Ada."""
    return stored if stored.itemsize > dtype.itemsize else dtype


def _set(store: dict[str, Any], name: str, value: Any, undo: Undo) -> None:
    undo.append((store, name, store.get(name, _ABSENT)))
    store[name] = value
