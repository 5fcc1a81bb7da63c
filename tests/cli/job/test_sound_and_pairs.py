"""`quench run` on the models that make sound, and on Wan 2.2's two models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import QuenchError, job_workflow
from support import ROOT, error
from support.av_files import tracks, write_av_files
from support.diffusers_families import make_pipeline
from support.jobs import EULER, QUICK, REPO, inputs, latent


@pytest.fixture(scope="module")
def text(server, tmp_path_factory):
    write_av_files(server.base / "models")
    path = tmp_path_factory.mktemp("text") / "text.safetensors"
    record = {"format_version": 1, "positive": [[{"tensor": "0"}, {"dict": {}}]]}
    save_file({"0": torch.randn(1, 9, 192)}, path, {"quench.conditioning": json.dumps(record)})
    return {"skip_components": "text_encoder", "conditioning_path": path, "default_width": 64, "default_height": 64}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frames"), [("tiny_h3", 22), ("tiny_ltx2", 25), ("tiny_ltx2_whole", 25)])
def test_the_video_has_sound(job, text, name, frames):
    fields = text | {"model_path": f"{name}.safetensors", "quant_algo": "int8", "warmup_steps": 1}
    first, second = (job(fields, None, seconds=1, seed=seed) for seed in (1, 2))
    (count, sound, seconds), (_, other, _) = tracks(first.path), tracks(second.path)
    assert count == frames and seconds == pytest.approx(frames / 24, abs=0.1) and f"become {frames}" in str(job.notes)
    assert sound.abs().max() > 0 and not torch.equal(sound, other) and "x int8 on" in first.summary
    with pytest.raises(QuenchError, match="holds no sound"):
        job(fields | {"skip_components": "text_encoder, vae"}, None)


@pytest.mark.parametrize("name", ["h3", "ltx2", "z_image", "wan22"])
def test_each_example_config_builds_a_workflow_of_the_hosts_nodes(server, name):
    notes = []
    workflow = job_workflow(ROOT / "configs" / f"{name}.toml", "a fox", note=notes.append)
    for node in workflow.values():
        (info,) = server.request(f"/object_info/{node['class_type']}").values()
        required, given = info["input"]["required"].keys(), {name.partition(".")[0] for name in node["inputs"]}
        assert required <= given <= required | info["input"].get("optional", {}).keys(), node
    assert ("audio" in (inputs(workflow, "CreateVideo") or ())) == (name in ("h3", "ltx2")) and not notes


def test_an_ltx2_checkpoint_gives_its_projection_to_the_text_encoder():
    workflow = job_workflow({"model_path": "ltx-2.3-22b-dev-fp8.safetensors"}, "a fox")
    loaders = ("CheckpointLoaderSimple", "LTXAVTextEncoderLoader", "LTXVAudioVAELoader")
    assert {inputs(workflow, kind)["ckpt_name"] for kind in loaders} == {"ltx-2.3-22b-dev-fp8.safetensors"}
    assert inputs(workflow, loaders[1])["text_encoder"].startswith("gemma_3_12B")


def test_h3_takes_one_rate():
    with pytest.raises(QuenchError, match="fits only 24 frames a second"):
        job_workflow({"model_path": "minimax_h3.safetensors"}, "a fox", fps=16)


def test_wan_22_changes_models_halfway(job, server, models, saved):
    def copy(target, scale=1.0):
        shutil.copytree(models / REPO / "transformer", target)
        (file,) = target.glob("*.safetensors")
        save_file({k: v * (scale if "proj_out" in k else 1) for k, v in load_file(file).items()}, file)

    pipeline = make_pipeline(models / "experts", "WanPipeline")
    copy(pipeline / "transformer"), copy(pipeline / "transformer_2", 0.5)
    copy(models / "wan_high_noise"), copy(models / "wan_low_noise", 0.5), copy(models / "lone_HIGH_noise")

    def run(name, **fields):
        return latent(job(saved | EULER | {"model_path": name} | fields))

    alone, both = run("experts", model_family="wan"), run("experts")
    assert error(run("lone_HIGH_noise", low_noise_model_path="wan_high_noise"), alone) < 1e-4 < error(both, alone) / 100
    assert torch.equal(run("wan_high_noise"), both) and torch.equal(run("wan_low_noise"), both)
    summary = job(saved | {"model_path": "experts", "quant_algo": "int8"}).summary
    assert ["x int8 on" in half for half in summary.split("At low noise")] == [True, True]
    workflow = job_workflow(QUICK | saved | {"model_path": "wan_low_noise"}, server=server.url)
    assert (workflow["model"]["inputs"]["model_name"], workflow["sampler"]["inputs"]["end_at_step"]) == (
        "wan_high_noise",
        2,
    )
    with pytest.raises(QuenchError, match=r"(?s)lone_LOW_noise is neither.*set model_family to wan"):
        run("lone_HIGH_noise")
