"""From the keys of diffusers and transformers to ComfyUI's.

Every rule of a table is applied in turn. In a result, `#n` marks the nth run of rows of a fused layer, and `#swap` a
layer whose two halves change places.
"""

from __future__ import annotations

import re
from collections.abc import Callable

Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]


def renamed(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _fused(name: str) -> Callable[[re.Match[str]], str]:
    """For a pattern whose groups are the path to the block and one of q, k and v."""
    return lambda match: f"{match[1]}{name}#{'qkv'.index(match[2])}."


_SINGLE = r"^(single_blocks\.\d+\.)"
_DOUBLE = r"^(double_blocks\.\d+\.)"

# Flux.1, Flux.2 and Chroma.
FLUX: Rules = (
    (r"^x_embedder\.", "img_in."),
    (r"^context_embedder\.", "txt_in."),
    (r"^time_\w+_embed\.timestep_embedder\.", "time_in."),
    (r"^time_\w+_embed\.guidance_embedder\.", "guidance_in."),
    (r"^time_text_embed\.text_embedder\.", "vector_in."),
    (r"\.linear_1\.", ".in_layer."),
    (r"\.linear_2\.", ".out_layer."),
    (r"^(\w+_stream_modulation\w*)\.linear\.", r"\1.lin."),
    (r"^norm_out\.linear\.", "final_layer.adaLN_modulation.1#swap."),
    (r"^proj_out\.", "final_layer.linear."),
    (r"^transformer_blocks\.", "double_blocks."),
    (_DOUBLE + r"norm1\.linear\.", r"\1img_mod.lin."),
    (_DOUBLE + r"norm1_context\.linear\.", r"\1txt_mod.lin."),
    (_DOUBLE + r"attn\.to_([qkv])\.", _fused("img_attn.qkv")),
    (_DOUBLE + r"attn\.add_([qkv])_proj\.", _fused("txt_attn.qkv")),
    (_DOUBLE + r"attn\.to_out\.0\.", r"\1img_attn.proj."),
    (_DOUBLE + r"attn\.to_add_out\.", r"\1txt_attn.proj."),
    (_DOUBLE + r"attn\.norm_added_", r"\1txt_attn.norm_"),
    (_DOUBLE + r"attn\.norm_", r"\1img_attn.norm_"),
    (_DOUBLE + r"ff\.", r"\1img_mlp."),
    (_DOUBLE + r"ff_context\.", r"\1txt_mlp."),
    (r"_mlp\.(net\.0\.proj|linear_in)\.", "_mlp.0."),
    (r"_mlp\.(net\.2|linear_out)\.", "_mlp.2."),
    (r"^single_transformer_blocks\.", "single_blocks."),
    (_SINGLE + r"norm\.linear\.", r"\1modulation.lin."),
    (_SINGLE + r"attn\.to_([qkv])\.", _fused("linear1")),
    (_SINGLE + r"proj_mlp\.", r"\1linear1#3."),
    (_SINGLE + r"attn\.to_qkv_mlp_proj\.", r"\1linear1."),
    (_SINGLE + r"(proj_out|attn\.to_out)\.", r"\1linear2."),
    (_SINGLE + r"attn\.norm_", r"\1norm_"),
    (r"\.norm_q\.", ".norm.query_norm."),
    (r"\.norm_k\.", ".norm.key_norm."),
)

WAN: Rules = (
    (r"^scale_shift_table$", "head.modulation"),
    (r"\.scale_shift_table$", ".modulation"),
    (r"^proj_out\.", "head.head."),
    (r"^condition_embedder\.(time|text)_embedder\.linear_1\.", r"\1_embedding.0."),
    (r"^condition_embedder\.(time|text)_embedder\.linear_2\.", r"\1_embedding.2."),
    (r"^condition_embedder\.time_proj\.", "time_projection.1."),
    (r"^condition_embedder\.image_embedder\.", "img_emb."),
    (r"^img_emb\.pos_embed$", "img_emb.emb_pos"),
    (r"^img_emb\.norm1\.", "img_emb.proj.0."),
    (r"^img_emb\.ff\.net\.0\.proj\.", "img_emb.proj.1."),
    (r"^img_emb\.ff\.net\.2\.", "img_emb.proj.3."),
    (r"^img_emb\.norm2\.", "img_emb.proj.4."),
    (r"\.attn1\.", ".self_attn."),
    (r"\.attn2\.", ".cross_attn."),
    (r"\.to_([qkv])\.", r".\1."),
    (r"\.to_out\.0\.", ".o."),
    (r"\.add_([kv])_proj\.", r".\1_img."),
    (r"\.norm_added_k\.", ".norm_k_img."),
    (r"\.ffn\.net\.0\.proj\.", ".ffn.0."),
    (r"\.ffn\.net\.2\.", ".ffn.2."),
    (r"\.norm2\.", ".norm3."),
)

Z_IMAGE: Rules = (
    (r"^all_(x_embedder|final_layer)\.2-1\.", r"\1."),
    (r"(\.attention\.)to_([qkv])\.", _fused("qkv")),
    (r"\.attention\.to_out\.0\.", ".attention.out."),
    (r"\.attention\.norm_([qk])\.", r".attention.\1_norm."),
)

_WAN_VAE: Rules = (
    (r"^quant_conv\.", "conv1."),
    (r"^post_quant_conv\.", "conv2."),
    (r"\.norm1\.", ".residual.0."),
    (r"\.conv1\.", ".residual.2."),
    (r"\.norm2\.", ".residual.3."),
    (r"\.conv2\.", ".residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"\.conv_in\.", ".conv1."),
    (r"\.norm_out\.", ".head.0."),
    (r"\.conv_out\.", ".head.2."),
    (r"\.mid_block\.resnets\.0\.", ".middle.0."),
    (r"\.mid_block\.attentions\.0\.", ".middle.1."),
    (r"\.mid_block\.resnets\.1\.", ".middle.2."),
)

# Also Qwen-Image's. Each level of the decoder has three residual blocks and an upsampler.
WAN21_VAE: Rules = (
    *_WAN_VAE,
    (r"\.down_blocks\.", ".downsamples."),
    (r"\.upsamplers\.0\.", ".resnets.3."),
    (r"\.up_blocks\.(\d)\.resnets\.(\d)\.", lambda match: f".upsamples.{4 * int(match[1]) + int(match[2])}."),
)

WAN22_VAE: Rules = (
    *_WAN_VAE,
    (r"\.downsampler\.", ".resnets.2."),
    (r"\.upsampler\.", ".resnets.3."),
    (r"\.(down|up)_blocks\.(\d)\.resnets\.", r".\1samples.\2.\1samples."),
)

# transformers has moved these between releases, and leaves `model.` out when it saves a model without its head.
QWEN_TEXT: Rules = (
    (r"^(model\.)?language_model\.", "model."),
    (r"^model\.visual\.", "visual."),
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
)

CLIP_TEXT: Rules = ((r"^(embeddings|encoder|final_layer_norm)\.", r"text_model.\1."),)
