"""A server with a small file for each kind of model that the saved workflows load."""

import contextlib
import shutil

import torch
from safetensors.torch import save_file

from comfyui_quench.cli.main import main

from . import ROOT
from .av_files import write_av_files
from .diffusers_families import TEXT, randomized, tiny, write_float, write_sdnq
from .host import require_host
from .models import TEXT_DIM, lora_tensors, random_weights, write_files
from .server import node, running

# name -> the loader, the widths of its text and pooled text, and its VAE
MODELS = {
    "flux": (node("UNETLoader", unet_name="tiny_flux.safetensors", weight_dtype="default"), TEXT_DIM, 768, "flux"),
    "wan": (node("UNETLoader", unet_name="tiny_wan.safetensors", weight_dtype="default"), TEXT_DIM, 1, "wan"),
    "h3": (node("UNETLoader", unet_name="tiny_h3_int8.safetensors", weight_dtype="default"), 192, 1, "h3_video"),
    "ltx2": (node("UNETLoader", unet_name="tiny_ltx2_int8.safetensors", weight_dtype="default"), 192, 1, "ltx2_video"),
    "zimage": (node("QuenchLoadModel", model_name="tiny_zimage"), TEXT, 1, "flux"),
    "qwen": (node("QuenchLoadModel", model_name="tiny_qwen"), TEXT, 1, "wan"),
    "sdxl": (node("QuenchLoadModel", model_name="tiny_sdxl"), TEXT, 1280, "sd"),
    "sdnq": (node("QuenchLoadModel", model_name="tiny_sdnq"), TEXT, 32, "flux"),
}


def loader(name):
    return MODELS[name][0]


def text(name, words):
    return node("RandomText", text=words, width=MODELS[name][1], pooled=MODELS[name][2])


def vae(name):
    return node("VAELoader", vae_name=f"tiny_{MODELS[name][3]}.safetensors")


def lora(name, strength=1.0):
    """For flux, wan and sdnq."""
    return node("LoraLoaderModelOnly", lora_name=f"tiny_{name}.safetensors", strength_model=strength)


def _write_vaes(folder):
    from comfy.ldm.modules.diffusionmodules.model import Decoder
    from comfy.ldm.wan.vae import WanVAE

    folder.mkdir()
    wan = WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    save_file(randomized(wan).state_dict(), folder / "tiny_wan.safetensors")
    sizes = dict(ch=32, out_ch=3, ch_mult=[1, 2, 4, 4], num_res_blocks=2, attn_resolutions=[], in_channels=3)
    for name, channels in (("flux", 16), ("sd", 4)):  # the host reads the decoder's width, and needs no encoder
        weights = random_weights(Decoder(**sizes, resolution=256, z_channels=channels), torch.float32)
        save_file({f"decoder.{key}": value for key, value in weights.items()}, folder / f"tiny_{name}.safetensors")


@contextlib.contextmanager
def serving_small_files(base, *flags):
    models = base / "models"
    write_files("flux", models)
    write_files("wan", models)
    write_float(models / "diffusion_models" / "tiny_qwen", tiny("qwen"))
    unet = tiny("sdxl", addition_time_embed_dim=256, projection_class_embeddings_input_dim=2816)
    write_float(models / "diffusion_models" / "tiny_sdxl", unet)
    write_sdnq(models / "diffusion_models" / "tiny_sdnq", tiny("flux"), weights_dtype="uint4", use_svd=True)
    shapes = {f"double_blocks.{index}.img_mlp.0.weight": torch.empty(256, 64) for index in range(2)}
    save_file(lora_tensors(shapes), models / "loras" / "tiny_sdnq.safetensors")
    write_float(models / "diffusion_models" / "tiny_zimage", tiny("zimage"))
    _write_vaes(models / "vae")
    write_av_files(models)
    for name in ("h3", "ltx2"):
        files = (str(models / "diffusion_models" / f"tiny_{name}{kind}.safetensors") for kind in ("", "_int8"))
        assert main(["convert", *files, "--format", "comfyui"]) == 0
    (base / "custom_nodes").mkdir()
    shutil.copy(ROOT / "tests" / "support" / "stand_ins.py", base / "custom_nodes")
    with running(require_host(), base, *flags) as server:
        yield server
