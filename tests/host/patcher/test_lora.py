"""Stock LoRAs, in every order and residency. The reference is the host's own merge into float weights."""

import pytest
import torch

from support import error
from support.models import FAMILIES, build, compiled, decoded, make_lora, quantize, report, sample, with_lora

# isort: split
import comfy.hooks
import comfy.lora
import comfy.model_management as management

from support.graphs import BACKEND
from support.offload import limit_memory, on_card

LIMITS = {"int8": 2.0, "uint4": 1.15}  # error with a LoRA, over the error without


def projection(change, reference):
    return ((change * reference).sum() / reference.square().sum()).item()


def how(model):
    return {layer["lora"] for layer in report(model)["layers"] if "lora" in layer}


@pytest.mark.parametrize("family", [f if f == "flux" else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES])
@pytest.mark.parametrize("weights_dtype", LIMITS)
def test_before_and_after_resident_and_offloaded(family, weights_dtype, monkeypatch):
    source, lora = build(family), make_lora(family, size=0.05)
    model = quantize(source, weights_dtype)
    plain, expected = sample(model), sample(with_lora(source, lora))
    allowed = LIMITS[weights_dtype] * error(plain, sample(source))
    for share in (10, 0.5, 0):
        limit_memory(monkeypatch, share)
        for patched in (with_lora(model, lora), quantize(with_lora(source, lora), weights_dtype)):
            result = sample(patched)
            assert error(result, expected) < allowed
            assert 0.8 < projection(result - plain, expected - sample(source)) < 1.2
            assert patched.model.model_lowvram == (share < 1)
        assert torch.equal(sample(model), plain), "removing the LoRA restores exactly"
        monkeypatch.undo()


@pytest.mark.parametrize(("rank", "only"), [(1, "img_attn"), (16, "single_blocks"), (64, "mod")])
@pytest.mark.parametrize("options", [{}, {"svd_rank": 8, "hadamard": True}])
def test_a_side_branch_is_exact_at_any_rank_and_target(rank, only, options):
    model = quantize(build(), "uint4", matmul="off", **options)
    first, second = make_lora(rank=rank, only=only), make_lora(seed=2)
    first |= {key.replace("lora_up.weight", "alpha"): torch.tensor(rank / 2) for key in first if "lora_up" in key}
    twin = decoded(model)
    patched = with_lora(with_lora(model, first, 0.7), second, -0.5)
    assert error(sample(patched), sample(with_lora(with_lora(twin, first, 0.7), second, -0.5))) < 1e-5
    assert how(patched) == {"side_branch"}


def test_conv_loras():
    model, lora = quantize(build("sd15"), "uint4", matmul="off"), make_lora("sd15")
    expected = sample(with_lora(decoded(model), lora))
    assert error(sample(with_lora(model, lora)), expected) < 1e-4
    assert error(sample(with_lora(quantize(build("sd15"), "uint4", matmul="int8"), lora)), expected) < 0.04


def test_a_lora_on_one_part_of_a_fused_layer():
    model = quantize(build(), "uint4", matmul="off")
    lora = {}
    for part in ("transformer_blocks.1.attn.to_k", "single_transformer_blocks.0.proj_mlp"):
        rows = 512 if "mlp" in part else 128
        lora[f"transformer.{part}.lora_A.weight"] = torch.randn(4, 128) * 0.1
        lora[f"transformer.{part}.lora_B.weight"] = torch.randn(rows, 4) * 0.3
    expected = sample(with_lora(decoded(model), lora))
    assert error(sample(model), expected) > 0.01
    assert error(sample(with_lora(model, lora)), expected) < 1e-5


@pytest.mark.parametrize("share", [10, 0])
@pytest.mark.parametrize("weights_dtype", LIMITS)
def test_a_delta_below_one_step_is_not_erased(weights_dtype, share, monkeypatch):
    source, lora = build(), make_lora(size=0.002)  # 0.4% of the weights' spread; an int8 step is 2.3%
    model = quantize(source, weights_dtype, matmul="off", hadamard=False)  # test_types.py measures rotated weights
    wanted = sample(with_lora(source, lora), size=32) - sample(source, size=32)
    limit_memory(monkeypatch, share)
    assert 0.9 < projection(sample(with_lora(model, lora), size=32) - sample(model, size=32), wanted) < 1.1


