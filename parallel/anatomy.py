"""The blocks that workers can run: which arguments follow the tokens, and how their layers divide."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Anatomy:
    streams: tuple[str, ...]  # the arguments of [batch, tokens, width], in the order in which attention joins them
    results: tuple[str, ...]  # the stream whose shape each result has
    heads: str
    rotation: tuple[str, int]  # the argument that covers all streams, and its dimension of tokens
    follows: Mapping[str, str] = field(default_factory=dict)  # argument -> the stream whose tokens are its dimension 1
    frames: Mapping[str, str] = field(default_factory=dict)  # the same, with one entry for each equal run of tokens
    spans: Mapping[str, str] = field(default_factory=dict)  # a token's index, or a list of (start, stop, anything)
    own_mask: bool = False  # whether the block builds attention's mask from the tokens that it has
    crosses: tuple[str, ...] = ()  # modules that attend to an input that every rank has whole

    # Under tp. Any other linear layer is split by its outputs, which are gathered.
    opens: tuple[str, ...] = ()  # layers whose outputs stay split
    closes: tuple[str, ...] = ()  # layers that take a split input, and whose outputs are summed
    counts: tuple[str, ...] = ()  # attributes to divide
    wide_norms: tuple[str, ...] = ()  # RMS norms across all heads


_FLUX_DOUBLE = Anatomy(
    streams=("txt", "img"),
    results=("img", "txt"),
    heads="num_heads",
    rotation=("pe", 2),
    spans={"modulation_dims_img": "img", "modulation_dims_txt": "txt"},
    opens=("*_attn.qkv", "*_mlp.0", "*_mlp.gate_proj", "*_mlp.up_proj"),
    closes=("*_attn.proj", "*_mlp.2", "*_mlp.down_proj"),
    counts=("num_heads",),
)
_FLUX_SINGLE = Anatomy(
    streams=("x",),
    results=("x",),
    heads="num_heads",
    rotation=("pe", 2),
    spans={"modulation_dims": "x"},
    opens=("linear1",),
    closes=("linear2",),
    counts=("num_heads", "hidden_size", "mlp_hidden_dim_first"),
)
_QWEN = Anatomy(
    streams=("encoder_hidden_states", "hidden_states"),
    results=("encoder_hidden_states", "hidden_states"),
    heads="attn.heads",
    rotation=("image_rotary_emb", 2),
    follows={"encoder_hidden_states_mask": "encoder_hidden_states"},
    spans={"timestep_zero_index": "hidden_states"},
    own_mask=True,
    opens=("attn.to_[qkv]", "attn.add_[qkv]_proj", "*_mlp.net.0.proj"),
    closes=("attn.to_out.0", "attn.to_add_out", "*_mlp.net.2"),
    counts=("attn.heads",),
)
_WAN: dict[str, Any] = dict(
    heads="self_attn.num_heads",
    rotation=("freqs", 1),
    crosses=("cross_attn",),
    opens=("*_attn.[qkv]", "*_attn.[kv]_img", "ffn.0"),
    closes=("*_attn.o", "ffn.2"),
    counts=("self_attn.num_heads", "cross_attn.num_heads"),
    wide_norms=("*_attn.norm_*",),
)
_TABLE = {
    "comfy.ldm.flux.layers.DoubleStreamBlock": _FLUX_DOUBLE,
    "comfy.ldm.flux.layers.SingleStreamBlock": _FLUX_SINGLE,
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": _QWEN,
    "comfy.ldm.wan.model.WanAttentionBlock": Anatomy(("x",), ("x",), frames={"e": "x"}, **_WAN),
    "comfy.ldm.wan.model.VaceWanAttentionBlock": Anatomy(
        ("c",), ("c", "c"), follows={"x": "c"}, frames={"e": "c"}, **_WAN
    ),
}


def anatomy_of(block: nn.Module) -> Anatomy | None:
    return _TABLE.get(f"{type(block).__module__}.{type(block).__qualname__}")


def among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def sections(block: Any, name: str, width: int) -> list[int]:
    """The widths of the projections that are fused along the split side of a layer. Each is divided by itself."""
    if name == "linear1":
        return [block.hidden_size] * 3 + [block.mlp_hidden_dim] * (block.mlp_hidden_dim_first // block.mlp_hidden_dim)
    if name == "linear2":
        return [block.hidden_size, block.mlp_hidden_dim]
    if name.endswith("_mlp.0"):  # twice as wide if it has a gate
        inner = block.get_submodule(name[:-1] + "2").in_features
        return [inner] * (width // inner)
    return [width // 3] * 3 if name.endswith(".qkv") else [width]
