"""The host's dynamic VRAM patcher. comfy-aimdo's native library and the card are simulated; nothing else is."""

import itertools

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


def test_no_page_outlives_its_lora(paging):
    """Pages are kept from one load to the next, and an evicted one holds garbage."""
    bias = "diffusion_model.single_blocks.1.linear1.bias"

    def variants(model):
        shifted = with_lora(model, make_lora())
        shifted.add_patches({bias: (torch.ones_like(model.model.state_dict()[bias]),)})
        weaker = with_lora(model, make_lora(), 0.5)
        return [with_lora(model, make_lora()), weaker, shifted, model, with_lora(weaker, make_lora(seed=2))]

    expected = [sample(each, steps=1) for each in variants(quantize(build(), lora="side_branch"))]
    models = variants(quantize(paging.dynamic(build())))
    assert min(error(a, b) for a, b in itertools.combinations(expected, 2)) > 1e-3
    for model, result in zip(models, expected, strict=True):
        assert error(sample(model, steps=1), result) < 1e-5
    paging.evict()
    assert error(sample(models[-1], steps=1), expected[-1]) < 1e-5 and not paging.pinned


@pytest.mark.parametrize("capacity", [float("inf"), 0])
def test_a_layer_that_is_called_without_our_wrapper_has_its_lora(capacity, paging):
    """As in a text encoder."""
    outputs, paging.capacity = [], capacity
    for source in (build(), paging.dynamic(build())):
        model = with_lora(quantize(source, lora="side_branch"), make_lora())
        management.load_models_gpu([model])
        layer = model.model.diffusion_model.single_blocks[1].linear1
        for _ in range(2):
            outputs.append(layer(torch.ones(2, layer.in_features)))
            paging.evict()
    assert all(torch.equal(output, outputs[0]) for output in outputs) and not paging.pinned
    assert model.loaded_size() > (0 if capacity else layer.quench_branch.nbytes) and len(layer.quench_branch) > 2


def test_trees_that_share_a_buffer_keep_their_own_biases(paging):
    """The bias travels in room behind the packed weight."""
    model = quantize(paging.dynamic(build()))
    other = model.clone(force_deepcopy=True)
    layers = [each.model.diffusion_model.single_blocks[1].linear1 for each in (model, other)]
    layers[1].bias = torch.nn.Parameter(layers[0].bias + 1, requires_grad=False)
    management.load_models_gpu([model, other])
    first, second = (layer(torch.zeros(1, layer.in_features))[0] for layer in layers)
    assert layers[0].weight.data_ptr() == layers[1].weight.data_ptr()
    assert torch.equal(first, layers[0].bias) and torch.equal(second, layers[1].bias)


def test_a_loaded_siblings_noise_schedule_is_not_copied(monkeypatch):
    from comfy_extras.nodes_model_advanced import ModelSamplingFlux

    source = SimulatedPaging(monkeypatch).dynamic(build())
    sigmas = source.get_model_object("model_sampling").sigmas.clone()
    sample(ModelSamplingFlux().patch(source, 5.0, 5.0, 128, 128)[0])
    assert torch.equal(quantize(source).get_model_object("model_sampling").sigmas, sigmas)
