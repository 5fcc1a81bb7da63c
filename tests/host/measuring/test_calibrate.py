"""Quench Calibrate and its files, through the nodes. The models are random, so errors only show the plumbing."""

import gc
import types

import pytest
import torch

from support import error
from support.models import (
    CONTEXT_WIDTH,
    FAMILIES,
    TEXT_DIM,
    build,
    compiled,
    make_lora,
    quantize,
    report,
    sample,
    with_lora,
)
from support.server import Refused, node, workflow
from support.shelves import offered, use_folders

# isort: split
import comfy.model_management as management
import comfy.sample
import comfy.utils
import folder_paths
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

from comfyui_quench import nodes
from comfyui_quench.errors import QuenchError
from comfyui_quench.quant import fit
from support.offload import SimulatedPaging, limit_memory

LAYER = "double_blocks.1.img_mlp.2"


def prompt(seed, family="flux"):
    rng, width = torch.Generator().manual_seed(seed), CONTEXT_WIDTH.get(family, TEXT_DIM)
    extra = {"pooled_output": torch.randn(1, 1280 if width == 2048 else 768, generator=rng)}
    extra |= {"condition": torch.randn(1, 17, 1, 8, 8, generator=rng)} if family == "seedvr2" else {}
    return [[torch.randn(1, 20, width, generator=rng), extra]]


def calibrate(model, family="flux", **options):
    given = {"conditioning": prompt(1, family) + prompt(2, family), "latent": {"samples": torch.zeros(1, 4, 8, 8)}}
    return nodes.QuenchCalibrate.execute(model, **given | {"steps": 3} | options).result[0]


def distance(first, second):
    assert {name: stats.count for name, stats in first.items()} == {name: s.count for name, s in second.items()}
    return max(error(first[name].gram, stats.gram) for name, stats in second.items() if stats.gram.any())


def test_every_prompt_and_step_counts_and_nothing_else_changes(monkeypatch):
    model, seen = build(), []
    before = sample(model)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: seen.append((value, total)))
    state, calibration = torch.get_rng_state(), calibrate(model)
    assert torch.equal(state, torch.get_rng_state()) and seen[-1] == (6, 6)
    assert calibration[LAYER].count == 2 * 3 * 16 and distance(calibrate(model), calibration) == 0
    assert calibrate(model, cfg=3.0)[LAYER].count == 2 * 2 * 3 * 16
    assert calibrate(model, sigmas=torch.tensor([0.5, 0.0]))[LAYER].count == 2 * 16
    assert torch.equal(sample(model), before) and not model.wrappers


def test_each_line_is_a_prompt_and_the_default_size_is_a_megapixel():
    """Only the text encoder is stood in for."""
    texts = []
    clip = types.SimpleNamespace(tokenize=texts.append, encode_from_tokens_scheduled=lambda _: prompt(len(texts)))
    calibration = calibrate(build(), clip=clip, prompts=" a fox, red\n\na city \n", conditioning=None, cfg=2.0)
    assert texts == ["a fox, red", "a city", ""] and calibration[LAYER].count == 2 * 2 * 3 * 16
    assert calibrate(build(), conditioning=prompt(1), latent=None, steps=1)[LAYER].count == 64 * 64


