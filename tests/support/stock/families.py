"""The smallest model of each family that a stock node needs, and a way to sample it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import comfy.ldm.anima.model
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import comfy.supported_models
import pytest
import torch

from .. import models

WIDTH = 128  # of the prompt


def noise(*shape, seed=7):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Family(NamedTuple):
    kind: str  # in comfy.supported_models
    config: dict
    latents: list[tuple[int, ...]]  # without the batch
    conditioning: Callable[[], dict] = dict
    width: int = WIDTH
    sampler: str = "euler"
    flow: bool = False  # it takes HiDream-O1's noise schedule in place of its own


# fmt: off
WAN = models.WAN | dict(ffn_dim=128, text_dim=WIDTH)
FLUX = models.FLUX | dict(context_in_dim=WIDTH, mlp_ratio=1.0, depth=2, depth_single_blocks=2)
FLUX2 = FLUX | dict(image_model="flux2", in_channels=128, out_channels=128, patch_size=1, vec_in_dim=None,
                    axes_dim=[32] * 4, global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False,
                    default_ref_method="index", ref_index_scale=10.0, txt_ids_dims=[3], guidance_embed=False)
RADIANCE = models.CHROMA | dict(image_model="chroma_radiance", context_in_dim=WIDTH, mlp_ratio=1.0, depth=2,
                    depth_single_blocks=2, in_channels=3, out_channels=3, patch_size=16, out_dim=128, hidden_dim=128,
                    n_layers=2, nerf_hidden_size=8, nerf_mlp_ratio=1, nerf_depth=1, nerf_max_freqs=2, nerf_tile_size=0,
                    nerf_final_head_type="linear", nerf_embedder_dtype=torch.float32, use_x0=False,
                    use_sequential_txt_ids=False)
UNET = models.UNET | dict(model_channels=64, context_dim=WIDTH, use_linear_in_transformer=True, adm_in_channels=2816,
                    num_classes="sequential", channel_mult=[1, 2], num_res_blocks=[1, 1], transformer_depth=[1, 1],
                    transformer_depth_output=[0, 0, 1, 0], transformer_depth_middle=2)
SD3 = dict(in_channels=16, patch_size=2, depth=3, input_size=None, adm_in_channels=2048, num_patches=64,
           pos_embed_max_size=8, pos_embed_scaling_factor=None, qk_norm="rms", x_block_self_attn_layers=[],
           context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": WIDTH, "out_features": 192}})
ANIMA = dict(image_model="anima", max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16,
             patch_spatial=2, patch_temporal=1, model_channels=128, num_heads=1, num_blocks=3,
             crossattn_emb_channels=WIDTH, pos_emb_cls="rope3d", pos_emb_learnable=True, use_adaln_lora=True,
             adaln_lora_dim=32, rope_enable_fps_modulation=False)
LTXAV = dict(image_model="ltxav", num_layers=3, attention_head_dim=64, num_attention_heads=2, cross_attention_dim=128,
             audio_attention_head_dim=32, audio_num_attention_heads=2, audio_cross_attention_dim=64,
             caption_channels=WIDTH, connector_attention_head_dim=64, connector_num_attention_heads=2,
             rope_type="split", use_middle_indices_grid=True, causal_temporal_positioning=True)
H3 = dict(image_model="minimax_h3", hidden_size=128, num_layers=3, num_attention_heads=1, ffn_hidden_size=128,
          text_dim=WIDTH, time_embed_hidden_size=128, time_embed_dim=64)

FAMILIES = {
    "wan": Family("WAN21_T2V", WAN, [(16, 3, 4, 4)]),
    "wan_i2v": Family("WAN21_I2V", WAN | dict(model_type="i2v", in_dim=36, dim=160), [(16, 3, 4, 4)]),
    "wan_causal": Family("WAN21_CausalAR_T2V", WAN, [(16, 3, 4, 4)], sampler="ar_video"),
    "wan_animate2": Family("WAN_Animate2", WAN | dict(model_type="animate2", in_dim=36), [(16, 3, 4, 4)],
                           lambda: {"pose_video_latent": noise(1, 16, 2, 4, 4)}),
    "flux": Family("Flux", FLUX, [(16, 8, 8)], lambda: {"pooled_output": noise(1, 768)}),
    "flux2_edit": Family("Flux2", FLUX2, [(128, 4, 4)], lambda: {"reference_latents": [noise(1, 128, 4, 2)]}),
    "radiance": Family("ChromaRadiance", RADIANCE, [(3, 96, 96)]),
    "pixels": Family("ChromaRadiance", RADIANCE, [(3, 96, 96)], flow=True),
    "unet": Family("SDXL", UNET, [(4, 8, 8)], lambda: {"pooled_output": noise(1, 1280)}),
    "sd3": Family("SD3", SD3, [(16, 8, 8)], lambda: {"pooled_output": noise(1, 2048)}),
    "qwen": Family("QwenImage", models.DIRECT["qwen"][1] | dict(joint_attention_dim=WIDTH), [(16, 1, 8, 8)]),
    "zimage": Family("ZImage", models.DIRECT["zimage"][1] | dict(cap_feat_dim=WIDTH), [(16, 8, 8)]),
    "anima": Family("Anima", ANIMA, [(16, 1, 8, 8)]),
    "ltxav": Family("LTXAV", LTXAV, [(128, 3, 2, 2), (8, 12, 16)], lambda: {"unprocessed_ltxav_embeds": True}),
    "h3": Family("MiniMaxH3", H3, [(24, 2, 4, 4), (32, 2, 8)]),
}
# fmt: on


def _skeleton(family):
    kind, given = FAMILIES[family][:2]
    config = getattr(comfy.supported_models, kind)(dict(given))
    config.set_inference_dtype(torch.float32, None)
    with pytest.MonkeyPatch.context() as patch:  # Anima's text adapter has a fixed, large size, and is not called here
        patch.setattr(comfy.ldm.anima.model, "LLMAdapter", torch.nn.Identity)
        return config.get_model({}, device=torch.device("cpu")).requires_grad_(False)


def _on_the_int8_grid(weight):
    """One scale for the whole tensor, which every row reaches at every tap. So int8 with any such scales is exact."""
    scale = 3 * weight.std() / 127
    codes = (weight / scale).round().clamp(-127, 127)
    for shift in range(0, weight.shape[1], len(weight)):  # in every channel, or one would pass for an outlier
        codes[torch.arange(len(weight)), (torch.arange(len(weight)) + shift) % weight.shape[1]] = 127
    return codes * scale


@functools.cache
def weights_of(family, seed=0):
    weights = models.random_weights(_skeleton(family).diffusion_model, torch.float32, seed)
    return {name: _on_the_int8_grid(w) if name.endswith(".weight") and w.ndim > 1 else w for name, w in weights.items()}


def load(family, device, seed=0, disable_dynamic=False):
    """As a stock loader does: with the host's choice of patcher, and a way to load it again."""
    model = _skeleton(family)
    model.diffusion_model.load_state_dict(weights_of(family, seed))
    if FAMILIES[family].flow:
        model.model_sampling = comfy.model_base.model_sampling(model.model_config, comfy.model_base.ModelType.FLOW)
    comfy.model_management.archive_model_dtypes(model)
    kind = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = kind(model, device, torch.device("cpu"))
    patcher.cached_patcher_init = (load, (family, device, seed))
    return patcher


