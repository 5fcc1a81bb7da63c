"""Quantize a MODEL, layer by layer, and take over the codes that a stock loader gave it."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Callable, Collection
from typing import Any

import comfy.lora
import comfy.model_management as management
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....errors import QuenchError
from ....kernels.dispatch import choose_activations
from ....quant.fit import refit
from ....quant.fitting.cache import forget, remembered
from ....quant.keeping import recipe_keeping_codes
from ....quant.options import QuantOptions
from ....quant.patterns import matches
from ....quant.recipe import Recipe, Weights
from ....quant.selection import LayerInfo
from ....quant.tree import frozen
from ..call.plan import change_plan
from ..patcher import lora
from ..patcher.fork import fork, seal
from ..patcher.layers import host_layer_kind, install
from ..patcher.quantized import keep_codes, weight_bytes
from ..patcher.record import KEY, Record, known_record, record_of
from ..patcher.stock_formats import ASKS_FOR_FLOATS, host_format, packed_form, stored_specs
from ..patcher.weights import unwrap, wrap
from ..protocols import HostLayer, Patcher


def quantize_model(
    source: Patcher, options: QuantOptions, may_quantize: Callable[[nn.Module], bool] | None = None
) -> Patcher:
    dtype = source.get_model_object("get_dtype_inference")()
    out = quantize_patcher(source, options, "diffusion_model", dtype, may_quantize=may_quantize)
    change_plan(out)
    return out


def adopt_codes(source: Patcher, **options: Any) -> Patcher:
    """A MODEL whose layers in ComfyUI's formats run on our kernels. Nothing is rounded."""
    out = quantize_model(source, QuantOptions.parse(**options), lambda layer: False)
    known_record(out).explicit = False
    return out


def quantize_patcher(
    source: Patcher,
    options: QuantOptions,
    root: str,
    dtype: torch.dtype,
    tables: Collection[str] = (),
    may_quantize: Callable[[nn.Module], bool] | None = None,
) -> Patcher:
    """A new patcher in which the layers under `root` are packed. `dtype` is what the model computes in.

    `tables` names the embeddings that count as layers. If given, `may_quantize` limits which are quantized.
    """
    for weights_dtype in {options.weights_dtype, *(override for _, override in options.overrides)}:
        choose_activations(source.load_device, options.matmul, weights_dtype)  # refuse now, not in the sampler
    base, out = _float_fork(source)
    record = Record(options.without_calibration(), weight_bytes(base), root, explicit=True)
    record.source = weakref.ref(base) if base is source else None
    if earlier := record_of(source):
        record.source_bytes, record.source = earlier.source_bytes, earlier.source
    layers = _candidates(out, record, tables)
    if not layers:
        raise QuenchError(
            "This model has no linear or conv layer that Quench can read; another pack may have packed it. "
            "Load the float or fp8 checkpoint with a stock loader."
        )
    if options.calibration is not None:
        options.calibration.check(out.model.get_submodule(root))
    owner = owner_of_fits(base)
    recipe = _recipe(out, root, layers, owner, options, may_quantize)
    if earlier and base is source:
        _inherit(record, earlier, recipe.specs)
    record.take(recipe)
    _take_over(out, record, layers, recipe.specs, dtype)
    searched = {name for name in recipe.specs if recipe.searches(name) and not _reshaped(out, root, name, layers)}
    for name in layers.keys() - searched:
        forget(owner, _key(root, name))
    if not management.is_device_cpu(out.load_device):
        management.free_memory(recipe.scratch_bytes, out.load_device)
    shapes = {key: spec.shape for name, spec in recipe.specs.items() if (key := _key(root, name)) in out.patches}
    large = lora.too_large(out.patches, shapes, options.lora)
    progress = comfy.utils.ProgressBar(len(recipe.specs))
    for name, spec in recipe.specs.items():
        management.throw_exception_if_processing_interrupted()
        layer, key = out.model.get_submodule(root).get_submodule(name), _key(root, name)
        if recipe.uses_gptq(name):
            record.protected.add(key)
        side_branch = lora.wants_side_branch([spec], options.lora, True, key in record.protected)
        lora.check_finite(out.patches.get(key, []), key)
        baked, later = lora.split(out.patches.pop(key, []), spec.shape, side_branch, key not in large)
        out.patches |= {key: later} if later else {}
        if baked:
            record.baked[key] = len(baked)
            record.baked_later[key] = baked[len(base.patches.get(key, [])) :]
        if name in searched:
            _install_fitted(out, owner, recipe, name, key, baked, dtype)
        else:
            weight = _float_weight(layer, key, baked, out.load_device)
            install(layer, recipe.fit(name, weight, f"Layer {name}"), dtype, out.offload_device)
        progress.update(1)
    if lost := len(record.protected & record.baked.keys()):
        record.notes.append(
            f"{lost} layers lose the calibration's gain, as a patch is merged into them before quantizing. "
            "Save the patched model with a stock node, and quantize that file."
        )
    for note in record.notes:
        logging.warning("Quench: %s", note)
    adopt(out, record)
    return out


