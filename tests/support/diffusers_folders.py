"""Tiny real diffusers models with random weights, their inputs, and a pipeline folder around one."""

import json

import torch
from safetensors.torch import save_file


def tiny_unet():
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=36,
        attention_head_dim=4,
    ).eval()


def tiny_flux():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    ).eval()


@torch.no_grad()
def output_of(model):
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    if "UNet" in type(model).__name__:
        return model(noise(1, 4, 8, 8), 500, noise(1, 5, 36)).sample
    ids = {"img_ids": noise(40, 3), "txt_ids": noise(5, 3)}
    return model(noise(1, 40, 16), noise(1, 5, 32), noise(1, 32), torch.tensor([0.5]), **ids).sample


def write_pipeline(folder, model, **options):
    name = "unet" if "UNet" in type(model).__name__ else "transformer"
    model.save_pretrained(folder / name, **options)
    (folder / "model_index.json").write_text(json.dumps({name: ["diffusers", type(model).__name__]}))
    for part in ("vae", "scheduler"):
        (folder / part).mkdir()
    (folder / "scheduler" / "scheduler_config.json").write_text("{}")
    (folder / "vae" / "config.json").write_text("{}")
    save_file({"conv.weight": torch.randn(4, 4, 3, 3)}, folder / "vae" / "diffusion_pytorch_model.safetensors")
    return folder
