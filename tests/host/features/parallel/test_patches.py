"""LoRAs, merges and other packs' patches, on real workers."""

import pytest
import torch

from comfyui_quench import QuenchError
from support import error, models
from support.comfy_files import USUAL, comfy_tensors
from support.parallel import SPECS, build, parallel, sample, weights
from support.workers import facts, same

# isort: split
import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.sample
import comfy.supported_models
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_merging import ModelMergeSimple

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("kind", [WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL, "model_function_wrapper"])
@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.self_attn", "blocks.1.ffn.2"])
def test_a_patch_that_lasts_for_one_call_runs_or_is_refused(path, kind):
    source = build("wan")
    plain, module = sample(source), source.model.diffusion_model.get_submodule(path)

    def patching(proceed, *args, **kwargs):
        earlier, forward = dict(vars(module)), module.forward
        module.forward = lambda *args, **kwargs: forward(*args, **kwargs).roll(1, -1)
        try:
            return proceed(*args, **kwargs)
        finally:
            del module.forward
            vars(module).update(earlier)

    if kind == "model_function_wrapper":
        source.set_model_unet_function_wrapper(lambda apply, a: patching(apply, a["input"], a["timestep"], **a["c"]))
    else:
        source.add_wrapper_with_key(kind, "theirs", patching)
    if (path, kind) == ("blocks.1", WrappersMP.DIFFUSION_MODEL):  # around our own wrapper
        assert error(sample(same(source, dict(ulysses_size=2))), plain) > 1e-2
    else:
        with pytest.raises(QuenchError, match=f"A patch of {path}.forward cannot travel"):
            sample(parallel(source, ulysses_size=2))


def test_a_copy_of_a_blocks_forward_is_refused_as_it_would_miss_the_lora():
    source = models.with_lora(build("wan"), models.lora_tensors(weights("wan")))
    block = source.model.diffusion_model.blocks[1]
    source.set_model_patch_replace(lambda given, _: {"img": block.ffn(given["img"])}, "dit", "double_block", 1)
    with pytest.raises(QuenchError, match=r"Code that calls the layers of blocks\.1 in the place of its forward"):
        sample(parallel(source, ulysses_size=2))


def test_patches_around_blocks_run_in_the_server():
    def around(arguments, extra):
        arguments["vec"].mul_(0.5)  # in place, while an earlier block that took it has yet to run
        return extra["original_block"](arguments)

    def between(arguments, extra):
        return {"img": extra["original_block"](arguments)["img"] * 1.5}

    source = build("flux")
    source.set_model_patch_replace(around, "dit", "double_block", 1)
    source.set_model_patch_replace(between, "dit", "single_block", 0)
    same(source, dict(ulysses_size=2))
    same(source, dict(cfg_size=2))


def with_small_patches(family):
    """A LoRA that also changes biases and norms, as distillation LoRAs do."""
    tensors, rng = models.lora_tensors(weights(family)), torch.Generator().manual_seed(2)
    for name, value in weights(family).items():
        if "blocks." in name and value.ndim == 1:
            stem, _, kind = name.rpartition(".")
            suffix = "diff_b" if kind == "bias" else "diff"
            tensors[f"diffusion_model.{stem}.{suffix}"] = 0.1 * torch.randn(value.shape, generator=rng)
    return tensors


@pytest.mark.parametrize("family", ["flux", "wan"])
@pytest.mark.parametrize("mode", ["tp_size", "fsdp_size"])
def test_a_lora_before_or_after_the_node_sends_no_weight_again(mode, family):
    source, lora = build(family), with_small_patches(family)
    base = parallel(source, **{mode: 2})
    plain = sample(base)
    after = models.with_lora(base, lora, 1.0)
    before = parallel(models.with_lora(source, lora, 0.5), **{mode: 2})
    for model, strength in ((after, 1.0), (before, 0.5)):
        out = sample(model)
        assert error(out, sample(models.with_lora(source, lora, strength))) < 1e-4 and error(out, plain) > 0.05
        assert facts(model)["weight_bytes_sent"] == 0
    assert torch.equal(sample(base), plain) and facts(base)["weight_bytes_sent"] == 0


@pytest.mark.parametrize("mode", ["tp_size", "fsdp_size"])
def test_a_merge_sends_only_its_block_again(mode):
    source, key = build("wan"), "diffusion_model.blocks.1.ffn.2.weight"
    for start in (source, models.quantize(source, matmul="off")):
        base = parallel(start, **{mode: 2})
        plain, whole = sample(base), facts(base)["weight_bytes_sent"]
        model, single, patch = base.clone(), start.clone(), {key: ("diff", (0.03 * torch.randn(256, 512),))}
        assert model.add_patches(patch) and single.add_patches(patch)
        out = sample(model)
        assert facts(model)["weight_bytes_sent"] == whole / 2
        assert error(out, sample(single)) < 1e-4 and error(out, plain) > 0.05
        assert torch.equal(sample(base), plain)


def test_a_merge_of_two_models_changes_what_the_host_would():
    other = build("wan")
    for parameter in other.model.parameters():
        parameter.data = parameter + 0.02 * torch.randn_like(parameter) * (10 if parameter.ndim == 3 else 1)
    same(ModelMergeSimple().merge(build("wan"), other, 0.5)[0], dict(tp_size=2))


def from_the_stock_loader(tensors):
    name, settings = SPECS["wan"]
    config, state = getattr(comfy.supported_models, name)(dict(settings)), dict(tensors)
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.float32, torch.float32)
    source = config.get_model(state, "").load_model_weights(state, "")
    return comfy.model_patcher.ModelPatcher(source, torch.device("cpu"), torch.device("cpu"))


def test_the_hosts_own_formats_travel_packed():
    lora = models.lora_tensors(weights("wan"))
    tensors, meant = comfy_tensors(weights("wan"), USUAL, full_precision_matrix_mult=True)
    source = from_the_stock_loader(tensors)
    model = parallel(source, tp_size=2)
    assert error(sample(model), sample(from_the_stock_loader(meant))) < 1e-4
    stored = sum(value.nbytes for key, value in tensors.items() if key.startswith("blocks"))
    assert facts(model)["weight_bytes_sent"] < 1.1 * stored and "decoded" not in facts(model)["summary"]
    patched = parallel(models.with_lora(source, lora), tp_size=2)
    assert error(sample(patched), sample(models.with_lora(from_the_stock_loader(meant), lora))) < 1e-4
    assert facts(patched)["weight_bytes_sent"] == 0


def test_the_hosts_own_int8_is_no_less_exact_on_workers():
    source, other = from_the_stock_loader(comfy_tensors(weights("wan"), "int8_convrot")[0]), build("wan")
    want = sample(other)
    for model in (source, ModelMergeSimple().merge(source, other, 0.5)[0]):
        assert error(sample(parallel(model, tp_size=2)), want) < 1.1 * error(sample(model), want)


def test_quantizing_and_loras_may_follow_the_node():
    source, lora = build("flux"), models.lora_tensors(weights("flux"))

    def chain(model):
        return models.with_lora(models.quantize(model, "uint4", matmul="off", fit="fast"), lora)

    model = chain(parallel(source, tp_size=2))
    assert error(sample(model), sample(chain(source))) < 1e-4
    assert {layer["lora"] for layer in models.report(model)["layers"] if "bytes" in layer} == {"side_branch"}
