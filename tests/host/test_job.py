"""`quench run` against a real server. The models are small and random: they prove plumbing, not quality."""

import json
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import QuenchError, job_workflow, run_job
from comfyui_quench.cli.job import links
from support import error
from support.diffusers_families import make_pipeline, randomized, tiny
from support.encoders import add_vocabulary, tiny_t5
from support.host import require_host
from support.jobs import command, hub, inputs, start
from support.server import node, running

diffusers = pytest.importorskip("diffusers")

REPO = "Tiny-AI/Wan-Diffusers"
QUICK = {
    "model_path": REPO,
    "torch_dtype": "float32",
    "default_width": 48,
    "default_height": 32,
    "default_num_frames": 5,
    "default_num_inference_steps": 3,
    "disable_torch_compile": True,
    "warmup_steps": 0,
}
LATENT = {"skip_components": ["vae"]}
EULER = {"sampler_name": "euler"}  # takes any number of steps
WIDTH = 8  # of the small text encoders


@pytest.fixture(scope="module")
def models(server):
    """A whole Wan pipeline, and a Qwen-Image one without its text encoder, which has no small form."""
    folder = server.base / "models" / "diffusion_models"
    wan, qwen = make_pipeline(folder / REPO, "WanPipeline"), make_pipeline(folder / "qwen", "QwenImagePipeline")
    tiny("wan", text_dim=WIDTH).save_pretrained(wan / "transformer")
    tiny_t5("UMT5").save_pretrained(wan / "text_encoder")
    add_vocabulary(wan / "tokenizer")
    randomized(diffusers.AutoencoderKLWan(base_dim=8)).save_pretrained(wan / "vae")
    tiny("qwen", joint_attention_dim=WIDTH).save_pretrained(qwen / "transformer")
    randomized(diffusers.AutoencoderKLQwenImage(base_dim=8)).save_pretrained(qwen / "vae")
    return folder


@pytest.fixture
def job(server, models, tmp_path):
    def run(fields=(), prompt="a fox", **options):
        run.notes = []
        config = QUICK | dict(fields)
        return run_job(config, prompt, server=server.url, output=tmp_path / "out", note=run.notes.append, **options)

    return run


@pytest.fixture(scope="module")
def saved(server, models, tmp_path_factory):
    """Fields for a job that takes the encoded prompt from a file, and so is quick."""
    config, folder = QUICK | {"skip_components": "transformer"}, tmp_path_factory.mktemp("saved")
    result = run_job(config, "a fox", negative_prompt="blur", server=server.url, output=folder)
    return {"skip_components": ["text_encoder", "vae"], "conditioning_path": result.path}


def latent(result):
    return load_file(result.path)["latent_tensor"]


def config_file(folder, fields):
    (folder / "worker.json").write_text(json.dumps(QUICK | fields))
    return folder / "worker.json"


def history(server):
    return set(server.request("/history"))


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


def test_a_latent_is_that_of_the_same_nodes_wired_by_hand(server, job, saved):
    sampler = dict(seed=7, steps=3, cfg=2.5, sampler_name="uni_pc", scheduler="simple", denoise=1.0)
    wired = dict(model=["model", 0], positive=["yes", 0], negative=["no", 0], latent_image=["empty", 0])
    (file,) = server.run(
        {
            "model": node("QuenchLoadModel", model_name=REPO),
            "clip": node("QuenchLoadCLIP", clip_name=REPO, type="wan"),
            "yes": node("CLIPTextEncode", clip=["clip", 0], text="a fox"),
            "no": node("CLIPTextEncode", clip=["clip", 0], text="blur"),
            "empty": node("EmptyHunyuanLatentVideo", width=48, height=32, length=5, batch_size=1),
            "sampler": node("KSampler", **wired, **sampler),
            "save": node("SaveLatent", samples=["sampler", 0], filename_prefix="by_hand"),
        }
    )["save"]["latents"]
    expected = load_file(server.base / "output" / file["filename"])["latent_tensor"]
    direct = latent(job(LATENT, negative_prompt="blur", seed=7, guidance_scale=2.5))
    assert error(direct, expected) < 1e-4
    assert torch.equal(latent(job(saved, None, seed=7, guidance_scale=2.5)), direct)
    assert error(latent(job(saved, None, seed=7)), expected) > 0.01
    assert latent(job(saved, None, num_inference_steps=1, num_frames=1)).isfinite().all()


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


