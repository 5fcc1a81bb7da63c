"""Every mode on real workers over gloo, in a Ray cluster that is started here on loopback and named in the settings."""

import functools
import gc
import os
import threading

import psutil
import pytest
import torch

from comfyui_quench import QuenchError
from comfyui_quench.parallel.cluster import start_head
from comfyui_quench.parallel.pool import POOL
from comfyui_quench.stepcache.schedule import Schedule
from support import error, models
from support.offload import SimulatedPaging
from support.parallel import SPECS, build, parallel, running, sample, until, weights
from support.stepcache import smooth

# isort: split
import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.sample
import comfy.supported_models
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_merging import ModelMergeSimple

from comfyui_quench.nodes import QuenchStepCache
from comfyui_quench.nodes.host.attention import set_attention
from comfyui_quench.nodes.host.parallel import shipping

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

FAMILIES = ("flux", "wan", "qwen")
MODES = ("cfg_size", "dp_size", "ulysses_size", "ring_size", "tp_size", "fsdp_size")


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    POOL.close()
    head, address = start_head()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUENCH_RAY_ADDRESS", address)
        try:
            yield
            assert POOL.cluster.address == address
        finally:
            POOL.close()
            head.communicate()


def facts(model):
    return models.report(model)["parallel"]


def same(source, sizes, **options):
    """Returns the parallel MODEL, having checked it against one process."""
    model = parallel(source, **sizes)
    assert error(sample(model, **options), sample(source, **options)) < 1e-4
    assert all(worker["programs"] for worker in facts(model)["workers"])
    return model


def within_noise(source, sizes, weights_dtype="int8", **options):
    exact, packed = sample(source), models.quantize(source, weights_dtype, **options)
    single, model = sample(packed), parallel(packed, **sizes)
    out, noise = sample(model), error(single, exact)
    assert error(out, single) < 1.5 * noise and error(out, exact) < 1.2 * noise
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_equals_one_process(mode, family):
    source = build(family)
    report = facts(same(source, {mode: 2}, batch=3 if mode == "dp_size" else 1))
    assert report["round_trips"] == (4 if mode == "cfg_size" else 2)  # one for each pass
    whole = sum(value.nbytes for name, value in weights(family).items() if "blocks." in name)
    share = max(worker["weight_bytes"] for worker in report["workers"]) / whole
    assert share < 0.6 if mode in ("tp_size", "fsdp_size") else share > 0.99
    model = within_noise(source, {mode: 2}, matmul="int8")
    assert facts(model)["weight_bytes_sent"] < 0.35 * whole
    assert any(kernel.startswith("int8") for kernel in models.report(model)["kernels"])


@pytest.mark.parametrize("mode", ["tp_size", "fsdp_size"])
def test_narrow_types_with_groups_rotation_and_low_rank_terms_are_cut_exactly(mode):
    options = dict(group_size=32, svd_rank=4, hadamard=mode != "tp_size", matmul="off", fit="fast")
    same(models.quantize(build("flux"), "uint4", **options), {mode: 2})


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float_as_one_process(family):
    exact, source = sample(build(family)), build(family, torch.bfloat16)
    noise = error(sample(source), exact)
    for mode in ("ring_size", "tp_size"):
        assert error(sample(parallel(source, **{mode: 2})), exact) < 1.5 * noise


def unequal_prompts(model, steps=2, **options):
    """The host cannot put these two passes in one batch."""
    rng = torch.Generator().manual_seed(7)
    prompts = [[[torch.randn(1, tokens, models.TEXT_DIM, generator=rng), {}]] for tokens in (37, 5)]
    noise = torch.randn(1, 16, *[1] * (model.model.latent_format.latent_dimensions - 2), 14, 18, generator=rng)
    return comfy.sample.sample(model, noise, steps, 3.0, "euler", "simple", *prompts, noise * 0, **options)


