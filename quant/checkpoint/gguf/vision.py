"""The vision tower of a text encoder, which llama.cpp keeps in a second file with `mmproj` in its name."""

from __future__ import annotations

import re

from ....errors import QuenchError
from ...storage.tensorfile import AGAIN
from ..entry import Item
from ..locate import list_folder
from .file import GgufFile, open_gguf
from .items import changed, joined, unshifted
from .text import Names, in_blocks, renamed

_PROJECTORS = {"qwen2vl": "qwen2.5vl_merger", "qwen3vl": "qwen3vl_merger", "gemma3": "gemma3"}  # by architecture
# What the names of a model's files do not have in common.
_DETAILS = re.compile(
    r"\.gguf$|-\d{5}-of-\d{5}|(?<![a-z0-9])(mmproj|model|ud|i1|b?fp?(16|32)|i?q\d(_[a-z0-9]{1,3})*)\b"
)
_H3_WIDTH = 5120  # ComfyUI tells Qwen3-VL-32B from the smaller ones by its prefix

_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_NAMES: dict[str, Names] = {
    "qwen2.5vl_merger": {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.post_ln": "visual.merger.ln_q",
        **{f"mm.{n}": f"visual.merger.mlp.{n}" for n in (0, 2)},
        **in_blocks("v.blk", "visual.blocks", _QWEN_BLOCK),
        **in_blocks("v.blk", "visual.blocks", {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}),
    },
    "qwen3vl_merger": {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
        **in_blocks("v.blk", "visual.blocks", _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
        **in_blocks(
            "v.deepstack", "visual.deepstack_merger_list", {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        ),
    },
    "gemma3": {
        "v.patch_embd": "vision_model.embeddings.patch_embedding",
        "v.position_embd": "vision_model.embeddings.position_embedding",
        "v.post_ln": "vision_model.post_layernorm",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        **in_blocks(
            "v.blk",
            "vision_model.encoder.layers",
            {
                **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
                "ln1": "layer_norm1",
                "ln2": "layer_norm2",
                "ffn_up": "mlp.fc1",
                "ffn_down": "mlp.fc2",
            },
        ),
    },
}


def find_tower(model: GgufFile) -> GgufFile | None:
    """Beside the model, and of its kind and width: one with its name before one with none, and then the largest."""
    if model.architecture not in _PROJECTORS or "token_embd.weight" not in model.tensors:
        return None
    folder, wanted = model.path.parent, _stem(model.path.name)
    names = [name for name in list_folder(folder) if re.search(r"mmproj.*\.gguf$", name, re.IGNORECASE)]
    paths = [folder / name for name in names if wanted.startswith(_stem(name)) and (folder / name).is_file()]
    for path in sorted(paths, key=lambda path: (-len(_stem(path.name)), -path.stat().st_size)):
        tower = open_gguf(path)
        last = tower.tensors.get("mm.2.bias") or tower.tensors.get("mm.input_projection.weight")
        fits = last and last.shape[-1:] == model.tensors["token_embd.weight"].shape[-1:]
        if fits and _projector(tower) == _PROJECTORS[model.architecture]:
            return tower
    return None


def tower_items(tower: GgufFile, items: dict[str, Item], width: int) -> dict[str, Item]:
    kind, items = _projector(tower), dict(items)
    if (up := items.get("v.blk.0.ffn_up.weight")) and up.entry.shape[:1] < up.entry.shape[1:]:
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}  # as older converters named them
        items = {re.sub("ffn_up|ffn_down", lambda match: swap[match[0]], key): item for key, item in items.items()}
    if kind == "gemma3":
        items["mm.soft_emb_norm.weight"] = unshifted(*_take(tower, items, "mm.soft_emb_norm.weight"))
        items["multi_modal_projector.mm_input_projection_weight"] = items.pop("mm.input_projection.weight")
    else:
        frames = joined(_take(tower, items, "v.patch_embd.weight", "v.patch_embd.weight.1"))
        rows, channels, *patch = frames.entry.shape
        items["v.patch_embd.weight"] = changed(
            frames,
            lambda weight: weight.unflatten(0, (2, -1)).movedim(0, 2).contiguous(),
            shape=(rows // 2, channels, 2, *patch),
        )
        for key in [key for key in items if ".attn_q." in key]:
            parts = _take(tower, items, *(key.replace("attn_q", f"attn_{part}") for part in "qkv"))
            items[key.replace("attn_q", "attn_qkv")] = joined(parts)
    # The file numbers these by the block that feeds them.
    stack = re.compile(r"(?<=^v\.deepstack\.)\d+")
    blocks = sorted({int(match[0]) for key in items if (match := stack.search(key))})
    prefix = "model." if kind == "qwen3vl_merger" and width != _H3_WIDTH else ""
    return {
        prefix + renamed(stack.sub(lambda match: str(blocks.index(int(match[0]))), key), _NAMES[kind]): item
        for key, item in items.items()
    }


def _take(tower: GgufFile, items: dict[str, Item], *keys: str) -> list[Item]:
    for key in keys:
        if key not in items or items[key].entry.shape != items[keys[0]].entry.shape or not items[key].entry.shape:
            raise QuenchError(f"{tower.path} lacks {key}, or has it in the wrong shape. {AGAIN}")
    return [items.pop(key) for key in keys]


def _projector(tower: GgufFile) -> str:
    return str(tower.fields.get("clip.projector_type") or tower.fields.get("clip.vision.projector_type"))


def _stem(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _DETAILS.sub("", name.lower().replace("mmproj_", "mmproj-")))
