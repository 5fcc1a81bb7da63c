"""Turn one checkpoint into another, a tensor at a time, so that a model larger than RAM converts."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import QuenchError
from ...kernels.spec import Spec
from ..budget import held_bytes
from ..keeping import recipe_keeping_codes
from ..options import FILE_FORMATS, QuantOptions, one_of
from ..packed import PackedWeight
from ..recipe import Recipe, Weights
from ..safeguards import FLOAT_ACTIVATIONS, PROTECTED, REMARKS
from ..selection import LayerInfo
from ..storage.atomic import durable, new_file, new_folder
from ..storage.tensorfile import read_header, reading, total_bytes, write_tensors
from .convert_comfy import ComfyTarget
from .entry import FLOAT_DTYPES, Entry, Value, savable
from .locate import absolute, holds_weights, list_folder
from .native import Progress, save_checkpoint
from .reader import Checkpoint
from .sdnq.write import SdnqModel, sdnq_refusal, sdnq_spec

# Where a single file keeps the network. With the first, it may also hold a VAE and text encoders.
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_WRAPPERS = ("model.", "net.")
# Modules whose weight is a matrix but multiplies nothing.
_TABLES = re.compile(r"shared|wte|wpe|relative_attention_bias|embed_(tokens|positions)|.*emb(ed(dings?)?)?")
_NORMS = re.compile(r"(.*_)?(layer|group)?norm(\d*|_[qk]|_added_[qk])")
_UNSAVED_BYTES = 1 << 16  # room for what ComfyUI counts and no file holds: the sampler's sigmas


class ConversionPlan(NamedTuple):
    entries: dict[str, Entry]  # as they will be written
    skipped: dict[str, str]  # layer -> why it is not quantized
    notes: list[str]
    recipe: Recipe | None = None
    prefix: str = ""  # of the keys of its layers
    format: str = "quench"  # of a file
    why: str = ""  # `auto` did not choose ComfyUI's


def file_layers(entries: Mapping[str, Entry]) -> tuple[str, dict[str, LayerInfo]]:
    """The prefix of the network's keys, and its linear and conv layers as far as names and shapes show them."""
    prefix = next((p for p in _PREFIXES if any(key.startswith(p) for key in entries)), "")
    prefix = prefix or next((p for p in _WRAPPERS if all(key.startswith(p) for key in entries)), "")
    layers = {}
    for key, entry in entries.items():
        shape, name = entry.shape, key.removesuffix(".weight")
        if name == key or not name.startswith(prefix) or not entry.dtype.is_floating_point:
            continue
        last, bias = name.rpartition(".")[2], entries.get(f"{name}.bias")
        if not 2 <= len(shape) <= 5 or 0 in shape or _NORMS.fullmatch(last):
            continue
        if len(shape) > 2:
            transposed = bias is not None and bias.shape != shape[:1]
            kind = entry.specs[0].kind if entry.packed else "conv_transpose" if transposed else "conv"
            layers[name.removeprefix(prefix)] = LayerInfo(kind, shape)
        elif bias is not None or not _TABLES.fullmatch(last):
            layers[name.removeprefix(prefix)] = LayerInfo("linear", shape)
    return prefix, layers


