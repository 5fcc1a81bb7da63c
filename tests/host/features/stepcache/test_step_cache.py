"""Quench Step Cache against a reference, on each family, and its choice of method."""

import functools

import pytest
import torch

from support import error
from support.models import DIRECT, FAMILIES, build, report, sample, skeleton
from support.stepcache import (
    CAPPED,
    STEPS,
    FixedControl,
    cached,
    counting,
    last_run,
    reference,
    run,
    skipped,
    smooth,
    wan_variant,
)

# isort: split
import comfy.model_management
import comfy.model_patcher
import comfy.sample
from comfy_extras.nodes_context_windows import ContextWindowsManualNode

from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchReport
from comfyui_quench.stepcache.coefficients import COEFFICIENTS
from comfyui_quench.stepcache.run import CacheRun
from support.offload import SimulatedPaging

FLUX, WAN = COEFFICIENTS["flux"][0], COEFFICIENTS["wan_t2v_1.3b"]


@pytest.mark.parametrize(
    ("family", "threshold", "options", "published"),
    [
        ("flux", 0.4, dict(method="teacache"), dict(polynomial=FLUX)),
        ("flux", 0.4, dict(method="teacache", extrapolate=False), dict(polynomial=FLUX, extrapolate=False)),
        ("wan", 0.2, dict(method="teacache"), dict(polynomial=WAN[0])),
        ("wan", 0.2, dict(method="teacache", use_ret_steps=True), dict(polynomial=WAN[1], projected=True, warm=5)),
        ("flux", 0.08, dict(method="first_block"), {}),
        ("wan", 0.05, {}, {}),
        ("qwen", 0.1, {}, {}),
    ],
)
def test_decisions_and_result_are_the_references(family, threshold, options, published):
    source = smooth(family)
    model = cached(source, threshold, **options)
    expected, steps = reference(source, family, threshold, steps=16, **published)
    with counting(model) as counts:
        assert error(run(model, steps=16), expected) < 1e-5
    assert skipped(model) == steps and 2 < len(steps) < 11, "the threshold decides, and not only the cap"
    first, *others = counts.values()
    assert set(others) == {16 - len(steps)}
    assert first == (others[0] if "polynomial" in published else 16 + 1), "and once to check that skipping works"


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=pytest.mark.slow) if f in ("sd15", "sdxl", "zimage", "chroma") else f for f in FAMILIES],
)
def test_every_family(family):
    source, options = build(family), dict(cfg=2.0, batch=2, sigmas=torch.linspace(0.9, 0.899, 5))
    model, expected = cached(source), run(source, **options)
    start = run(source, **options | dict(sigmas=torch.tensor([0.9, 0.9]))) * (1 if "sd" in family else 0.1 / 0.101)
    with counting(model) as counts:
        assert error(run(model, **options) - start, expected - start) < 0.2
    assert skipped(model) == [1, 2] and last_run(model)["calls_skipped"] == 2
    main = [count for name, count in counts.items() if "refiner" not in name]
    assert main[0] == 5 and set(main[1:]) == {2}
    assert torch.equal(run(source, **options), expected)


@pytest.mark.parametrize(("batch", "cfg"), [(1, 1.0), (2, 3.0), (4, 1.0)])
@pytest.mark.parametrize("method", ["teacache", "first_block"])
def test_threshold_zero_and_a_run_without_skips_are_bit_identical(method, batch, cfg):
    source, options = build(), dict(steps=3, batch=batch, cfg=cfg)
    expected = run(source, **options)
    for model in (cached(cached(source), 0, method=method), cached(source, 1e-9, method=method)):
        assert torch.equal(run(model, **options), expected)
        assert report(model)["steps_skipped"] == 0


def test_the_report_is_of_the_last_run():
    model = cached(cached(smooth(), 0.01), max_skips=2)
    assert "no step skipped yet" in QuenchReport.execute(model).result[1]
    run(model, steps=12)
    run(model)
    assert report(model)["steps_skipped"] == 4 and skipped(model) == [1, 2, 4, 5]
    assert "Step cache (first_block): 4 of 8 steps skipped" in QuenchReport.execute(model).result[1]


