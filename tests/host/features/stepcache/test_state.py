"""The step cache's state belongs to one run and one conditioning."""

import gc
import itertools
import weakref

import pytest
import torch

from support import error
from support.models import build, make_lora
from support.stepcache import CAPPED, STEPS, FixedControl, cached, counting, last_run, reference, run, skipped, smooth

# isort: split
import comfy.hooks
import comfy.model_management as management
import comfy.sample
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from comfyui_quench.nodes.host.call.feature import Feature
from comfyui_quench.nodes.host.call.plan import set_feature
from comfyui_quench.stepcache.memory import Memory


def with_memory(model, pattern):
    """The host batches conditionings on a step with room, and splits them on one without. Returns the batch sizes."""
    rooms, room, sizes = itertools.cycle(pattern), {}, []

    def calc_cond_batch(executor, *args):
        room["now"] = next(rooms)
        return executor(*args)

    def apply(apply_model, args):
        sizes.append(len(args["input"]))
        return apply_model(args["input"], args["timestep"], **args["c"])

    model.add_wrapper_with_key("calc_cond_batch", "test", calc_cond_batch)
    model.set_model_unet_function_wrapper(apply)
    model.get_free_memory = lambda device: 1e15 * room["now"]
    return sizes


def sample_conds(model, entries, frames=1, **options):
    """A Wan with one positive conditioning for each entry, and a negative one."""
    rng = torch.Generator().manual_seed(5)
    conds = [[torch.randn(1, 16, 1024, generator=rng) * 3, entry] for entry in ({}, *entries)]
    noise = torch.randn(1, 16, frames, 8, 8, generator=rng)
    arguments = model, noise, STEPS, 2.0, "euler", "simple", conds[1:], conds[:1], noise * 0
    return comfy.sample.sample(*arguments, disable_pbar=True, seed=0, **options)


@pytest.mark.parametrize(("family", "method", "threshold"), [("flux", "teacache", 0.9), ("wan", "first_block", 0.1)])
@pytest.mark.parametrize("batch", [1, 2])
def test_batched_split_and_switching_agree(family, method, threshold, batch):
    source, outcomes = smooth(family), []
    for pattern, seen in (([1], {2}), ([0], {1}), ([1, 0, 0], {1, 2})):
        model = cached(source, threshold, method=method)
        sizes = with_memory(model, pattern)
        outcomes.append((run(model, cfg=3.0, batch=batch), skipped(model)))
        assert {size // batch for size in sizes} == seen
    for result, steps in outcomes[1:]:
        assert steps == outcomes[0][1] != [] and error(result, outcomes[0][0]) < 1e-5


def test_each_row_of_a_batch_keeps_its_own_residual():
    source = smooth()
    model = cached(source)
    with_memory(model, [0, 1])
    assert error(run(model, cfg=3.0, batch=2), reference(source, "flux", cfg=3.0, batch=2)[0]) < 1e-5


def test_seedvr2_runs_a_step_whose_batching_changed():
    """It swaps the prompts of a batch's halves, so a half's residual means nothing outside that batch."""
    model = cached(build("seedvr2"))
    with_memory(model, [1, 1, 0, 0, 0])
    run(model, cfg=2.0, steps=5)
    assert skipped(model) == [1, 3]


def test_areas_and_ranges_do_not_depend_on_batching():
    source, results = smooth("wan"), []
    entries = [{}, {"start_percent": 0.2}, {"end_percent": 0.7}, *({"area": (1, 4, 4, 0, n, n)} for n in (0, 4))]
    for pattern in ([1], [0], [0, 1]):
        model = cached(source)
        with_memory(model, pattern)
        results.append(sample_conds(model, entries))
        assert skipped(model) == CAPPED
    assert max(error(result, results[0]) for result in results) < 1e-5
    assert error(results[0], sample_conds(source, entries)) < 0.05


@pytest.mark.parametrize("schedule", ["standard_static", pytest.param("standard_uniform", marks=pytest.mark.slow)])
def test_context_windows(schedule):
    source = ContextWindowsManualNode.execute(smooth("wan"), 3, 1, schedule, 1, False, "pyramid", 2, False).result[0]
    model = cached(source)
    assert error(sample_conds(model, [{}], 7), sample_conds(source, [{}], 7)) < 0.05
    assert last_run(model)["steps"] == STEPS and (skipped(model) == CAPPED or schedule == "standard_uniform")


def test_tiles_of_one_conditioning_keep_their_own_residuals():
    def tiled(apply_model, args):
        halved = {name: value[:1] if torch.is_tensor(value) else value for name, value in args["c"].items()}
        return torch.cat([apply_model(tile, args["timestep"][:1], **halved) for tile in args["input"].chunk(2)])

    source = smooth()
    model = cached(source)
    model.set_model_unet_function_wrapper(tiled)
    assert error(run(model, batch=2), reference(source, "flux", batch=2)[0]) < 1e-5


def test_skip_layer_guidance_keeps_its_effect():
    plain = smooth("wan")
    source = SkipLayerGuidanceDiT.execute(plain, 3.0, 0.2, 0.8, double_layers="1").result[0]
    model, expected = cached(source, max_skips=1), run(source)
    assert error(run(model), expected) < error(run(plain), expected) / 10
    assert last_run(model)["calls_skipped"] > len(skipped(model)) == 3


def test_a_step_runs_when_a_controlnet_ends_or_a_hook_changes_strength():
    control = FixedControl({"input": [(1, 16, 128)], "output": []})
    control.timestep_percent_range = (0.0, 0.2)
    hooks, keyframes = comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0), comfy.hooks.HookKeyframeGroup()
    keyframes.add(comfy.hooks.HookKeyframe(1.0, 0.0))
    keyframes.add(comfy.hooks.HookKeyframe(0.2, 0.2))
    hooks.set_keyframes_on_hooks(keyframes)
    model = cached(smooth())
    chain = FixedControl({"input": [(1, 16, 128)], "output": []}).set_previous_controlnet(control)
    for entry in ({"control": control}, {"control": chain}, {"hooks": hooks}):
        run(model, positive=entry)
        assert skipped(model) == [1, 3, 4, 5]