def test_torch_dtype(job, saved):
    exact = latent(job(saved))
    for name, bound in (("bfloat16", 0.1), ("float16", 0.02)):
        result = job(saved | {"torch_dtype": name})
        assert name in {layer["weights_dtype"] for layer in result.report["layers"]}
        assert 0 < error(latent(result), exact) < bound
    with pytest.raises(QuenchError, match=r"not made for float16.*Choose one of bfloat16"):
        job(saved | {"model_path": "qwen", "torch_dtype": "float16"})


@pytest.mark.parametrize(
    ("name", "stored"),
    [("int8", "int8"), ("fp8", "float8_e4m3fn"), ("W4A16_AWQ", "uint4"), ("w8a8_sq_per_channel", "int8")],
)
def test_quant_algo(job, saved, name, stored):
    result = job(saved | {"quant_algo": name})
    assert stored in {layer["weights_dtype"] for layer in result.report["layers"]}
    assert result.report["bytes"] < result.report["source_bytes"]
    assert 0 < error(latent(result), latent(job(saved))) < (0.3 if stored == "uint4" else 0.1)


@pytest.mark.slow
def test_a_calibration_from_the_configs_prompts_or_from_a_file(server, job, saved):
    fields = LATENT | {"quant_algo": "W8A8_SQ_PER_CHANNEL"}
    workflow = job_workflow(QUICK | fields | {"calibration_prompt": "a hen"}, "a fox", server=server.url)
    outputs = server.run(workflow | {"keep": node("QuenchSaveCalibration", calibration=["calibration", 0])})
    name = Path(outputs["keep"]["text"][0].removeprefix("Saved ")).name
    expected = load_file(server.base / "output" / "quench-run" / outputs["save"]["latents"][0]["filename"])
    assert torch.equal(latent(job(fields | {"calibration_name": name})), expected["latent_tensor"])


def test_quant_dynamic_false_demands_a_quantized_file(server, job, saved):
    before = history(server)
    with pytest.raises(QuenchError, match=r"is not quantized\. Set quant_dynamic to true"):
        job(saved | {"quant_dynamic": False})
    assert history(server) == before
    load = node("QuenchLoadModel", model_name=REPO, algorithm="FP8")
    server.run({"m": load, "s": node("QuenchSaveModel", model=["m", 0], filename_prefix="diffusion_models/wan_fp8")})
    fields = saved | {"model_path": "wan_fp8_00001_", "quant_dynamic": False, "quant_algo": "FP8"}
    assert torch.equal(latent(job(fields)), latent(job(saved | {"quant_algo": "FP8"})))
    with pytest.raises(QuenchError, match="quant_algo is NVFP4, but wan_fp8_00001_ holds FP8"):
        job(fields | {"quant_algo": "NVFP4"})


def test_the_step_cache_attention_and_offload(job, saved):
    plain = job(saved, num_inference_steps=12)
    assert plain.report["attention"]["backend"] == "sdpa" and plain.report["steps_skipped"] == 0
    cache = saved | {"enable_teacache": True, "teacache_thresh": 10}
    skipped = [
        job(cache | {"teacache_use_ret_steps": kept}, num_inference_steps=12).report["steps_skipped"]
        for kept in (True, False)
    ]
    assert 0 < skipped[0] < skipped[1]
    extras = {"enable_async_cpu_offload": True, "enable_layerwise_nvtx_marker": True}
    offloaded = job(saved | extras, num_inference_steps=12)
    assert "offload" in offloaded.report and error(latent(offloaded), latent(plain)) < 1e-5