@pytest.mark.parametrize(("family", "method"), [("flux", "teacache"), ("flux", "first_block"), ("qwen", "auto")])
def test_what_is_added_between_blocks_is_neither_lost_nor_doubled(family, method):
    def halve(args, extra):
        out = extra["original_block"](args)
        return out | {"img": out["img"] * 0.5}

    source, shapes = smooth(family), [(1, 16, 128)] * 3
    control = {"positive": {"control": FixedControl({"input": shapes, "output": shapes})}}
    plain = run(source)
    source.set_model_patch_replace(halve, "dit", "double_block", 1)
    expected, steps = reference(source, family, polynomial=FLUX if method == "teacache" else None, **control)
    model = cached(source, method=method)
    assert error(run(model, **control), expected) < 1e-5 < 0.1 < error(plain, expected)
    assert skipped(model) == steps == CAPPED


def test_a_patch_that_leaves_out_the_last_block():
    source = smooth("wan")
    source.set_model_patch_replace(lambda args, extra: args, "dit", "double_block", 2)
    model = cached(source, extrapolate=False)
    assert error(run(model), reference(source, "wan", extrapolate=False, warm=2)[0]) < 1e-5
    assert skipped(model) == [2, 3, 4, 6], "the first step shows where the blocks end"


@pytest.mark.parametrize("vace_layers", [2, 4])
def test_wan_vace(vace_layers):
    """With four, the last control block comes after the last main block."""
    source = wan_variant("WAN21_Vace", model_type="vace", num_layers=4, vace_layers=vace_layers, vace_in_dim=96)
    frames, masks = list(torch.randn(2, 1, 32, 1, 8, 8)), list(torch.rand(2, 1, 64, 1, 8, 8))
    control = {"positive": {"vace_frames": frames, "vace_mask": masks, "vace_strength": [1.0, 0.5]}}
    model, expected = cached(source), reference(source, "wan", **control)[0]
    with counting(model) as counts:
        assert error(run(model, **control), expected) < 1e-5 < 0.1 < error(run(cached(smooth("wan"))), expected)
    assert skipped(model) == CAPPED and counts["vace_blocks.1"] == 2 * (STEPS - len(CAPPED))


@pytest.mark.parametrize(("batch", "cfg"), [(1, 1.0), (2, 3.0)])
def test_wan_image_to_video(batch, cfg):
    source = wan_variant("WAN21_I2V", model_type="i2v", in_dim=36)
    image = {"concat_latent_image": torch.randn(1, 16, 1, 8, 8), "concat_mask": torch.rand(1, 1, 1, 8, 8)}
    image["clip_vision_output"] = type("Seen", (), {"penultimate_hidden_states": torch.randn(1, 5, 1280)})
    options = dict(positive=image, negative=image, batch=batch, cfg=cfg)
    model = cached(source, 0.2, method="teacache")
    expected, steps = reference(source, "wan", 0.2, COEFFICIENTS["wan_i2v_480p"][0], **options)
    assert error(run(model, **options), expected) < 1e-5
    assert skipped(model) == steps != [] and last_run(model)["coefficients"] == "wan_i2v_480p"


def shaped(family, config=None, **changes):
    model = skeleton((config or DIRECT[family][0], DIRECT[family][1] | changes), torch.float32, "meta")
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "changes", "auto", "teacache"),
    [
        ("flux", dict(depth=19, depth_single_blocks=38), "flux", "flux"),
        ("flux", {}, None, "flux"),
        ("flux", dict(config="Flux2", global_modulation=True), None, None),
        ("chroma", {}, None, None),
        ("sd15", {}, None, None),
        ("wan", dict(dim=1536, num_layers=30), "wan_t2v_1.3b", "wan_t2v_1.3b"),
        ("wan", dict(dim=5120, num_layers=2), None, "wan_t2v_14b"),  # or either of Wan 2.2's two
        ("wan", dict(dim=5120, in_dim=36), None, None),  # Wan 2.2 I2V
        ("wan", dict(config="WAN22_T2V", dim=3072, in_dim=48, out_dim=48), None, None),
    ],
)
def test_the_choice_of_coefficients(family, changes, auto, teacache):
    source = shaped(family, **changes)
    assert last_run(cached(source))["coefficients"] == auto
    assert bool(last_run(cached(source))["reason"]) == (auto is None)
    if teacache:
        assert last_run(cached(source, method="teacache"))["coefficients"] == teacache
    else:
        with pytest.raises(QuenchError, match=r"no published coefficients.*first_block"):
            cached(source, method="teacache")
    if family == "wan":
        assert last_run(cached(source, coefficients="wan_i2v_720p"))["method"] == "teacache"
    else:
        with pytest.raises(QuenchError, match="another kind of model"):
            cached(source, coefficients="wan_i2v_720p")


