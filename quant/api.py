"""`quantize`, for any torch module."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..errors import QuenchError
from ..kernels.dispatch import choose_activations
from ..kernels.encodings import W4A4
from .buffers import Form, install
from .layers import Storage, layer_kind
from .options import OptionsOf02, QuantOptions
from .recipe import Recipe, Weights
from .routing import route
from .selection import LayerInfo, check_matmul
from .tree import own_copy


def quantize(module: nn.Module, weights_dtype: str = "int8", **options: object) -> nn.Module:
    """A copy of `module` whose linear and conv layers are packed and run on Quench's kernels.

    The options are those of the QuenchQuantize node. `module` is left unchanged; the copy shares its other tensors.
    """
    if not isinstance(module, nn.Module):
        raise QuenchError(f"quantize takes a torch.nn.Module, but got {type(module).__name__}.")
    settings = QuantOptions.parse(weights_dtype=weights_dtype, **options)
    result = own_copy(module)
    layers, notes = _candidates(result)
    if settings.calibration is not None:
        settings.calibration.check(result)
    read: Any = lambda name: result.get_submodule(name).weight  # noqa: E731
    device = next((work_device(read(name).device) for name in layers), None)
    weights = Weights(layers, read, lambda: _sizes(result, layers), device=device)
    recipe = Recipe(weights, settings)
    check_matmul(settings.matmul, recipe.specs.values())
    one_form = not settings.hadamard or any(spec.plain_factors or spec.dtype == W4A4 for spec in recipe.specs.values())
    earlier = recipe if one_form else _recipe_of_02(weights, settings, options.get("hadamard"))
    if not recipe.specs and not settings.budget_gb:
        notes.append("No layer was quantized: none is a torch Linear or Conv that is large enough and not skipped.")
    for note in notes + recipe.notes:
        warnings.warn(note, stacklevel=2)
    for name, spec in recipe.specs.items():
        layer, weight = result.get_submodule(name), read(name)
        choose_activations(weight.device, settings.matmul, spec.dtype)  # refuse an impossible choice now
        packed = recipe.fit(name, weight.to(work_device(weight.device)), f"Layer {name or type(layer).__name__}")
        install(layer, packed.to(weight.device), weight.dtype)
        vars(layer)["quench_forms"] = (
            Form(spec, name in recipe.exact),
            Form(earlier.specs.get(name, spec), name in earlier.exact),
        )
        vars(layer).update(quench_exact=recipe.exact.get(name), quench_remark=recipe.remarks.get(name))
    # Layers that an earlier call packed, and this one skipped, keep what was found then.
    exact = {name: why for name, layer in result.named_modules() if (why := vars(layer).get("quench_exact"))}
    # Blocks share a compiled graph only if their labels are equal, so labels leave out the path to the block.
    for stored, kernel, _ in route(result, settings.matmul, lambda name: re.sub(r"^.*\d\.", "", name), exact).values():
        stored.quench_kernel = kernel
        vars(stored).pop("quench_asked", None)
    return result


def _recipe_of_02(weights: Weights, settings: QuantOptions, hadamard: object) -> Recipe:
    """What version 0.2 made of the same call. Its state dicts hold planes, and do not say what they mean."""
    return Recipe(weights, dataclasses.replace(OptionsOf02(**vars(settings)), hadamard=hadamard is not None))


def work_device(device: torch.device) -> torch.device:
    """Where to round a weight that is kept on `device`: on a GPU if there is one."""
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def size_of(module: nn.Module) -> int:
    """The bytes of its parameters and buffers, which is what `budget_gb` limits."""
    return sum(tensor.nbytes for tensor in itertools.chain(module.parameters(), module.buffers()))


def _sizes(root: nn.Module, layers: Iterable[str]) -> tuple[int, dict[str, int]]:
    def weight_bytes(layer: nn.Module) -> int:
        names = getattr(layer, "quench_planes", ("weight",))
        return sum(getattr(layer, name).nbytes for name in names)

    return size_of(root), {name: weight_bytes(root.get_submodule(name)) for name in layers}


def _candidates(root: nn.Module) -> tuple[dict[str, LayerInfo], list[str]]:
    uses = collections.Counter(id(p) for module in root.modules() for p in module._parameters.values())
    layers, notes, again = {}, [], 0
    for name, module in root.named_modules():
        if (kind := layer_kind(module)) is None:
            continue
        weight = module._parameters.get("weight")
        if isinstance(module, Storage):
            again += 1
        elif type(weight) is not nn.Parameter or not weight.is_floating_point():
            notes.append(f"Layer {name} stays as it is: its weight is computed, or packed by another library.")
            continue
        elif weight.is_meta:
            raise QuenchError(f"Layer {name} has no weights yet (it is on the meta device). Load them first.")
        elif uses[id(weight)] > 1:
            continue  # a tied weight would be held twice
        layers[name] = LayerInfo(kind, tuple(module.weight.shape))  # type: ignore[arg-type]
    if again:
        notes.append(f"{again} layers are quantized already, so their errors add up. Quantize the float module.")
    return layers, notes
