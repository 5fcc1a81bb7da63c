"""The host's dynamic VRAM patcher. comfy-aimdo's native library and the card are simulated; nothing else is."""

import pytest
import torch

from support import error
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora

# isort: split
import comfy.hooks
import comfy.model_management as management

from support.graphs import BACKEND, graphs, start_counting
from support.offload import SimulatedPaging


@pytest.fixture
def paging(monkeypatch):
    yield SimulatedPaging(monkeypatch)
    management.unload_all_models()


@pytest.mark.parametrize("weights_dtype", ["int8", "uint4"])
def test_residency_changes_neither_the_output_nor_the_graphs(weights_dtype, paging):
    lora = make_lora()
    legacy = quantize(build(), weights_dtype, lora="side_branch")
    plain, expected = sample(legacy), sample(with_lora(legacy, lora))
    start_counting()
    eager = quantize(paging.dynamic(build()), weights_dtype)
    model = compiled(eager, backend=BACKEND, fullgraph=True)
    assert model.is_dynamic()
    for share in (2, 0.5, 0):
        paging.evict()
        paging.capacity = share * model.model_size()
        assert torch.equal(sample(eager), plain)
        assert torch.equal(sample(model), plain)
        assert error(sample(with_lora(model, lora)), expected) < 1e-5
        assert bool(paging.resident) == (share > 0) and not paging.pinned
    assert paging.faults and len(graphs) == 3 and not report(model)["blocks_eager"]


@pytest.mark.parametrize("share", [2, 0])
def test_patches_that_must_be_merged(share, paging):
    lora = make_lora()
    expected = sample(with_lora(build(), lora))
    model = compiled(quantize(paging.dynamic(build()), lora="merge"), backend=BACKEND, fullgraph=True)
    paging.capacity = share * model.model_size()
    plain = sample(model)
    assert error(sample(with_lora(model, lora)), expected) < 0.025
    assert torch.equal(sample(model), plain)


def test_hooks_and_whole_model_compile_leave_dynamic_vram_but_stay_quantized(paging):
    hooks, lora = {"hooks": comfy.hooks.create_hook_lora(make_lora(seed=2), 1.0, 0.0)}, make_lora()
    legacy = with_lora(quantize(build(), "uint4"), lora)
    model = with_lora(quantize(paging.dynamic(build()), "uint4"), lora)
    sample(model)
    assert error(sample(model, positive=hooks), sample(legacy, positive=hooks)) < 1e-5
    whole = compiled(model, scope="model", backend=BACKEND)
    assert not whole.is_dynamic() and "Dynamic VRAM is off" in report(whole)["notes"][0]
    assert error(sample(whole), sample(legacy)) < 1e-5