@pytest.mark.parametrize(
    ("weights_dtype", "mode", "share", "expected"),
    [
        ("int8", "auto", 10, "merged"),
        ("int8", "auto", 0, "side_branch"),
        ("int8", "side_branch", 10, "side_branch"),
        ("uint4", "merge", 0, "merged"),
    ],
)
def test_the_report_says_how_and_nothing_merges_while_sampling(weights_dtype, mode, share, expected, monkeypatch):
    source, lora, merges = build(), make_lora(only="double_blocks"), []
    model = with_lora(quantize(source, weights_dtype, lora=mode), lora)
    reference = sample(with_lora(source, lora), steps=3)
    limit_memory(monkeypatch, share)
    merge, counts = comfy.lora.calculate_weight, []
    monkeypatch.setattr(comfy.lora, "calculate_weight", lambda *a, **k: merges.append(a[2]) or merge(*a, **k))
    result = sample(model, steps=3, callback=lambda *_: counts.append(len(merges)))
    assert counts == [30 if expected == "merged" else 0] * 3
    assert how(model) == {expected}
    assert error(result, reference) < (0.03 if weights_dtype == "int8" else 0.25)


def test_moving_between_resident_and_offloaded_keeps_the_lora_once(monkeypatch):
    source, lora = build(), make_lora()
    model, expected = with_lora(quantize(source), lora), sample(with_lora(source, lora))
    resident = sample(model)
    for share in (0.5, 0, 0.7, 10):
        limit_memory(monkeypatch, share)
        assert error(sample(model), expected) < 0.02
        assert ("side_branch" in how(model)) == (share < 1)
        monkeypatch.undo()
    assert torch.equal(sample(model), resident)


@pytest.mark.parametrize("share", [10, 0])
def test_other_kinds_merge_in_order_with_plain_ones(share, monkeypatch):
    source, lora = build(), make_lora()
    dora = make_lora(seed=3, only="img_mlp.0")
    dora |= {key.replace("lora_up.weight", "dora_scale"): torch.full((512, 1), 1.5) for key in dora if "lora_up" in key}
    dora["diffusion_model.double_blocks.0.img_attn.proj.diff_b"] = torch.randn(128)
    model = quantize(source)
    stack = lambda base: with_lora(with_lora(with_lora(base, lora), dora), lora, 0.5)  # noqa: E731
    plain, expected = sample(model), sample(stack(source))
    limit_memory(monkeypatch, share)
    assert error(sample(stack(model)), expected) < 0.025
    assert torch.equal(sample(model), plain)


@pytest.mark.parametrize("share", [10, 0])
@pytest.mark.parametrize("weights_dtype", LIMITS)
def test_hook_loras_in_two_groups(weights_dtype, share, monkeypatch):
    source = build()

    def run(model, hooked=True):
        groups = [{"hooks": comfy.hooks.create_hook_lora(make_lora(seed=s, size=0.05), 1.0, 0.0)} for s in (1, 2)]
        return sample(model, cfg=2.0, **(dict(positive=groups[0], negative=groups[1]) if hooked else {}))

    model = quantize(source, weights_dtype)
    expected, reference = run(source), run(source, False)
    limit_memory(monkeypatch, share)
    for runner in (model, compiled(model, backend=BACKEND, fullgraph=True)):
        plain, result = run(runner, False), run(runner)
        assert error(result, expected) < LIMITS[weights_dtype] * error(plain, reference)
        assert 0.8 < projection(result - plain, expected - reference) < 1.2
        assert torch.equal(run(runner, False), plain)


