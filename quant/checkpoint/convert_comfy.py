"""ComfyUI's format as the target of `quench convert`, which has only names and shapes to go by."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

from ...kernels.spec import Spec
from ..packed import PackedWeight
from .comfy.write import FLOAT_INPUTS, ROW_SCALES, has_one_scale, needs_one_scale, stored_spec
from .entry import Entry
from .export import Export, change_reason
from .reader import Checkpoint

# Keys that only diffusers has. ComfyUI renames some of them, and then loses the scales that lie beside the weights.
_DIFFUSERS = re.compile(
    r"(^|\.)(down_blocks\.0\.resnets|single_transformer_blocks\.0\.attn|transformer_blocks\.0\.norm1(_context)?\.linear"
    r"|condition_embedder|all_x_embedder|time_embed\.emb|pos_embed\.proj)\."
)
_SAME_KEYS = (None, "QwenImageTransformer2DModel")
_IN_A_BLOCK = re.compile(r"\.\d+\.[A-Za-z]")
# ComfyUI's detection reads the stored width of these, and of many layers outside the blocks.
_MEASURED = re.compile(
    r"(input_blocks\.\d+\.1\.|middle_block\.1\.|^|model\.)transformer_blocks\.0\.attn2\.to_k\."
    r"|layers\.0\.(self_attn\.to_qkv|to_local_embed)\.|blocks\.0\.norm1\.linear\.|down_blocks\.1\.0\.channelwise\.0\."
)


class ComfyTarget:
    """With `adapt`, the user has asked for this format, so layers may change to suit it."""

    def __init__(self, source: Checkpoint, adapt: bool) -> None:
        self._source, self._adapt = source, adapt
        self._asked: dict[str, Spec] = {}
        self._has_blocks = any(map(_IN_A_BLOCK.search, source.entries))
        self.obstacle = ""  # why ComfyUI would not read the result, whatever its types
        if source.format == "quench" and "architecture" in source.settings:
            self.obstacle = "the source's architecture and LoRAs are in Quench's header"
        elif source.config.get("_class_name") not in _SAME_KEYS or any(map(_DIFFUSERS.search, source.entries)):
            self.obstacle = "the source has diffusers' keys"
        elif source.config.get("zero_cond_t"):  # of Qwen-Image-Edit, which ComfyUI knows by a marker tensor
            self.obstacle = "ComfyUI does not read the zero_cond_t of the source's config.json"

    def stored(self, key: str, spec: Spec) -> Spec | str:
        """For `Weights.stored`: a layer is fitted to the format that will hold it."""
        self._asked.setdefault(key, spec)
        stored = stored_spec([spec], self._is_measured(key), self._adapt)
        return f"ComfyUI's formats have no {stored}" if isinstance(stored, str) else stored

    def export(self, entries: Mapping[str, Entry]) -> Export:
        """Layers that keep float codes are read, to see whether their rows share a scale."""
        source = self._source
        lacking: dict[str, str] = {}
        kept = {key for key, entry in entries.items() if entry.packed and entry.specs == source.entries[key].specs}
        for key, entry in entries.items():
            if not entry.packed and key in self._asked:
                stored = stored_spec([self._asked[key]], self._is_measured(key))
                lacking |= {key: stored} if isinstance(stored, str) else {}
            elif not entry.packed or isinstance(stored := stored_spec(entry.specs), str):
                continue
            elif self._adapt and not stored.algorithm and source.entries[key].matmul and not entry.matmul:
                lacking[key] = FLOAT_INPUTS
            elif needs_one_scale(stored):
                weight = source.read(key) if key in kept else None
                shared = (
                    has_one_scale(weight.segments[0]) if isinstance(weight, PackedWeight) else stored in entry.specs
                )
                lacking |= {} if shared else {key: ROW_SCALES}
        as_comfyui_had_it = kept if source.format.startswith("comfy") else set()
        return Export(entries, set(filter(self._is_measured, entries)) - as_comfyui_had_it, lacking, self._adapt)

    def notes(self, entries: Mapping[str, Entry]) -> list[str]:
        """Which layers were fitted to another type than was asked for."""
        changes = collections.Counter(
            f"{spec.dtype}, since {change_reason(asked.dtype, self._is_measured(key))}"
            for key, asked in self._asked.items()
            for spec in entries[key].specs
            if spec.dtype != asked.dtype and spec == self.stored(key, asked)
        )
        return [f"{count} layers are {change}." for change, count in changes.items()]

    def _is_measured(self, key: str) -> bool:
        return bool(_MEASURED.search(key)) or (self._has_blocks and not _IN_A_BLOCK.search(key))