@pytest.mark.slow
def test_the_parallel_sizes(job, saved):
    result = job(saved | {"dit_cfg_size": 2})
    assert "parallel" in result.report and error(latent(result), latent(job(saved))) < 1e-4
    with pytest.raises(QuenchError, match="ulysses_size"):
        job(saved | {"dit_ulysses_size": 3})


@pytest.mark.slow
def test_the_default_settings_compile(job, saved):
    defaults = {"disable_torch_compile": None, "warmup_steps": None, "torch_dtype": None}
    result = job(saved | defaults | {"enable_fullgraph": True, "quant_algo": "int8"})
    assert (result.report["blocks_compiled"], result.report["blocks_eager"]) == (2, [])
    assert error(latent(result), latent(job(saved))) < 0.1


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


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"width": 4104}, "width of 4104 exceeds max_width, 4096"),
        ({}, {"seconds": 60}, "frame count of 1440 exceeds max_num_frames"),
        ({"model_path": "tiny_flx.safetensors"}, {}, "Did you mean tiny_flux.safetensors"),
        ({"model_path": "no--such/model"}, {}, "add --download"),
        ({"model_path": f"{REPO}/vae"}, {}, "neither a path on this machine nor in the server's"),
        ({"sampler_name": "eular"}, {}, r"refused the workflow.\nKSampler: .*sampler_name: 'eular'"),
        ({}, {"conditioning": "absent.safetensors"}, "not in the input or output folder"),
        ({}, {"conditioning": "../server.log"}, "Use a relative name without"),
    ],
)
def test_what_cannot_work_is_refused_before_it_runs(server, job, fields, options, message):
    before = history(server)
    with pytest.raises(QuenchError, match=message):
        job(fields, **options)
    assert history(server) == before and not any(server.request("/queue").values())


def test_models_that_need_more_than_text_are_refused(job, models, saved):
    tiny("wan_image").save_pretrained(models / "i2v")
    with pytest.raises(QuenchError, match="starts from a picture"):
        job(saved | {"model_path": "i2v"})
    for part in ("transformer", "transformer_2"):
        shutil.copytree(models / REPO / "transformer", make_pipeline(models / "experts", "WanPipeline") / part)
    with pytest.raises(QuenchError, match="between two transformers"):
        job(saved | {"model_path": "experts"})
    assert latent(job(saved | {"model_path": "experts", "model_family": "wan"})).isfinite().all()


def test_a_node_error_ends_the_command(server, models, saved, tmp_path):
    """The small Flux takes wider text than was saved."""
    config = config_file(tmp_path, saved | {"model_path": "tiny_flux.safetensors"})
    status, out, err = command(config, "--server", server.url, "--quiet", cwd=tmp_path)
    assert (status, out) == (1, "") and err.startswith("quench run: Node KSampler failed: RuntimeError: mat1")
    assert "Traceback" not in err and not list(tmp_path.rglob("*.latent"))


def test_a_result_that_cannot_be_written_is_not_lost(server, job, saved, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "latents").write_text("a file, where a folder is needed")
    with pytest.raises(QuenchError, match=r"cannot be written.*\nThe job finished, and its result is quench-run/") as e:
        job(saved)
    assert (server.base / "output" / str(e.value).split("result is ")[1].split()[0]).is_file()


def test_any_fsspec_file_system(server, models, saved):
    import fsspec

    result = run_job(QUICK | saved | {"media_output_fs_url": "memory://bucket/media"}, server=server.url)
    assert result.url == result.path == f"memory://bucket/media/latents/{result.id}.latent"
    assert list(fsspec.filesystem("memory").find("/bucket")) == [f"/bucket/media/latents/{result.id}.latent"]
    assert b"latent_tensor" in fsspec.filesystem("memory").cat(result.path)


def endless(server, saved):
    return job_workflow(QUICK | saved | EULER, server=server.url, num_inference_steps=10000, size="256x256")


