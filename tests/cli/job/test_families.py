"""`quench run` against a real server: each family of models."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import QuenchError, job_workflow
from support import error
from support.diffusers_families import make_pipeline, randomized, tiny
from support.encoders import tiny_t5
from support.jobs import (
    LATENT,
    QUICK,
    REPO,
    WIDTH,
    command,
    conditioning_file,
    config_file,
    inputs,
    latent,
)

diffusers = pytest.importorskip("diffusers")


def test_the_command_writes_a_video(server, models, job, tmp_path):
    import av

    fields = {"media_output_fs_url": "media", "media_output_http_url": "https://cdn.example/m/", "namespace": "a"}
    config = config_file(tmp_path, fields | {"warmup_steps": 1})
    status, out, err = command(config, "--prompt", "a fox", "--seconds", "1", "--fps", "8", "--server", server.url)
    (file,) = (path for path in (tmp_path / "media").rglob("*") if path.is_file())
    assert (status, out) == (0, f"https://cdn.example/m/videos/{file.name}\n"), err
    assert all(text in err for text in ("transport: namespace", "8 frames become 9", "Warming up", "Sampling", "3/3"))
    with av.open(str(file)) as video:
        assert video.streams.video[0].average_rate == 8
        frames = torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in video.decode(video=0)])
    vae = diffusers.AutoencoderKLWan.from_pretrained(models / REPO / "vae")
    expected = vae.decode(latent(job(LATENT, num_frames=9))).sample[0].clamp(-1, 1).permute(1, 2, 3, 0)
    assert frames.shape == (9, 32, 48, 3)
    luma = torch.tensor([0.299, 0.587, 0.114])  # H.264 drops the colours of noise
    assert error((frames / 127.5 - 1) @ luma, expected @ luma) < 0.5


def test_a_picture_from_saved_conditioning(job, models, saved):
    from PIL import Image

    fields = saved | {"model_path": "qwen"}
    result = job(fields | {"skip_components": "text_encoder"}, size="50x32")
    assert "takes its place: the prompt" in job.notes[0] and "50x32 becomes 48x32" in job.notes[1]
    vae = diffusers.AutoencoderKLQwenImage.from_pretrained(models / "qwen" / "vae")
    expected = vae.decode(latent(job(fields))).sample[0, :, 0].clamp(-1, 1).permute(1, 2, 0)
    picture = torch.frombuffer(bytearray(Image.open(result.path).tobytes()), dtype=torch.uint8).view(32, 48, 3)
    assert Path(result.path).parent.name == "images" and (picture / 127.5 - 1 - expected).abs().max() < 0.01
    with pytest.raises(QuenchError, match="makes pictures, not videos"):
        job(fields, num_frames=9)


@pytest.mark.parametrize(
    ("family", "shape", "guided"),
    [
        ("flux", (16, 4, 6), True),
        ("schnell", (16, 4, 6), False),
        ("flux2", (128, 2, 3), True),
        ("wan", (48, 2, 2, 3), True),
        ("sdxl", (4, 4, 6), True),
        pytest.param("chroma", (16, 4, 6), True, marks=pytest.mark.slow),
        pytest.param("zimage", (16, 4, 6), True, marks=pytest.mark.slow),
    ],
)
def test_each_family_samples_and_follows_its_guidance(job, models, tmp_path, family, shape, guided):
    sizes = {"addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 1568} if family == "sdxl" else {}
    sizes |= {"in_channels": 48, "out_channels": 48} if family == "wan" else {}  # as Wan 2.2 5B
    tiny(family, **sizes).save_pretrained(models / f"small_{family}")
    fields = conditioning_file(tmp_path / "text.safetensors", 48, 32) | {"model_path": f"small_{family}"}
    low, high = (latent(job(fields, None, guidance_scale=scale)) for scale in (2, 6))
    assert low.shape[1:] == shape and low.isfinite().all()
    assert torch.equal(low, high) != guided and bool(job.notes) != guided


@pytest.mark.slow
def test_a_flux_pipeline_from_prompt_to_picture(job, models):
    """The host has CLIP-L and this VAE only at their real sizes."""
    import transformers
    from PIL import Image

    folder = make_pipeline(models / "flux", "FluxPipeline")
    tiny("flux", joint_attention_dim=WIDTH, pooled_projection_dim=768).save_pretrained(folder / "transformer")
    config = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    randomized(transformers.CLIPTextModel(config)).half().save_pretrained(folder / "text_encoder")
    tiny_t5().save_pretrained(folder / "text_encoder_2")
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    sizes = dict(block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=16)
    vae = diffusers.AutoencoderKL(**blocks, **sizes, use_quant_conv=False, use_post_quant_conv=False)
    randomized(vae).half().save_pretrained(folder / "vae")
    try:
        fox, hen = (Image.open(job({"model_path": "flux", "warmup_steps": 1}, text).path) for text in ("fox", "hen"))
    finally:
        shutil.rmtree(folder)
    assert fox.size == (48, 32) and fox.tobytes() != hen.tobytes()


def checkpoint(server, family, scratch):
    from support.models import write_files

    tensors = {f"model.diffusion_model.{k}": v for k, v in load_file(write_files(family, scratch)).items()}
    (folder := server.base / "models" / "checkpoints").mkdir(exist_ok=True)
    save_file(tensors, folder / f"{family}.safetensors")
    return {"model_path": f"{family}.safetensors"}


@pytest.mark.slow
def test_an_sd15_checkpoint_in_bfloat16_and_compiled(server, job, tmp_path):
    """The stock loader takes no dtype, so its weights are cast as they are used."""
    fields = checkpoint(server, "sd15", tmp_path) | conditioning_file(tmp_path / "text.safetensors", 768, 768)
    plain = latent(job(fields, None))
    for more in ({}, {"quant_algo": "int8"}):
        config = QUICK | fields | more | {"torch_dtype": "bfloat16", "disable_torch_compile": False}
        workflow = job_workflow(config, server=server.url)
        inputs(workflow, "QuenchCompile")["backend"] = "eager"  # traces, and builds nothing
        result, report = server.results((outputs := server.run(workflow)) | {"show": outputs["report_json"]})
        assert report["blocks_compiled"] and not report["blocks_eager"] and 1e-3 < error(result, plain) < 0.1


@pytest.mark.slow
def test_an_sdxl_checkpoint_goes_through_the_stock_loader(server, job, tmp_path):
    fields = checkpoint(server, "sdxl", tmp_path) | conditioning_file(tmp_path / "text.safetensors", 2048, 1280)
    plain, small = (job(fields | more, None, size="64x64") for more in ({}, {"quant_algo": "int8", "warmup_steps": 1}))
    assert 0 < error(latent(small), latent(plain)) < 0.1 and small.report["bytes"] < 0.5 * plain.report["bytes"]

    tensors = load_file(server.base / "models" / "checkpoints" / fields["model_path"])
    parts = {"first_stage_model.x": torch.ones(1), "conditioner.x": torch.ones(1)}
    save_file(tensors | parts, tmp_path / "whole.safetensors")
    workflow = job_workflow({"model_path": tmp_path / "whole.safetensors"}, "a fox", server=server.url)
    assert (workflow["text"]["inputs"]["clip"], inputs(workflow, "VAEDecode")["vae"]) == (
        ["checkpoint", 1],
        ["checkpoint", 2],
    )
    name = inputs(workflow, "CheckpointLoaderSimple")["ckpt_name"]
    assert name in server.request("/models/checkpoints")
