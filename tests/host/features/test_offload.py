"""Quench Offload on the real host. The card, its streams and comfy-aimdo's native library are simulated."""

import gc
import weakref

import pytest
import torch

from support import error
from support.models import FAMILIES, build, compiled, make_lora, quantize, report, sample, with_lora

# isort: split
import comfy.hooks
import comfy.model_management as management
import comfy.utils
import folder_paths

from comfyui_quench import QuenchError
from comfyui_quench.compile.blocks import find_blocks
from comfyui_quench.nodes import QuenchOffload
from comfyui_quench.nodes.host.features.offload.choice import OffloadLimits, resident_blocks
from support.graphs import BACKEND, graphs, start_counting
from support.offload import CARD, SimulatedPaging, SimulatedStreams, limit_memory, on_card
from support.stepcache import cached, wan_variant


def offload(model, **options):
    return QuenchOffload.execute(model, **options).result[0]


def block_bytes(model):
    return [management.module_size(block) for block in find_blocks(model.model.diffusion_model).values()]


def streams_for(monkeypatch, model, transfer=0.5, pinned=True):
    """The largest block takes `transfer` to arrive, and every block takes 1 to run."""
    return SimulatedStreams(monkeypatch, model.model.diffusion_model, transfer / max(block_bytes(model)), pinned)


