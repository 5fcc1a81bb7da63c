"""Small random-weight models of ComfyUI's own classes, and ways to sample them. They prove plumbing, not quality."""

import functools
import json

import torch
from safetensors.torch import save_file

from .host import require_host

require_host()

import comfy.controlnet  # noqa: E402
import comfy.ldm.flux.controlnet  # noqa: E402
import comfy.model_management  # noqa: E402
import comfy.model_patcher  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402

from comfyui_quench.nodes import QuenchCompile, QuenchQuantize, QuenchReport  # noqa: E402

# fmt: off
TEXT_DIM = 1024  # the width of the stock LotusConditioning output: no text encoder needed

FLUX = dict(image_model="flux", in_channels=16, out_channels=16, patch_size=2, hidden_size=128, num_heads=1,
            context_in_dim=TEXT_DIM, vec_in_dim=768, mlp_ratio=4.0, depth=3, depth_single_blocks=3,
            axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, guidance_embed=True, txt_ids_dims=[])
WAN = dict(image_model="wan2.1", model_type="t2v", dim=128, num_heads=1, ffn_dim=512, num_layers=3,
           in_dim=16, out_dim=16, text_dim=TEXT_DIM)
UNET = dict(use_checkpoint=False, image_size=32, use_spatial_transformer=True, legacy=False, in_channels=4,
            out_channels=4, model_channels=320, use_temporal_attention=False, use_temporal_resblock=False)
CHROMA = {k: v for k, v in FLUX.items() if k != "guidance_embed"} | dict(
    image_model="chroma", in_channels=64, out_channels=64, in_dim=64, vec_in_dim=None)
LUMINA = dict(image_model="lumina2", patch_size=2, in_channels=16, cap_feat_dim=TEXT_DIM, n_layers=1, qk_norm=True)
ZIMAGE = LUMINA | dict(axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0,
                       ffn_dim_multiplier=8 / 3, z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32)

# family -> (class in comfy.supported_models, unet_config); these survive detection
LOADABLE = {
    "flux": ("Flux", FLUX),
    "wan": ("WAN21_T2V", WAN),
    "sd15": ("SD15", UNET | dict(context_dim=768, use_linear_in_transformer=False, adm_in_channels=None,
             channel_mult=[1, 1], num_res_blocks=[1, 1], transformer_depth=[1, 0],
             transformer_depth_output=[1, 1, 0, 0], transformer_depth_middle=-2)),
    "sdxl": ("KOALA_700M", UNET | dict(context_dim=2048, use_linear_in_transformer=True, adm_in_channels=2816,
             num_classes="sequential", channel_mult=[1, 1, 1], num_res_blocks=[1, 1, 1],
             transformer_depth=[0, 2, 5], transformer_depth_output=[0] * 6, transformer_depth_middle=-2)),
    "qwen": ("QwenImage", dict(image_model="qwen_image", in_channels=64, num_layers=1)),
    "chroma": ("Chroma", CHROMA | dict(hidden_size=3072, num_heads=24, out_dim=3072, hidden_dim=5120, n_layers=5,
               depth=1, depth_single_blocks=0)),
    "lumina2": ("Lumina2", LUMINA | dict(dim=2304, n_heads=24, n_kv_heads=8, axes_dims=[32, 32, 32],
                axes_lens=[300, 512, 512])),
    "zimage": ("ZImage", ZIMAGE | dict(dim=3840, n_heads=30, n_kv_heads=30)),
}
# these do not survive detection, but the host's classes build and sample them
DIRECT = LOADABLE | {
    "qwen": ("QwenImage", dict(image_model="qwen_image", in_channels=64, num_layers=3, num_attention_heads=1,
             joint_attention_dim=TEXT_DIM)),
    "chroma": ("Chroma", CHROMA | dict(out_dim=128, hidden_dim=128, n_layers=2)),
    "lumina2": ("Lumina2", LUMINA | dict(dim=192, n_heads=2, n_kv_heads=1, axes_dims=[32, 32, 32], n_layers=3)),
    "zimage": ("ZImage", ZIMAGE | dict(dim=256, n_heads=2, n_kv_heads=2, n_layers=3)),
    "seedvr2": ("SeedVR2", dict(image_model="seedvr2", vid_dim=128, heads=1, num_layers=4, mm_layers=2,
                norm_eps=1e-5, mlp_type="swiglu", vid_out_norm=True)),
}
# fmt: on
FAMILIES = list(DIRECT)
CONTEXT_WIDTH = {"sd15": 768, "sdxl": 2048, "seedvr2": 5120}


def skeleton(spec, dtype, device):
    config = getattr(comfy.supported_models, spec[0])(dict(spec[1]))
    config.set_inference_dtype(dtype, None)
    return config.get_model({}, device=torch.device(device))


def random_weights(module, dtype, seed=0):
    """The host leaves weights uninitialised. These keep activations near unit size."""
    rng = torch.Generator().manual_seed(seed)
    out = {}
    for name, slot in module.state_dict().items():
        value = torch.randn(slot.shape, generator=rng)
        if slot.ndim == 1 and name.endswith((".weight", ".scale")):
            value = 1 + 0.1 * value
        elif name.endswith(".weight"):
            value *= slot[0].numel() ** -0.5
        else:
            value *= 0.02
        out[name] = value.to(dtype)
    return out