def plan_quantizing(
    source: Checkpoint, options: QuantOptions, for_sdnq: bool = False, target: ComfyTarget | None = None
) -> ConversionPlan:
    prefix, layers = file_layers(source.entries)
    keys = {name: f"{prefix}{name}.weight" for name in layers}

    def float_dtype(name: str) -> torch.dtype:
        dtype = source.entries[keys[name]].dtype
        return dtype if dtype in FLOAT_DTYPES else torch.bfloat16

    def stored(name: str, spec: Spec) -> Spec | str:
        if target is not None:
            return target.stored(keys[name], spec)
        if for_sdnq and spec.hadamard and not options.hadamard:
            return "the SDNQ format rotates every layer or none"
        return (sdnq_refusal(name, spec, source.config) or sdnq_spec(spec, float_dtype(name))) if for_sdnq else spec

    def sizes() -> tuple[int, dict[str, int]]:
        network = {key: entry for key, entry in source.entries.items() if key.startswith(prefix)}
        held = {key: held_bytes(entry.specs) or entry.nbytes for key, entry in network.items()}
        return sum(held.values()) + _UNSAVED_BYTES, {name: held[key] for name, key in keys.items()}

    if options.calibration is not None:
        options.calibration.check_file({name: layer.shape for name, layer in layers.items()})
    packed = {name: specs for name, key in keys.items() if (specs := source.entries[key].specs)}
    weights = Weights(layers, lambda name: source.read_dense(keys[name]), sizes, stored)
    recipe = recipe_keeping_codes(weights, options, packed)
    entries = dict(source.entries)
    for name, spec in recipe.specs.items():
        entry = entries[keys[name]]
        entries[keys[name]] = Entry(entry.shape, float_dtype(name), (spec,), entry.matmul and name not in recipe.exact)
    if not (recipe.specs or packed):
        if target is not None:
            target.export(entries).check()
        reasons = "; ".join(dict.fromkeys(recipe.skipped.values())) or "it has no linear or conv weights"
        raise QuenchError(f"No layer of {source.path} would be quantized: {reasons}.")
    skipped = {name: why for name, why in recipe.skipped.items() if name not in packed}
    return ConversionPlan(entries, skipped, recipe.notes, recipe, prefix)


def read_as(source: Checkpoint, key: str, plan: ConversionPlan) -> Value:
    """One tensor as a plan has it: rounded, unless it is already stored that way."""
    value = source.read(key)
    if plan.recipe is None or plan.entries[key].specs == source.entries[key].specs:
        return value
    weight = value.decode() if isinstance(value, PackedWeight) else value
    return plan.recipe.fit(key.removeprefix(plan.prefix).removesuffix(".weight"), weight, f"{source.path}: {key}")


def _settings(source: Checkpoint, plan: ConversionPlan) -> dict[str, object]:
    """What the source says of a layer holds while the layer keeps its codes."""
    settings = dict(source.settings) if source.version else {}
    if not source.version and source.format not in ("float", "sdnq"):  # as when it is loaded: LoRAs spare the codes
        settings[PROTECTED] = {key: "adopted" for key, entry in source.entries.items() if entry.packed}
    if (recipe := plan.recipe) is None:
        return settings
    settings |= dataclasses.asdict(recipe.options.without_calibration())
    settings["calibration"] = recipe.options.calibration is not None
    found = {
        REMARKS: recipe.remarks,
        PROTECTED: dict.fromkeys(filter(recipe.uses_gptq, recipe.specs), "calibration"),
    }
    if source.format == "float" or FLOAT_ACTIVATIONS in settings:  # or some layers stay packed, unexamined
        found[FLOAT_ACTIVATIONS] = recipe.exact
    rounded = {f"{plan.prefix}{name}.weight" for name in recipe.specs}
    for field, texts in found.items():
        earlier = settings[field] if isinstance(settings.get(field), dict) else {}
        settings[field] = {key: text for key, text in earlier.items() if key not in rounded}
        settings[field] |= {f"{plan.prefix}{name}.weight": text for name, text in texts.items()}
    return settings


def convert_to_file(
    source: Checkpoint,
    path: str | os.PathLike[str],
    options: QuantOptions | None,
    progress: Progress | None = None,
    format: str = "quench",
) -> ConversionPlan:
    """Without options a float model gets the defaults, and a quantized one keeps its codes.

    `format` is `quench`, `comfyui`, or `auto` for ComfyUI's if that holds the same as Quench's would.
    """
    format = one_of("format", format, FILE_FORMATS)
    target = ComfyTarget(source, adapt=format == "comfyui")
    if format == "comfyui" and target.obstacle:
        raise QuenchError(
            f"{source.path} cannot be converted to ComfyUI's format, as {target.obstacle}. In ComfyUI, connect Quench "
            "Load Model to Quench Save Model, and choose the format comfyui there."
        )
    if options is None and source.format != "float":
        notes = ["The source is already quantized: its codes are kept exactly."]
        plan = ConversionPlan(dict(source.entries), {}, notes, prefix=file_layers(source.entries)[0])
    else:
        plan = plan_quantizing(source, options or QuantOptions.parse(), target=target if format == "comfyui" else None)
    if decoded := sum(bool(entry.stored_type) and not entry.packed for entry in plan.entries.values()):
        plan.notes.append(f"{decoded} quantized tensors have no packed form, and are written in float.")
    settings, produce = _settings(source, plan), functools.partial(read_as, source, plan=plan)
    header: dict[str, Any] = {"metadata": source.metadata, "config": source.config, "progress": progress}
    why = ""
    if format == "comfyui" or (format == "auto" and not target.obstacle):
        export = target.export(plan.entries)
        if format == "comfyui" or not (why := export.difference or ""):
            export.check()
            plan.entries.update({key: source.entries[key] for key in export.floats})  # they need no quantizing
            notes = target.notes(plan.entries) + export.write(path, settings, produce, prefix=plan.prefix, **header)
            return plan._replace(entries=export.entries, notes=plan.notes + notes, format="comfyui")
    save_checkpoint(path, plan.entries, settings, produce=produce, **header)
    return plan._replace(why=why or target.obstacle if format == "auto" else "")