def test_a_hook_that_must_be_merged():
    source, lora = build(), {"diffusion_model.double_blocks.0.img_attn.proj.diff": torch.randn(128, 128) * 0.2}
    model = quantize(source)
    plain, hooks = sample(model), {"hooks": comfy.hooks.create_hook_lora(lora, 1.0, 0.0)}
    expected = sample(source, positive=hooks)
    assert error(sample(model, positive=hooks), expected) < 0.025 < error(plain, expected) / 4
    assert torch.equal(sample(model), plain)


def test_a_weight_wrapper_sees_the_weight_with_its_lora():
    key, lora = "diffusion_model.single_blocks.1.linear2.weight", make_lora()
    results = []
    for model in (with_lora(build(), lora), with_lora(quantize(build(), lora="side_branch"), lora)):
        model.add_weight_wrapper(key, lambda weight: weight * -2)
        results.append(sample(model))
        management.unload_all_models()
    assert error(*results) < 0.03
    assert "weight wrapper" in next(x for x in report(model)["layers"] if x["name"] in key)["reason"]


def test_model_merges_in_both_directions():
    first, second = build(), with_lora(build(), make_lora())

    def merged(a, b):
        out = a.clone()
        for key, patch in b.get_key_patches("diffusion_model.").items():
            out.add_patches({key: patch}, 0.5, 0.5)
        return sample(out)

    expected = merged(first, second)
    assert error(merged(quantize(first), second), expected) < 0.025
    assert error(merged(first, quantize(second, lora="side_branch")), expected) < 0.025


def test_a_hook_never_writes_into_the_input_models_tensors():
    source, seen = build(), []
    weight = source.model.diffusion_model.single_blocks[0].modulation.lin.weight  # stays in float, so it is shared
    before, hooks = weight.clone(), {"hooks": comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0)}
    sample(quantize(source), positive=hooks, callback=lambda *_: seen.append(torch.equal(weight, before)))
    assert seen == [True, True]


def test_side_branches_count_towards_what_the_model_needs_and_holds():
    plain = quantize(on_card(build()), "uint4")
    model = with_lora(plain, make_lora())
    sample(model, steps=1)
    branches = [layer.quench_branch for layer in model.model.modules() if len(getattr(layer, "quench_branch", ())) > 2]
    size = plain.model_size() + sum(branch.nbytes for branch in branches)
    assert branches and model.loaded_size() == model.model_size() == model.clone().model_size() == size
    assert model.partially_unload(model.offload_device, size // 2) == size - model.loaded_size() >= size // 2
    left = model.loaded_size()
    model.partially_load(model.load_device, size // 4)
    assert left < model.loaded_size() <= left + size // 4
    sample(plain, steps=1)
    assert plain.loaded_size() == plain.model_size()


@pytest.mark.parametrize("weights_dtype", ["w4a8", "w6a8"])
def test_a_lora_merges_into_comfyuis_types_before_and_after_the_node(weights_dtype):
    source, lora = build(), make_lora()
    plain, expected = sample(source), sample(with_lora(source, lora))
    model = quantize(source, weights_dtype, lora="merge")
    noise = error(sample(model), plain)
    for merged in (with_lora(model, lora), quantize(with_lora(source, lora), weights_dtype, lora="merge")):
        found = sample(merged)
        assert error(found, expected) < 2 * noise and 0.8 < projection(found - plain, expected - plain) < 1.2


@pytest.mark.parametrize("weights_dtype", LIMITS)
@pytest.mark.parametrize("share", [10, 0.5])
def test_an_unload_outside_inference_mode_as_by_post_free(weights_dtype, share, monkeypatch):
    plain = quantize(on_card(build()), weights_dtype)
    model = with_lora(plain, make_lora())
    limit_memory(monkeypatch, share)
    expected = [sample(model), sample(plain)]
    for each, result in zip((model, plain), expected, strict=True):
        for _ in range(2):
            assert torch.equal(sample(each), result)
            with torch.inference_mode(False):
                management.unload_all_models()


def test_a_model_that_was_quantized_outside_inference_mode_samples_inside():
    with torch.inference_mode(False):
        model = quantize(build(), "uint4")
        expected = sample(with_lora(model, make_lora()))
    assert torch.equal(sample(with_lora(model, make_lora())), expected)
