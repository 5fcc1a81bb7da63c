"""ComfyUI's own loaders stop at a file in Quench's format, and name the loader that reads it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import ROOT, error
from support.diffusers_families import randomized
from support.encoders import tiny_qwen, tiny_t5
from support.models import FAMILIES, build, quantize, sample, write_files
from support.shelves import load, save, use_folders

# isort: split
import comfy.sd

from comfyui_quench.cli.main import main

POINTER = "Quench format.*Quench Load Model"


@pytest.fixture
def models(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    return tmp_path


def converted(tensors, path, *flags):
    save_file({key: value.clone() for key, value in tensors.items()}, source := path.with_name("float.safetensors"))
    assert main(["convert", str(source), str(path), "--format", "quench", *flags]) == 0
    return path


def refused(path):
    for loader in comfy.sd.load_diffusion_model, comfy.sd.load_checkpoint_guess_config:
        with pytest.raises((ValueError, KeyError), match=POINTER):
            loader(str(path))


@pytest.mark.parametrize("family", [pytest.param(f, marks=pytest.mark.slow) if "sd" in f else f for f in FAMILIES])
def test_a_saved_model(family, models):
    refused(models / "output" / "diffusion_models" / save(quantize(build(family)), format="quench")[0])


@pytest.mark.parametrize("options", [None, {"weights_dtype": "uint3", "svd_rank": 8, "skip": "*_blocks.[12].*"}])
def test_few_packed_layers_or_none(options, models):
    model = quantize(build(), **options) if options else build()
    refused(models / "output" / "diffusion_models" / save(model, format="quench")[0])


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "diffusion_model.", "model.", "net."])
def test_a_converted_file(prefix, models):
    tensors = load_file(plain := write_files("flux", models))
    path = converted({prefix + key: value for key, value in tensors.items()}, plain.with_name("ours.safetensors"))
    refused(path)
    assert error(sample(load(path.name)), sample(load(plain.name))) < 0.05


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_sd3_whose_keys_the_signposts_borrow(prefix, models):
    settings = dict(in_channels=16, patch_size=2, depth=2, input_size=None, adm_in_channels=2048, num_patches=64)
    config = comfy.supported_models.SD3(settings | dict(pos_embed_max_size=8, pos_embed_scaling_factor=None))
    config.set_inference_dtype(torch.float32, None)
    shapes = config.get_model({}, device="meta").diffusion_model.state_dict()
    refused(converted({prefix + k: torch.randn(v.shape) for k, v in shapes.items()}, models / "sd3.safetensors"))


def test_a_file_of_format_1_once_converted(models):
    path = models / "diffusion_models" / "new.safetensors"
    assert main(["convert", str(ROOT / "tests" / "fixtures" / "format1_model.safetensors"), str(path)]) == 0
    refused(path)
    expected = load_file(ROOT / "tests" / "fixtures" / "format1_latent.safetensors")["latent"]
    assert error(sample(load(path.name), size=8), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "type"), [("t5", "chroma"), ("qwen2", "omnigen2")])
def test_a_converted_text_encoder(kind, type, models):
    pytest.importorskip("transformers")
    tensors = (tiny_t5() if kind == "t5" else tiny_qwen(kind)).state_dict()
    path = converted(tensors, models / "text_encoders" / "ours.safetensors")
    with pytest.raises(KeyError, match="Quench Load CLIP"):
        comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType[type.upper()])


@pytest.mark.slow
def test_a_converted_vae(models):
    diffusers = pytest.importorskip("diffusers")
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    vae = randomized(diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2))
    path = converted(vae.state_dict(), models / "vae" / "ours.safetensors", "--quant-conv")
    with pytest.raises(RuntimeError, match="size mismatch"):
        comfy.sd.VAE(load_file(path))
