"""Quench Parallel's refusals, which need no worker, and one run on workers. The rest is in the slow tier."""

import dataclasses
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from comfyui_quench import QuenchError
from comfyui_quench.parallel.pool import POOL
from comfyui_quench.parallel.sizes import Sizes
from support import error, models
from support.offload import CARD, SimulatedPaging
from support.parallel import build, parallel, sample, weights

# isort: split
import comfy.hooks
import comfy.ldm.flux.layers
import comfy.ldm.flux.math
import comfy.ldm.wan.model
import comfy.model_management
import comfy.sd
import folder_paths
from comfy_api.torch_helpers import set_torch_compile_wrapper

from comfyui_quench.nodes import QuenchOffload, QuenchOptimize
from comfyui_quench.nodes.host.call.plan import change_plan
from comfyui_quench.nodes.host.features import optimize
from comfyui_quench.nodes.host.features.attention import set_attention
from comfyui_quench.nodes.host.features.parallel import card
from comfyui_quench.nodes.host.features.parallel.checks import blocks_of

pytest.importorskip("ray")
LAYER = "diffusion_model.double_blocks.0.img_attn.qkv"


def changed(change):
    def apply(model):
        change(model := model.clone())
        return model

    return apply


def my_patch(*args, **kwargs):
    raise AssertionError("It should have been refused.")


def bypass(model):
    return comfy.sd.load_bypass_lora_for_models(model, None, models.lora_tensors(weights("flux")), 1.0, 0)[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (changed(lambda m: m.set_model_attn1_patch(my_patch)), r"The patch 'attn1_patch' \(my_patch\) cannot travel"),
        (changed(lambda m: m.set_model_optimized_attention(my_patch)), "The attention override .*Quench Attention"),
        (changed(lambda m: m.add_weight_wrapper(f"{LAYER}.weight", my_patch)), f"The weight wrapper on {LAYER}"),
        (changed(lambda m: m.add_object_patch(f"{LAYER}.forward", my_patch)), f"The object patch '{LAYER}"),
        (changed(lambda m: set_torch_compile_wrapper(m, "eager")), "TorchCompileModel"),
        (bypass, "A bypass LoRA"),
        (lambda m: models.compiled(m, scope="model", backend="eager"), "only whole blocks"),
        (lambda m: models.compiled(m, save_packages=True), "save_packages"),
        (lambda m: QuenchOffload.execute(m).result[0], "Quench Offload needs the blocks"),
        (lambda m: set_attention(m, "quench"), "backend quench gives no log-sum-exp"),
    ],
)
def test_what_cannot_travel_is_refused_by_name_in_either_order(other, message):
    for model in (other(parallel(build("flux"), ring_size=2)), parallel(other(build("flux")), ring_size=2)):
        with pytest.raises(QuenchError, match=message):
            sample(model, callback=my_patch)


def test_a_hook_lora_is_refused():
    hooks = comfy.hooks.create_hook_lora(models.lora_tensors(weights("flux")), 1.0, 0.0)
    with pytest.raises(QuenchError, match="A hook LoRA cannot travel"):
        sample(parallel(build("flux"), cfg_size=2), positive={"hooks": hooks})


def test_a_forward_that_another_pack_put_on_the_hosts_class_is_refused(monkeypatch):
    monkeypatch.setattr(comfy.ldm.wan.model.WanSelfAttention, "forward", my_patch)
    with pytest.raises(QuenchError, match=r"Another pack's WanSelfAttention\.forward \(.*test_parallel\.py\)"):
        sample(parallel(build("wan"), cfg_size=2))


@pytest.mark.parametrize(
    ("module", "name"), [(comfy.ldm.flux.layers, "apply_mod"), (comfy.ldm.flux.math, "optimized_attention")]
)
def test_a_function_that_another_pack_put_in_the_hosts_module_is_refused(module, name, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(Path(__file__).parent)], set()))
    monkeypatch.setattr(module, name, my_patch)
    with pytest.raises(QuenchError, match=rf"Another pack's {module.__name__}\.{name} \(.*test_parallel\.py\)"):
        sample(parallel(build("flux"), cfg_size=2))


def test_windows_is_refused(monkeypatch):
    model = build("wan")
    with monkeypatch.context() as patch, pytest.raises(QuenchError, match="does not run on Windows"):
        patch.setattr(sys, "platform", "win32")
        parallel(model, cfg_size=2)