@pytest.mark.parametrize(
    "family", [f if f in ("flux", "wan") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
@pytest.mark.parametrize("weights_dtype", [None, "int8", "uint4"])
def test_the_output_is_that_of_a_resident_model(family, weights_dtype, monkeypatch):
    model = on_card(build(family))
    model = quantize(model, weights_dtype) if weights_dtype else model
    lora = make_lora(family, size=0.4)
    patched = with_lora(model, lora)
    plain, expected = sample(model), sample(patched)
    card, streamed = streams_for(monkeypatch, model), offload(model, resident_blocks=1)
    assert torch.equal(sample(streamed), plain)
    assert torch.equal(sample(with_lora(streamed, lora)), expected)
    assert torch.equal(sample(offload(patched)), expected) and error(plain, expected) > 0.01
    assert card.bytes_moved and not card.hazards
    moved = card.bytes_moved
    assert torch.equal(sample(model), plain) and card.bytes_moved == moved
    assert model.loaded_size() == model.model_size()


def test_it_may_come_before_quantizing_and_takes_hooks_wrappers_and_bfloat16(monkeypatch):
    source, lora = on_card(build(dtype=torch.bfloat16)), make_lora()
    source.add_weight_wrapper("diffusion_model.single_blocks.1.linear2.weight", lambda weight: weight * 0.5)
    hooks = {"hooks": comfy.hooks.create_hook_lora(make_lora(seed=2), 1.0, 0.0)}
    card = streams_for(monkeypatch, source)
    for then in (lambda model: model, quantize):
        expected = sample(with_lora(then(source), lora), steps=1, positive=hooks)
        assert torch.equal(sample(with_lora(then(offload(source)), lora), steps=1, positive=hooks), expected)
    assert card.bytes_moved and not card.hazards


@pytest.mark.parametrize("share", [0.45, 0.7])
def test_the_peak_is_within_the_budget_and_two_blocks(share, monkeypatch):
    model = quantize(on_card(build()), "uint4")
    budget = model.model_size() - (1 - share) * sum(block_bytes(model))
    card, streamed = streams_for(monkeypatch, model), with_lora(offload(model, resident_gb=budget / 1e9), make_lora())
    sample(streamed, steps=1)
    assert budget - 2 * max(block_bytes(model)) < streamed.loaded_size() <= budget
    assert len(card.buffers) == 2
    assert all(buffer.nbytes() < 1.1 * max(block_bytes(model)) for buffer in card.buffers.values())  # with padding
    found = report(streamed)["offload"]
    assert found["resident_bytes"] <= budget and card.bytes_moved <= found["streamed_bytes"]  # packed, and only once


def test_a_hook_changes_no_weight_that_is_still_on_its_way(monkeypatch):
    model = on_card(build())
    options = {"cfg": 2.0, "positive": {"hooks": comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0)}}
    expected, card = sample(model, **options), streams_for(monkeypatch, model)
    assert torch.equal(sample(offload(model), **options), expected)
    assert card.bytes_moved and not card.hazards


@pytest.mark.parametrize("resident", [0, 1, 3])
def test_transfers_from_ram_that_is_not_pinned_hide_too(resident, monkeypatch):
    model = quantize(on_card(build()))
    expected, card = sample(model, steps=4), streams_for(monkeypatch, model, 0.9, pinned=False)
    assert torch.equal(sample(offload(model, resident_blocks=resident), steps=4), expected)
    assert card.compute.clock < 4 * (6 + (0 if resident else 0.9)) + 1e-9 and card.bytes_moved and not card.hazards


@pytest.mark.parametrize(("resident", "transfer"), [(1, 0.9), (3, 1.9)])
def test_transfers_hide_behind_compute(resident, transfer, monkeypatch):
    model = quantize(on_card(build("flux")))
    card = streams_for(monkeypatch, model, transfer)
    sample(offload(model, resident_blocks=resident), steps=4)
    if transfer < 1:
        assert card.compute.clock == 4 * 6
    assert card.compute.clock < 4 * (6 + max(0, transfer - 1)) + 1e-9 and not card.hazards  # all but the first
    assert card.link.clock > 0


def test_the_order_of_blocks_is_learned(monkeypatch):
    model = on_card(build("lumina2"))  # it runs its context refiner first, but lists it second
    expected, card, streamed = sample(model), streams_for(monkeypatch, model), offload(model)
    assert torch.equal(sample(streamed), expected)
    card.bytes_moved = 0
    sample(streamed, steps=1)
    assert card.bytes_moved <= sum(block_bytes(model)) and not card.hazards


@pytest.mark.parametrize("weights_dtype", [pytest.param(None, marks=pytest.mark.slow), "int8"])
def test_compiled_blocks_add_no_graph(weights_dtype, monkeypatch):
    model = on_card(build())
    model, lora = quantize(model, weights_dtype) if weights_dtype else model, make_lora()
    start_counting()
    resident = compiled(model, backend=BACKEND, fullgraph=True)
    plain, expected, count = sample(resident), sample(with_lora(resident, lora)), len(graphs)
    for streamed in (offload(resident), compiled(offload(model, resident_blocks=2), backend=BACKEND, fullgraph=True)):
        assert torch.equal(sample(streamed), plain)
        assert torch.equal(sample(with_lora(streamed, lora)), expected)
        assert report(streamed)["blocks_compiled"] == 6 and report(streamed)["offload"]["blocks_streamed"]
    limit_memory(monkeypatch, 0.05)  # now the host offloads other layers too
    management.unload_all_models()
    assert torch.equal(sample(offload(resident, resident_blocks=3)), plain)
    assert len(graphs) == count


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_says_that_it_does_not_prefetch():
    model = quantize(on_card(build()))
    expected, streamed = sample(model), offload(compiled(model, scope="model", backend="eager"))
    assert error(sample(streamed), expected) < 1e-5
    assert "compiled whole" in report(streamed)["offload"]["reason"]
    assert streamed.loaded_size() < model.model_size() - 0.99 * sum(block_bytes(model))


@pytest.mark.slow
def test_saved_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    resident = compiled(quantize(on_card(build("wan"))), save_packages=True, strict_packages=True)
    expected, built = sample(resident), report(resident)["packages_built"]
    assert torch.equal(sample(streamed := offload(resident)), expected)
    assert report(streamed)["packages_built"] == built > 0


@pytest.mark.parametrize("method", ["teacache", "first_block"])
def test_skipped_steps_move_less(method, monkeypatch):
    def skipping(model):
        return cached(model, 1e6, method=method)

    model = quantize(on_card(build()))
    expected, card = sample(skipping(model), steps=12), streams_for(monkeypatch, model)
    for streamed in (offload(skipping(model)), skipping(offload(model))):
        card.bytes_moved = 0
        assert torch.equal(sample(streamed, steps=12), expected)
        assert report(streamed)["steps_skipped"] and card.bytes_moved < 11 * sum(block_bytes(model))
    assert not card.hazards


@pytest.mark.parametrize("weights_dtype", [pytest.param(None, marks=pytest.mark.slow), "uint4"])
def test_dynamic_vram_stays_on_and_pages_only_the_resident_blocks(weights_dtype, monkeypatch):
    paging, lora = SimulatedPaging(monkeypatch), make_lora()
    source = paging.dynamic(build())
    model = quantize(source, weights_dtype) if weights_dtype else source
    plain, expected = sample(model), sample(with_lora(model, lora))
    management.unload_all_models()
    streamed = offload(model, resident_blocks=2)
    assert torch.equal(sample(compiled(streamed, backend="eager", fullgraph=True)), plain)
    card = streams_for(monkeypatch, model, 0.9)
    assert streamed.is_dynamic() and torch.equal(sample(streamed), plain)
    assert card.compute.clock <= 2 * 6 + 1 and card.bytes_moved and not card.hazards
    assert torch.equal(sample(with_lora(streamed, lora)), expected)
    merging = with_lora(streamed, lora)
    assert ("on every call" in str(report(merging)["offload"]["reason"])) == (weights_dtype is None)
    paged = streamed.model.dynamic_vbars[CARD].loaded_size()
    assert 0 < paged < report(streamed)["offload"]["resident_bytes"] < model.model_size() and not paging.pinned
    assert torch.equal(sample(model), plain)
    management.unload_all_models()


def test_under_dynamic_vram_a_hook_writes_into_no_tensor_of_the_input(monkeypatch):
    """Those may be the file, mapped read-only."""
    options = {"cfg": 2.0, "positive": {"hooks": comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0)}}
    expected, source = sample(build(), **options), SimulatedPaging(monkeypatch).dynamic(build())
    card, written, write = streams_for(monkeypatch, source), set(), comfy.utils.copy_to_param

    def noting(model, key, value):
        written.add(comfy.utils.get_attr(model, key).data_ptr())
        write(model, key, value)

    monkeypatch.setattr(comfy.utils, "copy_to_param", noting)
    assert torch.equal(sample(offload(source, resident_blocks=2), **options), expected)
    assert written and written.isdisjoint(weight.data_ptr() for weight in source.model.parameters())
    assert card.bytes_moved and not card.hazards
    management.unload_all_models()


