"""How each family of models is sampled, and what its text encoders and VAE are called."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...errors import QuenchError
from .values import choice


class Component(NamedTuple):
    """A text encoder or a VAE, as a single file."""

    usual: str  # its name in ComfyUI's templates
    pattern: str  # matches the other names under which it is published


class Preset(NamedTuple):
    name: str
    classes: tuple[str, ...]  # ComfyUI's. Their subclasses take other inputs, such as a picture
    called: str  # matches its files, repositories and diffusers classes
    clip_type: str
    encoders: tuple[Component, ...]
    vae: Component
    latent: str = "EmptySD3LatentImage"
    guidance: str = "cfg"  # `embedded`: an input of the model, with no negative pass. `none`: distilled away
    frame_step: int = 0  # a video has `fewest_frames` more than a multiple of this
    pixel_step: int = 8
    sampler: str = "euler"
    scheduler: str = "simple"
    fewest_frames: int = 1
    fps: float | None = None  # the only rate at which its sound fits
    audio_vae: Component | None = None


UNET_LATENT = "EmptyLatentImage"
H3, LTX2, WAN_PAIR = "h3", "ltx2", "wan22"
NOISE_LEVEL = re.compile(r"(high|low)(?=.?noise)", re.IGNORECASE)  # in the names of Wan 2.2's two files
KLEIN_9B_TEXT = 3 * 4096  # it reads three layers of Qwen3 8B

_T5 = Component("t5xxl_fp16.safetensors", r"(?<!um)t5.{0,6}xxl")
_UMT5 = Component("umt5_xxl_fp8_e4m3fn_scaled.safetensors", "umt5")
_CLIP_L, _CLIP_G = (
    Component("clip_l.safetensors", r"clip.?l(?![a-z])"),
    Component("clip_g.safetensors", r"clip.?g(?![a-z])"),
)
_FLUX_VAE = Component("ae.safetensors", r"^ae\b|flux(?!.?2).*ae")

# fmt: off
_WAN = Preset("wan", ("WAN21_T2V", "WAN21_Vace"), r"\bwan", "wan", (_UMT5,),
              Component("wan_2.1_vae.safetensors", r"wan.?2.?1"), "EmptyHunyuanLatentVideo", frame_step=4,
              sampler="uni_pc")
_FLUX = Preset("flux", ("Flux",), "flux", "flux", (_CLIP_L, _T5), _FLUX_VAE, guidance="embedded")

# A name goes to the first family that it matches.
FAMILIES = {family.name: family for family in (
    Preset(H3, ("MiniMaxH3",), r"minimax.?h3|\bh3\b", "minimax",
           (Component("qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors", r"qwen.?3.?vl.?32b"),),
           Component("minimax_h3_video_vae_int8_convrot.safetensors", "h3.*video"), "EmptyMiniMaxH3LatentAV", "none",
           frame_step=17, pixel_step=32, sampler="res_multistep", fewest_frames=5, fps=24,
           audio_vae=Component("minimax_h3_audio_vae_fp32.safetensors", "h3.*audio")),
    Preset(LTX2, ("LTXAV",), r"ltx.?2", "ltxv",
           (Component("gemma4-12b-with-proj-ltx-2.5-comfy-int8-convrot.safetensors", "gemma.*ltx"),),
           Component("ltx-2.5-video-vae-bf16.safetensors", "ltx.?2.*video"), "EmptyLTXVLatentVideo", frame_step=8,
           pixel_step=32, audio_vae=Component("ltx-2.5-audio-vae-bf16.safetensors", "ltx.?2.*audio")),
    _WAN._replace(name=WAN_PAIR, classes=(), called=r"wan.*((high|low).?noise|a14b)", sampler="euler"),
    _WAN._replace(name="wan_5b", classes=("WAN22_T2V",), called=r"wan.*\b(ti2v|5b)", pixel_step=16,
                  vae=Component("wan2.2_vae.safetensors", r"wan.?2.?2")),
    _WAN,
    Preset("chroma", ("Chroma",), "chroma", "chroma", (_T5,), _FLUX_VAE),
    Preset("flux2", ("Flux2",), r"flux.?2", "flux2", (Component("mistral_3_small_flux2_bf16.safetensors", "mistral"),),
           Component("flux2-vae.safetensors", r"flux.?2"), "EmptyFlux2LatentImage", guidance="embedded", pixel_step=16),
    _FLUX._replace(name="flux_schnell", classes=("FluxSchnell",), called="schnell", guidance="none"),
    _FLUX,
    Preset("qwen_image", ("QwenImage",), "qwen", "qwen_image",
           (Component("qwen_2.5_vl_7b_fp8_scaled.safetensors", r"qwen.?2.?5.?vl"),),
           Component("qwen_image_vae.safetensors", "qwen.?image")),
    Preset("z_image", ("ZImage",), r"\bz.?image", "lumina2", (Component("qwen_3_4b.safetensors", r"qwen.?3.?4b"),),
           _FLUX_VAE),
    Preset("sdxl", ("SDXL", "SSD1B", "Segmind_Vega", "KOALA_700M", "KOALA_1B"), r"(sd|diffusion).?xl", "sdxl",
           (_CLIP_L, _CLIP_G), Component("sdxl_vae.safetensors", r"sd.?xl"), UNET_LATENT, scheduler="normal"),
    Preset("sd15", ("SD15",), r"sd.?1.?5|stable.?diffusion|\bv1.5", "stable_diffusion", (_CLIP_L,),
           Component("vae-ft-mse-840000-ema-pruned.safetensors", "ft.(mse|ema)"), UNET_LATENT, scheduler="normal"),
)}
# fmt: on


def named(name: str) -> Preset:
    return FAMILIES[choice(FAMILIES, {"qwen": "qwen_image", "flux1": "flux"})("model_family", name)]


def klein(large: bool) -> Preset:
    """FLUX.2 Klein. Each size refuses the text encoder of the other."""
    own, other = ("8b", "4b") if large else ("4b", "8b")
    encoder = Component(f"qwen_3_{own}.safetensors", f"qwen.?3(?!.?{other})")
    return FAMILIES["flux2"]._replace(guidance="cfg", encoders=(encoder,))


def ltx2_checkpoint() -> Preset:
    """LTX-2 and 2.3 in one file, with both VAEs and the text encoder's projection."""
    return FAMILIES[LTX2]._replace(encoders=(Component("gemma_3_12B_it_fp4_mixed.safetensors", r"gemma.?3.?12b"),))


def of_class(host_class: str, model: str) -> Preset:
    if family := next((family for family in FAMILIES.values() if host_class in family.classes), None):
        return family
    raise QuenchError(
        f"model_path: {model} is a {host_class}, for which there is no workflow here. If it samples from text alone, "
        f"like one of {', '.join(FAMILIES)}, set model_family to that. Otherwise use the nodes in a workflow."
    )


def guessed(*names: str) -> Preset | None:
    """From the first name that tells."""
    words = (name.lower().replace("_", " ") for name in names)
    return next((family for name in words for family in FAMILIES.values() if re.search(family.called, name)), None)
