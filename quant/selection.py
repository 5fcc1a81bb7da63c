"""Which layers are quantized, and how. It needs only names and shapes, so it also serves files."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from .. import families
from ..errors import QuenchError
from ..kernels.dispatch import format_for
from ..kernels.encodings import W4A4
from ..kernels.formats import FORMATS
from ..kernels.ops import conv_refusal
from ..kernels.spec import Spec
from .algorithms import algorithm_activations, algorithm_spec, for_int8_activations
from .formats import GRID_TYPES, grid_obstacle, make_spec, rotated
from .options import QuantOptions
from .patterns import matches, matching

TINY = 256  # weights
_LISTED = 10  # patterns that match nothing and get a note each


class LayerInfo(NamedTuple):
    kind: str  # linear, conv or conv_transpose
    shape: tuple[int, ...]


class Selection(NamedTuple):
    specs: dict[str, Spec]  # by layer name, which has no `.weight`
    skipped: dict[str, str]  # layer name -> reason
    notes: list[str]  # patterns that matched nothing
    remarks: dict[str, str]  # layer name -> why it is not stored as was asked
    overridden: set[str]


def select(layers: Mapping[str, LayerInfo], options: QuantOptions, device: torch.device | None = None) -> Selection:
    """Names count from the top of the network: `double_blocks.0.img_attn.qkv`.

    Under a budget, int8 stands in for the types that are yet to be chosen. `device` is where the model will run.
    """
    inside = _inside_blocks(layers)
    selection = Selection({}, {}, [], {}, set())
    algorithm = "none" if options.budget_gb else options.algorithm
    form = format_for(device, algorithm) if device and algorithm != "none" and options.matmul == "auto" else algorithm
    skips, idle_skips = _first_matches(((pattern, pattern) for pattern in options.skip), layers)
    overrides, idle_overrides = _first_matches(options.overrides, layers)
    for name, layer in layers.items():
        skip, override = skips.get(name), overrides.get(name)
        dtype = override or ("int8" if options.budget_gb else options.weights_dtype)
        spec = spec_for(layer, dtype, options)
        remark = _grid_remark(spec, dtype, options.group_size) if dtype in GRID_TYPES else None
        if options.matmul == "int4" and spec.dtype == "int4" and spec.kind == "linear":
            remark = f"4-bit activations need a multiple of {FORMATS[W4A4].multiple} input channels"
        if override is None and algorithm != "none":
            calibrated = options.calibration is not None and name in options.calibration
            settings = options.group_size, options.svd_rank, options.hadamard and options.rotates_all
            spec, remark = algorithm_spec(form, layer.shape, layer.kind, *settings, calibrated=calibrated)
            spec = rotated(spec) if options.hadamard and spec.plain_factors else spec
        if spec.four_bits and _is_modulation(name):
            spec = for_int8_activations(spec, options.hadamard)
        if skip is not None:
            selection.skipped[name] = f"skip: {skip}"
        elif override is None and (reason := _left_by_default(name, spec, inside, options)):
            selection.skipped[name] = reason
        else:
            selection.specs[name] = spec
            selection.remarks.update({name: remark} if remark else {})
            selection.overridden.update([name] if override else [])
    if algorithm != options.algorithm:
        selection.notes.append(f"algorithm {options.algorithm} is not used, as budget_gb chooses the types.")
    example = next(iter(inside or layers), "")
    for field, idle in (("skip", idle_skips), ("overrides", idle_overrides)):
        for pattern in idle[:_LISTED]:
            selection.notes.append(f"{field}: {pattern!r} matches no layer. Layer names look like {example!r}.")
        if more := len(idle[_LISTED:]):
            selection.notes.append(f"{field}: {more:,} more of the patterns match no layer.")
    return selection


def _first_matches(rules: Iterable[tuple[str, str]], names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """By name, the value of the first pattern that matches it; and the patterns that match no name."""
    values: dict[str, str] = {}
    idle, seen = [], set()
    for pattern, value in rules:
        if pattern in seen:
            continue
        seen.add(pattern)
        if not (found := matching(pattern, names)):
            idle.append(pattern)
        for name in found:
            values.setdefault(name, value)
    return values, idle


def spec_for(layer: LayerInfo, dtype: str, options: QuantOptions) -> Spec:
    group_size, four_bits = options.group_size, options.matmul == dtype == "int4" and layer.kind == "linear"
    if four_bits and layer.shape[1] % FORMATS[W4A4].multiple == 0:
        dtype, group_size = W4A4, group_size or FORMATS[W4A4].group
    settings = group_size, options.svd_rank, options.hadamard and options.rotates_all
    spec = make_spec(layer.shape, layer.kind, dtype, *settings, matmul=options.matmul != "off")
    return rotated(spec) if options.hadamard and not options.rotates_all else spec


def _grid_remark(spec: Spec, dtype: str, group_size: int) -> str | None:
    if obstacle := grid_obstacle(spec.shape, spec.kind, dtype):
        return f"{obstacle}, so it is plain {spec.dtype}"
    if group_size not in (0, spec.group):
        return f"{dtype} needs groups that are a multiple of 16 and divide the row, so they have {spec.group} weights"
    return None


def activations_for(name: str, specs: tuple[Spec, ...], groups: int, matmul: str) -> tuple[str, str | None]:
    """What the ops get as `activations` for a layer, and why if that is less than `matmul` asks for."""
    if matmul == "off":
        return "float", None
    if _is_modulation(name):
        return "float", "modulation layers keep float activations"
    if specs[0].kind == "linear":
        if matmul == "int4" and not any(spec.four_bits for spec in specs):
            return "int8", "it keeps 8-bit activations"
        return matmul, None
    matmul = "auto" if matmul == "int4" else matmul
    if refusal := conv_refusal(specs, groups):
        return "float", refusal
    if matmul == "fp8":
        return "float", "convolutions have no fp8 kernel, so they keep float activations"
    if specs[0].algorithm and algorithm_activations(specs[0], matmul) == "float":
        return "float", f"{specs[0].algorithm} keeps float activations in convolutions"
    return "int8" if specs[0].algorithm else matmul, None


def check_matmul(matmul: str, specs: Iterable[Spec]) -> None:
    """Refuse 4-bit activations if none of a model's weights can meet them."""
    if matmul == "int4" and not any(spec.four_bits and spec.kind == "linear" for spec in specs):
        raise QuenchError(
            "matmul=int4 needs linear layers that were quantized for 4-bit activations, with a multiple of 64 input "
            "channels, and this model gets none. Quantize the float model with the algorithm W4A4_SVD or with "
            "weights_dtype int4, or set matmul to auto."
        )


