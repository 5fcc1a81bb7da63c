"""Write a model as sdnq 0.3.0 reads it. sdnq recomputes every shape from the config, so the two must agree exactly."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ....errors import QuenchError
from ....kernels.packing import unpack
from ....kernels.spec import Segment, Spec
from ...formats import GRID_TYPES, HADAMARD_BLOCK
from ...options import QuantOptions
from ...packed import PackedWeight
from ...selection import activations_for
from ...storage.atomic import durable
from ...storage.tensorfile import Shapes, dtype_name, total_bytes, write_tensors
from ..entry import Entry, Value
from .codes import code_type, rows_at_a_time
from .layout import SdnqLayout
from .settings import LATEST, LayerSettings, Settings, hadamard_block

SHARD_BYTES = 5_000_000_000

_SUFFIXES = {"codes": "weight", "scale": "scale", "zero": "zero_point", "up": "svd_up", "down": "svd_down"}
_MATMUL_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


def sdnq_refusal(name: str, spec: Spec, config: Mapping[str, object]) -> str | None:
    """Why sdnq could not read a layer, or might not."""
    if spec.algorithm or spec.smooth:
        return f"the SDNQ format cannot hold {spec.algorithm or 'smoothing'}"
    if spec.outer_group:
        return f"the SDNQ format cannot hold {spec.dtype} with its two levels of scales"
    block = code_type(spec.dtype).block
    if math.prod(spec.shape) % block:
        return f"sdnq packs {spec.dtype} in blocks of {block} weights"
    if spec.kind == "conv_transpose" or any(side % 2 == 0 for side in spec.shape[2:]):
        return "it may be a transposed convolution, which sdnq groups differently"
    if len(spec.shape) == 5:
        return "3-D convolutions are often subclasses, which sdnq does not quantize"
    if spec.group > spec.shape[1]:
        return "sdnq needs a scale for each kernel tap, which would outweigh so few channels"
    if "architectures" in config and name.endswith(".wo"):
        return "transformers casts this layer's input to the type of its weight"
    return None


def sdnq_spec(spec: Spec, dtype: torch.dtype) -> Spec:
    """sdnq computes in the type of the scales and of the factors, so narrower ones would cost accuracy there."""
    return dataclasses.replace(spec, scale_dtype="float32", factor_dtype=dtype_name(dtype))


class SdnqModel:
    """The config and the tensors of one component, known before anything is rounded."""

    def __init__(self, entries: Mapping[str, Entry], options: QuantOptions) -> None:
        self.entries = entries
        self.fields = _fields(entries, options)
        settings = Settings(self.fields, "the new config")
        self._layers = {key: settings.layer(key) for key, entry in entries.items() if entry.packed}
        self.shapes = {key: self._shapes(key) for key in entries}
        self.nbytes = sum(map(total_bytes, self.shapes.values()))

    def write(
        self, folder: Path, config: Mapping[str, object], metadata: Mapping[str, str], produce: Callable[[str], Value]
    ) -> None:
        shards: list[list[str]] = [[]]
        size = 0
        for key, shapes in self.shapes.items():
            if size and size + total_bytes(shapes) > SHARD_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(key)
            size += total_bytes(shapes)
        stem = "model" if "architectures" in config else "diffusion_pytorch_model"
        places: dict[str, str] = {}
        for number, keys in enumerate(shards, 1):
            name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else f"{stem}.safetensors"
            shapes = {part: shape for key in keys for part, shape in self.shapes[key].items()}
            tensors = (pair for key in keys for pair in self._tensors(key, produce(key)))
            with durable(folder / name) as file:
                write_tensors(file, shapes, {**metadata, "format": "pt"}, tensors)
            places |= dict.fromkeys(shapes, name)
        files = {"config.json": {**config, "quantization_config": self.fields}, "quantization_config.json": self.fields}
        if shards[1:]:
            files[f"{stem}.safetensors.index.json"] = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
        for name, fields in files.items():
            with durable(folder / name) as file:
                file.write(json.dumps(fields, indent=2).encode() + b"\n")

    def _shapes(self, key: str) -> Shapes:
        entry = self.entries[key]
        if not entry.packed:
            return {key: (entry.shape, entry.dtype)}
        spec, settings = entry.specs[0], self._layers[key]
        layout, kind, planes = _layout(spec, settings), settings.type, dict(spec.planes)
        planes["codes"] = (kind.stored_shape(layout.codes), kind.storage)
        for name in planes.keys() & {"scale", "zero"}:
            planes[name] = (layout.scale_shape(1), planes[name][1])
        if settings.matmul_active(spec.kind, spec.shape):
            planes |= {name: (planes[name][0][::-1], planes[name][1]) for name in planes.keys() & {"up", "down"}}
        return {key.removesuffix("weight") + _SUFFIXES[name]: plane for name, plane in planes.items()}

    def _tensors(self, key: str, value: Value) -> Iterator[tuple[str, torch.Tensor]]:
        if not isinstance(value, PackedWeight):
            yield key, value
            return
        (segment,), settings = value.segments, self._layers[key]
        spec, layout = segment.spec, _layout(segment.spec, settings)
        for name, plane in segment.planes.items():
            if name == "codes":
                plane = _codes(segment, layout)
            elif name in ("scale", "zero"):
                plane = plane.view(len(plane), -1, layout.groups).transpose(1, 2).reshape(layout.scale_shape(1))
            elif settings.matmul_active(spec.kind, spec.shape):
                plane = plane.t()
            yield key.removesuffix("weight") + _SUFFIXES[name], plane


def _layout(spec: Spec, settings: LayerSettings) -> SdnqLayout:
    (rows, channels, *kernel), groups = spec.shape, spec.shape[1] // spec.group
    if groups > 1:
        return SdnqLayout(spec.kind, spec.shape, (rows, groups, spec.group, *kernel), 2, groups)
    if settings.transposes(spec.kind, spec.shape):
        return SdnqLayout(spec.kind, spec.shape, (channels, rows), 0, transposed=True)
    return SdnqLayout(spec.kind, spec.shape, spec.shape, 1)


def _codes(segment: Segment, layout: SdnqLayout) -> torch.Tensor:
    spec, packed = segment.spec, segment.planes["codes"]
    kind, columns = code_type(spec.dtype), spec.matrix_shape[1]
    if kind.bits in (2, 4) and columns == spec.shape[1] and columns % 8 == 0:
        return packed.view(-1)
    if not kind.flat:
        return kind.store(packed.t() if layout.transposed else spec.from_matrix(packed).reshape(layout.codes))
    parts = packed.split(rows_at_a_time(columns))
    return torch.cat([kind.store(spec.from_matrix(unpack(part, kind.bits, columns))) for part in parts])


def _fields(entries: Mapping[str, Entry], options: QuantOptions) -> dict[str, Any]:
    if options.weights_dtype in GRID_TYPES and not options.budget_gb:
        raise QuenchError(
            f"The SDNQ format cannot hold {options.weights_dtype}. End the destination in .safetensors, or choose "
            f"{GRID_TYPES[options.weights_dtype]}."
        )
    specs = {key: entry.specs[0] for key, entry in entries.items() if entry.packed}
    rotates, dtype = any(spec.hadamard for spec in specs.values()), options.weights_dtype
    dtype = GRID_TYPES.get(dtype, dtype)
    groups = {key: spec.group if spec.group < spec.shape[1] else -1 for key, spec in specs.items()}
    group = collections.Counter(groups.values()).most_common(1)[0][0] if groups else -1
    types, exceptions = collections.defaultdict(list), collections.defaultdict[str, dict[str, int]](dict)
    for key, spec in specs.items():
        if spec.dtype != dtype:
            types[spec.dtype].append(key)
        if groups[key] != (group if group < spec.shape[1] else -1):
            exceptions[key]["group_size"] = groups[key]
        if spec.rank != options.svd_rank:
            exceptions[key]["svd_rank"] = spec.rank
        if rotates and spec.hadamard != hadamard_block(spec.shape[1], HADAMARD_BLOCK):
            exceptions[key] |= {"hadamard_group_size": spec.hadamard} if spec.hadamard else {"use_hadamard": False}
    floats = [key for key, entry in entries.items() if key.endswith(".weight") and entry.shape[1:] and not entry.packed]
    if "lm_head.weight" not in entries:
        floats.append("lm_head.weight")  # where it is tied to the embedding, it is a layer but not in the file
    linear = {key: spec for key, spec in specs.items() if spec.kind == "linear"}
    sensitive = [
        key
        for key, spec in linear.items()
        if not entries[key].matmul or activations_for(key.removesuffix(".weight"), (spec,), 1, "int8")[1]
    ]
    return {
        "quant_method": "sdnq",
        "sdnq_version": ".".join(map(str, LATEST)),
        "weights_dtype": dtype,
        "group_size": group,
        "use_svd": options.svd_rank > 0,
        "svd_rank": options.svd_rank or 32,
        "use_hadamard": rotates,
        "hadamard_group_size": HADAMARD_BLOCK,
        "quant_conv": len(linear) < len(specs),
        "quant_embedding": False,
        # sdnq has no `auto`. Off runs everywhere, and its loader can still turn it on.
        "use_quantized_matmul": options.matmul in _MATMUL_TYPES,
        "use_quantized_matmul_conv": False,
        "quantized_matmul_dtype": _MATMUL_TYPES.get(options.matmul),
        "dequantize_fp32": True,
        "add_skip_keys": False,
        "modules_to_not_convert": floats,
        "modules_to_not_use_matmul": sensitive,
        "modules_dtype_dict": dict(types),
        "modules_quant_config": dict(exceptions),
    }
