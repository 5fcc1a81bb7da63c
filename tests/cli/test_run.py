"""`quench run` without a ComfyUI: configs, requests, the printed workflow, and servers that are absent or fail."""

import codecs
import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest

from comfyui_quench import QuenchError, job_workflow, run_job
from comfyui_quench.cli.job import config as fields
from comfyui_quench.cli.job import hub, links
from comfyui_quench.cli.job.config import Config
from comfyui_quench.cli.job.media import Media
from comfyui_quench.compile.options import MODES
from comfyui_quench.kernels.algorithms import TABLE
from comfyui_quench.kernels.attention import BACKENDS
from comfyui_quench.quant.formats import GRID_TYPES, WEIGHT_TYPES
from support import ROOT
from support.jobs import command, inputs, nobody_listening, serving

TOML = """# caf\u00e9
model_path = "Wan True \u00e9"
default_width = 640
enable_teacache = true
teacache_thresh = 0.25
quant_algo = "FP8"
skip_components = ["vae"]
"""
VALUES = {
    "model_path": "Wan True \u00e9",
    "default_width": 640,
    "enable_teacache": True,
    "teacache_thresh": 0.25,
    "quant_algo": "FP8",
    "skip_components": ("vae",),
}


@pytest.fixture(autouse=True)
def _no_cached_models(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "cached", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def workflow(config=(), prompt="a fox", **options):
    workflow.notes = []
    return job_workflow({"model_path": "wan"} | dict(config), prompt, note=workflow.notes.append, **options)


def test_an_empty_config_prints_dynamos_defaults_without_torch_or_a_server(tmp_path):
    (tmp_path / "empty.toml").touch()
    status, out, err = command(
        "empty.toml", "--prompt", "caf\u00e9", "--print-workflow", HF_HUB_CACHE=tmp_path / "none"
    )
    assert status == 0 and "--download" in err and [path.name for path in tmp_path.iterdir()] == ["empty.toml"]
    printed = json.loads(out)
    assert inputs(printed, "QuenchLoadModel") == {"model_name": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "dtype": "bfloat16"}
    assert inputs(printed, "EmptyHunyuanLatentVideo") == {"width": 832, "height": 480, "length": 81, "batch_size": 1}
    assert inputs(printed, "KSampler").items() >= {"steps": 50, "cfg": 5.0, "seed": 42}.items()
    assert inputs(printed, "CreateVideo")["fps"] == 24 and printed["text"]["inputs"]["text"] == "caf\u00e9"
    assert inputs(printed, "QuenchCompile").items() >= {"backend": "inductor", "fuse_qkv": True}.items()
    assert (inputs(printed, "QuenchAttention")["backend"], inputs(printed, "QuenchWarmup")["steps"]) == ("sdpa", 1)
    assert not any(inputs(printed, f"Quench{name}") for name in ("StepCache", "Offload", "Parallel", "Quantize"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.toml", TOML.encode()),
        ("bom.toml", codecs.BOM_UTF8 + TOML.replace("\n", "\r\n").encode()),
        ("cr.txt", TOML.replace("\n", "\r").encode()),
        ("powershell.toml", TOML.replace("\n", "\r\n").encode("utf-16")),
        ("case.TOML", TOML.replace("true", "True").replace("FP8", "fp8").replace("vae", "VAE").encode()),
        ("quoted.toml", re.sub(r"= ([\d.]+|true)", r'= " \1"', TOML).encode()),
        ("tables.toml", TOML.replace("default_width = 640", "[Worker]\nDefault-Width = 640.0").encode()),
        ("commas.toml", (TOML.replace('["vae"]', '"vae, vae"') + "revision = None").encode()),
        ("bom.json", codecs.BOM_UTF8 + json.dumps(VALUES | {"revision": None}, indent=1).encode()),
        ("pasted.toml", f"```toml\n{TOML}```".replace("h = ", "h\u00a0= ").encode()),
        ("comments.json", f'// it\'s mine\n{json.dumps(VALUES)[:-1]}, /* "a": 1 */\n}}'.encode()),
        ("json.toml", json.dumps({"worker": VALUES}).replace("true", "TRUE").encode()),
    ],
)
def test_configs_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert Config.load(name) == Config(**VALUES, given=frozenset(VALUES), folder=tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default_hieght = 4", "unknown field 'default_hieght'. Did you mean default_height"),
        ("fps = 4\nteacache = true", "Did you mean default_fps.*Did you mean enable_teacache"),
        ("[quant_algo]\nname = 'FP8'", "unknown field 'name'"),
        ('{"default_fps": 8, "DEFAULT_FPS": 9}', "default_fps is given twice"),
        ("default_fps = 8\nquant_algo = FP8", "not valid TOML.*line 2.*quant_algo = FP8\n.*text in quotes"),
        ('{"default_fps": 8 "revision": 1}', "not valid JSON"),
        (r'model_path = "C:\models\wan"', "Write paths with /"),
        (r'model_path = "D:\new\folder"', "control character. Write paths with /"),
        ('default_guidance_scale = "5,5"', "without a comma"),
        ("default_width = 832.5", "a whole number from 16"),
        ("default_width = true", "a whole number from 16"),
        ("teacache_thresh = nan", "a number from 0"),
        ('fuse_qkv = "maybe"', "neither true nor false"),
        ('quant_algo = "NVFP8"', "Did you mean NVFP4"),
        ('attn_backend = "trtllm"', "only inside TensorRT-LLM.*Use VANILLA"),
        ('skip_components = ["scheduler"]', "needs a scheduler"),
        ('skip_components = ["tokenizer"]', "skip text_encoder too"),
        ('skip_components = ["text_encoder"]', "--conditioning"),
        ('model_path = "wan.safetensors"\nrevision = "v2"', "not a Hugging Face ID"),
        ('model_family = "fluxx"', "Did you mean flux"),
        ("default_height = 5000", "height of 5000 exceeds max_height, 4096"),
    ],
)
def test_a_bad_config_is_named_with_its_remedy(tmp_path, text, message):
    (tmp_path / "worker.toml").write_text(text)
    with pytest.raises(QuenchError, match=message):
        job_workflow("worker.toml", "a fox")