@pytest.mark.parametrize(
    "family", [f if f in ("flux", "wan") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_it_covers_every_quantized_layer_and_brings_its_own_run_closer(family):
    model = build(family)
    calibration = calibrate(model, family, conditioning=(text := prompt(1, family)), steps=2, memory_gb=0.05)
    latent = comfy.sample.fix_empty_latent_channels(model, torch.zeros(1, 4, 8, 8))
    run = comfy.sample.prepare_noise(latent, 0), 2, 1.0, "euler", "simple", text, text, latent
    plain, fitted = (quantize(model, "uint4", matmul="off", calibration=given) for given in (None, calibration))
    results = [comfy.sample.sample(each, *run, seed=0) for each in (model, plain, fitted)]
    packed = {
        layer["name"] for layer in report(fitted)["layers"] if layer["kernel"] and "int" in layer["weights_dtype"]
    }
    assert packed and packed <= calibration.keys() and calibration.nbytes <= 0.05e9
    assert error(results[2], results[0]) < 0.7 * error(results[1], results[0])


def stock_compiled(model):
    set_torch_compile_wrapper(model := model.clone(), backend="eager")
    return model


def in_parallel(model):
    pytest.importorskip("ray")
    return nodes.QuenchParallel.execute(model, cfg_size=2).result[0]


UPSTREAM = {
    "compiled": (compiled, 0),
    "compiled whole": (lambda model: compiled(model, scope="model"), 0),
    "stock compiled": (stock_compiled, 0),
    "step cache": (lambda model: nodes.QuenchStepCache.execute(model, threshold=100.0).result[0], 0),
    "EasyCache": (lambda model: EasyCacheNode.execute(model, 100.0, 0.0, 1.0, False).result[0], 0),
    "LazyCache": (lambda model: LazyCacheNode.execute(model, 100.0, 0.0, 1.0, False).result[0], 0),
    "offload": (lambda model: nodes.QuenchOffload.execute(model).result[0], 0),
    "parallel": (in_parallel, 0),
    "quantized": (quantize, 0.05),
}


@pytest.mark.parametrize(
    "upstream", [u if u in ("compiled", "step cache") else pytest.param(u, marks=pytest.mark.slow) for u in UPSTREAM]
)
def test_earlier_nodes_hide_no_layer_and_no_step(upstream):
    change, bound = UPSTREAM[upstream]
    model = build()
    calibration = calibrate(change(model), steps=5)
    assert distance(calibration, calibrate(model, steps=5)) <= bound
    calibration.check(model.model.diffusion_model)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_lora_is_seen_also_when_offloaded(monkeypatch, dynamic):
    """The memory budget and the paging library are simulated."""
    expected = calibrate(with_lora(build(), make_lora()))
    assert distance(calibrate(build()), expected) > 0.1
    model = SimulatedPaging(monkeypatch).dynamic(build()) if dynamic else build()
    if not dynamic:
        limit_memory(monkeypatch, 0.3)
    assert distance(calibrate(with_lora(model, make_lora())), expected) < 1e-4


def test_cancelling_leaves_the_model_as_it_was(monkeypatch):
    model = build()
    before = sample(model)
    monkeypatch.setattr(comfy.utils.ProgressBar, "update", lambda *_: management.interrupt_current_processing())
    with pytest.raises(management.InterruptProcessingException):
        calibrate(model)
    assert not any(layer._forward_pre_hooks for layer in model.model.modules())
    assert torch.equal(sample(model), before)


def test_with_a_calibration_another_lora_never_fits_again(monkeypatch):
    model, calls, original = build(), [], fit.fit_segment
    options = {"weights_dtype": "uint4", "calibration": calibrate(model)}
    first = quantize(with_lora(model, make_lora(), 0.5), **options)
    sample(model)  # the host loads the float model in between
    monkeypatch.setattr(fit, "fit_segment", lambda *args, **more: calls.append(args) or original(*args, **more))
    second = quantize(with_lora(model, make_lora()), **options)
    assert not calls and error(sample(second), sample(with_lora(first, make_lora(), 0.5))) < 0.02


def test_a_lora_keeps_the_compensated_codes_or_the_report_says_so():
    model, key = build(), "diffusion_model.single_blocks.1.linear2"
    calibration, patched = calibrate(model), with_lora(model, make_lora())
    plain, kept = (quantize(each, calibration=calibration) for each in (model, patched))
    assert error(sample(kept), sample(patched)) < 0.02 and not report(kept)["notes"]
    assert torch.equal(*(each.model.get_submodule(key).weight._qdata for each in (plain, kept)))
    assert "lose the calibration" in report(quantize(patched, calibration=calibration, lora="merge"))["notes"][0]


def test_offload_under_dynamic_vram_does_not_hide_earlier_fits(monkeypatch):
    """The paging library is simulated."""
    model = SimulatedPaging(monkeypatch).dynamic(build())
    first = quantize(nodes.QuenchOffload.execute(with_lora(model, make_lora())).result[0], "uint4")
    monkeypatch.setattr(fit, "fit_segment", None)
    second = quantize(nodes.QuenchOffload.execute(with_lora(model, make_lora(seed=2))).result[0], "uint4")
    assert second.model_size() == first.model_size() < model.model_size()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditioning": None}, "no prompt"),
        ({"prompts": "a fox"}, "Connect clip"),
        ({"steps": 0}, "steps"),
        ({"sigmas": torch.ones(1)}, "sigmas"),
        ({"memory_gb": 0.0001}, "memory_gb"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(QuenchError, match=message):
        calibrate(build(), **options)


def test_saving_and_loading_stay_inside_the_hosts_folders(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path / "models"))
    calibration, (saver, loader) = calibrate(build()), (nodes.QuenchSaveCalibration, nodes.QuenchLoadCalibration)
    for _ in range(2):
        saver.execute(calibration)
    names = offered(loader, "calibration_name")
    assert names == ["Quench_00001_.safetensors", "Quench_00002_.safetensors"]
    loaded = loader.execute(names[1]).result[0]
    assert distance(loaded, calibration) == 0
    with pytest.raises(QuenchError, match="another model"):
        quantize(build("wan"), "uint4", calibration=loaded)
    calibration.save(outside := tmp_path / "outside.safetensors")
    for name in ("../../outside.safetensors", str(outside)):
        assert "not a name inside" in loader.validate_inputs(name)
        for refused, arguments in ((loader, [name]), (saver, [calibration, name])):
            with pytest.raises(QuenchError, match="not a name inside"):
                refused.execute(*arguments)


@pytest.mark.slow
def test_a_server_calibrates_saves_and_loads(server):
    def using(source):
        return workflow(node("QuenchQuantize", weights_dtype="uint4", calibration=["stats", 0])) | {"stats": source}

    fresh = using(node("QuenchCalibrate", model=["m0", 0], conditioning=["text", 0], latent=["latent", 0], steps=2))
    first, _ = server.results(server.run(fresh | {"keep": node("QuenchSaveCalibration", calibration=["stats", 0])}))
    saved = using(node("QuenchLoadCalibration", calibration_name="Quench_00001_.safetensors"))
    assert torch.equal(server.results(server.run(saved))[0], first)
    assert not torch.equal(server.sample(node("QuenchQuantize", weights_dtype="uint4"))[0], first)
    with pytest.raises(Refused, match="is not in models/quench_calibrations"):
        server.run(using(node("QuenchLoadCalibration", calibration_name="absent.safetensors")))


def test_a_failure_leaves_the_loaded_model_to_the_input():
    """A traceback is freed by the collector, which drops all the clones in it at once."""
    source = build()
    try:
        calibrate(source, conditioning=[[torch.randn(1, 20, 7), {}]])
    except RuntimeError as error:
        error.circle = error
    gc.collect()
    assert [loaded.model for loaded in management.current_loaded_models] == [source]