def test_an_offload_that_quench_optimize_chose_gives_way(monkeypatch):
    source = build("flux")
    small = dataclasses.replace(optimize.machine_of(source), room=source.model_size() // 10)
    source.load_device = CARD
    monkeypatch.setattr(optimize, "machine_of", lambda _: small)
    streamed = QuenchOptimize.execute(source).result[0]
    assert "offload" in models.report(streamed)
    assert models.report(parallel(streamed, ring_size=2)).keys() & {"offload", "parallel"} == {"parallel"}


def test_room_is_made_on_a_simulated_card_for_the_worker_that_shares_it(monkeypatch):
    model, asked = build("wan"), []
    model.load_device = torch.device("cuda")
    monkeypatch.setattr(comfy.model_management, "free_memory", lambda needed, *_, **__: asked.append(needed))
    monkeypatch.setattr(model, "memory_required", lambda shape: 10**10 * shape[0])
    card.make_room(model, blocks_of(model), Sizes(tp_size=2).grid(4), (3, 16, 1, 8, 8))
    assert asked == [3 * 10**10 + sum(x.nbytes for name, x in weights("wan").items() if "blocks." in name) // 2]


def test_simulated_dynamic_vram_gives_up_the_pages_of_a_run_without_workers(monkeypatch):
    paging = SimulatedPaging(monkeypatch)
    model = paging.dynamic(build("wan"))
    sample(model)
    assert paging.resident
    card.make_room(model, blocks_of(model), Sizes(tp_size=2).grid(4), (1, 16, 1, 8, 8))
    assert not paging.resident


def test_sizes_and_models_that_do_not_fit_are_refused_by_the_node(monkeypatch):
    with pytest.raises(QuenchError, match="ulysses_size 4 x tp_size 2 does not divide this model's 4 attention heads"):
        parallel(build("wan"), ulysses_size=4, tp_size=2)
    with pytest.raises(QuenchError, match=r"tp_size 4 would cut blocks\.0\.self_attn\.o inside"):
        parallel(models.quantize(build("wan"), "uint4", group_size=128, hadamard=False), tp_size=4)
    with pytest.raises(QuenchError, match="this model has JointTransformerBlock"):
        parallel(models.build("lumina2"), cfg_size=2)
    monkeypatch.setenv("QUENCH_RAY_ADDRESS", "no port")
    with pytest.raises(QuenchError, match="QUENCH_RAY_ADDRESS is 'no port'"):
        parallel(build("wan"), cfg_size=2)


def test_more_workers_than_gpus_are_refused_on_a_simulated_pair_of_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    model = build("wan")
    model.load_device = torch.device("cuda")
    with pytest.raises(QuenchError, match="cfg_size 2 x ring_size 2 needs 4 workers, but this machine shows 2 GPUs"):
        parallel(model, cfg_size=2, ring_size=2)


def test_without_ray_the_node_says_how_to_get_it(monkeypatch):
    model = build("wan")
    monkeypatch.setitem(sys.modules, "ray", None)
    assert importlib.util.find_spec("ray") is None
    with pytest.raises(QuenchError, match="-m pip install ray"):
        parallel(model, cfg_size=2)
    assert torch.equal(sample(parallel(model)), sample(model))


def test_two_workers_equal_one_process_and_leave_the_input_as_it_was():
    lora = models.lora_tensors(weights("flux"))
    source = models.with_lora(build("flux"), lora)
    expected, model = sample(source), parallel(source, ulysses_size=2)
    try:
        assert error(sample(model), expected) < 1e-4
    finally:
        POOL.close()
    report = models.report(model)["parallel"]
    assert report["round_trips"] == 2 and [worker["programs"] for worker in report["workers"]] == [2, 2]
    # The host has loaded and patched only what runs in the server.
    in_blocks = [key for key in model.backup if "blocks." in key]
    assert in_blocks == ["diffusion_model.double_blocks.0.img_mod.lin.weight"]
    change_plan(alone := model.clone(), features={})  # as Quench Compare does
    assert torch.equal(sample(alone), expected)
    assert torch.equal(sample(source), expected)
    assert torch.equal(sample(parallel(model)), expected)