def test_models_that_cannot_skip_say_so():
    bare = build("wan")
    del bare.model.diffusion_model.blocks[:]
    causal = shaped("wan", "WAN21_CausalAR_T2V")
    for source, why in ((bare, "no list of repeated blocks"), (causal, "autoregressive")):
        assert why in last_run(cached(source))["summary"]
        with pytest.raises(QuenchError, match=why):
            cached(source, method="first_block")
    assert torch.equal(run(cached(bare)), run(bare))


def test_a_patch_that_taps_an_inner_block_is_found_out():
    source, tap = smooth("wan"), []

    def keep(args, extra):
        tap.append(extra["original_block"](args)["img"])
        return {"img": tap[-1]}

    source.set_model_patch_replace(keep, "dit", "double_block", 1)
    source.set_model_patch_replace(
        lambda a, e: {"img": e["original_block"](a)["img"] + tap[-1]}, "dit", "double_block", 2
    )
    model = cached(source)
    assert torch.equal(run(model), run(source)) and "more of its blocks" in last_run(model)["summary"]
    with pytest.raises(QuenchError, match="more of its blocks"):
        run(cached(source, method="first_block"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    source = smooth("wan", build("wan", dtype))
    model = cached(source)
    assert error(run(model, steps=5), reference(source, "wan", steps=5)[0]) < 0.01
    assert skipped(model) == [1, 2, 3]


@pytest.mark.parametrize("method", ["auto", "first_block"])
def test_a_model_that_bypasses_the_forward_of_its_blocks_says_so(method, caplog):
    source = wan_variant("WAN_Animate2", model_type="animate2", in_dim=36)
    assert torch.equal(run(cached(source, method=method), steps=3), run(source, steps=3))
    assert caplog.text.count("never called its blocks") == 1


@pytest.fixture
def asked(monkeypatch):
    """The room that the host asked for in each run."""
    asked, load = [], comfy.model_management.load_models_gpu

    def noting(models, **options):
        asked.append(options["minimum_memory_required"])
        return load(models, **options)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", noting)
    return asked


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_host_leaves_room_for_the_residuals(dynamic, asked, monkeypatch):
    source = SimulatedPaging(monkeypatch).dynamic(build("wan")) if dynamic else build("wan")
    for model in (source, cached(source, 0.1)):
        sample(model, steps=1, size=16)
    residual = 8 * 8 * 128 * 4  # tokens, width and float32
    assert asked[1] - asked[0] == pytest.approx(5 * residual)
    comfy.model_management.unload_all_models()


@pytest.mark.parametrize(
    ("schedule", "extrapolate", "dim"),
    [("standard_static", True, 2), ("standard_uniform", False, 2), ("standard_static", True, 0)],
)
def test_the_room_is_for_all_context_windows(schedule, extrapolate, dim, asked, monkeypatch):
    def windowed(model):
        return ContextWindowsManualNode.execute(model, 3, 1, schedule, 1, False, "pyramid", dim, False).result[0]

    def weighing(self, *args):
        out = call(self, *args)
        entries = [entry for memory in self._memories.values() for entry in memory.entries]
        held.append(sum(residual.nbytes for entry in entries for residual in entry.residuals.values()))
        return out

    source, held, call = smooth("wan"), [], CacheRun.call
    monkeypatch.setattr(CacheRun, "call", weighing)
    skipping = functools.partial(cached, extrapolate=extrapolate)
    for model in (windowed(source), skipping(windowed(source)), windowed(skipping(source))):
        noise = torch.randn((1, 16, 13, 8, 8) if dim else (13, 16, 1, 8, 8))
        conds = [[[torch.randn(1, 4, 1024), {}]] for _ in range(2)]
        comfy.sample.sample(model, noise, 3, 2.0, "euler", "simple", *conds, noise * 0, disable_pbar=True)
    assert asked[1] == asked[2] and max(held) <= asked[1] - asked[0] < 1.6 * max(held)