def convert_to_folder(
    source: Checkpoint, path: str | os.PathLike[str], options: QuantOptions | None, progress: Progress | None = None
) -> ConversionPlan:
    """Write a diffusers folder that sdnq loads. The rest of a pipeline is copied."""
    folder, to_file = source.files[0].parent, "To write Quench's own format, end the destination in .safetensors."
    if source.format != "float":
        raise QuenchError(f"{source.path} is already quantized. Convert the float model. {to_file}")
    if not source.config:
        raise QuenchError(f"{folder / 'config.json'} is missing or empty, and sdnq needs it. {to_file}")
    options = options or QuantOptions.parse()
    if options.algorithm != "none" and not options.budget_gb:
        raise QuenchError(f"The SDNQ format cannot hold {options.algorithm}. {to_file}")
    if options.matmul == "int4":
        raise QuenchError(f"The SDNQ format has no 4-bit activations. {to_file}")
    plan = plan_quantizing(source, options, for_sdnq=True)
    model, root = SdnqModel(plan.entries, options), folder.parent if source.component else folder
    copies = {}
    for file in _files_under(root, ()):
        if file.parent == root and source.component and holds_weights(file.name):
            plan.notes.append(f"{file.name} is no part of the pipeline, and is not copied.")
        elif file.parent != folder or not (holds_weights(file.name) or _is_config(file)):
            if file.suffix == ".safetensors":
                read_header(file)  # an incomplete download should fail now, not when the result is loaded
            with reading(file) as opened:
                copies[file] = os.fstat(opened.fileno()).st_size
    total, done = model.nbytes + sum(copies.values()), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    def produce(key: str) -> Value:
        value = read_as(source, key, plan)
        advance(total_bytes(model.shapes[key]))
        return value if isinstance(value, PackedWeight) else savable(value, key)

    with new_folder(absolute(path), total) as draft:
        (draft / folder.relative_to(root)).mkdir(exist_ok=True)
        model.write(draft / folder.relative_to(root), source.config, source.metadata, produce)
        for file, size in copies.items():
            target = draft / file.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(file, "rb") as original, durable(target) as copy:
                shutil.copyfileobj(original, copy, 1 << 24)
            advance(size)
    return plan


def dequantize(source: Checkpoint, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
    """Write a plain safetensors file, with every float in fp32."""
    shapes = {
        key: (entry.shape, torch.float32 if entry.dtype.is_floating_point else entry.dtype)
        for key, entry in source.entries.items()
    }
    total = total_bytes(shapes)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        done = 0
        for key, (shape, dtype) in shapes.items():
            yield key, source.read_dense(key).to(dtype)
            done += total_bytes({key: (shape, dtype)})
            if progress:
                progress(done, total)

    with new_file(absolute(path), total) as file:
        write_tensors(file, shapes, {"format": "pt"} | source.metadata, tensors())


def _is_config(file: Path) -> bool:
    return file.name in ("config.json", "quantization_config.json")


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links, as a Hugging Face cache is made of them, but without .git and other hidden files."""
    if folder.resolve() in above:
        return
    for path in list_folder(folder):
        if os.path.isdir(folder / path):
            yield from _files_under(folder / path, (*above, folder.resolve()))
        else:
            yield folder / path