@pytest.mark.parametrize("sampler", ["heun", "dpm_2", "uni_pc", "dpmpp_2m"])
def test_samplers(sampler):
    source, options = smooth("wan"), dict(sampler_name=sampler, cfg=2.0)
    model, expected = cached(source, max_skips=1), run(source, **options)
    with counting(model) as counts:
        assert error(run(model, **options), expected) < 0.02
    result = last_run(model)
    assert counts["blocks.1"] == result["calls"] - result["calls_skipped"] < 0.7 * result["calls"]
    assert result["steps"] - 1 not in result["skipped"]


def test_partial_denoise_and_two_models_in_turn():
    source = smooth("wan")
    model = cached(source)
    assert error(run(model, denoise=0.5), reference(source, "wan", denoise=0.5)[0]) < 1e-5
    for options in (dict(last_step=4), dict(start_step=4)):  # as Wan 2.2's two samplers
        run(model, **options)
        assert skipped(model) == [1, 2]


@pytest.mark.parametrize("failure", [None, RuntimeError, management.InterruptProcessingException])
def test_nothing_outlives_a_run(failure, monkeypatch):
    source, held, add = smooth(), [], Memory.add
    model = cached(source)
    expected = run(model)

    def watched(self, sigma, residuals):
        held.extend(map(weakref.ref, residuals.values()))
        add(self, sigma, residuals)

    def fail(*_):
        if failure and len(held) > 1:
            raise failure()

    monkeypatch.setattr(Memory, "add", watched)
    hook = source.model.diffusion_model.single_blocks[1].linear1.register_forward_hook(fail)
    gc.disable()
    try:
        if failure:
            with pytest.raises(failure):
                run(model, seed=1)
            gc.collect()  # the traceback
        else:
            run(model, seed=1)
        assert held and not any(residual() is not None for residual in held)
    finally:
        gc.enable()
    hook.remove()
    assert not any("forward" in vars(module) for module in source.model.modules())
    assert torch.equal(run(model), expected)


class Retry(Feature):
    def run(self, call, proceed):
        try:
            out = proceed()
        except RuntimeError:
            return proceed()
        return out if out.isfinite().all() else proceed()


@pytest.mark.parametrize("fault", ["error", "nan", "nan that the sampler survives"])
def test_a_faulty_call_leaves_nothing_behind(fault):
    source, calls = smooth("wan"), itertools.count()
    model = cached(source, extrapolate=False)
    expected = run(model)

    def spoil(_, args, out):
        if next(calls) != 1:
            return out
        if fault == "error":
            raise RuntimeError
        return out * torch.nan

    source.model.diffusion_model.blocks[1].ffn.register_forward_hook(spoil)
    if fault in ("error", "nan"):
        set_feature(model, "attention", Retry())
        assert torch.equal(run(model), expected) and skipped(model) == CAPPED
    else:
        model.set_model_sampler_post_cfg_function(lambda args: args["denoised"].nan_to_num())
        run(model)
        assert skipped(model) == [1, 2, 3, 6]


def test_a_step_waits_for_the_device_at_most_twice(monkeypatch):
    model, waits = cached(smooth()), []
    with_memory(model, [0])
    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):

        def counted(tensor, own=getattr(torch.Tensor, name)):  # noqa: B008
            waits.append(name)  # noqa: B023
            return own(tensor)

        monkeypatch.setattr(torch.Tensor, name, counted)

    def count(model, steps):
        waits.clear()
        run(model, cfg=2.0, steps=steps)
        return len(waits)

    plain = cached(model, 0)
    assert 4 <= (count(model, 8) - count(model, 4)) - (count(plain, 8) - count(plain, 4)) <= 2 * 4
