"""Adapters other than plain LoRAs. The reference is the host's own merge into the decoded weights."""

import pytest
import torch

from support import error
from support.adapters import KINDS, adapter_tensors, make_adapter
from support.models import build, compiled, decoded, quantize, report, sample, with_lora
from support.shelves import load, save, use_folders

# isort: split
import comfy.hooks
import comfy.model_management as management
import comfy.weight_adapter

from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchOffload
from comfyui_quench.nodes.host.patcher import lora
from support.graphs import BACKEND
from support.offload import SimulatedPaging, limit_memory, on_card

LAYER = "diffusion_model.double_blocks.0.img_mlp.0"


@pytest.fixture(scope="module")
def source():
    return build()


@pytest.fixture(scope="module")
def small(source):
    return quantize(source, "uint4", matmul="off")


def noise(patch, model, run=sample, result=None):
    """How far the patched model is from the reference, as a share of the patch's effect."""
    twin = decoded(model)
    plain, expected = run(twin), run(patch(twin))
    assert error(plain, expected) > 1e-3
    return error(run(result or patch(model)) - plain, expected - plain)


def how(model):
    return {layer["lora"] for layer in report(model)["layers"] if "lora" in layer}


def stacked(source):
    kinds = ["lora", "lokr_dora_by_columns", "boft", "dora", "diff", "dora_by_columns", "loha", "lora"]
    files = [make_adapter(kind, source, seed) for seed, kind in enumerate(kinds)]

    def patch(model):
        for index, file in enumerate(files):
            model = with_lora(model, file, (1.0, 0.6, -0.8)[index % 3])
        return model

    return patch


def test_every_kind_that_the_host_loads_is_tried(source):
    patched = (with_lora(source, make_adapter(kind, source, only=LAYER)) for kind in KINDS)
    assert {type(model.patches[f"{LAYER}.weight"][0][1]) for model in patched} == {
        *comfy.weight_adapter.adapters,
        tuple,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_exact_before_and_after_the_node(kind, source, small):
    file = make_adapter(kind, source)
    after, before = with_lora(small, file, 0.8), quantize(with_lora(source, file, 0.8), "uint4", matmul="off")
    assert noise(lambda model: with_lora(model, file, 0.8), small, result=after) < 2e-3
    assert torch.equal(sample(before), sample(after)) and how(after) == {"side_branch"}
    if kind not in ("diff", "oft_dora"):
        assert after.model_size() < 1.7 * small.model_size() < source.model_size() / 2


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS] + [None])
def test_convolutions(kind):
    source = build("sd15")
    small, file = quantize(source, "uint4", matmul="off"), kind and make_adapter(kind, source, only="in_layers")
    patch = (lambda model: with_lora(model, file)) if kind else stacked(source)
    assert noise(patch, small) < 5e-3


@pytest.mark.parametrize("kind", ["lokr", "dora", "dora_by_columns", "oft"])
def test_one_part_of_a_fused_layer(kind, source, small):
    weight = source.model.diffusion_model.double_blocks[1].img_attn.qkv.weight
    parts = {
        f"transformer.transformer_blocks.1.attn.to_{name}": w for name, w in zip("qkv", weight.chunk(3), strict=True)
    }
    file = adapter_tensors(kind, parts)
    assert noise(lambda model: with_lora(model, file, 4.0), small) < 2e-3


def test_kinds_stack_in_their_order_wherever_the_weights_are(source, small, monkeypatch):
    patch, plain = stacked(source), sample(small)
    assert noise(patch, small) < 2e-3
    expected, card = sample(patch(small)), quantize(on_card(build()), "uint4", matmul="off")
    assert error(sample(patch(QuenchOffload.execute(card).result[0])), expected) < 1e-5
    limit_memory(monkeypatch, 0.5)
    assert error(sample(patch(small)), expected) < 1e-5 and torch.equal(sample(small), plain)
    management.unload_all_models()


def test_under_dynamic_vram(source, small, monkeypatch):
    """comfy-aimdo's native library and the card are simulated."""
    patch = stacked(source)
    expected = sample(patch(small))
    paged = quantize(SimulatedPaging(monkeypatch).dynamic(build()), "uint4", matmul="off")
    for _ in range(2):
        assert error(sample(patch(paged)), expected) < 1e-5


def test_a_compiled_model_needs_no_new_graph(source):
    small, patch = quantize(source, "uint4", matmul="int8"), stacked(source)
    fast = compiled(small, backend=BACKEND, fullgraph=True)
    sample(fast)
    graphs, exact = report(fast)["graphs_compiled"], quantize(source, "uint4", matmul="off")
    floor = error(sample(small), sample(exact))
    assert error(sample(patch(fast)), sample(patch(exact))) < 1.5 * floor < error(sample(fast), sample(patch(exact)))
    assert report(fast)["graphs_compiled"] == graphs


def test_as_a_hook_on_top_of_a_loaded_one(source, small):
    loaded, hooks = make_adapter("lokr", source), comfy.hooks.create_hook_lora(make_adapter("dora", source), 1.0, 0.0)
    model, twin = with_lora(small, loaded), with_lora(decoded(small), loaded)
    plain, expected = sample(model), sample(twin, positive={"hooks": hooks})
    assert error(sample(model, positive={"hooks": hooks}) - plain, expected - plain) < 2e-3
    assert torch.equal(sample(model), plain)


def test_a_saved_model_keeps_them(source, small, monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    model = stacked(source)(small)
    assert torch.equal(sample(load(save(model, format="auto")[0])), sample(model))


def test_a_full_diff_beyond_the_limit_is_merged(source, small, monkeypatch):
    monkeypatch.setattr(lora, "MOST_BYTES", small.model_size() // 10)
    diff, lokr = make_adapter("diff", source, only="double_blocks"), make_adapter("lokr", source, only="single_blocks")
    before = quantize(with_lora(with_lora(source, diff), lokr), "uint4", matmul="off")
    for model, label in (before, "merged before rounding"), (with_lora(with_lora(small, diff), lokr), "merged"):
        sample(model)
        assert how(model) == {label, "side_branch"} and model.model_size() < 1.5 * small.model_size()


@pytest.mark.parametrize("weights_dtype", ["int8", "uint4"])
@pytest.mark.parametrize(("kind", "part"), [("lora", "lora_up.weight"), ("lokr", "lokr_w1"), ("dora", "dora_scale")])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_values_that_are_not_finite_are_refused_by_name(weights_dtype, kind, part, value, source):
    file, model = make_adapter(kind, source), quantize(source, weights_dtype)
    file[f"{LAYER}.{part}"][1, 0] = value
    plain, hooks = sample(model), {"hooks": comfy.hooks.create_hook_lora(file, 1.0, 0.0)}
    for run in (
        lambda: sample(with_lora(model, file)),
        lambda: quantize(with_lora(source, file), weights_dtype),
        lambda: sample(model, positive=hooks),
    ):
        with pytest.raises(QuenchError, match=f"LoRA on {LAYER}.weight has NaN or infinite"):
            run()
    assert torch.equal(sample(model), plain)
