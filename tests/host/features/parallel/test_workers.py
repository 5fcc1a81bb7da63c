"""Cancels, and the memory that real workers hold."""

import gc
import threading

import psutil
import pytest
import torch

from comfyui_quench.parallel.pool import POOL
from support import error, models
from support.offload import SimulatedPaging
from support.parallel import build, parallel, running, sample, until, weights
from support.workers import facts

# isort: split
import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.sample
import comfy.supported_models

from comfyui_quench.nodes.host.features.parallel import shipping

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("mode", ["cfg_size", "ulysses_size"])
def test_cancelling_does_not_wait_for_the_step_and_keeps_the_workers(mode):
    source = build("flux")
    model = parallel(source, **{mode: 2})
    expected = sample(model)
    worker = psutil.Process(facts(model)["workers"][1]["pid"])

    def freeze(*_):
        worker.suspend()
        threading.Timer(1, comfy.model_management.interrupt_current_processing).start()

    try:
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            sample(model, callback=freeze)
    finally:
        worker.resume()
    assert not any("forward" in vars(module) for module in source.model.modules())
    assert torch.equal(sample(model), expected)
    assert facts(model)["workers"][1]["pid"] == worker.pid and facts(model)["weight_bytes_sent"] == 0


def test_a_second_cancel_replaces_a_worker_that_is_stuck():
    model = parallel(build("wan"), ulysses_size=2)
    expected = sample(model)
    worker = psutil.Process(facts(model)["workers"][1]["pid"])
    worker.suspend()
    try:
        for cancels in (1, 2):
            threading.Timer(1, comfy.model_management.interrupt_current_processing).start()
            with pytest.raises(comfy.model_management.InterruptProcessingException):
                sample(model)
            assert bool(POOL.size) == (cancels == 1)
        assert torch.equal(sample(model), expected)
        until(lambda: not running([worker]), 30)
    finally:
        for each in running([worker]):
            each.kill()


def test_on_a_simulated_full_card_the_workers_make_room_only_for_a_clone_without_workers(monkeypatch):
    source, lora = build("wan"), models.lora_tensors(weights("wan"))
    base = parallel(source, ulysses_size=2)
    sample(base)
    sample(source)
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_, **__: source.model_size())
    sample(models.with_lora(base, lora))
    gc.collect()
    sample(base)
    assert facts(base)["weight_bytes_sent"] == 0
    sample(source)
    assert not shipping.is_shipped(source.model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_simulated_dynamic_vram_with_the_loaders_dtype_and_a_lora(dtype, monkeypatch):
    source, lora = SimulatedPaging(monkeypatch).dynamic(build("wan")), models.lora_tensors(weights("wan"))
    reference = build("wan")
    for name, layer in reference.model.diffusion_model.blocks.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.to(dtype).float()
            source.model.diffusion_model.blocks.get_submodule(name).weight_comfy_model_dtype = dtype
    model = models.with_lora(parallel(source, ulysses_size=2), lora)
    assert error(sample(model), sample(models.with_lora(reference, lora))) < 1e-4
    count = sum(x.numel() for name, x in weights("wan").items() if "blocks." in name and x.ndim == 2)
    assert facts(model)["weight_bytes_sent"] == count * dtype.itemsize


def test_workers_let_go_of_a_model_that_is_unloaded_or_freed(monkeypatch):
    monkeypatch.setattr(shipping, "_GRACE_SECONDS", 0)
    source = build("wan")
    model = parallel(source, fsdp_size=2)
    sample(model)
    comfy.model_management.unload_all_models()
    sample(model)
    assert facts(model)["weight_bytes_sent"] > 0 and shipping.is_shipped(source.model)
    del model
    gc.collect()
    until(lambda: not shipping.is_shipped(source.model))
