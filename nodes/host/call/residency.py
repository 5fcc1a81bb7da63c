"""Fetch a whole block's weights before its graph runs.

The graph then sees plain tensors on its device, wherever the host keeps them and whatever is patched into them. So
offload and LoRAs never recompile, and dynamic VRAM, whose native calls cannot be traced, stays on.

Fetching takes longer than launching the block. So what was fetched is used again while the weights stay in place.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.model_prefetch
import comfy.ops
import torch
from comfy_aimdo import model_vbar
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....compile.arguments import as_argument
from ....compile.host import Memo
from ....quant.layers import Operands
from ..patcher.layers import HostStorage, casts_weights, is_paged
from ..protocols import HostLayer

_ABSENT = object()
_CONTAINERS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_FUNCTIONS = ("weight_function", "bias_function")
_CAST_BYTES = 1 << 17

_Entry = tuple[dict[str, object], str, object]  # a _Change, or the plain tuple that undoes one


class _Change(NamedTuple):
    """An entry of a module's attributes, parameters or buffers, as it is while the block runs."""

    store: dict[str, Any]
    name: str
    value: object


class Residency:
    """Serves one block. It holds weights only until `release`."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._kept: _Kept | None = None

    def release(self) -> None:
        self._kept = None

    @contextlib.contextmanager
    def holding(self, device: torch.device, dtype: torch.dtype, keeps_casts: bool = False) -> Iterator[Memo | None]:
        """`dtype` is what the model computes in. `keeps_casts` promises that no weight is overwritten in place."""
        management.throw_exception_if_processing_interrupted()  # compiled code has no such check
        form, kept = (device, dtype, torch.is_inference_mode_enabled()), self._kept
        if kept is not None and kept.form == form and kept.unchanged() and kept.pin():
            undo = _apply(kept.changes)
            try:
                yield kept.memo
            finally:
                _apply(undo)
                _unpin(kept.paged)
            return
        kept = self._kept = None
        modules = list(self._block.modules())
        with _paging(self._block, modules, device) as settled:
            changes = [change for module in modules for change in _bind(module, device, dtype)]
            lasts = settled and _can_keep(modules, changes, keeps_casts)
            memo: Memo = {}
            undo = _apply(changes)
            try:
                yield memo if lasts else None
            finally:
                _apply(undo)
        if lasts:
            self._kept = _Kept(modules, changes, form, memo)


class _Kept:
    """What was fetched for a block, and all that it was fetched from."""

    def __init__(
        self, modules: list[nn.Module], changes: list[_Change], form: tuple[torch.device, torch.dtype, bool], memo: Memo
    ) -> None:
        self.changes, self.form, self.memo = changes, form, memo
        self.paged = [module for module in modules if is_paged(module)]
        self._own = vars(modules[0])
        # Live views. They are short, and the host has too many ways to change a layer for a list of them to be safe.
        self._views: list[Iterable[object]] = [vars(module).values() for module in modules[1:]]
        self._views += [vars(module)[name].values() for module in modules for name in _CONTAINERS]
        self._views += [vars(module)[name] for module in modules for name in _FUNCTIONS if name in vars(module)]
        self._state = self._read()
        self._tensors = [tensor for module in modules for tensor in _held(module)]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]  # `Module.to` moves a parameter's data

    def _read(self) -> list[object]:
        own = [value for name, value in self._own.items() if name != "forward"]  # wrapped anew for each call
        return [*own, *itertools.chain.from_iterable(self._views)]

    def unchanged(self) -> bool:
        state = self._read()
        same = len(state) == len(self._state) and all(map(operator.is_, state, self._state))
        return same and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def pin(self) -> bool:
        """False, with nothing pinned, if dynamic VRAM has evicted a page since. Its content is then gone."""
        for count, module in enumerate(self.paged):
            signature = model_vbar.vbar_fault(module._v)
            if signature is None or bytes(signature) != bytes(module._v_signature or b""):  # faster than the host's way
                _unpin(self.paged[: count + (signature is not None)])
                return False
        return True


def _unpin(paged: Sequence[HostLayer]) -> None:
    for module in paged:
        model_vbar.vbar_unpin(module._v)


@contextlib.contextmanager
def _paging(block: nn.Module, modules: Sequence[nn.Module], device: torch.device) -> Iterator[bool]:
    """Yields whether the weights are where a later call will find them, if nothing is evicted."""
    every = [module for module in modules if is_paged(module)]
    paged = [] if management.is_device_cpu(device) else [m for m in every if "_prefetch" not in vars(m)]
    stream = None
    try:
        if paged:  # all at once: layers fetched one by one take turns in the same transfer buffers
            non_blocking = management.device_supports_non_blocking(device)
            stream = comfy.ops.cast_modules_with_vbar(paged, None, device, None, non_blocking)
            management.sync_stream(device, stream)
        patched = any(vars(module).get(name) for module in modules for name in _FUNCTIONS)
        yield not patched and len(paged) == len(every) and all(map(_is_settled, paged))
    finally:
        if stream is not None:
            stream.wait_stream(management.current_stream(device))
        if paged:
            comfy.model_prefetch.cleanup_prefetched_modules(block, paged)


def _is_settled(module: HostLayer) -> bool:
    """The call that merges a patch into a page gets the weight before it is rounded, and later ones after."""
    merges = any(vars(module).get(f"{name}_lowvram_function") for name in ("weight", "bias"))
    return bool(module._prefetch["resident"] or (module._prefetch["signature"] is not None and not merges))


def _held(module: nn.Module) -> list[torch.Tensor]:
    values = (*vars(module).values(), *module._parameters.values(), *module._buffers.values())
    return [_plain(value) for value in values if isinstance(value, torch.Tensor)]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._qdata if isinstance(tensor, QuantizedTensor) else tensor


def _can_keep(modules: Sequence[nn.Module], changes: Sequence[_Change], keeps_casts: bool) -> bool:
    """Whether what was fetched is memory that the host holds anyway, but for casts of biases and norms."""
    held = [tensor for module in modules for tensor in _held(module)]
    if any(type(tensor) not in (torch.Tensor, nn.Parameter) for tensor in held):  # another pack's, without an address
        return False
    spans = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in held]
    values = [change.value for change in changes]
    for operands in [value for value in values if isinstance(value, Operands)]:
        values += [*operands.planes, operands.bias, operands.branch, operands.dense]
    for tensor in (_plain(value) for value in values if isinstance(value, torch.Tensor)):
        small, address = keeps_casts and tensor.ndim == 1 and tensor.nbytes <= _CAST_BYTES, tensor.data_ptr()
        if not small and not any(address in span for span in spans):
            return False
    return True


def _bind(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[_Change]:
    state, fetched = vars(module), {}
    if isinstance(module, HostStorage):
        yield _Change(state, "quench_operands", _operands(module, device, dtype))
        return
    if casts_weights(module):
        if module._parameters.get("weight") is not None:
            fetched = _fetch_float(module, device, dtype)
        # One state for resident and offloaded layers, in which the host's forward only matches the input's dtype.
        yield _Change(state, "comfy_cast_weights", True)
        yield from (_Change(state, name, []) for name in _FUNCTIONS)
        if "_v" in state:
            yield _Change(state, "_v", _ABSENT)
    for name, value in module._parameters.items():
        if value is not None:
            tensor = fetched[name] if name in fetched else _on(value, device, dtype)
            if (
                tensor is not value
                or tensor.is_inference() != torch.is_inference_mode_enabled()
                or tensor.requires_grad
            ):
                yield _Change(module._parameters, name, nn.Parameter(as_argument(tensor), requires_grad=False))
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.device != device:
            yield _Change(module._buffers, name, buffer.to(device))


def _apply(changes: Sequence[_Entry]) -> list[_Entry]:
    """Returns the changes that undo these."""
    undo = [(store, name, store.get(name, _ABSENT)) for store, name, _ in changes]
    for store, name, value in changes:
        if value is _ABSENT:
            store.pop(name, None)
        else:
            store[name] = value
    return undo


def _operands(layer: HostStorage, device: torch.device, dtype: torch.dtype) -> Operands:
    (specs, planes, bias, branch, dense), _ = layer.quench_fetch(device, dtype, borrow=False)
    assert branch is not None
    branch = as_argument(branch)
    torch._dynamo.maybe_mark_dynamic(branch, 0)
    bias = None if bias is None else as_argument(bias.to(dtype))
    for tensor in planes if bias is None else (*planes, bias):
        torch._dynamo.mark_static(tensor)  # or a second width makes every size a variable, which each call then reads
    return Operands(specs, planes, bias, branch, dense)


def _fetch_float(module: HostLayer, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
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
