"""A checkpoint under ComfyUI's keys."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint, Entry, Hint
from ....quant.checkpoint.comfy.layer import ComfyLayer
from ....quant.checkpoint.entry import decoded
from ....quant.checkpoint.floats import UNREADABLE
from ....quant.packed import PackedWeight

PADDED = "quench_padded"  # an attribute of a stand-in that may be larger than its layer

_MARK = re.compile(r"#(\d+|swap)(?=\.)")


class Source:
    """`rename` gives each key of the file its new name, with the marks of keymaps.py, or None to leave it out."""

    def __init__(self, checkpoint: Checkpoint, rename: Callable[[str], str | None] = lambda key: key) -> None:
        self.checkpoint = checkpoint
        marked: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key in checkpoint.entries:
            if (name := rename(key)) is not None:
                mark = found[1] if (found := _MARK.search(name)) else ""
                parts = marked[_MARK.sub("", name)]
                if mark in parts or (parts and not all(other.isdigit() for other in (mark, *parts))):
                    raise QuenchError(f"{self.path} holds both {key} and {next(iter(parts.values()))}. Remove one.")
                parts[mark] = key
        self.parts = {name: [parts[mark] for mark in sorted(parts)] for name, parts in marked.items()}
        self._swapped = {name for name, parts in marked.items() if "swap" in parts}
        self._vectors: dict[str, torch.Tensor] = {}

    @property
    def path(self) -> Path:
        return self.checkpoint.path

    @property
    def adopted(self) -> bool:
        """Whether its codes are in a format of ComfyUI's or GGUF, whose users expect no second quantization."""
        return self.checkpoint.format not in ("float", "sdnq", "quench")

    @property
    def exact(self) -> bool:
        """Whether a tensor without a place means another model. In the files that ComfyUI reads, it does not."""
        file = self.checkpoint
        return file.format == "sdnq" or len(file.files) > 1 or file.component is not None

    def refuse_unreadable(self) -> None:
        for keys in self.parts.values():
            for key in keys:
                if self.checkpoint.entries[key].stored_type == UNREADABLE:
                    self.checkpoint.read(key)

    def entries(self, name: str) -> list[Entry]:
        return [self.checkpoint.entries[key] for key in self.parts[name]]

    def label(self, name: str) -> str:
        """What the file calls it."""
        return " + ".join(self.parts[name])

    def hint(self, layers: Mapping[str, Hint]) -> None:
        """Tell the reader what the layers are, where the file alone leaves that open."""
        hints = {}
        for name, (kind, shape) in layers.items():
            for key in self.parts.get(name, ()):
                entry = self.checkpoint.entries[key]
                if self.checkpoint.format.startswith("comfy"):  # some of its formats pad a weight
                    if entry.stored_type and entry.shape != shape and len(self.parts[name]) == 1:
                        hints[key] = Hint(kind, shape)
                elif entry.doubt and entry.stored_type != UNREADABLE:
                    hints[key] = Hint(kind, (math.prod(entry.shape) // math.prod(shape[1:]), *shape[1:]))
        if hints:
            self.checkpoint = self.checkpoint.with_hints(hints)

    def stand_ins(self) -> dict[str, torch.Tensor]:
        """Empty tensors of the float shapes. Vectors are small, and real: the host tells some variants by them."""
        return {name: self._stand_in(name) for name in self.parts}

    def _stand_in(self, name: str) -> torch.Tensor:
        entries = self.entries(name)
        if entries[0].stored_type == UNREADABLE:
            return torch.empty(entries[0].shape, device="meta")
        if any(entry.doubt for entry in entries) and len({entry.shape[1:] for entry in entries} - {()}) != 1:
            return torch.empty(sum(math.prod(entry.shape) for entry in entries), 1, device="meta")
        if len(entries) > 1 and (len({entry.shape[1:] for entry in entries}) > 1 or not all(e.shape for e in entries)):
            raise QuenchError(f"{self.path}: the shapes of {self.label(name)} do not fit together. Download it again.")
        first = entries[0]
        if len(first.shape) < 2:
            if name not in self._vectors:
                self._vectors[name] = self.read_dense(name)
            return self._vectors[name]
        empty = torch.empty(sum(e.shape[0] for e in entries), *first.shape[1:], dtype=first.dtype, device="meta")
        setattr(empty, PADDED, bool((layer := self.comfy_layer(name)) and layer.may_be_padded))
        return empty

    def comfy_layer(self, name: str) -> ComfyLayer | None:
        """If the tensor is one layer in a format of ComfyUI's, just as the file has it."""
        key, *more = self.parts[name]
        return None if more or name in self._swapped else self.checkpoint.comfy_layers.get(key)

    def read(self, name: str, room: torch.Tensor | None = None) -> torch.Tensor | PackedWeight:
        """`room` is as in `Checkpoint.read`, and only for a `comfy_layer`."""
        parts = [self.checkpoint.read(key, room) for key in self.parts[name]]
        if name in self._swapped:
            (whole,), rows = parts, parts[0].shape[0]
            spans = (rows // 2, rows), (0, rows // 2)
            parts = [whole.rows(*span) if isinstance(whole, PackedWeight) else whole[slice(*span)] for span in spans]
        if len(parts) == 1:
            return parts[0]
        packed = [part for part in parts if isinstance(part, PackedWeight)]
        if len(packed) == len(parts):
            return PackedWeight.join(packed)
        mixed = packed or len({decoded(part).dtype for part in parts}) > 1
        return torch.cat([decoded(part).float() if mixed else decoded(part) for part in parts])

    def read_dense(self, name: str) -> torch.Tensor:
        return decoded(self.read(name))
