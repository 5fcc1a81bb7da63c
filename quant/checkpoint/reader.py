"""Open a checkpoint of any format."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

import torch

from ...errors import QuenchError
from .comfy.layer import ComfyLayer
from .entry import Contents, Hint, Value, decoded
from .floats import read_floats
from .gguf.file import is_gguf
from .gguf.read import LocatedGguf, locate_gguf, read_gguf
from .locate import Located, absolute, locate
from .native import is_native, read_native
from .sdnq.read import read_sdnq
from .sdnq.settings import find_settings

_KINDS = ("linear", "embedding", "conv", "conv_transpose")


class Checkpoint:
    """One model's tensors under their logical keys. It holds no data and no open file; threads may share it.

    path: the file, or the folder of the shards
    files: every file that holds its tensors
    component, components: which part of a pipeline this is, and all of them; None and () for anything else
    format: `float` in any container, else `sdnq`, `comfy`, `comfy_fp8` (if it has no other format), `gguf` or `quench`
    version: that of the `quench` format, or of our settings in a file of ComfyUI's; else 0
    config: the model's config.json without its quantization_config, or {}
    metadata: the header's entries, other than those that describe the quantization
    settings: those given to save_checkpoint, or the SDNQ config
    warnings: what the user should be told
    entries: an Entry for each key, with scales, zero points and factors folded into `x.weight`
    comfy_layers: by key, the weights that are in one of ComfyUI's quantized formats
    """

    def __init__(
        self, found: Located, sdnq_version: str | None, hints: Mapping[str, Hint], strict: bool = True
    ) -> None:
        hints = {key: Hint(kind, tuple(shape)) for key, (kind, shape) in hints.items()}
        if unknown := [hint.kind for hint in hints.values() if hint.kind not in _KINDS]:
            raise QuenchError(f"hints: unknown kind {unknown[0]!r}. Choose one of {', '.join(_KINDS)}.")
        contents, self._strict = _contents(found, sdnq_version, hints, strict), strict
        self._found, self._version, self._hints, self._items = found, sdnq_version, hints, contents.items
        self.path, self.files = found.path, found.files
        self.component, self.components = found.component, found.components
        self.format, self.config, self.metadata = contents.format, contents.config, contents.metadata
        self.settings, self.warnings, self.version = contents.settings, contents.warnings, contents.version
        self.entries = {key: contents.items[key].entry for key in sorted(contents.items, key=_natural)}
        self.comfy_layers: dict[str, ComfyLayer] = contents.comfy_layers
        self._untrimmed = 0
        self._trim_after = max(2**23, sum(entry.stored_bytes for entry in self.entries.values()) // 64)

    def with_hints(self, hints: Mapping[str, Hint]) -> Checkpoint:
        """The same checkpoint, once its architecture is known. Hints for other than quantized weights are ignored."""
        return Checkpoint(self._found, self._version, {**self._hints, **hints}, self._strict)

    def read(self, key: str, room: torch.Tensor | None = None) -> Value:
        """A new CPU tensor, or a PackedWeight if the entry has specs. Nothing stays mapped.

        `room` is bytes in RAM whose start may receive the codes, which saves the caller a copy.
        """
        if key not in self._items:
            raise QuenchError(f"{self.path} has no tensor {key}.")
        self._untrimmed += self.entries[key].stored_bytes
        if self._untrimmed > self._trim_after:
            self._untrimmed = 0
            _trim_heap()
        with torch.device("cpu"):  # the caller may be building a model on the meta device
            return self.comfy_layers[key].read(room) if key in self.comfy_layers else self._items[key].read()

    def read_dense(self, key: str) -> torch.Tensor:
        """Like `read`, with a packed weight decoded to fp32."""
        return decoded(self.read(key))


def open_checkpoint(
    path: str | os.PathLike[str],
    component: str | None = None,
    sdnq_version: str | None = None,
    *,
    variant: str | None = None,
    hints: Mapping[str, Hint] | None = None,
    strict: bool = True,
) -> Checkpoint:
    """Read and check the headers and configs of a pipeline folder, a model folder, an index, or a single file.

    `component` chooses within a pipeline (by default its transformer or unet) and is ignored for other paths.
    `variant`, such as `fp16`, is needed only where a folder has several. `sdnq_version` overrides the config's.
    Unless `strict`, a layer in an unknown format is refused only when it is read.
    """
    start = absolute(path)
    found = locate_gguf(start) if is_gguf(start) else locate(start, component, variant)
    return Checkpoint(found, sdnq_version, hints or {}, strict)


def _contents(found: Located, sdnq_version: str | None, hints: Mapping[str, Hint], strict: bool) -> Contents:
    if isinstance(found, LocatedGguf):
        return read_gguf(found)
    if is_native(found):
        return read_native(found, hints)
    config = found.json("config.json") or {}
    settings = find_settings(found, config, sdnq_version)
    return read_floats(found, config, hints, strict) if settings is None else read_sdnq(found, config, settings, hints)


def _trim_heap() -> None:
    """Hand freed memory back. glibc seldom reuses the holes that torch's aligned temporaries leave between the
    tensors that stay, so converting layer after layer would otherwise take up to twice the RAM of the result.
    """
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # musl has no such function
            ctypes.CDLL(None).malloc_trim(0)


def _natural(key: str) -> str:
    """Sorts block 2 before block 10."""
    return re.sub(r"[0-9]+", lambda match: match[0].zfill(8), key)
