"""Facts about model families, under their ComfyUI and diffusers names alike. Unknown families work without an entry."""

# Lists whose members are the repeated blocks: the unit of compiling.
BLOCK_LISTS = frozenset(
    {
        "double_blocks",
        "single_blocks",
        "transformer_blocks",
        "single_transformer_blocks",
        "blocks",
        "vace_blocks",
        "layers",
        "noise_refiner",
        "context_refiner",
    }
)

# Blocks that cannot be traced whole, and the parts of them that are compiled instead.
TRACEABLE_PARTS = {"NaMMSRTransformerBlock": ("mlp.vid", "mlp.txt", "mlp.all")}  # its windows depend on tensor values

# The trunk of a UNet. Its members differ from each other, but it is where the weights are.
TRUNKS = frozenset({"input_blocks", "middle_block", "output_blocks", "down_blocks", "mid_block", "up_blocks"})

# Left in float by default, counted from the top of the model. So is every layer outside the blocks and trunks, which
# covers the embedders and output layers; these entries are those that lie in a block list or may hold one.
SENSITIVE = {
    "Flux": ("single_blocks.0.modulation.lin", "single_transformer_blocks.0.norm.linear", "context_embedder", "txt_in"),
    "Chroma": ("distilled_guidance_layer",),
    "Qwen-Image": ("transformer_blocks.0.img_mod.1", "time_text_embed"),
    "Wan": ("condition_embedder", "img_emb"),
    "NaDiT": ("emb_in", "vid_in", "vid_out"),
    "UNet": ("input_blocks.0.0",),
}

# Modulation layers are quantized, but every token depends on their few outputs, so their activations stay in float.
MODULATION = (
    "img_mod",
    "txt_mod",
    "modulation",
    "adaLN_modulation",
    "ada",
    "norm.linear",
    "norm1.linear",
    "norm1_context.linear",
    "emb_layers",
    "time_emb_proj",
)

# Convolutions that read a UNet's residual stream, with no norm before them.
SHORTCUTS = ("conv_shortcut", "nin_shortcut", "skip_connection")

# Attention classes with separate projections, each group in the order of its calls. None of them writes into an input
# between two projections, so the projections that get the same tensor can share its rounding.
_QKV = ("to_q", "to_k", "to_v")
_WAN_QKV = ("q", "k", "v")
PROJECTIONS = {
    "CrossAttention": (_QKV,),
    "Attention": (_QKV, ("add_q_proj", "add_k_proj", "add_v_proj")),
    "FluxAttention": (_QKV, ("add_q_proj", "add_k_proj", "add_v_proj")),
    "WanAttention": (_QKV,),
    "WanSelfAttention": (_WAN_QKV,),
    "WanT2VCrossAttention": (("k", "v"),),
    "WanI2VCrossAttention": (("k", "v"), ("k_img", "v_img")),
    "FeedForward": (("w1", "w3"),),
}
PROJECTION_PACKAGES = ("comfy.", "diffusers.")
CROSS_ATTENTION = frozenset({"attn2", "cross_attn"})  # under these names, only k and v read the same input

# Host blocks that treat each sample alone, and read nothing of their position or of the sampler's state unless a patch
# asks for it. For each argument, the dimensions that change between prompts; the first argument has the batch.
# That holds only while they reach no code but that of these packages, as other packs replace the host's functions.
BLOCK_PACKAGES = frozenset({"comfy", "comfy_kitchen", "comfyui_quench", "einops", "flash_attn", "triton", "xformers"})
_TOKENS, _MASK = (0, 1), (0, 1, 2, 3)
_FLUX = {"vec": (0,), "pe": (0, 2), "attn_mask": _MASK}
BLOCK_ARGUMENTS: dict[str, dict[str, tuple[int, ...]]] = {
    "comfy.ldm.flux.layers.DoubleStreamBlock": {"img": _TOKENS, "txt": _TOKENS, **_FLUX},
    "comfy.ldm.flux.layers.SingleStreamBlock": {"x": _TOKENS, **_FLUX},
    "comfy.ldm.wan.model.WanAttentionBlock": {"x": _TOKENS, "e": _TOKENS, "freqs": _TOKENS, "context": _TOKENS},
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": {
        "hidden_states": _TOKENS,
        "encoder_hidden_states": _TOKENS,
        "encoder_hidden_states_mask": _MASK,
        "temb": (0,),
        "image_rotary_emb": (0, 2),
    },
    "comfy.ldm.lumina.model.JointTransformerBlock": {
        "x": _TOKENS,
        "x_mask": _MASK,
        "freqs_cis": _TOKENS,
        "adaln_input": (0,),
    },
    "comfy.ldm.modules.attention.BasicTransformerBlock": {"x": _TOKENS, "context": _TOKENS},
}