def test_text_in_quotes_is_left_alone(tmp_path):
    for name, text in (("a.toml", 'calibration_prompt = """{}"""'), ("a.json", '{{"calibration_prompt": "{}"}}')):
        (tmp_path / name).write_text(text.format(prompt := "None // TRUE # it's /* a */ [b,]"))
        assert Config.load(name).calibration_prompt == prompt


def test_files_that_are_no_config(tmp_path):
    (tmp_path / "latin.toml").write_bytes(TOML.encode("cp1252"))
    (tmp_path / "list.json").write_text("[1]")
    for name, message in (("absent", "cannot be read"), ("latin.toml", "Save it as UTF-8"), ("list.json", "no fields")):
        with pytest.raises(QuenchError, match=message):
            Config.load(name)
    (tmp_path / "latin.toml").write_bytes(TOML.replace("True \u00e9", "").encode("cp1252"))
    assert Config.load("latin.toml").default_width == 640  # only a comment is affected


@pytest.mark.parametrize(
    ("config", "options", "frames"),
    [
        ({}, {"num_frames": 33, "seconds": 9}, 33),
        ({}, {"num_frames": 34}, 33),
        ({}, {"seconds": 4}, 97),
        ({}, {"fps": 8}, 33),
        ({"default_seconds": 2}, {}, 49),
        ({"default_seconds": 2, "default_num_frames": 9}, {"fps": 8}, 9),
        ({"default_num_frames": 9}, {"seconds": 0.5, "fps": 32}, 17),
        ({"max_num_frames": 96}, {"num_frames": 96}, 93),
    ],
)
def test_frames_win_over_seconds_and_are_rounded(config, options, frames):
    assert inputs(workflow(config, **options), "EmptyHunyuanLatentVideo")["length"] == frames


