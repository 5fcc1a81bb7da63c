"""Saved packages, fused projections, profiler ranges and warm-up on the host's models."""

import shutil

import pytest
import torch

from support import error
from support.models import FAMILIES, build, compiled, make_lora, quantize, report, sample, with_lora, write_files

# isort: split
import comfy.model_management as management
import comfy.utils
import folder_paths
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import WrappersMP

from comfyui_quench import QuenchError, families
from comfyui_quench.nodes import QuenchWarmup
from support.graphs import BACKEND, calls, graphs, start_counting
from support.host import require_host
from support.offload import limit_memory
from support.server import node, running


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    start_counting()
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [("chroma", 2), ("sd15", 1)])
def test_packages_follow_loras_sizes_and_offload(family, count, tmp_path, monkeypatch):
    eager = quantize(build(family), "uint4", matmul="off")
    model = compiled(eager, save_packages=True)
    changes = [{}, {"tokens": 7, "cfg": 3.0}, {"size": 24, "batch": 3}]
    for share, rank, change in zip((10, 0.5, 0), (0, 2, 16), changes, strict=True):
        limit_memory(monkeypatch, share)
        pair = [with_lora(each, make_lora(family, rank=rank)) if rank else each for each in (model, eager)]
        assert error(sample(pair[0], **change), sample(pair[1], **change)) < 1e-4
        management.unload_all_models()
    result = report(model)
    assert (result["packages_built"], list(result["blocks_by_runner"])) == (count, ["package"])
    assert all(layer["kernel"] for layer in result["layers"])
    assert len(list((tmp_path / "__quench" / "packages").iterdir())) == count


def test_an_attention_override_makes_blocks_run_another_way(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    eager = quantize(build("wan"))
    eager.set_model_optimized_attention(lambda q, *args, **kwargs: attention_pytorch(q * 3, *args, **kwargs))
    model = compiled(eager, save_packages=True)
    assert torch.equal(sample(model), sample(eager))
    assert "not from a package, as transformer_options.optimized_attention_override" in report(model)["notes"][0]
    with pytest.raises(QuenchError, match=r"optimized_attention_override.*Turn strict_packages off"):
        sample(compiled(eager, save_packages=True, strict_packages=True))


@pytest.mark.slow
def test_a_restarted_server_elsewhere_compiles_nothing(tmp_path):
    write_files("flux", tmp_path / "first" / "models")
    chain = node("QuenchQuantize", overrides="modulation: int8"), node("QuenchCompile", save_packages=True)
    with running(require_host(), tmp_path / "first") as server:
        expected, first = server.sample(*chain)
        assert error(expected, server.sample()[0]) < 0.02
    shutil.move(tmp_path / "first", tmp_path / "second")
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    with running(require_host(), tmp_path / "second", env=env) as server:
        latent, second = server.sample(*chain)
    assert torch.equal(latent, expected)
    assert (first["packages_built"], second["packages_loaded"], second["graphs_compiled"]) == (2, 2, 0)
    assert second["blocks_by_runner"] == {"package": 6}


@pytest.mark.parametrize(
    ("family", "only", "joined"),
    [
        ("wan", "self_attn.q", 2),
        ("qwen", "attn.to_q", 2),
        pytest.param("sd15", "attn1.to_q", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("weights_dtype", ["int8", "uint4"])
def test_fused_projections_keep_a_lora_on_q_alone(family, only, joined, weights_dtype):
    eager = quantize(build(family), weights_dtype, matmul="off")
    model, lora = compiled(eager, backend=BACKEND, fullgraph=True, fuse_qkv=True), make_lora(family, only=only, size=1)
    plain, count = sample(model), len(graphs)
    assert model.model_size() == model.loaded_size() == eager.model_size()
    expected = sample(with_lora(eager, lora))
    assert error(sample(with_lora(model, lora)), expected) < 1e-5 < error(plain, expected) / 100
    assert len(graphs) == count and calls(graphs[-1], "quench.joined_linear") == joined
    assert all(layer["kernel"] for layer in report(model)["layers"])


def test_fused_projections_yield_to_a_patch_that_changes_their_input():
    eager = quantize(build("sd15"))
    eager.set_model_attn1_patch(lambda q, k, v, options: (q, k * 2, v.flip(1)))
    assert error(sample(compiled(eager, backend="none", fuse_qkv=True)), sample(eager)) < 1e-5


@pytest.mark.parametrize("backend", [BACKEND, "none"])
def test_nvtx_ranges_show_in_the_profiler(backend):
    def ranges(**options):
        model = compiled(quantize(build("wan")), backend=backend, **options)
        sample(model, steps=1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sample(model, steps=1)
        return {event.name for event in profile.events()}, {layer["name"] for layer in report(model)["layers"]}

    names, layers = ranges(nvtx=True)
    assert layers | {"blocks.0", "blocks.2"} <= names
    assert not layers & ranges()[0] and len(graphs) <= 1


def warm(model, **options):
    shapes = []
    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, lambda run, x, *a, **k: shapes.append(tuple(x.shape)) or run(x, *a, **k))
    assert QuenchWarmup.execute(model, **options).result[0] is model
    return shapes


def test_warmup_runs_each_size_and_leaves_nothing_to_compile(monkeypatch):
    model, updates = compiled(quantize(build("wan")), backend=BACKEND), []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *a, **k: updates.append((value, total)))
    assert warm(model, steps=0) == [] == graphs
    shapes = warm(model, steps=2, sizes="64x32\r\n32 X 32", frames="1, 9")
    assert shapes[::2] == shapes[1::2] == [(1, 16, 1, 4, 8), (1, 16, 3, 4, 8), (1, 16, 1, 4, 4), (1, 16, 3, 4, 4)]
    assert updates[-1] == (8, 8)
    sample(model, cfg=3.0)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "seedvr2"])
def test_warmup_needs_no_prompt(family):
    assert len(warm(quantize(build(family)), sizes="64x64")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": "1024"}, "sizes: cannot use '1024'"),
        ({"sizes": "0x64"}, "from 8 to"),
        ({"frames": "81"}, "image model"),
    ],
)
def test_warmup_names_bad_input(options, message):
    with pytest.raises(QuenchError, match=message):
        warm(build(), **options)


@pytest.mark.slow
def test_a_block_class_that_has_no_record_gets_one_package(monkeypatch):
    monkeypatch.delitem(families.BLOCKS, "comfy.ldm.wan.model.WanAttentionBlock")
    eager = quantize(build("wan"), matmul="off")
    model = compiled(eager, save_packages=True, strict_packages=True)
    for change in ({}, {"tokens": 9, "size": 24}):
        assert error(sample(model, **change), sample(eager, **change)) < 1e-4
    assert report(model)["packages_built"] == 1
