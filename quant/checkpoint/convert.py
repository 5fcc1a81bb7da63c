"""Turn one checkpoint into another, a tensor at a time, so that a model larger than RAM converts."""

from __future__ import annotations

import dataclasses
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
from ..options import QuantOptions
from ..packed import PackedWeight
from ..recipe import Recipe, Weights
from ..safeguards import COMPENSATED, FLOAT_ACTIVATIONS, REMARKS
from ..selection import LayerInfo
from .atomic import durable, new_file, new_folder
from .entry import FLOAT_DTYPES, Entry, Value
from .locate import absolute, holds_weights, list_folder
from .native import Progress, save_checkpoint
from .reader import Checkpoint
from .sdnq_write import SdnqModel, sdnq_refusal, sdnq_spec
from .tensorfile import read_header, reading, total_bytes, write_tensors

# Where a single file keeps the network. With the first, it may also hold a VAE and text encoders.
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_WRAPPERS = ("model.", "net.")
# Modules whose weight is a matrix but multiplies nothing.
_TABLES = re.compile(r"shared|wte|wpe|relative_attention_bias|embed_(tokens|positions)|.*emb(ed(dings?)?)?")
_NORMS = re.compile(r"(.*_)?(layer|group)?norm(\d*|_[qk]|_added_[qk])")
_UNSAVED_BYTES = 1 << 16  # room for what ComfyUI counts and no file holds: the sampler's sigmas


class Plan(NamedTuple):
    entries: dict[str, Entry]  # as they will be written
    skipped: dict[str, str]  # layer -> why it is not quantized
    notes: list[str]
    recipe: Recipe | None = None
    prefix: str = ""  # of the keys of its layers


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


def plan_quantizing(source: Checkpoint, options: QuantOptions, for_sdnq: bool = False) -> Plan:
    prefix, layers = file_layers(source.entries)
    keys = {name: f"{prefix}{name}.weight" for name in layers}

    def float_dtype(name: str) -> torch.dtype:
        dtype = source.entries[keys[name]].dtype
        return dtype if dtype in FLOAT_DTYPES else torch.bfloat16

    def stored(name: str, spec: Spec) -> Spec | str:
        if for_sdnq and spec.hadamard and not options.hadamard:
            return "the SDNQ format rotates every layer or none"
        return (sdnq_refusal(name, spec, source.config) or sdnq_spec(spec, float_dtype(name))) if for_sdnq else spec

    def sizes() -> tuple[int, dict[str, int]]:
        network = {key: entry for key, entry in source.entries.items() if key.startswith(prefix)}
        held = {key: held_bytes(entry.specs) or entry.nbytes for key, entry in network.items()}
        return sum(held.values()) + _UNSAVED_BYTES, {name: held[key] for name, key in keys.items()}

    if options.calibration is not None:
        options.calibration.check_file({name: layer.shape for name, layer in layers.items()})
    recipe = Recipe(Weights(layers, lambda name: source.read_dense(keys[name]), sizes, stored), options)
    if not recipe.specs:
        reasons = "; ".join(dict.fromkeys(recipe.skipped.values())) or "it has no linear or conv weights"
        raise QuenchError(f"No layer of {source.path} would be quantized: {reasons}.")
    entries = dict(source.entries)
    for name, spec in recipe.specs.items():
        entry = entries[keys[name]]
        entries[keys[name]] = Entry(entry.shape, float_dtype(name), (spec,), entry.matmul and name not in recipe.exact)
    return Plan(entries, recipe.skipped, recipe.notes, recipe, prefix)


def read_as(source: Checkpoint, key: str, plan: Plan) -> Value:
    """One tensor as a plan has it: rounded, unless it is already stored that way."""
    value = source.read(key)
    if plan.recipe is None or plan.entries[key].specs == source.entries[key].specs:
        return value
    weight = value.decode() if isinstance(value, PackedWeight) else value
    return plan.recipe.fit(key.removeprefix(plan.prefix).removesuffix(".weight"), weight, f"{source.path}: {key}")


def _settings(source: Checkpoint, plan: Plan) -> dict[str, Any]:
    recipe = plan.recipe
    assert recipe is not None
    settings = dataclasses.asdict(recipe.options.without_calibration())
    settings["calibration"] = recipe.options.calibration is not None
    settings[REMARKS] = {f"{plan.prefix}{name}.weight": text for name, text in recipe.remarks.items()}
    settings[COMPENSATED] = {
        f"{plan.prefix}{name}.weight": "calibration" for name in recipe.specs if recipe.compensates(name)
    }
    if source.format == "float":  # or some layers may stay packed as they are, unexamined
        settings[FLOAT_ACTIVATIONS] = {f"{plan.prefix}{name}.weight": why for name, why in recipe.exact.items()}
    return settings


def convert_to_file(
    source: Checkpoint, path: str | os.PathLike[str], options: QuantOptions | None, progress: Progress | None = None
) -> Plan:
    """Write Quench's format. Without options a float model gets the defaults, and a quantized one keeps its codes."""
    quantized = source.format in ("sdnq", "quench")
    if options is None and quantized:
        plan = Plan(source.entries, {}, ["The source is already quantized: its codes are kept exactly."])
        settings = source.settings if source.format == "quench" else {}
    else:
        plan = plan_quantizing(source, options or QuantOptions.parse())
        settings = _settings(source, plan)
        if quantized:
            plan.notes.append("The source is already quantized. Starting from the float model would be more accurate.")
    save_checkpoint(
        path,
        plan.entries,
        settings,
        produce=lambda key: read_as(source, key, plan),
        metadata=source.metadata,
        config=source.config,
        progress=progress,
    )
    return plan


def convert_to_folder(
    source: Checkpoint, path: str | os.PathLike[str], options: QuantOptions | None, progress: Progress | None = None
) -> Plan:
    """Write a diffusers folder that sdnq loads. The rest of a pipeline is copied."""
    folder, to_file = source.files[0].parent, "To write Quench's own format, end the destination in .safetensors."
    if source.format != "float":
        raise QuenchError(f"{source.path} is already quantized. Convert the float model. {to_file}")
    if not source.config:
        raise QuenchError(f"{folder / 'config.json'} is missing or empty, and sdnq needs it. {to_file}")
    options = options or QuantOptions.parse()
    if options.algorithm != "none" and not options.budget_gb:
        raise QuenchError(f"The SDNQ format cannot hold {options.algorithm}. {to_file}")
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
        return value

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