def test_cfg_runs_prompts_of_different_lengths_at_the_same_time(monkeypatch):
    source, flying, wait = build("qwen"), [], POOL.wait
    monkeypatch.setattr(POOL, "wait", lambda *args: flying.append(len(POOL._flying)) or wait(*args))
    model = parallel(source, cfg_size=2)
    out = unequal_prompts(model, callback=lambda step, *_: step or flying.clear())
    assert error(out, unequal_prompts(source)) < 1e-4
    assert flying[0] == 2 and [worker["programs"] for worker in facts(model)["workers"]] == [2, 2]
    sample(model, cfg=1.0)
    assert "1 of 2 workers had nothing to do" in facts(model)["summary"]


class Residuals(comfy.controlnet.ControlBase):
    """A ControlNet whose outputs are fixed. Like one that needs room for its VAE, it has the MODEL loaded again."""

    def get_control(self, x, *_):
        loaded = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.unload_all_models()
        comfy.model_management.load_models_gpu(loaded)
        rng = torch.Generator().manual_seed(3)
        adds = [torch.randn(1, count, 256, generator=rng).repeat(len(x), 1, 1) for count in (63, 20, 63)]
        return {"input": adds[:2], "output": [None, adds[2]], "middle": []}


def extras(case):
    rng = torch.Generator().manual_seed(5)
    noise = functools.partial(torch.randn, generator=rng)
    edit = {"reference_latents_method": "index_timestep_zero"}
    padded = {"attention_mask": (torch.arange(37) < 11).long()[None]}
    regions = {"attention_mask": noise(1, 100, 100), "attention_mask_img_shape": (7, 9)}
    return {
        "flux control": {"control": Residuals(), "reference_latents": [noise(1, 16, 6, 10)]},
        "flux mask": regions,
        "flux2 edit": edit | {"reference_latents": [noise(1, 16, 6, 10)]},
        "chroma plain": {},
        "qwen control": {"control": Residuals()},
        "qwen edit": edit | padded | {"reference_latents": [noise(1, 16, 1, 6, 10)]},
        "wan_i2v image": {"clip_vision_output": type("Seen", (), {"penultimate_hidden_states": noise(1, 257, 1280)})},
        "vace frames": {"vace_frames": [noise(1, 32, 1, 14, 18)], "vace_mask": [noise(1, 64, 1, 14, 18)]},
    }[case]


CASES = ("flux control", "flux mask", "flux2 edit", "chroma plain", "qwen control", "qwen edit", "wan_i2v image")


@pytest.mark.parametrize("case", [*CASES, "vace frames"])
def test_masks_references_controlnets_and_variants(case):
    def stays(name):
        return "blocks." not in name or name.startswith("double_blocks.0.img_mod")

    source, extra = build(family := case.split()[0]), extras(case)
    options = {"positive": extra, "negative": extra}
    expected = sample(source, **options)
    assert not extra or error(sample(source), expected) > 1e-2
    for mode in ("dp_size", "ulysses_size", "ring_size", "tp_size"):
        model = parallel(source, **{mode: 2})
        assert error(sample(model, **options), expected) < 1e-4, mode
        assert facts(model)["round_trips"] == 2
        assert model.loaded_size() <= sum(value.nbytes for name, value in weights(family).items() if stays(name))


def test_a_video_with_a_timestep_for_each_frame():
    source, text = build("wan_5b"), [[torch.randn(1, 9, models.TEXT_DIM), {}]]
    latent, mask = torch.randn(1, 48, 3, 6, 10), torch.tensor([0.0, 1, 1]).view(1, 1, 3, 1, 1).expand(1, 1, 3, 6, 10)

    def video(model):
        noise = comfy.sample.prepare_noise(latent, 0)
        return comfy.sample.sample(model, noise, 2, 1.0, "euler", "simple", text, text, latent, noise_mask=mask)

    model = parallel(source, ulysses_size=2)
    assert error(video(model), video(source)) < 1e-4
    assert facts(model)["bytes_to_workers"] < 4 * facts(model)["bytes_from_workers"]  # it is spread on the workers


