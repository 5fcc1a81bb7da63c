"""Give each quantized layer of a model its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from ..families import projections
from .layers import Kernel, Storage
from .selection import activations_for
from .sharing import SharedInput, can_share


class Route(NamedTuple):
    layer: Storage
    kernel: Kernel
    reason: str | None  # why its activations are less than `matmul` asks for


def route(
    root: nn.Module, matmul: str, label: Callable[[str], str], exact: Mapping[str, str] | None = None
) -> dict[str, Route]:
    """By layer name. `label` gives the name that a layer's ops record, and `exact` why some keep float activations."""
    routes = {}
    for name, layer in root.named_modules():
        if isinstance(layer, Storage):
            activations, reason = activations_for(name, layer.quench_specs, getattr(layer, "groups", 1), matmul)
            if exact and name in exact and activations != "float":
                activations, reason = "float", exact[name]
            routes[name] = Route(layer, Kernel(activations, label(name)), reason)
    for name, parent in root.named_modules():
        for group in projections(parent):
            _share(routes, [f"{name}.{child}".lstrip(".") for child in group])
    return routes


def _share(routes: dict[str, Route], names: list[str]) -> None:
    if not all(name in routes and routes[name].kernel.activations != "float" for name in names):
        return
    if can_share([routes[name].layer.quench_specs[0] for name in names]):
        shared = SharedInput()
        for name in names:
            kernel = routes[name].kernel._replace(shared=shared, last=name == names[-1])
            routes[name] = routes[name]._replace(kernel=kernel)
