"""A tiny diffusers model of each family, as a float or SDNQ folder, and its output beside the native model's."""

import json
from typing import NamedTuple

import torch

from .checkpoints import need_sdnq
from .host import require_host

require_host()

import comfy.model_management  # noqa: E402

TEXT, TOKENS, SIDE = 48, 9, 12

_HEADS = dict(attention_head_dim=32, num_attention_heads=2)
_FLUX = dict(_HEADS, num_layers=2, num_single_layers=2, joint_attention_dim=TEXT, axes_dims_rope=(8, 12, 12))
_WAN = dict(_HEADS, text_dim=TEXT, ffn_dim=96, num_layers=2)


class Case(NamedTuple):
    diffusers_class: str
    config: dict
    host_class: str


# The host has Chroma only at its published depths, and Z-Image only from a width of 1024.
# fmt: off
CASES = {
    "flux": Case("FluxTransformer2DModel", dict(_FLUX, pooled_projection_dim=32, guidance_embeds=True), "Flux"),
    "schnell": Case("FluxTransformer2DModel", dict(_FLUX, pooled_projection_dim=32), "FluxSchnell"),
    "flux2": Case("Flux2Transformer2DModel", dict(_FLUX, axes_dims_rope=(8, 8, 8, 8)), "Flux2"),
    "chroma": Case("ChromaTransformer2DModel",
                   dict(_FLUX, num_attention_heads=1, num_layers=19, num_single_layers=38, approximator_hidden_dim=96,
                        approximator_layers=2), "Chroma"),
    "qwen": Case("QwenImageTransformer2DModel",
                 dict(_HEADS, num_layers=2, joint_attention_dim=TEXT, axes_dims_rope=(8, 12, 12)), "QwenImage"),
    "wan": Case("WanTransformer3DModel", _WAN, "WAN21_T2V"),
    "wan_image": Case("WanTransformer3DModel", dict(_WAN, in_channels=36, image_dim=1280, added_kv_proj_dim=64),
                      "WAN21_I2V"),
    "zimage": Case("ZImageTransformer2DModel",
                   dict(dim=1024, n_layers=1, n_refiner_layers=1, n_heads=8, n_kv_heads=8, cap_feat_dim=TEXT),
                   "ZImage"),
    "sdxl": Case("UNet2DConditionModel",
                 dict(block_out_channels=(32, 64, 64), layers_per_block=1, transformer_layers_per_block=(1, 1, 2),
                      down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
                      up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
                      attention_head_dim=(1, 2, 2), cross_attention_dim=TEXT, use_linear_projection=True,
                      addition_embed_type="text_time", addition_time_embed_dim=8,
                      projection_class_embeddings_input_dim=80), "SDXL"),
}
# fmt: on


def randomized(model):
    """Norms start at one and some layers at zero, which would hide a mixed-up key."""
    generator = torch.Generator().manual_seed(0)
    for name, value in model.named_parameters():
        noise = torch.randn(value.shape, generator=generator)
        vector = value.numel() == max(value.shape)
        scale = vector and name.endswith(("weight", "gamma"))
        value.data = 1 + 0.2 * noise if scale else noise * (0.1 if vector else value[0].numel() ** -0.5)
    return model.eval().requires_grad_(False)


def tiny(family, **changes):
    import diffusers

    return randomized(getattr(diffusers, CASES[family].diffusers_class)(**CASES[family].config | changes))


def write_float(folder, model, **options):
    model.save_pretrained(folder, **options)
    return model


def write_sdnq(folder, model, **settings):
    """Returns the model that sdnq loads from the folder."""
    sdnq = need_sdnq()
    from sdnq.loader import load_sdnq_model, save_sdnq_model

    settings = {"dequantize_fp32": True, "minimum_allowed_numel": 0, "svd_steps": 1, "svd_rank": 4} | settings
    with torch.inference_mode(False), torch.no_grad():
        save_sdnq_model(sdnq.sdnq_post_load_quant(model, quantization_config=sdnq.SDNQConfig(**settings)), str(folder))
        options = dict(dtype=torch.float32, dequantize_fp32=True, use_quantized_matmul=False)
        loaded = load_sdnq_model(str(folder), model_cls=type(model), **options).eval()
        # sdnq cannot turn the int8 activations of a convolution off, but it can decode the layer.
        return sdnq.dequantizer.dequantize_sdnq_model(loaded) if settings.get("use_quantized_matmul_conv") else loaded


