"""The families whose records are plain data."""

from __future__ import annotations

from typing import Any

from .record import Anatomy, Block, Family

_QKV, _ADDED_QKV = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")


def _flux_sections(block: Any, name: str, width: int) -> list[int]:
    if name == "linear1":
        return [block.hidden_size] * 3 + [block.mlp_hidden_dim] * (block.mlp_hidden_dim_first // block.mlp_hidden_dim)
    if name == "linear2":
        return [block.hidden_size, block.mlp_hidden_dim]
    if name.endswith("_mlp.0"):  # twice as wide if it has a gate
        inner = block.get_submodule(name[:-1] + "2").in_features
        return [inner] * (width // inner)
    return [width // 3] * 3 if name.endswith(".qkv") else [width]


_FLUX: dict[str, Any] = dict(heads=("num_heads",), rotation=("pe", 2), sections=_flux_sections)
_FLUX_DOUBLE = Anatomy(
    streams=("txt", "img"),
    results=("img", "txt"),
    spans={"modulation_dims_img": "img", "modulation_dims_txt": "txt"},
    opens=("*_attn.qkv", "*_mlp.0", "*_mlp.gate_proj", "*_mlp.up_proj"),
    closes=("*_attn.proj", "*_mlp.2", "*_mlp.down_proj"),
    counts=("num_heads",),
    **_FLUX,
)
_FLUX_SINGLE = Anatomy(
    streams=("x",),
    results=("x",),
    spans={"modulation_dims": "x"},
    opens=("linear1",),
    closes=("linear2",),
    counts=("num_heads", "hidden_size", "mlp_hidden_dim_first"),
    **_FLUX,
)
FLUX = Family(  # also Flux.2, Chroma and HunyuanVideo
    {
        "comfy.ldm.flux.layers.DoubleStreamBlock": Block(anatomy=_FLUX_DOUBLE),
        "comfy.ldm.flux.layers.SingleStreamBlock": Block(anatomy=_FLUX_SINGLE),
    },
    sensitive=(
        *("single_blocks.0.modulation.lin", "single_transformer_blocks.0.norm.linear"),
        *("context_embedder", "txt_in", "distilled_guidance_layer"),
    ),
    projections={"FluxAttention": (_QKV, _ADDED_QKV)},
)

_QWEN = Anatomy(
    streams=("encoder_hidden_states", "hidden_states"),
    results=("encoder_hidden_states", "hidden_states"),
    heads=("attn.heads",),
    rotation=("image_rotary_emb", 2),
    follows={"encoder_hidden_states_mask": "encoder_hidden_states"},
    spans={"timestep_zero_index": "hidden_states"},
    own_mask=True,
    opens=("attn.to_[qkv]", "attn.add_[qkv]_proj", "*_mlp.net.0.proj"),
    closes=("attn.to_out.0", "attn.to_add_out", "*_mlp.net.2"),
    counts=("attn.heads",),
)
QWEN_IMAGE = Family(
    {"comfy.ldm.qwen_image.model.QwenImageTransformerBlock": Block(stacked=("temb",), anatomy=_QWEN)},
    sensitive=("transformer_blocks.0.img_mod.1", "time_text_embed"),
    projections={"Attention": (_QKV, _ADDED_QKV)},
)

_WAN: dict[str, Any] = dict(
    heads=("self_attn.num_heads",),
    rotation=("freqs", 1),
    keys={"cross_attn": None},
    opens=("*_attn.[qkv]", "*_attn.[kv]_img", "ffn.0"),
    closes=("*_attn.o", "ffn.2"),
    counts=("self_attn.num_heads", "cross_attn.num_heads"),
    wide_norms=("*_attn.norm_*",),
)
_VACE = Anatomy(("c",), ("c", "c"), follows={"x": "c"}, frames={"e": "c"}, **_WAN)
WAN = Family(
    {
        "comfy.ldm.wan.model.WanAttentionBlock": Block(anatomy=Anatomy(("x",), ("x",), frames={"e": "x"}, **_WAN)),
        "comfy.ldm.wan.model.VaceWanAttentionBlock": Block(anatomy=_VACE),
    },
    sensitive=("condition_embedder", "img_emb"),
    projections={
        "WanAttention": (_QKV,),
        "WanSelfAttention": (("q", "k", "v"),),
        "WanT2VCrossAttention": (("k", "v"),),
        "WanI2VCrossAttention": (("k", "v"), ("k_img", "v_img")),
    },
)

LUMINA = Family(  # also Z-Image
    {"comfy.ldm.lumina.model.JointTransformerBlock": Block()}, projections={"FeedForward": (("w1", "w3"),)}
)
KREA2 = Family(
    {"comfy.ldm.krea2.model.SingleStreamBlock": Block(stacked=("vec",))},
    projections={"Attention": (("wq", "wk", "wv", "gate"),), "SwiGLU": (("gate", "up"),)},
)
UNET = Family(
    {"comfy.ldm.modules.attention.BasicTransformerBlock": Block()},
    sensitive=("input_blocks.0.0",),
    projections={"CrossAttention": (_QKV,)},
)
SEEDVR2 = Family(
    sensitive=("emb_in", "vid_in", "vid_out"),
    traceable_parts={"NaMMSRTransformerBlock": ("mlp.vid", "mlp.txt", "mlp.all")},  # its windows depend on values
)
