"""The statistics of a network's layer inputs: gathering them, and their file."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import QuenchError
from .layers import layer_kind
from .statistics import LayerStats, Patches, Tally
from .storage.atomic import new_file
from .storage.tensorfile import AGAIN, checked_shape, parse_object, read_header, total_bytes, write_tensors

FORMAT = 1
MEMORY_GB = 2.0
_KEY = "quench_calibration"
_MOST_ROOM = 1280  # numbers for each input column: more costs time and gains little
_LEAST_ROOM = 32
_PER_CHANNEL = 8  # numbers beside those: the peak, and three sums in fp64
_VECTORS = ("peak", "magnitude", "mean", "square")
_TENSORS = (*_VECTORS, "gram", "rows", "shared")

Shapes = dict[str, tuple[int, ...]]  # by layer name: outputs, inputs and the kernel's size


class Calibration(Mapping[str, LayerStats]):
    """By layer name, counted from the top of the network. A layer that never ran has no entry."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, layers: Mapping[str, LayerStats] | None = None, shapes: Shapes | None = None) -> None:
        self.layers = dict(layers or {})
        self.shapes = shapes or {}  # of every layer of the network that it was made for

    def __getitem__(self, name: str) -> LayerStats:
        return self.layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Calibration({len(self)} layers, {self.nbytes / 1e6:.1f} MB)"

    def __deepcopy__(self, memo: dict[int, object]) -> Calibration:
        return self

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def check(self, network: nn.Module) -> None:
        """Refuse a network with other layers than the one that this was gathered on."""
        theirs = {name: _shape(layer) for name, layer in _layers(network).items()}
        self._check(theirs, [*theirs, *self.shapes])

    def check_file(self, weights: Mapping[str, tuple[int, ...]]) -> None:
        """The same for a file's weights. It may hide a layer's kind, or tie the ends, so only blocks are compared."""
        theirs = {
            name: known if sorted(known := self.shapes.get(name, ())) == sorted(shape) else shape
            for name, shape in weights.items()
        }
        self._check(theirs, [name for name in (*theirs, *self.shapes) if any(map(str.isdigit, name.split(".")))])

    def _check(self, theirs: Mapping[str, tuple[int, ...]], names: list[str]) -> None:
        if not self:
            raise QuenchError("calibration: it is empty. Run the model inside `gather`, and use it after that block.")
        for name in names if self.shapes else ():
            if theirs.get(name) != self.shapes.get(name):
                here, there = (list(shapes[name]) if name in shapes else "missing" for shapes in (theirs, self.shapes))
                raise QuenchError(
                    f"calibration: it was made for another model. Layer {name} is {here} in this model and {there} in "
                    "the calibration. Calibrate this model, or disconnect the calibration."
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file appears whole or not at all, and never replaces another."""
        if not self:
            raise QuenchError("This calibration is empty. Run the model inside `gather`, and save after that block.")
        tensors = self._tensors()
        shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        counts = {name: stats.count for name, stats in self.items()}
        record = json.dumps({"format": FORMAT, "shapes": self.shapes, "counts": counts})
        with new_file(Path(path), total_bytes(shapes)) as file:
            write_tensors(file, shapes, {_KEY: record}, tensors.items())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        stored, metadata = read_header(Path(path))
        if _KEY not in metadata:
            raise QuenchError(f"{path} is not a calibration. Choose a file that Quench Calibrate saved.")
        record = parse_object(metadata[_KEY], f"The header of {path}")
        if record.get("format") != FORMAT:
            raise QuenchError(
                f"{path} has calibration format {record.get('format')!r:.20}, and this Quench reads format {FORMAT}. "
                "Update Quench, or calibrate again."
            )
        shapes, counts = record.get("shapes"), record.get("counts")
        if not isinstance(shapes, dict) or not isinstance(counts, dict) or not counts:
            raise QuenchError(f"{path} is damaged: it does not list its layers. {AGAIN}")
        layers = {}
        for name, count in counts.items():
            found = {field: stored[key].read() for field in _TENSORS if (key := f"{name}.{field}") in stored}
            if not _well_formed(found, count):
                raise QuenchError(f"{path} is damaged: the statistics of layer {name} do not fit together. {AGAIN}")
            if field := next((field for field, tensor in found.items() if not tensor.isfinite().all()), None):
                raise QuenchError(f"{path} is damaged: {name}.{field} has NaN or infinite values. Calibrate again.")
            layers[name] = LayerStats(count, gram=found.pop("gram", None), **found)
        return cls(layers, {name: checked_shape(shape, f"{path}: {name}") for name, shape in shapes.items()})

    def _tensors(self) -> dict[str, torch.Tensor]:
        every = ((f"{name}.{field}", getattr(stats, field)) for name, stats in self.items() for field in _TENSORS)
        return {name: tensor for name, tensor in every if tensor is not None}


class Collector:
    """Tallies the inputs of a network's layers while it watches, in at most `memory_gb` of RAM."""

    def __init__(self, network: nn.Module, memory_gb: float = MEMORY_GB) -> None:
        self.shapes = {name: _shape(layer) for name, layer in _layers(network).items()}
        if not self.shapes:
            raise QuenchError("This model has no linear or conv layer to calibrate. Load the float or fp8 checkpoint.")
        column = 4 * sum(math.prod(shape[1:]) for shape in self.shapes.values()) / 1e9
        least = column * (_LEAST_ROOM + _PER_CHANNEL)
        if isinstance(memory_gb, bool) or not isinstance(memory_gb, (int, float)) or not memory_gb >= least:
            least = math.ceil(least * 100) / 100
            raise QuenchError(f"memory_gb: {memory_gb!r} is not enough for this model. Use {least} or more.")
        self.room = int(min(memory_gb / column - _PER_CHANNEL, _MOST_ROOM))
        self.tallies: dict[str, Tally] = {}
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if "torch._dynamo" in sys.modules:  # compiled code would trace the hooks, or pass them by
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in _layers(network).items():
                hook = layer.register_forward_pre_hook(functools.partial(self._see, name), with_kwargs=True)
                undo.callback(hook.remove)
            yield

    def finish(self) -> dict[str, LayerStats]:
        if not self.tallies:
            raise QuenchError("No layer ran while calibrating. Call the model itself, not a copy, inside `gather`.")
        layers = {}
        for name in list(self.tallies):
            with torch.inference_mode(False):
                stats = layers[name] = self.tallies.pop(name).finish()
            if not all(tensor.isfinite().all() for tensor in (stats.square, stats.gram) if tensor is not None):
                raise QuenchError(
                    f"Layer {name} got NaN or infinite inputs while calibrating, so the model gives a black image "
                    "even now. Load it in bfloat16 or float32, and check its LoRAs and prompts."
                )
        return layers

    def _see(self, name: str, layer: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if x is None or not x.numel():
            return
        kind = layer_kind(layer) or "linear"
        with self.lock, torch.inference_mode(False), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            x = x.detach()
            if kind != "linear":
                x = x.reshape(-1, layer.in_channels // layer.groups, *x.shape[-len(layer.kernel_size) :]).movedim(1, -1)
            pixels = x.reshape(-1, x.shape[-1])
            if name not in self.tallies:
                taps = math.prod(layer.kernel_size) if kind == "conv" else 1
                self.tallies[name] = Tally(x.shape[-1], taps, self.room)
            patches = Patches(pixels.view(x.shape), layer) if kind == "conv" else Patches(pixels)
            self.tallies[name].add(pixels, patches, self.shapes[name][0])


@contextlib.contextmanager
def gather(module: nn.Module, memory_gb: float = MEMORY_GB) -> Iterator[Calibration]:
    """Run `module` on typical inputs inside this block. The calibration that it yields is filled when the block ends.

    It takes at most `memory_gb` of RAM however long the block runs, and leaves the module and torch's seed alone.
    """
    if not isinstance(module, nn.Module):
        raise QuenchError(f"gather takes a torch.nn.Module, but got {type(module).__name__}.")
    collector = Collector(module, memory_gb)
    calibration = Calibration(shapes=collector.shapes)
    with collector.watching(module):
        yield calibration
    calibration.layers = collector.finish()


def _layers(network: nn.Module) -> dict[str, nn.Module]:
    """Names leave out torch.compile's wrappers. ComfyUI's quantized Linear is no nn.Linear, so it goes by its name."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in network.named_modules()
        if layer_kind(module) or (type(module).__name__ == "Linear" and hasattr(module, "in_features"))
    }


def _shape(layer: Any) -> tuple[int, ...]:
    """From the layer's settings, which neither packing nor a LoRA changes."""
    if hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    return layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size


def _well_formed(found: dict[str, torch.Tensor], count: object) -> bool:
    if type(count) is not int or not 0 < count < 2**63 or not found.keys() >= {*_VECTORS, "rows"}:
        return False
    if found["rows"].ndim != 2 or not found["rows"].numel():
        return False
    channels, columns = found["peak"].numel(), found["rows"].shape[1]
    block = found["gram"].shape[-1] if "gram" in found and found["gram"].ndim else 1
    if not channels or not block or columns % channels or columns % block:
        return False
    expected = dict.fromkeys(_VECTORS, (channels,)) | {"gram": (columns // block, block, block)}
    if "shared" in found and (found["shared"].ndim != 2 or len(found["shared"]) != columns):
        return False
    formed = all(
        tensor.dtype == torch.float32 and tensor.shape == expected.get(field, tensor.shape)
        for field, tensor in found.items()
    )
    return formed and not any(found[field].min() < 0 for field in ("peak", "magnitude", "square"))