def test_float16_takes_one_round_trip_too():
    exact, source = sample(build("flux")), build("flux", torch.float16)
    model = parallel(source, ulysses_size=2)
    assert error(sample(model), exact) < 1.5 * error(sample(source), exact)
    assert facts(model)["round_trips"] == 2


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


def test_the_hosts_own_fp8_travels_decoded_and_the_report_says_so():
    name, settings = SPECS["wan"]
    config, state = getattr(comfy.supported_models, name)(dict(settings)), dict(weights("wan"))
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.float32, torch.float32)
    for stem in [key.removesuffix("weight") for key, x in state.items() if key.startswith("blocks") and x.ndim == 2]:
        scale = state[f"{stem}weight_scale"] = state[f"{stem}weight"].abs().max() / 448
        state[f"{stem}weight"] = (state[f"{stem}weight"] / scale).to(torch.float8_e4m3fn)
        state[f"{stem}comfy_quant"] = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    source = config.get_model(state, "").load_model_weights(state, "")
    model = same(comfy.model_patcher.ModelPatcher(source, torch.device("cpu"), torch.device("cpu")), dict(tp_size=2))
    assert "20 layers in one of ComfyUI's quantized formats travel decoded" in facts(model)["summary"]


def test_quantizing_and_loras_may_follow_the_node():
    source, lora = build("flux"), models.lora_tensors(weights("flux"))

    def chain(model):
        return models.with_lora(models.quantize(model, "uint4", matmul="off", fit="fast"), lora)

    model = chain(parallel(source, tp_size=2))
    assert error(sample(model), sample(chain(source))) < 1e-4
    assert {layer["lora"] for layer in models.report(model)["layers"] if "bytes" in layer} == {"side_branch"}


@pytest.mark.parametrize(("family", "mode"), [("flux", "tp_size"), ("wan", "fsdp_size"), ("qwen", "ring_size")])
def test_compiled_blocks_need_no_new_graph_for_a_lora_or_a_size(family, mode):
    source = models.quantize(
        build(family), matmul="off", lora="side_branch", skip="txt_mod" if family != "wan" else "ffn"
    )
    base = models.compiled(parallel(source, **{mode: 2}), backend="aot_eager", fullgraph=True)
    assert error(sample(base), sample(source)) < 1e-4
    graphs, lora = facts(base)["workers"][0]["graphs_compiled"], models.lora_tensors(weights(family))
    model, options = models.with_lora(base, lora), dict(size=(10, 22), tokens=20, cfg=1.0)
    assert error(sample(model, **options), sample(models.with_lora(source, lora), **options)) < 1e-4
    assert facts(model)["workers"][0]["graphs_compiled"] == graphs > 0, models.report(model)["recompiles"]
    assert models.report(model)["blocks_compiled"] == (4 if family == "flux" else 2)


def test_nvtx_marks_on_blocks_that_are_not_compiled_are_not_taken_for_a_patch():
    source = build("flux")
    model = models.compiled(parallel(source, ulysses_size=2), backend="eager", keys="double_blocks", nvtx=True)
    assert error(sample(model), sample(source)) < 1e-4


def test_inductor_at_int8():
    source = build("wan")
    exact, packed = sample(source), models.quantize(source, matmul="int8")
    model = parallel(models.compiled(packed, fullgraph=True), ulysses_size=2)
    assert error(sample(model), exact) < 1.2 * error(sample(packed), exact)
    assert models.report(model)["blocks_by_runner"] == {"torch.compile": 2}