def owner_of_fits(patcher: Patcher) -> nn.Module:
    """The tree for whose life the fits of a MODEL's weights are remembered."""
    origin = vars(patcher.model).get("quench_origin")
    return (origin and origin()) or patcher.model


def _recipe(
    patcher: Patcher,
    root: str,
    layers: dict[str, LayerInfo],
    owner: nn.Module,
    options: QuantOptions,
    may_quantize: Callable[[nn.Module], bool] | None,
) -> Recipe:
    modules = {name: patcher.model.get_submodule(root).get_submodule(name) for name in layers}
    stored = {
        name: specs
        for name, layer in modules.items()
        if (specs := stored_specs(layer)) and not _reshaped(patcher, root, name, layers)
    }
    left = {name for name, layer in modules.items() if may_quantize and not may_quantize(layer)}
    weights = dataclasses.replace(
        _weights(patcher, root, layers, owner),
        stored=lambda name, spec: "it stays as the file has it" if name in left else spec,
    )
    return recipe_keeping_codes(weights, options, {name: stored[name] for name in stored.keys() - left})


def _inherit(record: Record, earlier: Record, requantized: Collection[str]) -> None:
    """Layers that stay packed as they were keep what was found then."""
    record.exact = {
        name: why for name, why in earlier.exact.items() if name not in requantized or why == ASKS_FOR_FLOATS
    }
    record.remarks = {name: text for name, text in earlier.remarks.items() if name not in requantized}
    record.protected = earlier.protected - {_key(record.root, name) for name in requantized}
    record.adopted = earlier.adopted


def _take_over(
    patcher: Patcher, record: Record, layers: Collection[str], requantized: Collection[str], dtype: torch.dtype
) -> None:
    """Give the layers in ComfyUI's formats to our kernels. Their patches stay, to run beside the codes."""
    for name in layers:
        management.throw_exception_if_processing_interrupted()
        layer = patcher.model.get_submodule(record.root).get_submodule(name)
        if (found := host_format(layer, name)) is None:
            continue
        record.adopted = True
        if not found.matmul:
            record.exact[name] = ASKS_FOR_FLOATS
        if name in requantized or any(matches(pattern, name) for pattern in record.options.skip):
            continue
        if found.specs and not isinstance(layer, nn.Embedding):  # a look-up gains nothing from our kernels
            install(layer, packed_form(found), dtype, patcher.offload_device)
            record.protected.add(_key(record.root, name))
            record.skipped.pop(name, None)
        else:
            record.skipped[name] = "it stays in ComfyUI's format"


def _install_fitted(
    patcher: Patcher, owner: nn.Module, recipe: Recipe, name: str, key: str, baked: list[lora.Patch], dtype: torch.dtype
) -> None:
    """The weight is fitted without its patches and remembered, so that another LoRA costs no second search."""
    layer, label = patcher.model.get_submodule(key.rpartition(".")[0]), f"Layer {name}"

    def search() -> QuantizedTensor:
        weight = _float_weight(layer, key, [], patcher.load_device)
        return wrap(recipe.fit(name, weight, label), dtype, torch.device("cpu"))  # the host could not free it on a card

    settings = recipe.specs[name], recipe.options.fit, dtype
    held = [tensor.to(patcher.load_device) for tensor in _held(layer)]
    fitted = remembered(owner, key, held, settings, search, recipe.stats(name))
    if baked:
        merged = _float_weight(layer, key, baked, patcher.load_device)
        install(layer, refit(merged, unwrap(fitted).to(merged.device), None, label), dtype, patcher.offload_device)
    else:
        install(layer, unwrap(fitted), dtype, patcher.offload_device)
        if patcher.offload_device.type == "cpu":
            layer._parameters["weight"] = frozen(fitted)  # one buffer for the cache and the MODEL