def wait_for(process, text):
    seen = ""
    while text not in seen:
        line = process.stderr.readline()
        assert line, seen
        seen += line


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_cancels_our_job_and_no_other(server, models, saved, tmp_path):
    def queued():
        return {name: [item[1] for item in items] for name, items in server.request("/queue").items()}

    arguments = config_file(tmp_path, saved | EULER), "--server", server.url, "--steps", 10000, "--size", "256x256"
    theirs = server.queue(endless(server, saved))
    try:
        wait_for(ours := start(*arguments, cwd=tmp_path), "Waiting behind 1")
        ours.send_signal(signal.SIGTERM)
        assert "is cancelled" in ours.communicate()[1] and ours.returncode == 130
        assert queued() == {"queue_running": [theirs], "queue_pending": []}
    finally:
        server.request(f"/api/jobs/{theirs}/cancel", {})
    wait_for(ours := start(*arguments, cwd=tmp_path), "Sampling")
    (started,) = queued()["queue_running"]
    theirs = server.queue(job_workflow(QUICK | saved, server=server.url))
    ours.send_signal(signal.SIGINT)
    out, err = ours.communicate()
    assert (ours.returncode, out) == (130, "") and f"Job {started} is cancelled" in err and "Traceback" not in err
    assert server.wait(theirs)["save"]["latents"]
    assert server.request(f"/history/{started}")[started]["status"]["messages"][-1][0] == "execution_interrupted"


@pytest.mark.parametrize(("behind", "message"), [(False, "cancelled on the server"), (True, "removed from the")])
def test_a_job_that_someone_else_cancels(server, job, saved, behind, message):
    other = server.queue(endless(server, saved)) if behind else None

    def cancel(stage, done, total):
        if stage.startswith("Waiting" if behind else "Sampling"):
            server.request(*(("/queue", {"clear": True}) if behind else ("/interrupt", {})))

    try:
        with pytest.raises(QuenchError, match=message):
            job(saved | EULER, num_inference_steps=10000, progress=cancel)
    finally:
        server.request(f"/api/jobs/{other}/cancel", {})
    deadline = time.monotonic() + 60
    while any(server.request("/queue").values()):
        assert time.monotonic() < deadline
    assert not any(thread.name == "quench-client" for thread in threading.enumerate())


@pytest.mark.slow
def test_a_server_that_dies_during_the_job(models, saved, tmp_path):
    config = config_file(tmp_path, saved | EULER | {"model_path": str(models / REPO)})
    with running(require_host(), tmp_path) as doomed:
        wait_for(ours := start(config, "--server", doomed.url, "--steps", 10000, cwd=tmp_path), "Sampling")
    err = ours.communicate()[1]
    assert ours.returncode == 1 and "stopped answering during the job" in err and "Traceback" not in err


def test_a_file_in_a_quantized_format_of_the_hosts(job, models, tmp_path):
    tensors, layer = load_file(models / "tiny_flux.safetensors"), "double_blocks.1.img_mlp.0"
    scale = tensors[f"{layer}.weight"].float().abs().amax(1, keepdim=True) / 127
    tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"] / scale).round().to(torch.int8)
    marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
    save_file(tensors | {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": marker}, models / "own.safetensors")
    fields = conditioning_file(tmp_path / "text.safetensors", 1024, 768)
    result = job(fields | {"model_path": "own.safetensors", "quant_dynamic": False}, None)
    assert 0 < error(latent(result), latent(job(fields | {"model_path": "tiny_flux.safetensors"}, None))) < 0.02


def conditioning_file(path, text, pooled):
    """Format 1, written by hand."""
    entries = [[{"tensor": "0"}, {"dict": {"pooled_output": {"tensor": "1"}}}]]
    header = {"quench.conditioning": json.dumps({"format_version": 1, "positive": entries})}
    save_file({"0": torch.randn(1, 9, text), "1": torch.randn(1, pooled)}, path, header)
    return {"skip_components": "text_encoder, vae", "conditioning_path": path}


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


def checkpoint(server, family, scratch):
    from support.models import write_files

    tensors = {f"model.diffusion_model.{k}": v for k, v in load_file(write_files(family, scratch)).items()}
    (folder := server.base / "models" / "checkpoints").mkdir(exist_ok=True)
    save_file(tensors, folder / f"{family}.safetensors")
    return {"model_path": f"{family}.safetensors"}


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
