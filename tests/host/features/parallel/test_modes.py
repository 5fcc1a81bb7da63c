"""Every mode and kind of model equals one process, on real workers over gloo."""

import functools
import os

import pytest
import torch

from comfyui_quench.parallel.pool import POOL
from support import error, models
from support.parallel import build, parallel, sample, weights
from support.workers import facts, same, unequal_prompts

# isort: split
import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.sample
import comfy.supported_models

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

FAMILIES = ("flux", "wan", "qwen")
MODES = ("cfg_size", "dp_size", "ulysses_size", "ring_size", "tp_size", "fsdp_size")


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
