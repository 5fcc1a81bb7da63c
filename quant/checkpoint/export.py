"""Write a file that ComfyUI's own loader reads, and say what becomes of each layer in it."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import torch

from ...errors import QuenchError
from ...kernels.encodings import W4A4, encoding
from ...kernels.spec import Spec
from ..packed import PackedWeight
from ..selection import activations_for
from ..storage.atomic import new_file
from ..storage.tensorfile import Shapes, total_bytes, write_tensors
from .comfy.header import header_entry
from .comfy.write import is_unchanged, layer_shapes, layer_tensors, stored_spec
from .entry import Entry, Value, decoded, savable
from .locate import absolute
from .native import Progress

_NEWER = ("w3a8", "w5a8", "w6a8")
_REMEDY = (
    "Quantize the float model to int8, w4a8 or w6a8, or with the algorithm FP8 or NVFP4, and leave group_size and "
    "svd_rank at 0. For ComfyUI's W4A4, choose int4 with matmul int4. Or choose the format quench."
)

T = TypeVar("T")


class Export:
    """Everything is by the key of a weight.

    `full_width` and `adapt` are as in `stored_spec`. `lacking` says for some weights what else ComfyUI lacks.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        full_width: Collection[str] = (),
        lacking: Mapping[str, str] | None = None,
        adapt: bool = False,
    ) -> None:
        self._given, self._full_width, self._adapt = entries, full_width, adapt
        self.entries = dict(entries)  # as they will be written
        self.floats = dict(lacking or {})  # why a layer is written in float
        for key, entry in entries.items():
            stored = entry.packed and (self.floats.get(key) or self._stored(key, entry.specs))
            if isinstance(stored, str):
                self.entries[key], self.floats[key] = Entry(entry.shape, entry.dtype), stored
            elif stored:
                self.entries[key] = dataclasses.replace(entry, specs=(stored,))
        self._specs = {key: entry.specs[0] for key, entry in self.entries.items() if entry.packed}

    @property
    def difference(self) -> str | None:
        """Why Quench would not read back the weights that were given."""
        for lack in self.floats.values():
            return f"ComfyUI's formats have no {lack}"
        for key, stored in self._specs.items():
            if not is_unchanged(spec := self._given[key].specs[0], stored):
                return f"ComfyUI's format would change how {key} is stored, from {spec.algorithm or spec.dtype}"
        return None

    @property
    def narrow(self) -> dict[str, tuple[int, ...]]:
        """The stored shapes that are not those of the float weights."""
        shapes = {key: spec.planes["codes"][0] for key, spec in self._specs.items()}
        return {key: shape for key, shape in shapes.items() if shape != self.entries[key].shape}

    def check(self) -> None:
        """Convolutions do not count, as no setting would help them."""
        linear = [key for key in self.floats if len(self.entries[key].shape) == 2]
        lost, kept = (sum(math.prod(self.entries[key].shape) for key in keys) for keys in (linear, self._specs))
        if lost > kept:
            lacks = " and no ".join(list(dict.fromkeys(self.floats[key] for key in linear))[:3])
            raise QuenchError(
                f"ComfyUI's formats have no {lacks}, so {lost / (lost + kept):.0%} of the quantized linear weights "
                f"would be written in float. {_REMEDY}"
            )

    def _notes(self, exact: Collection[str]) -> list[str]:
        counts = collections.Counter(f"in float, as ComfyUI's formats have no {why}" for why in self.floats.values())
        for key, spec in self._specs.items():
            if spec.dtype != (given := self._given[key].specs[0]).dtype:
                why = change_reason(given.dtype, key in self._full_width)
                counts[f"as {spec.dtype} with the same values, since {why}"] += 1
        notes = [f"{count} layers are written {how}." for how, count in counts.items()]
        types = {spec.dtype for spec in self._specs.values()}
        notes += [f"{name} needs a ComfyUI newer than 0.33, or Quench Load Model." for name in _NEWER if name in types]
        if "int4" in types:
            notes.append(
                "Without its CUDA kernels, ComfyUI rounds the activations of int4 layers to 4 bits. The format comfyui "
                "avoids that."
            )
        if count := sum(not self._specs[key].algorithm for key in exact):
            notes.append(
                f"{count} layers ask for float activations, but ComfyUI 0.33 rounds them to int8, which adds some "
                "error. Quench Load Model keeps them in float."
            )
        return notes

    def write(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, object],
        produce: Callable[[str], Value],
        *,
        prefix: str = "",
        metadata: Mapping[str, str] | None = None,
        config: Mapping[str, object] | None = None,
        progress: Progress | None = None,
    ) -> list[str]:
        """As `save_checkpoint`, and returns what the user should be told. Layer names count from `prefix`.

        For a layer in `floats`, `produce` may give a float weight or a packed one.
        """
        target, exact = absolute(path), self._float_activations(str(settings.get("matmul", "auto")), prefix)
        parts: dict[str, Shapes] = {key: {key: (entry.shape, entry.dtype)} for key, entry in self.entries.items()}
        for key, spec in self._specs.items():
            parts[key] = _beside(key, layer_shapes(spec, key not in exact))
        shapes = {name: shape for part in parts.values() for name, shape in part.items()}
        if clash := next((name for key in self._specs for name in parts[key] if name != key and name in parts), None):
            raise QuenchError(f"{target} cannot be written: ComfyUI would take {clash} for a part of a weight.")
        dtypes = collections.Counter(self.entries[key].dtype for key in self._specs) or {torch.float32: 1}
        unasked = [key for key in exact if self.entries[key].matmul]
        ours = header_entry(max(dtypes, key=dtypes.__getitem__), unasked, settings, config or {})
        size = total_bytes(shapes)

        def stream() -> Iterator[tuple[str, torch.Tensor]]:
            done = 0
            for key in self.entries:
                tensors = self._tensors(key, produce(key), key not in exact)
                yield from ((name, savable(tensors.pop(name), name)) for name in list(tensors))
                done += total_bytes(parts[key])
                if progress:
                    progress(done, size)

        with new_file(target, size) as file:
            write_tensors(file, shapes, {"format": "pt"} | dict(metadata or {}) | ours, stream())
        return self._notes(exact)

    def _stored(self, key: str, specs: tuple[Spec, ...]) -> Spec | str:
        return stored_spec(specs, key in self._full_width, self._adapt)

    def _float_activations(self, matmul: str, prefix: str) -> dict[str, None]:
        """The layers whose activations Quench does not round, in their order."""
        return dict.fromkeys(
            key
            for key, spec in self._specs.items()
            if not self.entries[key].matmul
            or activations_for(key.removeprefix(prefix).removesuffix(".weight"), (spec,), 1, matmul)[0] == "float"
        )

    def _tensors(self, key: str, value: Value, matmul: bool) -> dict[str, torch.Tensor]:
        if key not in self._specs:
            return {key: decoded(value).to(self.entries[key].dtype)}
        if not isinstance(value, PackedWeight) or self._stored(key, value.specs) != self._specs[key]:
            raise QuenchError(f"{key} is stored as {Entry.of(value).specs}, not as {self._given[key].specs}.")
        return _beside(key, layer_tensors(value.segments[0], self._specs[key], matmul, key))


def change_reason(dtype: str, full_width: bool) -> str:
    """Why `stored_spec` gives another type for this one."""
    if full_width:
        return "ComfyUI knows the model by their width"
    if encoding(dtype).kind == "grid":
        return f"ComfyUI's CUDA kernels need a multiple of 256 input channels for {dtype}"
    if dtype == W4A4:
        return "ComfyUI's W4A4 is always rotated"
    return f"ComfyUI has no {dtype} that is sure to get int8 activations"


def _beside(key: str, parts: Mapping[str, T]) -> dict[str, T]:
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}
