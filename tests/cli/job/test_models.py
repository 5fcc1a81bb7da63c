"""`quench run` against a real server: finding a model and its parts."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import QuenchError, job_workflow
from comfyui_quench.cli.job import links
from comfyui_quench.cli.main import main
from support import error
from support.diffusers_families import make_pipeline, tiny
from support.jobs import LATENT, QUICK, REPO, WIDTH, command, conditioning_file, config_file, hub, inputs, latent
from support.server import node


@pytest.mark.slow
def test_a_folder_outside_the_servers_is_linked(server, job, models, saved, tmp_path, monkeypatch):
    folder = shutil.copytree(models / REPO, tmp_path / "my módels" / "wan")
    expected = latent(job(saved))
    assert torch.equal(latent(job(saved | {"model_path": models / REPO}, None)), expected) and not job.notes
    with monkeypatch.context() as patch:
        patch.setattr(links, "machine_id", lambda: "another")
        with pytest.raises(QuenchError, match=r"runs on another machine.*models/diffusion_models"):
            job(saved | {"model_path": folder})
    assert torch.equal(latent(job({"model_path": folder} | LATENT, negative_prompt="blur")), expected)
    assert "Linked" in job.notes[0]
    file = shutil.copytree(folder / "transformer", tmp_path / "alone") / "diffusion_pytorch_model.safetensors"
    assert torch.equal(latent(job(saved | {"model_path": file})), expected)


@pytest.mark.slow
def test_a_single_file_finds_its_text_encoder_and_vae_by_name(server, job, models, saved):
    shelves = models.parent
    shutil.copytree(models / REPO / "transformer", models / "alone")
    with pytest.raises(QuenchError, match=r"comes with no text_encoder.*none named like umt5.*text_encoder_path"):
        job({"model_path": "alone"})
    encoder = shutil.copytree(models / REPO / "text_encoder", shelves / "text_encoders" / "UMT5-small")
    shutil.copy(models / REPO / "tokenizer" / "spiece.model", encoder)
    load = node("QuenchLoadVAE", vae_name=REPO)
    server.run({"v": load, "s": node("VAESave", vae=["v", 0], filename_prefix="vae/Wan2_1_VAE")})
    workflow = job_workflow(QUICK | {"model_path": "alone"}, "a fox", server=server.url)
    assert inputs(workflow, "VAELoader") == {"vae_name": "Wan2_1_VAE_00001_.safetensors"}
    assert Path(job({"model_path": "alone"}).path).stat().st_size and "Using UMT5-small" in job.notes[0]
    shutil.copytree(encoder, shelves / "text_encoders" / "umt5-other")
    with pytest.raises(QuenchError, match="several that may fit: UMT5-small, umt5-other"):
        job({"model_path": "alone"})
    named = {"model_path": "alone", "text_encoder_path": "umt5-other", "vae_path": REPO}
    assert Path(job(named).path).stat().st_size and not job.notes
    (server.base / "output" / "vae" / "Wan2_1_VAE_00001_.safetensors").unlink()  # later jobs would find it too


@pytest.mark.slow
def test_a_hugging_face_id_is_downloaded_only_when_asked(server, models, saved, job, tmp_path):
    repo, requests = "Some-One/tiny-wan", []
    main = shutil.copytree(models / REPO, tmp_path / "main")
    (main / "everything.safetensors").write_bytes(b"the same weights again")
    tiny("wan", text_dim=WIDTH, num_layers=1).save_pretrained(make_pipeline(tmp_path / "v2", "Wan") / "transformer")
    with hub(repo, {"main": main, "v2": tmp_path / "v2"}, requests) as url:

        def run(fields, *flags):
            config = config_file(tmp_path, saved | {"model_path": repo} | fields)
            env = {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf", "no_proxy": "*"}
            status, out, err = command(config, "--server", server.url, *flags, cwd=tmp_path, HF_HUB_OFFLINE=0, **env)
            return err if status else load_file(out.strip())["latent_tensor"]

        assert "add --download" in run({}) and not requests
        expected = latent(job(saved))
        assert torch.equal(run({}, "--download"), expected)
        fetched = {path.split("/", 5)[-1] for path in requests if path.endswith(".safetensors")}
        assert fetched == {"transformer/diffusion_pytorch_model.safetensors"}
        requests.clear()
        assert torch.equal(run({}), expected) and "--download" in run({"revision": "v2"}) and not requests
        assert "--download finishes it" in run({"skip_components": "text_encoder"})
        assert error(run({"revision": "v2"}, "--download"), expected) > 0.01
        assert "could not be downloaded" in run({"revision": "v3"}, "--download")


def test_a_file_in_a_quantized_format_of_the_hosts(server, job, models, tmp_path):
    tensors, layer = load_file(models / "tiny_flux.safetensors"), "double_blocks.1.img_mlp.0"
    scale = tensors[f"{layer}.weight"].float().abs().amax(1, keepdim=True) / 127
    tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"] / scale).round().to(torch.int8)
    marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
    save_file(tensors | {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": marker}, models / "own.safetensors")
    fields = conditioning_file(tmp_path / "text.safetensors", 1024, 768)
    result = job(fields | {"model_path": "own.safetensors", "quant_dynamic": False}, None)
    assert [at["name"] for at in result.report["layers"] if at["weights_dtype"] == "int8"] == [layer]
    assert 0 < error(latent(result), latent(job(fields | {"model_path": "tiny_flux.safetensors"}, None))) < 0.02

    marker = torch.tensor(list(b'{"format": "of_a_newer_host"}'), dtype=torch.uint8)
    save_file(tensors | {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": marker}, models / "new.safetensors")

    def dtype(more):
        config = fields | {"model_path": "new.safetensors"} | more
        return inputs(job_workflow(config, server=server.url), "ModelComputeDtype")

    assert dtype({}) is None, "that node turns off the host's quantized matmul"
    assert dtype({"torch_dtype": "bfloat16"})["dtype"] == dtype({"quant_algo": "uint4"})["dtype"] == "bf16"


def test_quant_algo_applies_to_a_file_that_is_only_cast_to_fp8(job, models, tmp_path):
    tensors = load_file(models / "tiny_flux.safetensors")
    save_file({key: value.to(torch.float8_e4m3fn) for key, value in tensors.items()}, models / "cast.safetensors")
    fields = conditioning_file(tmp_path / "text.safetensors", 1024, 768) | {"model_path": "cast.safetensors"}
    assert "FP8" in {layer.get("algorithm") for layer in job(fields | {"quant_algo": "FP8"}, None).report["layers"]}
    assert latent(job(fields | {"quant_algo": "FP8", "quant_dynamic": False}, None)).isfinite().all()
    assert any("gets no fp8 matmul" in note for note in job.notes)


def test_a_files_type_is_that_of_most_of_its_diffusion_model(server, models, tmp_path):
    def stored(name):
        return server.request(f"/quench/describe?shelf=diffusion_models&name={name}")["stored"]

    source, mixed = models / "tiny_flux.safetensors", models / "mixed.safetensors"
    flags = "--weights-dtype", "uint4", "--fit", "fast", "--overrides", "double_blocks.0.img_attn.proj: int8"
    assert main(["convert", str(source), str(mixed), *flags]) == 0
    assert stored(mixed.name) == ["uint4"]
    fields = conditioning_file(tmp_path / "text.safetensors", 1024, 768) | {"model_path": mixed.name}
    for wanted, dynamic, applied in (("int8", True, "int8"), ("uint4", True, None), ("int8", False, None)):
        workflow = job_workflow(fields | {"quant_algo": wanted, "quant_dynamic": dynamic}, server=server.url)
        assert inputs(workflow, "QuenchLoadModel").get("weights_dtype") == applied

    tensors = {f"model.diffusion_model.{key}": value for key, value in load_file(source).items()}
    for name, dtype in (("float8_e4m3fn", torch.float8_e4m3fn), ("int8_tensorwise", torch.int8)):
        marker = torch.tensor(list(f'{{"format": "{name}"}}'.encode()), dtype=torch.uint8)
        layer = {"weight": torch.ones(8, 8).to(dtype), "weight_scale": torch.ones(()), "comfy_quant": marker}
        encoder = {f"text_encoders.t5xxl.layer.{key}": value for key, value in layer.items()}
        save_file(tensors | encoder, models / f"with_{name}.safetensors")
        assert stored(f"with_{name}.safetensors") == []


def test_each_klein_gets_the_text_encoder_of_its_width(server, models):
    (shelf := models.parent / "text_encoders").mkdir(exist_ok=True)
    encoders = {7680: shelf / "qwen_3_4b.safetensors", 12288: shelf / "Qwen3-8B-fp8.safetensors"}
    try:
        for file in encoders.values():
            save_file({"weight": torch.ones(1)}, file)
        for width, file in encoders.items():
            tiny("flux2", joint_attention_dim=width, guidance_embeds=False).save_pretrained(models / f"klein{width}")
            workflow = job_workflow(LATENT | {"model_path": f"klein{width}"}, "a fox", server=server.url)
            assert inputs(workflow, "CLIPLoader")["clip_name"] == file.name and inputs(workflow, "KSampler")["cfg"] == 5
        encoders[12288].unlink()
        with pytest.raises(QuenchError, match="none named like qwen_3_8b"):
            job_workflow(LATENT | {"model_path": "klein12288"}, "a fox", server=server.url)
    finally:
        for file in encoders.values():
            file.unlink(missing_ok=True)


@pytest.mark.slow
def test_gguf_files_outside_the_servers_folders(server, job, tmp_path):
    from support.encoders import HOST, tiny_t5
    from support.gguf_files import mixed, vocabulary_fields, write_encoder, write_gguf
    from support.models import WAN, random_weights, skeleton

    network = skeleton(("WAN21_T2V", WAN | {"text_dim": WIDTH}), torch.float32, "meta").diffusion_model
    header = {"config": f'{{"transformer": {{"text_dim": {WIDTH}}}}}'}
    write_gguf(tmp_path / "wan.gguf", random_weights(network, torch.float32), mixed, "wan", header)
    vocabulary = (HOST / "comfy" / "text_encoders" / "t5_pile_tokenizer" / "tokenizer.model").read_bytes()
    write_encoder(tmp_path / "text.gguf", tiny_t5("UMT5"), "t5encoder", fields=vocabulary_fields(vocabulary, "llama"))
    fields = LATENT | {"model_path": tmp_path / "wan.gguf", "text_encoder_path": str(tmp_path / "text.gguf")}
    assert main(["dequantize", str(tmp_path / "wan.gguf"), str(tmp_path / "wan.safetensors")]) == 0
    expected = latent(job(fields | {"model_path": tmp_path / "wan.safetensors"}))
    assert error(latent(job(fields)), expected) < 0.02
