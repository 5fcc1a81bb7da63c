"""`quench run` against a real server: what the config's fields do."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from comfyui_quench import QuenchError, job_workflow, run_job
from support import error
from support.jobs import LATENT, QUICK, REPO, history, latent
from support.server import node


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


def test_any_fsspec_file_system(server, models, saved):
    import fsspec

    result = run_job(QUICK | saved | {"media_output_fs_url": "memory://bucket/media"}, server=server.url)
    assert result.url == result.path == f"memory://bucket/media/latents/{result.id}.latent"
    assert list(fsspec.filesystem("memory").find("/bucket")) == [f"/bucket/media/latents/{result.id}.latent"]
    assert b"latent_tensor" in fsspec.filesystem("memory").cat(result.path)


def test_the_public_url_is_given_only_for_the_place_that_it_serves(job, saved, tmp_path):
    fields = saved | {"media_output_http_url": "https://cdn.example/m"}
    result = job(fields | {"media_output_fs_url": tmp_path / "served"})
    assert result.url == result.path and Path(result.path).is_relative_to(tmp_path / "out")
    assert "Unused" in job.notes[-1] and "media_output_http_url" in job.notes[-1]
    result = job(fields | {"media_output_fs_url": (tmp_path / "out").as_uri() + "/"})
    assert result.url == f"https://cdn.example/m/latents/{result.id}.latent"


def test_optimize_is_left_what_the_config_does_not_name():
    def kinds(**fields):
        config = {"model_path": "wan.safetensors", "model_family": "wan", "optimize": "fastest"} | fields
        config |= {"text_encoder_path": "t5.safetensors", "vae_path": "vae.safetensors"}
        return {each["class_type"]: each["inputs"] for each in job_workflow(config, "a fox").values()}

    assert not {"QuenchCompile", "QuenchAttention", "QuenchWarmup"} & kinds().keys()
    found = kinds(disable_torch_compile=True, attn_backend="sdpa", max_error=0.02)
    assert found["QuenchCompile"]["backend"] == "none" and found["QuenchAttention"]["backend"] == "sdpa"
    assert (found["QuenchOptimize"]["goal"], found["QuenchOptimize"]["max_error"]) == ("fastest", 0.02)


@pytest.mark.slow
def test_optimize_measures_once_and_the_summary_has_its_table(job, saved):
    first, second = (job(saved | {"optimize": "balanced"}, seed=seed) for seed in (1, 2))
    assert len(trials := first.report["optimize"]["trials"]) > 1 and trials == second.report["optimize"]["trials"]
    assert all(row["name"] in first.summary for row in trials) and "ms a step" in first.summary