def _is_modulation(name: str) -> bool:
    return any(matches(pattern, name) for pattern in families.MODULATION)


def _left_by_default(name: str, spec: Spec, inside: set[str], options: QuantOptions) -> str | None:
    if spec.kind != "linear" and not options.quant_conv:
        return "quant_conv is off"
    if inside and name not in inside:
        return "embedders and output layers stay in float by default"
    if inside and any(matches(f".{entry}", name) for entry in families.SENSITIVE):
        return "a sensitive layer that stays in float by default"
    count = math.prod(spec.shape)
    if count < TINY or dataclasses.replace(spec, rank=0).nbytes >= 2 * count:
        return "too small to gain from quantizing"
    return None


def _inside_blocks(names: Iterable[str]) -> set[str]:
    """The layers in a known block list or trunk, or in a list of which two members hold the same layers."""
    members: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    inside = set()
    for name in names:
        parts = name.split(".")
        if families.TRUNKS.intersection(parts[:-1]):
            inside.add(name)
        for at, part in enumerate(parts[:-1]):
            if part.isdigit():
                members[".".join(parts[:at])][".".join(parts[: at + 1])].append(".".join(parts[at + 1 :]))
    for path, blocks in members.items():
        repeated = len({frozenset(layers) for layers in blocks.values()}) < len(blocks)
        if repeated or path.rpartition(".")[2] in families.BLOCK_LISTS:
            inside.update(f"{block}.{layer}" for block, layers in blocks.items() for layer in layers)
    return inside