def prompt(family, seed, **extra):
    return [[noise(1, 12, FAMILIES[family].width, seed=seed), FAMILIES[family].conditioning() | extra]]


def predictions(model, family, lingering=False, steps=2, cfg=2.0, batch=1, conditioning=None, **options):
    """What the model predicts on each step, less the step's input.

    If `lingering`, each of the first two steps is followed by one that hardly moves. A step cache can skip that with no
    error to speak of, so that its mistakes do not hide in its approximation.
    """
    parts = [torch.zeros(batch, *shape) for shape in FAMILIES[family].latents]
    latent = parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)
    sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps + lingering)
    if lingering:
        sigmas = torch.stack([sigmas[0], sigmas[0] * (1 - 1e-6), sigmas[1], sigmas[1] * (1 - 1e-6), *sigmas[2:]])
    seen = []

    def flat(value):
        return torch.cat([part.flatten() for part in (value.unbind() if value.is_nested else [value])])

    comfy.sample.sample_custom(
        model,
        comfy.sample.prepare_noise(latent, 0),
        cfg,
        comfy.samplers.ksampler(FAMILIES[family].sampler),
        sigmas,
        *(prompt(family, seed, **conditioning or {}) for seed in (1, 2)),
        latent,
        callback=lambda step, denoised, x, total: seen.append(flat(denoised) - flat(x)),
        disable_pbar=True,
        seed=0,
        **options,
    )
    return torch.cat(seen)
