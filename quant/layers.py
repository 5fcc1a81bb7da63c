"""What a quantized layer computes, wherever its packed weight is kept.

A layer keeps its class's behaviour: its new class derives from the old one, with our `forward` placed just above the
framework's. So a subclass that pads, scales or hooks around `super().forward` still does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, SupportsIndex, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels import ops
from ..kernels.branch import unpack_branch, with_branch
from ..kernels.spec import Spec
from .embedding import look_up
from .sharing import SharedInput

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Operands(NamedTuple):
    """What one call of a layer needs, on the input's device."""

    specs: str
    planes: list[torch.Tensor]
    bias: torch.Tensor | None
    branch: torch.Tensor | None
    dense: torch.Tensor | None = None  # a float weight that a patch made, in place of the planes


class Kernel(NamedTuple):
    """A layer's fast implementation. Without one, the layer decodes its weight and runs as a float layer."""

    activations: str
    label: str
    shared: SharedInput | None = None
    last: bool = False  # of the layers that share its input


def layer_kind(module: nn.Module) -> str | None:
    if isinstance(module, nn.Linear):
        return "linear"
    return "conv" if isinstance(module, _CONVS) else "conv_transpose" if isinstance(module, _TRANSPOSED) else None


class Storage:
    """The part of a quantized layer that keeps its weight. A subclass serves each host."""

    quench_kernel: Kernel | None = None
    quench_operands: Operands | None = None  # set while a compiled block runs, which fetches nothing itself
    quench_original: type
    quench_frameworks: tuple[str, ...] = ("torch.nn.",)  # packages whose layer classes we stand in for

    @property
    def quench_specs(self) -> tuple[Spec, ...]:
        raise NotImplementedError

    def quench_fetch(self, device: torch.device, dtype: torch.dtype) -> tuple[Operands, Any]:
        """The operands for an input of this device and dtype, and a token for `quench_release`."""
        raise NotImplementedError

    def quench_release(self, token: Any) -> None:
        """Called once the operands have been used."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        storage = next(base for base in type(self).__mro__ if Storage in base.__bases__)
        return _blank, (self.quench_original, storage, self.quench_specs[0].kind), vars(self)


if TYPE_CHECKING:  # what a `forward` below finds on its layer, once `_derive` has put the class together
    _LinearLayer = Storage

    class _ConvLayer(Storage):
        kernel_size: tuple[int, ...]
        stride: tuple[int, ...]
        dilation: tuple[int, ...]
        groups: int

    class _PlainConvLayer(_ConvLayer):
        padding: tuple[int, ...] | int | str
        padding_mode: str
        quench_stock_conv: bool
        _reversed_padding_repeated_twice: list[int]
        _conv_forward: Callable[..., torch.Tensor]

    class _TransposedLayer(_ConvLayer):
        padding: tuple[int, ...]
        _output_padding: Callable[..., list[int]]

    class _EmbeddingLayer(Storage):
        weight: torch.Tensor

else:
    _LinearLayer = _PlainConvLayer = _TransposedLayer = _EmbeddingLayer = object

L = TypeVar("L", bound=Storage)
P = ParamSpec("P")


def _run(
    layer: L,
    compute: Callable[Concatenate[L, torch.Tensor, Operands, Kernel | None, P], torch.Tensor],
    x: torch.Tensor,
    *args: P.args,
    **kwargs: P.kwargs,
) -> torch.Tensor:
    if x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    # The ops have no backward, so gradients go through the decoded weight.
    kernel = None if x.requires_grad and torch.is_grad_enabled() else layer.quench_kernel
    if layer.quench_operands is not None:
        return compute(layer, x, layer.quench_operands, kernel, *args, **kwargs)
    operands, token = layer.quench_fetch(x.device, x.dtype)
    try:
        return compute(layer, x, operands, kernel, *args, **kwargs)
    finally:
        layer.quench_release(token)


def _decoded(x: torch.Tensor, operands: Operands, kernel: Kernel | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    weight = operands.dense
    if weight is None:
        label = "" if kernel is None else kernel.label
        weight = ops.decode(operands.planes, operands.branch, operands.specs, x.dtype, label)
    else:
        weight = with_branch(weight, unpack_branch(operands.branch, weight.shape))
    return weight.to(x.dtype), None if operands.bias is None else operands.bias.to(x.dtype)


def _linear(layer: Storage, x: torch.Tensor, operands: Operands, kernel: Kernel | None) -> torch.Tensor:
    if kernel is None or operands.dense is not None:
        return F.linear(x, *_decoded(x, operands, kernel))
    if kernel.shared is not None:
        return kernel.shared.linear(x, operands, kernel)
    specs, planes, bias, branch, _ = operands
    return ops.call_linear(x, [], planes, bias, branch, specs, kernel.activations, kernel.label)


def _conv(
    layer: _PlainConvLayer, x: torch.Tensor, operands: Operands, kernel: Kernel | None, **extra: object
) -> torch.Tensor:
    extra = {name: value for name, value in extra.items() if value is not None}
    custom = not layer.quench_stock_conv or "_conv_forward" in layer.__dict__
    if kernel is None or operands.dense is not None or custom or extra:
        return layer._conv_forward(x, *_decoded(x, operands, kernel), **extra)
    dims, padding = len(layer.kernel_size), layer.padding
    batched = x.ndim == dims + 2
    x = x if batched else x.unsqueeze(0)
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x, padding = F.pad(x, layer._reversed_padding_repeated_twice, mode=mode), 0
    geometry = [[value] * dims if isinstance(value, int) else list(value) for value in (layer.stride, padding)]
    specs, planes, bias, branch, _ = operands
    out = ops.conv(
        x, planes, bias, branch, specs, *geometry, list(layer.dilation), layer.groups, kernel.activations, kernel.label
    )
    return out if batched else out.squeeze(0)


def _conv_transpose(
    layer: _TransposedLayer, x: torch.Tensor, operands: Operands, kernel: Kernel | None, output_size: list[int] | None
) -> torch.Tensor:
    dims = len(layer.kernel_size)
    extra = layer._output_padding(x, output_size, layer.stride, layer.padding, layer.kernel_size, dims, layer.dilation)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[dims - 1]
    return convolve(x, *_decoded(x, operands, kernel), layer.stride, layer.padding, extra, layer.groups, layer.dilation)


class _Linear(_LinearLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _run(self, _linear, input)


class _Conv(_PlainConvLayer):
    def forward(self, input: torch.Tensor, **extra: object) -> torch.Tensor:
        return _run(self, _conv, input, **extra)


class _ConvTranspose(_TransposedLayer):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return _run(self, _conv_transpose, input, output_size)


class _Embedding(_EmbeddingLayer):
    def forward(self, input: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
        operands, token = self.quench_fetch(input.device, self.weight.dtype)
        try:
            rows = look_up(input, operands.specs, operands.planes, operands.branch, operands.dense)
            return rows.to(out_dtype or self.weight.dtype)
        finally:
            self.quench_release(token)


_FORWARDS = {"linear": _Linear, "conv": _Conv, "conv_transpose": _ConvTranspose, "embedding": _Embedding}


def quantized_class(original: type, storage: type[Storage], kind: str) -> type:
    """The class that a layer of class `original` takes when its weight is packed."""
    kind = "embedding" if issubclass(original, nn.Embedding) else kind  # a table is stored like a linear weight
    return _derive(getattr(original, "quench_original", original), storage, kind)  # type: ignore[arg-type]


@functools.cache
def _derive(original: type, storage: type[Storage], kind: str) -> type:
    def stock(cls: type) -> bool:
        return cls.__module__.startswith(storage.quench_frameworks)

    base = next(cls for cls in original.__mro__ if stock(cls) and issubclass(cls, nn.Module))
    attributes = {
        "__module__": __name__,
        "quench_original": original,
        "quench_stock_conv": all(stock(cls) for cls in original.__mro__ if "_conv_forward" in vars(cls)),
    }
    leaf = type(original.__name__, (_FORWARDS[kind], storage, base), attributes)
    return leaf if base is original else type(original.__name__, (original, leaf), attributes)


def _blank(original: type, storage: type[Storage], kind: str) -> object:
    return object.__new__(quantized_class(original, storage, kind))
