"""The error that each layer adds by itself: both MODELs' layers get the same inputs, which the first one saw."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import nn

from ...patcher.layers import host_layer_kind
from ...protocols import Patcher
from ..observe import observable

_ROWS = 48  # enough for the kernels to quantize activations as they do in a real call
_SIDE = 12  # of the crop that a convolution gets


def layer_errors(a: Patcher, b: Patcher, one_step: Callable[[Patcher], object]) -> dict[str, float]:
    """Relative error by layer, in the order in which they run. The two MODELs need not fit on the card together."""
    seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    errors: dict[str, float] = {}

    def note(name: str, layer: nn.Module, x: torch.Tensor) -> None:
        if name not in seen and x.numel():
            part = _part(x, layer)
            seen[name] = part.cpu(), layer.forward(part).cpu()

    def judge(name: str, layer: nn.Module, x: torch.Tensor) -> None:
        if name in seen and name not in errors and _part(x, layer).shape == seen[name][0].shape:
            actual, expected = layer.forward(seen[name][0].to(x)).float().cpu(), seen[name][1].float()
            if actual.shape == expected.shape:
                errors[name] = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))

    for model, visit in ((a, note), (b, judge)):
        model = observable(model)
        with contextlib.ExitStack() as hooks:
            for name, layer in model.get_model_object("diffusion_model").named_modules():
                if host_layer_kind(layer):
                    hooks.enter_context(layer.register_forward_pre_hook(functools.partial(_hook, visit, name)))
            one_step(model)
    return errors


def _hook(
    visit: Callable[[str, nn.Module, torch.Tensor], None], name: str, layer: nn.Module, args: tuple[object, ...]
) -> None:
    if args and type(args[0]) is torch.Tensor:
        visit(name, layer, args[0])


def _part(x: torch.Tensor, layer: Any) -> torch.Tensor:
    if host_layer_kind(layer) == "linear":
        rows = x.reshape(-1, x.shape[-1])
        return rows[:: max(1, len(rows) // _ROWS)][:_ROWS].clone()
    sides = [max(_SIDE, size * dilation) for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    x = x[:1] if x.ndim > len(sides) + 1 else x
    crop: tuple[EllipsisType | slice, ...] = (..., *map(slice, sides))
    return x[crop].clone()