def _weights(patcher: Patcher, root: str, layers: dict[str, LayerInfo], owner: nn.Module) -> Weights:
    """Without their patches, so that no choice depends on a LoRA, unless it changes a layer's shape."""
    network = patcher.model.get_submodule(root)

    def read(name: str) -> torch.Tensor:
        management.throw_exception_if_processing_interrupted()
        layer, key = network.get_submodule(name), _key(root, name)
        patches = patcher.patches[key] if _reshaped(patcher, root, name, layers) else []
        return _float_weight(layer, key, patches, layer.weight.device)

    def held(name: str) -> list[torch.Tensor]:
        return [read(name)] if _reshaped(patcher, root, name, layers) else _held(network.get_submodule(name))

    def layer_bytes(layer: nn.Module) -> int:
        bias = getattr(layer, "bias", None)
        return management.module_size(layer) - (0 if bias is None else bias.nbytes)

    def sizes() -> tuple[int, dict[str, int]]:
        return management.module_size(patcher.model), {
            name: layer_bytes(network.get_submodule(name)) for name in layers
        }

    return Weights(layers, read, sizes, owner=owner, held=held, device=patcher.load_device)


def _key(root: str, name: str) -> str:
    return ".".join(filter(None, (root, name, "weight")))


def _reshaped(patcher: Patcher, root: str, name: str, layers: dict[str, LayerInfo]) -> bool:
    """Whether a patch changes the layer's shape."""
    return layers[name].shape != tuple(patcher.model.get_submodule(root).get_submodule(name).weight.shape)


def adopt(patcher: Patcher, record: Record) -> None:
    """Make a patcher whose tree has quantized layers into a quantized MODEL."""
    patcher.set_attachments(KEY, record)
    keep_codes(patcher)
    seal(patcher)


def _float_fork(source: Patcher) -> tuple[Patcher, Patcher]:
    """Quantizing again starts over from the float MODEL, while something else still keeps that in memory."""
    earlier = record_of(source)
    base = earlier.source() if earlier and earlier.source else None
    if not earlier or not base:
        return source, fork(source)
    out = fork(base, source)
    for key, count in earlier.baked.items():
        out.patches[key] = base.patches.get(key, [])[:count] + earlier.baked_later[key] + out.patches.get(key, [])
    return base, out


def _candidates(patcher: Patcher, record: Record, tables: Collection[str]) -> dict[str, LayerInfo]:
    layers = {}
    for name, module in patcher.model.get_submodule(record.root).named_modules():
        if (kind := "linear" if name in tables else host_layer_kind(module)) is None:
            continue
        weight, key = module._parameters.get("weight"), _key(record.root, name)
        if not is_readable(weight) or getattr(module, "scale_weight", None) is not None:
            record.skipped[name] = "its weight is computed, missing, or packed by another pack"
            continue
        layers[name] = LayerInfo(kind, tuple(comfy.lora.calculate_shape(patcher.patches.get(key, []), weight, key)))
    return layers


def is_readable(weight: object) -> bool:
    if isinstance(weight, QuantizedTensor):
        return True
    return type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta


def _held(layer: HostLayer) -> list[torch.Tensor]:
    """The tensors that `_float_weight` decodes."""
    weight = layer.weight
    parts = [weight._qdata, *vars(weight._params).values()] if isinstance(weight, QuantizedTensor) else [weight]
    return [part for part in (*parts, getattr(layer, "pre_quant_scale", None)) if isinstance(part, torch.Tensor)]


def _float_weight(layer: HostLayer, key: str, patches: list[lora.Patch], device: torch.device) -> torch.Tensor:
    """Earlier patches that are to be merged go in before quantizing, so that there is only one quantization."""
    weight = layer.weight.detach().to(device)
    if isinstance(weight, QuantizedTensor):
        weight = weight.to(torch.float32).dequantize()
    if (smoothing := getattr(layer, "pre_quant_scale", None)) is not None:  # the host multiplies the input by it
        weight = weight.float() * smoothing.to(device, torch.float32)
    if patches:
        weight = comfy.lora.calculate_weight(patches, weight.to(torch.float32, copy=True), key)
    return weight