@pytest.mark.parametrize("mode", ["cfg_size", "ulysses_size"])
@pytest.mark.parametrize(
    ("family", "method", "threshold"),
    [("flux", "teacache", 9.0), ("wan", "teacache", 9.0), ("qwen", "first_block", 9.0)],
)
def test_the_step_cache_skips_the_same_steps_on_all_ranks(family, method, threshold, mode):
    cached = QuenchStepCache.execute(smooth(family, build(family)), method=method, threshold=threshold).result[0]
    expected, skipped = unequal_prompts(cached, steps=12), models.report(cached)["step_cache"]["skipped"]
    model = parallel(cached, **{mode: 2})
    assert error(unequal_prompts(model, steps=12), expected) < 1e-4
    assert models.report(model)["step_cache"]["skipped"] == skipped and 0 < len(skipped) < 10
    assert len({worker["programs"] for worker in facts(model)["workers"]}) == 1


@pytest.mark.parametrize("unequal", [False, True])
def test_under_cfg_the_step_cache_follows_the_prompt_that_it_follows_in_one_process(unequal, monkeypatch):
    changes, decide = [], Schedule.decide

    def noting(schedule, key, indicator, read):
        changes.append(indicator.norm())
        decide(schedule, key, indicator, read)

    def indicators(model):
        changes.clear()
        out = unequal_prompts(model, steps=12) if unequal else sample(model, steps=12)
        return torch.stack(changes), out

    monkeypatch.setattr(Schedule, "decide", noting)
    cached = QuenchStepCache.execute(smooth("qwen", build("qwen")), method="first_block", threshold=0.2).result[0]
    for found, expected in zip(indicators(parallel(cached, cfg_size=2)), indicators(cached), strict=True):
        assert error(found, expected) < 1e-4
    assert 0 < models.report(cached)["steps_skipped"] < 8  # which the cap alone would allow


@pytest.mark.parametrize("mode", ["cfg_size", "dp_size"])
def test_quantizing_compiling_a_lora_and_the_step_cache_together(mode):
    packed = models.quantize(smooth("flux", build("flux")), matmul="off", lora="side_branch")
    cached = QuenchStepCache.execute(packed, method="first_block", threshold=9.0).result[0]
    base = models.compiled(parallel(cached, **{mode: 2}), backend="aot_eager", fullgraph=True)
    lora, options, graphs = models.lora_tensors(weights("flux")), dict(steps=8, batch=2), set()
    for strength in (1.0, 0.5):
        model = models.with_lora(base, lora, strength)
        assert error(sample(model, **options), sample(models.with_lora(cached, lora, strength), **options)) < 1e-4
        assert models.report(model)["steps_skipped"] and models.report(model)["blocks_compiled"] == 4
        graphs.add(facts(model)["workers"][0]["graphs_compiled"])
    assert len(graphs) == 1 and facts(model)["weight_bytes_sent"] == 0


def test_quench_attention_runs_on_the_workers_and_sees_their_nan():
    source = build("wan")
    model = set_attention(parallel(source, ulysses_size=2), "quench")
    assert error(sample(model), sample(source)) < 0.01
    assert any(each["kernel"] != "sdpa" for each in models.report(model)["attention"]["kernels"])
    model.add_patches({"diffusion_model.blocks.0.self_attn.v.bias": ("diff", (torch.full((256,), torch.nan),))})
    with pytest.raises(QuenchError, match="Attention gave NaN"):
        sample(model)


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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "modes", [("cfg_size", "ulysses_size"), ("ulysses_size", "ring_size"), ("tp_size", "fsdp_size")], ids="+".join
)
def test_combinations_on_four_workers(modes, family):
    sizes, source = dict.fromkeys(modes, 2), build(family)
    model = same(source, sizes, tokens=3)  # fewer than there are ranks
    assert len({worker["pid"] for worker in facts(model)["workers"]} - {os.getpid()}) == 4
    within_noise(source, sizes, matmul="int8")


@pytest.mark.parametrize("sizes", [dict(ulysses_size=2, ring_size=2), dict(fsdp_size=3)], ids=["four", "three"])
def test_masks_round_a_longer_ring(sizes):
    for case in ("flux mask", "qwen edit"):
        same(build(case.split()[0]), sizes, positive=extras(case), negative=extras(case))