@pytest.mark.parametrize(
    ("config", "kind", "expected"),
    [
        ({"torch_dtype": "torch.FP16"}, "QuenchLoadModel", {"dtype": "float16"}),
        ({"quant_algo": "nvfp4"}, "QuenchLoadModel", {"algorithm": "NVFP4"}),
        ({"quant_algo": "UINT4"}, "QuenchLoadModel", {"weights_dtype": "uint4"}),
        ({"quant_algo": "W4A8_AWQ"}, "QuenchCalibrate", {"conditioning": ["text", 0], "cfg": 5.0}),
        ({"torch_compile_mode": "MAX_AUTOTUNE"}, "QuenchCompile", {"mode": "max-autotune"}),
        ({"enable_fullgraph": 1, "fuse_qkv": "no"}, "QuenchCompile", {"fullgraph": True, "fuse_qkv": False}),
        ({"enable_layerwise_nvtx_marker": True}, "QuenchCompile", {"nvtx": True}),
        ({"enable_cuda_graph": 1, "disable_torch_compile": 1}, "QuenchCompile", {"backend": "none", "cuda_graphs": 1}),
        ({"warmup_steps": 3}, "QuenchWarmup", {"steps": 3, "sizes": "832x480", "frames": "81"}),
        ({"attn_backend": "Sage"}, "QuenchAttention", {"backend": "sage"}),
        ({"enable_teacache": True}, "QuenchStepCache", {"threshold": 0.2, "use_ret_steps": True}),
        ({"dit_cfg_size": "2", "dit_ring_size": 4}, "QuenchParallel", {"cfg_size": 2, "ring_size": 4, "tp_size": 1}),
        ({"dit_tp_size": 2, "dit_dp_size": 3}, "QuenchParallel", {"tp_size": 2, "dp_size": 3, "fsdp_size": 1}),
        ({"dit_fsdp_size": 4, "dit_ulysses_size": 2}, "QuenchParallel", {"fsdp_size": 4, "ulysses_size": 2}),
        ({"dit_dp_size": 2}, "QuenchParallel", {"dp_size": 2, "cfg_size": 1, "tp_size": 1}),
        ({"model_path": "flux-2-klein-4b.safetensors"}, "CLIPLoader", {"clip_name": "qwen_3_4b.safetensors"}),
        ({"model_path": "flux-2-klein-9b.safetensors"}, "CLIPLoader", {"clip_name": "qwen_3_8b.safetensors"}),
        ({"model_path": "flux1-dev.safetensors"}, "FluxGuidance", {"guidance": 5.0}),
        ({"model_path": "flux1-dev.safetensors"}, "DualCLIPLoader", {"clip_name1": "clip_l.safetensors"}),
        ({"model_path": "black-forest-labs/FLUX.1-schnell"}, "KSampler", {"cfg": 1.0, "positive": ["text", 0]}),
        ({"model_path": "Qwen/Qwen-Image"}, "QuenchLoadCLIP", {"clip_name": "Qwen/Qwen-Image", "type": "qwen_image"}),
        ({"model_path": "sdxl-Q4_K_S.gguf"}, "QuenchLoadModel", {"model_name": "sdxl-Q4_K_S.gguf"}),
        ({"model_path": "wan.gguf", "text_encoder_path": "t5.gguf"}, "QuenchLoadCLIP", {"clip_name": "t5.gguf"}),
        ({"model_path": "sd_xl_base_1.0.safetensors"}, "VAEDecode", {"vae": ["checkpoint", 2]}),
        ({"model_path": "/srv/ComfyUI/models/diffusers/my/wan"}, "QuenchLoadVAE", {"vae_name": "my/wan"}),
        ({"model_path": r"D:\ComfyUI\Models\diffusion_models\wan"}, "QuenchLoadModel", {"model_name": "wan"}),
    ],
)
def test_each_field_reaches_its_node(config, kind, expected):
    assert inputs(workflow(config), kind).items() >= expected.items()
    assert not any("Unused" in note for note in workflow.notes)


