"""Every family of the manual's table, small, with random weights, at any size."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from . import models
from .stock import families as stock
from .stock.families import WIDTH, noise

# isort: split
import comfy.ldm.anima.model
import comfy.model_patcher
import comfy.sample
import comfy.supported_models

from comfyui_quench.nodes.host.measuring.latents import joined, streams_of


class Family(NamedTuple):
    title: str
    kind: str  # in comfy.supported_models
    config: dict
    latents: Callable[[int], list[tuple[int, ...]]]  # for a side, without the batch
    extra: Callable[[int, int], dict] = lambda side, tokens: {}  # of the conditioning
    width: int = WIDTH


def _image(channels):
    return lambda side: [(channels, side, side)]


def _video(channels, frames=2):
    return lambda side: [(channels, frames, side, side)]


def _pooled(width):
    return lambda *_: {"pooled_output": noise(1, width)}


def _reference(*shape, **more):
    return lambda side, _: {"reference_latents": [noise(1, *shape, side, side - 2)], **more}


def _masked(_, tokens):
    return {"attention_mask": torch.ones(1, tokens, dtype=torch.long)}


def _vace(side, _):
    mask = torch.ones(1, 64, 2, side, side)
    return {"vace_frames": [noise(1, 32, 2, side, side)], "vace_mask": [mask], "vace_strength": [1.0]}


# fmt: off
H3 = stock.H3 | dict(num_attention_heads=2, text_dim=192)
LTX23 = stock.LTXAV | dict(cross_attention_adaln=True, apply_gated_attention=True, caption_proj_before_connector=True,
        caption_projection_first_linear=False, connector_apply_gated_attention=True,
        audio_connector_attention_head_dim=32)
QWEN = stock.FAMILIES["qwen"].config
KREA2 = dict(image_model="krea2", features=256, heads=2, kvheads=1, layers=3, txtdim=128, txtheads=1, txtkvheads=1,
        txtlayers=12)
HUNYUAN = dict(image_model="hunyuan_video", in_channels=65, out_channels=32, patch_size=[1, 1, 1], vec_in_dim=None,
        axes_dim=[16, 56, 56], meanflow=False, context_in_dim=WIDTH, hidden_size=128, mlp_ratio=1.0, num_heads=1,
        depth=3, depth_single_blocks=0, theta=256, qkv_bias=True, byt5=True, guidance_embed=False,
        use_cond_type_embedding=True, vision_in_dim=1152, meanflow_sum=True)
ACE = dict(audio_model="ace1.5", hidden_size=128, num_heads=2, num_kv_heads=1, head_dim=64, intermediate_size=256,
        num_dit_layers=4, num_lyric_layers=2, num_timbre_layers=2, text_hidden_dim=WIDTH, encoder_hidden_size=128,
        encoder_intermediate_size=256, encoder_num_heads=2, fsq_dim=128)
_h3 = lambda side: [(24, 2, side, side), (32, 2, side + 3)]  # noqa: E731
_ltx = lambda side: [(128, 3, side - 3, side - 5), (8, 2 * side + 1, 16)]  # noqa: E731
_raw = lambda *_: {"unprocessed_ltxav_embeds": True}  # noqa: E731

FAMILIES = {
    "h3": Family("MiniMax H3", "MiniMaxH3", H3, _h3, width=192),
    "h3_curves": Family("MiniMax H3", "MiniMaxH3", H3 | dict(adaln_curve_grid=65, time_embed_dim=8), _h3, width=192),
    "ltx2": Family("LTX-2 and 2.3", "LTXAV", stock.LTXAV, _ltx, _raw),
    "ltx23": Family("LTX-2 and 2.3", "LTXAV", LTX23, _ltx, _raw, 192),
    "zimage": Family("Z-Image", "ZImage", stock.FAMILIES["zimage"].config, _image(16)),
    "wan": Family("Wan 2.1 and 2.2, VACE", "WAN21_T2V", stock.WAN, _video(16)),
    "wan_5b": Family("Wan 2.1 and 2.2, VACE", "WAN22_T2V", stock.WAN | dict(in_dim=48, out_dim=48), _video(48)),
    "vace": Family("Wan 2.1 and 2.2, VACE", "WAN21_Vace",
        stock.WAN | dict(model_type="vace", num_layers=4, vace_layers=2, vace_in_dim=96), _video(16), _vace),
    "animate": Family("Wan Animate", "WAN22_Animate", stock.WAN | dict(model_type="animate", in_dim=36, num_layers=5),
        _video(16), lambda side, _: {"pose_video_latent": noise(1, 16, 1, side, side)}),
    "krea2": Family("Krea 2", "Krea2", KREA2, _video(16, 1), width=12 * 128),
    "qwen_edit": Family("Qwen-Image, Edit, 2511", "QwenImage", QWEN, _video(16, 1), _reference(16, 1)),
    "qwen_2511": Family("Qwen-Image, Edit, 2511", "QwenImage", QWEN | dict(default_ref_method="index_timestep_zero"),
        _video(16, 1), _reference(16, 1)),
    "flux2": Family("Flux.2", "Flux2", stock.FLUX2, _image(128)),
    "flux2_edit": Family("Flux.2", "Flux2", stock.FLUX2, _image(128), _reference(128)),
    "flux": Family("Flux.1", "Flux", stock.FLUX, _image(16), _pooled(768)),
    "hunyuan": Family("HunyuanVideo 1.5", "HunyuanVideo15", HUNYUAN, _video(32),
        lambda *_: {"pooled_output": None, "conditioning_byt5small": noise(1, 9, 1472)}),
    "anima": Family("Anima", "Anima", stock.ANIMA, _video(16, 1)),
    "ideogram4": Family("Ideogram 4", "Ideogram4", dict(image_model="ideogram4", num_layers=3, num_attention_heads=1,
        intermediate_size=256, adaln_dim=64, llm_features_dim=WIDTH), _image(128)),
    "sd3": Family("SD3", "SD3", stock.SD3 | dict(num_patches=1024, pos_embed_max_size=32, x_block_self_attn_layers=[0]),
        _image(16), _pooled(2048)),
    "sdxl": Family("SDXL", "SDXL", stock.UNET, _image(4), _pooled(1280)),
    "ace": Family("ACE-Step 1.5", "ACEStep15", ACE, lambda side: [(64, 10 * side)],
        lambda _, tokens: {"conditioning_lyrics": noise(1, tokens + 3, WIDTH)}),
    "ltxv": Family("LTX-Video", "LTXV", dict(image_model="ltxv", num_layers=3, num_attention_heads=3,
        cross_attention_dim=192, caption_channels=WIDTH), _video(128), _masked),
    "kandinsky5": Family("Kandinsky 5", "Kandinsky5", dict(image_model="kandinsky5", in_text_dim=WIDTH, model_dim=128,
        ff_dim=256, time_dim=64, num_text_blocks=1, num_visual_blocks=12), _video(16), _pooled(768)),
    "omnigen2": Family("OmniGen2", "Omnigen2", dict(image_model="omnigen2", hidden_size=192, num_layers=3,
        num_refiner_layers=1, num_attention_heads=2, num_kv_heads=1, text_feat_dim=WIDTH), _image(16), _masked),
    "ernie": Family("ERNIE-Image", "ErnieImage", dict(image_model="ernie", hidden_size=128, num_attention_heads=1,
        num_layers=3, ffn_hidden_size=256, text_in_dim=WIDTH), _image(128)),
    "cogvideo": Family("CogVideoX", "CogVideoX_T2V", dict(image_model="cogvideox", num_attention_heads=2, num_layers=3,
        time_embed_dim=64, text_embed_dim=WIDTH, use_rotary_positional_embeddings=True), _video(16)),
    "auraflow": Family("AuraFlow", "AuraFlow", dict(dim=128, n_layers=5, n_double_layers=2, n_heads=2,
        global_conddim=128, cond_seq_dim=WIDTH), _image(4)),
    "stable_audio": Family("Stable Audio", "StableAudio", dict(audio_model="dit1.0", embed_dim=1536, depth=2),
        lambda side: [(64, 5 * side)], width=768),
}
# fmt: on


def skeleton(family):
    _, kind, given, *_ = FAMILIES[family]
    config = getattr(comfy.supported_models, kind)(dict(given))
    config.unet_config |= given  # some classes put their own sizes first
    config.set_inference_dtype(torch.float32, None)
    with pytest.MonkeyPatch.context() as patch:  # Anima's text adapter has a fixed, large size, and is not called here
        patch.setattr(comfy.ldm.anima.model, "LLMAdapter", torch.nn.Identity)
        if kind == "StableAudio":  # it loads these two from the file
            blank = {"embedder.embedding.0.weights": noise(128), "embedder.embedding.1.bias": torch.zeros(768)}
            blank["embedder.embedding.1.weight"] = noise(768, 257) / 16
            parts = (f"conditioner.conditioners.seconds_{part}." for part in ("start", "total"))
            return config.get_model({part + name: value for part in parts for name, value in blank.items()})
        return config.get_model({}, device=torch.device("cpu"))


@functools.lru_cache(maxsize=2)
def weights(family):
    with torch.inference_mode(False):
        slots = skeleton(family).diffusion_model
        found = models.random_weights(slots, torch.float32)
        kept = {n: w for n, w in slots.state_dict().items() if not w.is_floating_point() or n.endswith("kernel")}
        if family == "krea2":  # its norms add the 1 themselves
            found |= {name: value - 1 for name, value in found.items() if name.endswith(".scale")}
        # Random weights follow the time embedding's fastest waves, which trained ones do not.
        for name in (name for name in found if name.endswith("timestep_embedder.linear_1.weight")):
            found[name].view(-1, 2, found[name].shape[1] // 2)[:, :, :90] = 0
        return found | kept


def lora(family):
    in_lists = {name: w for name, w in weights(family).items() if re.search(r"(blocks|layers)\.\d", name)}
    return models.lora_tensors(in_lists, size=0.3, anywhere=True)


def build(family):
    model = skeleton(family).requires_grad_(False)
    model.diffusion_model.load_state_dict(weights(family))
    model.zoo_family = family
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def prompt(model, seed=1, side=8, tokens=24):
    family = FAMILIES[model.model.zoo_family]
    return [[noise(1, tokens, family.width, seed=seed), family.extra(side, tokens)]]


def latent(model, side=8, held=None):
    """`held` has a 1 for each stream that a mask holds still, or a 0.5 where it holds the stream's first frame."""
    shapes = [(1, *shape) for shape in FAMILIES[model.model.zoo_family].latents(side)]
    if held is None:
        return {"samples": joined([torch.zeros(shape) for shape in shapes])}
    masks = [torch.ones(shape) for shape in shapes]
    for mask, share in zip(masks, held, strict=True):
        mask[:, :, : {0: 0, 0.5: 1, 1: None}[share]] = 0
    return {"samples": joined([noise(*shape) for shape in shapes]), "noise_mask": joined(masks)}


def streams(model, steps=2, cfg=1.0, side=8, tokens=24, held=None):
    given = latent(model, side, held)
    prompts, start = (prompt(model, seed, side, tokens) for seed in (1, 2)), given["samples"]
    options = dict(noise_mask=given.get("noise_mask"), disable_pbar=True, seed=0)
    settings = steps, cfg, "euler", "simple"
    return streams_of(
        comfy.sample.sample(model, comfy.sample.prepare_noise(start, 0), *settings, *prompts, start, **options)
    )


def sample(model, **options):
    return torch.cat([stream.flatten() for stream in streams(model, **options)])