def make_pipeline(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": name}))
    return folder


def outputs(family, patcher, reference):
    """What the MODEL predicts through the host's apply_model, and what the diffusers model does."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    model = patcher.model
    frames = {"qwen": (1,), "wan": (2,), "wan_image": (2,)}.get(family, ())
    x, text = noise(1, model.latent_format.latent_channels, *frames, SIDE, SIDE), noise(1, TOKENS, TEXT)
    extra = {
        "flux": {"y": noise(1, 32), "guidance": torch.tensor([0.25])},
        "schnell": {"y": noise(1, 32)},
        "flux2": {"guidance": torch.tensor([0.25])},
        "chroma": {"guidance": torch.zeros(1)},
        "wan_image": {"c_concat": noise(1, 20, 2, SIDE, SIDE), "clip_fea": noise(1, 257, 1280)},
        "zimage": {"num_tokens": TOKENS},
        "sdxl": {"y": noise(1, 80)},
    }.get(family, {})
    if family == "wan_image":
        text = noise(1, 512, TEXT)  # diffusers takes all but the last 512 tokens for the picture's
    sigma = torch.tensor([0.25])
    if family == "sdxl":
        extra["y"][:, 32:] = reference.add_time_proj(torch.ones(6)).flatten()
    comfy.model_management.load_models_gpu([patcher])
    patcher.pre_run()
    denoised = model.apply_model(
        x, sigma, c_crossattn=text, transformer_options={"wrappers": patcher.wrappers}, **extra
    )
    patcher.cleanup()
    sampling = model.model_sampling
    expected = _REFERENCES[family](reference, sampling.calculate_input(sigma, x), sampling.timestep(sigma), text, extra)
    return (x - denoised) / sigma, expected


def _grid(side, axes):
    rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    ids = torch.zeros(side * side, axes)
    ids[:, 1], ids[:, 2] = rows.flatten(), columns.flatten()
    return ids


def _in_patches(x, size, run):
    patches = torch.nn.functional.pixel_unshuffle(x, size)
    out = run(patches.flatten(2).transpose(1, 2)).sample
    return torch.nn.functional.pixel_shuffle(out.transpose(1, 2).reshape(patches.shape), size)


def _flux(model, x, t, text, extra):
    given = {"pooled_projections": extra["y"], "guidance": extra.get("guidance")} if "y" in extra else {}
    given |= {"img_ids": _grid(SIDE // 2, 3), "txt_ids": torch.zeros(TOKENS, 3)}
    return _in_patches(x, 2, lambda tokens: model(tokens, text, timestep=t, **given))


def _flux2(model, x, t, text, extra):
    text_ids = torch.zeros(TOKENS, 4)
    text_ids[:, 3] = torch.arange(TOKENS)
    return _in_patches(x, 1, lambda tokens: model(tokens, text, t, _grid(SIDE, 4), text_ids, extra["guidance"]))


def _qwen(model, x, t, text, extra):
    shapes = [[(1, SIDE // 2, SIDE // 2)]]
    return _in_patches(x[:, :, 0], 2, lambda tokens: model(tokens, text, timestep=t, img_shapes=shapes))[:, :, None]


def _wan(model, x, t, text, extra):
    x = torch.cat([x, extra["c_concat"]], 1) if extra else x
    return model(x, t, text, extra.get("clip_fea")).sample


def _zimage(model, x, t, text, extra):
    return -model([x[0, :, None]], 1 - t, [text[0]]).sample[0].transpose(0, 1)


def _sdxl(model, x, t, text, extra):
    return model(x, t, text, added_cond_kwargs={"text_embeds": extra["y"][:, :32], "time_ids": torch.ones(1, 6)}).sample


_REFERENCES = dict.fromkeys(("flux", "schnell", "chroma"), _flux) | dict.fromkeys(("wan", "wan_image"), _wan)
_REFERENCES |= {"flux2": _flux2, "qwen": _qwen, "zimage": _zimage, "sdxl": _sdxl}
