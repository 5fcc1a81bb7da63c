"""A block's fetched weights are used again until anything changes. The card and its paging are simulated."""

import gc
import weakref

import pytest
import torch

from support.models import build, compiled, make_lora, quantize, sample, with_lora

# isort: split
import comfy.hooks
import comfy.model_management as management

from comfyui_quench.nodes.host.patcher.layers import HostStorage
from support.offload import SimulatedPaging


def held(model):
    return compiled(model, backend="none")


def at_step(step, action):
    return lambda index, *_: action() if index == step else None


@pytest.fixture
def fetched(monkeypatch):
    """The quantized layers that have fetched their weights, once for each time."""
    layers, fetch = [], HostStorage.quench_fetch

    def counting(layer, *args, **kwargs):
        layers.append(id(layer))
        return fetch(layer, *args, **kwargs)

    monkeypatch.setattr(HostStorage, "quench_fetch", counting)
    yield layers
    management.unload_all_models()


@pytest.mark.parametrize("dynamic", [False, True])
def test_resident_weights_are_fetched_once_in_a_run(dynamic, fetched, monkeypatch):
    eager = with_lora(quantize(SimulatedPaging(monkeypatch).dynamic(build()) if dynamic else build()), make_lora())
    expected = sample(eager, steps=4)
    fetched.clear()
    assert torch.equal(sample(held(eager), steps=4), expected)
    assert len(fetched) == len(set(fetched)) > 0


@pytest.mark.parametrize("lora", ["side_branch", "merge"])
def test_pages_that_are_evicted_during_a_run_are_fetched_again(lora, fetched, monkeypatch):
    paging = SimulatedPaging(monkeypatch)
    eager = with_lora(quantize(paging.dynamic(build()), lora=lora), make_lora())

    def shrink():
        paging.evict()
        paging.capacity = eager.model_size() / 2

    for pressure in (paging.evict, shrink):
        results = []
        for model in (eager, held(eager)):
            paging.evict()
            paging.capacity = float("inf")
            results.append(sample(model, steps=5, callback=at_step(2, pressure)))
        assert torch.equal(*results) and not paging.pinned


def move_data(block):
    scale = next(block.img_attn.norm.parameters())
    scale.data = scale * 3


def add_hook(block):
    block.img_mlp.register_forward_hook(lambda module, args, out: out * 0.5)


def add_function(block):
    block.img_attn.norm.query_norm.weight_function = [lambda weight: weight * 3]


@pytest.mark.parametrize("change", [move_data, add_hook, add_function])
def test_a_change_between_two_steps_holds_from_the_next(change):
    def run(wrap):
        model = wrap(build())
        return sample(model, steps=4, callback=at_step(2, lambda: change(model.model.diffusion_model.double_blocks[0])))

    expected = run(lambda model: model)
    assert torch.equal(run(held), expected) and not torch.equal(expected, sample(build(), steps=4))


@pytest.mark.parametrize("weights_dtype", [None, "int8"])
def test_hooks_that_come_and_go_within_a_step(weights_dtype):
    eager = quantize(build(), weights_dtype) if weights_dtype else build()
    options = {"steps": 3, "cfg": 2.0, "positive": {"hooks": comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0)}}
    assert torch.equal(sample(held(eager), **options), sample(eager, **options))


def test_no_weight_is_held_after_the_run():
    model = held(quantize(build()))
    norm = model.model.diffusion_model.double_blocks[0].img_attn.norm.query_norm
    norm.weight = torch.nn.Parameter(norm.weight.clone(), requires_grad=False)  # not shared with the input MODEL
    sample(model, steps=3)
    watched, norm.weight = weakref.ref(norm.weight), None
    gc.collect()
    assert watched() is None