@functools.cache
def _weights(family, dtype):
    with torch.inference_mode(False):
        return random_weights(skeleton(DIRECT[family], dtype, "meta").diffusion_model, dtype)


def build(family="flux", dtype=torch.float32):
    model = skeleton(DIRECT[family], dtype, "cpu")
    model.diffusion_model.load_state_dict(_weights(family, dtype))
    model.requires_grad_(False)
    model.test_family = family
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def lora_tensors(weights, seed=1, rank=4, size=0.15, only="", anywhere=False):
    """A LoRA file's contents for the linear and conv weights in blocks whose names contain `only`."""
    rng, out = torch.Generator().manual_seed(seed), {}
    for name, w in weights.items():
        in_block = anywhere or "blocks." in name or name.startswith("layers.")
        if w.ndim in (2, 4) and in_block and name.endswith(".weight") and only in name:
            stem = "diffusion_model." + name.removesuffix(".weight")
            down = torch.randn(rank, *w.shape[1:], generator=rng) * w.shape[1:].numel() ** -0.5
            up = torch.randn(w.shape[0], rank, *[1] * (w.ndim - 2), generator=rng) * size * (4 / rank) ** 0.5
            out |= {stem + ".lora_down.weight": down, stem + ".lora_up.weight": up}
    assert out
    return out


def make_lora(family="flux", **options):
    return lora_tensors(_weights(family, torch.float32), **options)


def with_lora(model, tensors, strength=1.0):
    return comfy.sd.load_lora_for_models(model, None, tensors, strength, 0)[0]


def flux_controlnet(size=16):
    config = FLUX | dict(depth=2, depth_single_blocks=1, dtype=torch.float32, operations=comfy.ops.manual_cast)
    network = comfy.ldm.flux.controlnet.ControlNetFlux(latent_input=True, **config)
    network.load_state_dict(random_weights(network, torch.float32))
    return comfy.controlnet.ControlNet(
        network, compression_ratio=1, load_device=torch.device("cpu"), extra_conds=["y", "guidance"]
    ).set_cond_hint(torch.randn(1, 16, size, size))


def write_files(family, folder):
    """A diffusion model and a LoRA that the stock loaders accept, under a models folder."""
    weights = random_weights(skeleton(LOADABLE[family], torch.bfloat16, "meta").diffusion_model, torch.bfloat16)
    # Wan's text width is not read from the tensors, but header metadata overrides it.
    meta = {"config": json.dumps({"transformer": {"text_dim": TEXT_DIM}})} if family == "wan" else None
    for name, tensors in (
        (f"diffusion_models/tiny_{family}", weights),
        (f"loras/tiny_{family}", lora_tensors(weights)),
    ):
        path = folder / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, str(path), metadata=meta)
    return folder / f"diffusion_models/tiny_{family}.safetensors"


def quantize(model, weights_dtype="int8", **options):
    return QuenchQuantize.execute(model, weights_dtype=weights_dtype, **options).result[0]


def compiled(model, **options):
    return QuenchCompile.execute(model, **options).result[0]


def report(model):
    return json.loads(QuenchReport.execute(model).result[0])


def sample(model, seed=0, steps=2, cfg=1.0, size=16, tokens=40, batch=1, positive=None, negative=None, **options):
    """The stock sampler's result. `positive` and `negative` are extra entries for the conditioning."""
    family = getattr(model.model, "test_family", None)
    latent_format = model.get_model_object("latent_format")
    size = (size // 2,) * 2 if family in ("sd15", "sdxl") else (size, size) if isinstance(size, int) else size
    frames = (1,) * (latent_format.latent_dimensions - 2)
    latent = torch.zeros(batch, latent_format.latent_channels, *frames, *size)
    rng = torch.Generator().manual_seed(100)

    def conditioning(extra):
        width = model.model.model_config.unet_config.get("context_dim") or CONTEXT_WIDTH.get(family, TEXT_DIM)
        entries = {"pooled_output": torch.randn(1, 1280 if width == 2048 else 768, generator=rng)}
        if family == "seedvr2":
            entries["condition"] = torch.randn(batch, 17, *frames, *size, generator=rng)
        return [[torch.randn(1, tokens, width, generator=rng), entries | (extra or {})]]

    noise = comfy.sample.prepare_noise(latent, seed)
    conds = conditioning(positive), conditioning(negative)
    options = {"sampler_name": "euler", "scheduler": "simple", "disable_pbar": True, "seed": seed} | options
    sampler, scheduler = options.pop("sampler_name"), options.pop("scheduler")
    return comfy.sample.sample(model, noise, steps, cfg, sampler, scheduler, *conds, latent, **options)


def decoded(model):
    """A float MODEL that holds what the quantized weights decode to."""
    twin = build(model.model.test_family)
    twin.model.load_state_dict({key: value * 1 for key, value in model.model.state_dict().items()})
    return twin