def test_what_has_no_effect_is_named():
    idle = {"enable_cuda_graph": True, "teacache_thresh": 0.3, "model_path": "flux"}
    workflow(dict.fromkeys(fields.TRANSPORT, "x") | idle, negative_prompt="blur")
    notes = " ".join(note for note in workflow.notes if note.startswith("Unused"))
    assert all(name in notes for name in (*fields.TRANSPORT, "enable_cuda_graph", "teacache_thresh", "negative prompt"))


@pytest.mark.parametrize("field", ["calibration_prompt", "calibration_name"])
def test_the_float_algorithms_are_not_calibrated(field):
    for algorithm in ("FP8", "FP8_BLOCK_SCALES", "NVFP4"):
        printed = workflow({"quant_algo": algorithm, field: "a hen"})
        assert "calibration" not in printed and inputs(printed, "QuenchLoadModel")["algorithm"] == algorithm
        assert f"Unused, as {algorithm} takes no calibration: {field}." in workflow.notes
    assert "calibration" in workflow({"quant_algo": "float8_e4m3fn", field: "a hen"})


def test_a_folder_tells_its_family_and_starts_at_the_config(tmp_path):
    for part in ("transformer", "vae", "text_encoder"):
        (tmp_path / "deep" / "mine" / part).mkdir(parents=True)
    (tmp_path / "deep" / "mine" / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    (tmp_path / "deep" / "worker.toml").write_text("model_path = 'mine'")
    printed = job_workflow(tmp_path / "deep" / "worker.toml", "a fox")
    assert inputs(printed, "SaveImage") and inputs(printed, "QuenchLoadCLIP")["clip_name"].endswith("-mine")


def test_the_lists_are_those_of_the_nodes():
    assert (tuple(TABLE), MODES) == (fields.ALGORITHMS, fields.COMPILE_MODES)
    assert (*WEIGHT_TYPES, *GRID_TYPES) == fields.WEIGHT_TYPES
    assert tuple(name for name, algorithm in TABLE.items() if algorithm.smoothing) == fields.CALIBRATED
    assert set(fields.ATTENTION) == {*BACKENDS, "VANILLA", "TRTLLM"} - {"sdpa"}


def test_the_examples_build_and_the_manual_names_every_field():
    assert [bool(job_workflow(path, "a fox")["save"]) for path in (ROOT / "configs").iterdir()] == [True] * 6
    manual = (ROOT / "docs" / "headless.md").read_text(encoding="utf-8")
    names = [field.name for field in dataclasses.fields(Config) if field.metadata]
    assert [name for name in (*names, *fields.TRANSPORT) if f"`{name}`" not in manual] == []


def test_a_server_that_is_down(tmp_path):
    (tmp_path / "worker.toml").write_text("model_path = 'wan'")
    with nobody_listening() as url:
        status, out, err = command("worker.toml", "--prompt", "a fox", "--server", url.replace("//", "//me:secret@"))
        assert (status, out) == (1, "") and err.startswith(f"quench run: No ComfyUI answers at {url} ")
        assert "secret" not in err and len(err.splitlines()) == 1
        with pytest.raises(QuenchError, match="exceeds max_width"):
            run_job({}, "a fox", server=url, size="8192x480")
        assert workflow(server=url)["save"] and "are not checked" in workflow.notes[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [(None, "is not a ComfyUI with Quench"), (b"<html>", "does not answer as ComfyUI"), (b"[]", "Update both")],
)
def test_another_server_at_the_address(body, message):
    with serving(lambda path: body and ({}, body)) as url, pytest.raises(QuenchError, match=message):
        run_job({}, "a fox", server=url)


@pytest.mark.parametrize("root", ["{}/container/models/diffusion_models", r"Q:\ComfyUI\models\diffusion_models"])
def test_a_server_with_this_hostname_and_other_files(tmp_path, root):
    """As in Docker with the host's network, or between Windows and WSL. Only the server's catalog is simulated."""
    (tmp_path / "wan.safetensors").touch()
    folders = {"diffusion_models": [root.format(tmp_path)]}
    catalog = json.dumps({"format_version": 1, "machine": links.machine_id(), "names": {}, "folders": folders})
    with serving(lambda path: ({}, catalog.encode())) as url, pytest.raises(QuenchError, match="or in a container"):
        run_job({"model_path": "wan.safetensors"}, "a fox", server=url)
    assert [path.name for path in tmp_path.iterdir()] == ["wan.safetensors"]


def test_only_one_set_of_weights_is_downloaded():
    kept = ["model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"]
    kept += ["text_encoder_2/model.fp16-00001-of-00002.safetensors", "text_encoder_2/model.safetensors.index.fp16.json"]
    kept += ["tokenizer/spiece.model"]
    left = ["sd_xl_base_1.0.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "unet/model.onnx"]
    left += ["vae/diffusion_pytorch_model.safetensors", "vae_1_0/diffusion_pytorch_model.safetensors", "cat.png"]
    assert sorted(hub.wanted(left + kept, ["vae"], "a/b")) == sorted(kept)
    with pytest.raises(QuenchError, match="no pickles"):
        hub.wanted(["config.json", "model.bin"], [], "a/b")


def test_where_results_go(tmp_path):
    folder = tmp_path / "my m\u00e9dia"
    file = folder / "images" / "id.png"
    assert Media(folder.as_uri(), tmp_path, None).write("id", ".png", b"1") == (str(file), file.as_uri())
    assert Media(folder.name, tmp_path, None).write("id", ".png", b"2") == (str(file), str(file))
    assert [path.read_bytes() for path in folder.rglob("*.*")] == [b"2"]
    assert Media(folder.as_uri().replace("//", "//localhost"), tmp_path / "elsewhere", None).url == str(folder)
    if sys.platform != "win32":
        with pytest.raises(QuenchError, match="nas is the name of a machine"):
            Media("file://nas/share", tmp_path, None)
    for url, message in ((str(file), "cannot be written"), ("nowhere://bucket", "Protocol not known")):
        with pytest.raises(QuenchError, match=f"media_output_fs_url: .*{message}"):
            Media(url, tmp_path, None).check()


def test_where_symbolic_links_are_not_allowed(tmp_path, monkeypatch):
    """Windows without developer mode is simulated. Its junctions for folders cannot be."""

    def refuse(*_, **__):
        raise PermissionError(1, "A required privilege is not held")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    target, path = tmp_path / "model.safetensors", tmp_path / "links" / "model.safetensors"
    for content in (b"first", b"replaced"):
        target.unlink(missing_ok=True)
        target.write_bytes(content)
        assert links.link(path, target) and path.read_bytes() == content and not links.link(path, target)
    if sys.platform != "win32":
        (tmp_path / "wan").mkdir()
        with pytest.raises(QuenchError, match=r"cannot be linked.*extra_model_paths"):
            links.link(tmp_path / "links" / "folder", tmp_path / "wan")


def test_only_the_model_is_linked(tmp_path):
    home, root = tmp_path / "home", tmp_path / "home" / "ComfyUI" / "models"
    shards = ["m[1]-00001-of-00002.safetensors", "m[1]-00002-of-00002.safetensors", "m[1].safetensors.index.json"]
    parts = ["sd/model_index.json", "sd/unet/model.safetensors"]
    for name in (*shards, *parts, "lord-of-the-rings.safetensors", "config.json", "diary.txt"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()

    def seen(path):
        name, targets = links.plan("model_path", home / path, Path(path).name)
        links.link_all(root, targets)
        assert (root / name).samefile(home / path)
        return sorted(file.name for file in root.joinpath(*name.parts[:2]).iterdir())

    assert seen(shards[0]) == ["config.json", *shards]
    assert seen("lord-of-the-rings.safetensors") == ["config.json", "lord-of-the-rings.safetensors"]
    assert seen("sd/unet") == seen(parts[1]) == ["model_index.json", "unet"]
    (home / "config.json").unlink()
    assert seen(shards[0]) == shards
    for path, message in (("", "holds the server's own model folders"), ("ComfyUI", "holds no safetensors")):
        with pytest.raises(QuenchError, match=message):
            seen(path)