def test_under_dynamic_vram_a_lora_may_take_the_room_of_a_resident_block(monkeypatch):
    paging, lora = SimulatedPaging(monkeypatch), make_lora()
    model = quantize(paging.dynamic(build()), "uint4")
    plain, expected = sample(model), sample(with_lora(model, lora))
    management.unload_all_models()
    streamed = offload(model, resident_gb=(model.model_size() + 1) / 1e9)
    paged = []
    for each, result in ((streamed, plain), (with_lora(streamed, lora), expected), (streamed, plain)):
        assert torch.equal(sample(each), result)
        assert bool(report(each)["offload"]["blocks_streamed"]) == (result is expected)
        paged.append(streamed.model.dynamic_vbars[CARD].loaded_size())
    assert paged[1] < paged[0] == paged[2]
    management.unload_all_models()


@pytest.mark.parametrize("method", ["teacache", "first_block"])
def test_under_dynamic_vram_skipped_blocks_are_not_fetched(method, monkeypatch):
    paging = SimulatedPaging(monkeypatch)
    model = quantize(paging.dynamic(build()))
    expected, card = sample(cached(model, 1e6, method=method), steps=6), streams_for(monkeypatch, model)
    sample(streamed := offload(model, resident_blocks=1), steps=1)
    card.bytes_moved, one_pass = 0, report(streamed)["offload"]["streamed_bytes"]
    streamed = cached(streamed, 1e6, method=method)
    assert torch.equal(sample(streamed, steps=6), expected)
    assert report(streamed)["steps_skipped"] == 3 and report(streamed)["offload"]["reason"] is None
    assert 2 * one_pass < card.bytes_moved < 3.5 * one_pass and not card.hazards and not paging.pinned
    management.unload_all_models()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_that_bypasses_the_forward_of_its_blocks_says_that_it_does_not_prefetch(dynamic, monkeypatch):
    source = wan_variant("WAN_Animate2", model_type="animate2", in_dim=36)
    model = SimulatedPaging(monkeypatch).dynamic(source) if dynamic else on_card(source)
    expected, streamed = sample(model), offload(model)
    assert torch.equal(sample(streamed), expected)
    assert "not ahead" in report(streamed)["offload"]["summary"]
    management.unload_all_models()


def test_a_cancel_leaves_the_weights_in_place_and_the_model_can_be_freed(monkeypatch):
    model = quantize(on_card(build()))
    expected, streamed = sample(model), offload(model)
    layer = model.model.diffusion_model.single_blocks[1].linear1
    handle = layer.register_forward_hook(lambda *_: management.interrupt_current_processing())
    with pytest.raises(management.InterruptProcessingException):
        sample(streamed)
    handle.remove()
    assert layer.weight._qdata.storage_offset() == 0 and torch.equal(sample(streamed), expected)
    network = weakref.ref(model.model.diffusion_model)
    management.unload_all_models()
    del model, streamed, layer, handle
    gc.collect()
    assert network() is None


def test_limits():
    sizes = dict.fromkeys("abcdef", 10**9)
    assert resident_blocks(sizes, 0, OffloadLimits()) == []
    assert resident_blocks(sizes, 0, OffloadLimits(blocks=3)) == ["a", "c", "e"]
    assert resident_blocks(sizes, 0, OffloadLimits(blocks=9)) == list(sizes)
    assert resident_blocks(sizes, 10**9, OffloadLimits(gb=3.5)) == ["a", "d"]
    assert resident_blocks(sizes, 10**9, OffloadLimits(blocks=1, gb=3.5)) == ["a"]
    with pytest.raises(QuenchError, match=r"Set it to 1\.24 or more"):
        resident_blocks(sizes, 1_234_000_000, OffloadLimits(gb=1))
    assert resident_blocks(sizes, 1_234_000_000, OffloadLimits(gb=1.24)) == []
    with pytest.raises(QuenchError, match="resident_gb"):
        offload(build(), resident_gb=float("nan"))


def test_a_refused_budget_leaves_nothing_on_the_device():
    model = on_card(build())
    expected = sample(model)
    with pytest.raises(QuenchError, match="resident_gb"):
        sample(offload(model, resident_gb=0.001))
    assert model.loaded_size() == 0 and torch.equal(sample(model), expected)


def test_on_a_cpu_nothing_is_streamed():
    model = build()
    assert torch.equal(sample(streamed := offload(model)), sample(model))
    assert "runs on the CPU" in report(streamed)["offload"]["summary"]
