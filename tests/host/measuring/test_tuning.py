"""Quench Optimize with a prompt and a latent. Models and errors are real; the steps' times are simulated."""

import gc
import json
import weakref

import pytest
import torch

from support import error, zoo
from support.comfy_files import write_comfy
from support.models import compiled, quantize, report, with_lora, write_files

# isort: split
import comfy.model_management as management
import comfy.sd
import comfy.utils

from comfyui_quench import QuenchError
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.nodes import QuenchAttention, QuenchOptimize
from comfyui_quench.nodes.host.call.plan import plan_of
from comfyui_quench.nodes.host.measuring.tuning import candidates
from comfyui_quench.nodes.host.measuring.tuning.trajectory import Trajectory
from comfyui_quench.nodes.host.patcher.record import record_of
from comfyui_quench.tuning.search import BUDGET
from support.stepcache import cached


class Clock:
    """A step takes 10 s, times a factor for each setting."""

    def __init__(self, monkeypatch):
        self.factors, self.steps, self.hook = {"packed": 0.6, "W4A4_SVD": 0.5}, [], lambda model: None
        run = Trajectory.run

        def timed(trajectory, model, step):
            plan, record = plan_of(model), record_of(model)
            has = {"packed": record and record.options.matmul != "off", "compile": plan.compiler, **plan.features}
            has["W4A4_SVD"] = record and record.options.algorithm != "none"
            seconds = 10.0
            for name, factor in self.factors.items():
                seconds *= factor if has.get(name) else 1

            def noted(_, prediction):
                self.steps.append(seconds)
                return step(seconds, self.hook(model) or prediction)

            run(trajectory, model, noted)

        monkeypatch.setattr(Trajectory, "run", timed)


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("comfyui_quench.nodes.host.measuring.tuning.choose.cache_dir", lambda: tmp_path)
    monkeypatch.setattr("comfyui_quench.nodes.host.measuring.tuning.choose.remembered", stored_in(tmp_path))
    return Clock(monkeypatch)


def stored_in(folder):
    """Only the choices start afresh: the kernels' own decisions take seconds."""
    from comfyui_quench.kernels.store import remembered

    return lambda key, *rest: remembered(f"{folder} {id(folder)} {key}", *rest)


def measured(model, goal="balanced", seed=1, side=16, like=None, **options):
    like = like or model
    given = {"conditioning": zoo.prompt(like, seed, side, 40), "latent": zoo.latent(like, side)}
    return QuenchOptimize.execute(model, goal=goal, **given | options).result


def facts(model):
    return report(model)["optimize"]


def rows(model):
    return {row["name"]: row for row in facts(model)["trials"]}


def sample(model, **options):
    return zoo.sample(model, side=16, tokens=40, **options)


def test_the_fastest_within_the_error_is_chosen_and_the_input_is_left_as_it_was(clock):
    source = zoo.build("flux")
    expected, state = sample(source), torch.random.get_rng_state()
    model, text = measured(source)
    found, chosen = rows(model), rows(model)["weights=int8 matmul=auto"]
    assert chosen["chosen"] and chosen["speedup"] == pytest.approx(1 / 0.6) and 1e-3 < chosen["error"] < 0.04
    assert found["input"]["error"] == 0 and found["input"]["input"] and any("attention" in name for name in found)
    assert "1.67x as fast as the input" in text and "Pin: weights=int8 matmul=auto\n" in text
    assert torch.equal(torch.random.get_rng_state(), state) and sum(clock.steps) <= BUDGET * 10
    assert torch.equal(sample(model), sample(quantize(source))) and torch.equal(sample(source), expected)
    assert report(source).get("optimize") is None and not source.wrappers


def test_the_error_is_that_of_the_models_own_output():
    source, outputs = zoo.build("flux"), []

    def noting(apply, arguments):
        outputs.append(arguments["input"] - (out := apply(arguments["input"], arguments["timestep"], **arguments["c"])))
        return out

    source.set_model_unet_function_wrapper(noting)
    found = list(rows(measured(source)[0]).values())[1]
    expected = (
        torch.tensor([error(b, a) for a, b in zip(outputs[:4], outputs[4:8], strict=True)]).square().mean().sqrt()
    )
    assert found["error"] == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(("factor", "max_error"), [(0.99, 0.0), (1.4, 0.0), (0.5, 1e-4)])
def test_the_input_is_returned_if_nothing_beats_it_within_the_error(clock, factor, max_error):
    source, clock.factors = zoo.build("flux"), {"packed": factor}
    model, text = measured(source, max_error=max_error)
    assert "beat the input MODEL" in text and rows(model)["input"]["chosen"] and facts(model)["pin"] == "input"
    assert model.model is source.model and not model.wrappers and torch.equal(sample(model), sample(source))


def test_it_is_measured_once(clock):
    source = zoo.build("flux")
    first = measured(source)[0]
    clock.steps.clear()
    clock.factors = {"packed": 2.0}
    again = measured(source, seed=2, side=18)[0]
    assert again.model is first.model and plan_of(again) is plan_of(first), "another prompt quantizes nothing"
    patched = with_lora(source, zoo.lora("flux"), 0.5)
    sample(patched)  # which merges the LoRA into the tree
    for model, text in (measured(patched), measured(zoo.build("flux"))):  # the second as after a restart
        assert rows(model) == rows(first) and "Measured earlier" in text and not facts(model)["measured"]
    assert not clock.steps
    other = zoo.build("flux")
    other.model.diffusion_model.img_in.bias.add_(1)
    for model, options in (
        *((source, options) for options in ({"remeasure": 1}, {"side": 32}, {"goal": "closest"}, {"max_error": 0.02})),
        (other, {}),
    ):
        assert facts(measured(model, **options)[0])["pin"] == "input"


def test_the_kept_result_is_freed_once_the_inputs_are_disconnected():
    source = zoo.build("flux")
    tree = weakref.ref(measured(source)[0].model)
    gc.collect()
    assert tree() is not None
    QuenchOptimize.execute(source)
    management.unload_all_models()
    gc.collect()
    assert tree() is None


def test_a_pin_needs_no_inputs_and_measures_nothing(clock):
    source, clock.factors["attention"] = zoo.build("flux"), 0.8
    model, text = measured(source)
    clock.steps.clear()
    (line,) = (line for line in text.splitlines() if line.startswith("Pin:"))
    pinned, text = QuenchOptimize.execute(zoo.build("flux"), pin=line).result
    assert "attention=auto" in text and not clock.steps and torch.equal(sample(pinned), sample(model))
    assert QuenchOptimize.execute(source, pin="input").result[0].model is source.model
    for pin, message in (("weights=W4A4_SVD", "conditioning: it is empty"), ("matmul=off", "needs quantized weights")):
        with pytest.raises(QuenchError, match=message):
            QuenchOptimize.execute(source, pin=pin)


def test_earlier_nodes_keep_their_settings_and_later_ones_win(clock):
    source, clock.factors["attention"] = zoo.build("flux"), 0.8
    packed = cached(quantize(source, "uint4"))
    model = measured(packed, "fastest")[0]
    assert list(rows(model)) == ["input", "attention=auto"] and record_of(model) is record_of(packed)
    assert "step_cache" in plan_of(model).features and report(packed)["steps_skipped"] == 0
    sdpa = QuenchAttention.execute(compiled(source, backend="eager"), backend="sdpa").result[0]
    model = measured(sdpa)[0]
    assert plan_of(model).compiler is plan_of(sdpa).compiler and plan_of(model).features["attention"].backend == "sdpa"
    assert facts(quantize(model, "uint4"))["choices"]["weights"]["replaced"]
    second = QuenchOptimize.execute(model, goal="smallest").result[0]
    assert {layer["weights_dtype"] for layer in report(second)["layers"] if "bytes" in layer} == {"w4a8"}


def test_a_comfyui_int8_file_is_compared_on_its_own_kernels(tmp_path):
    path = write_files("flux", tmp_path)
    write_comfy(file := tmp_path / "int8.safetensors", comfy.utils.load_torch_file(str(path)), ["int8_convrot"])
    source = comfy.sd.load_diffusion_model(str(file))
    given = {"conditioning": [[torch.randn(1, 40, 1024), {"pooled_output": torch.randn(1, 768)}]]}
    model = QuenchOptimize.execute(source, latent={"samples": torch.zeros(1, 16, 16, 16)}, **given).result[0]
    assert facts(model)["pin"] == "matmul=auto" and record_of(model).adopted and record_of(source) is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (RuntimeError("broken"), "it failed: RuntimeError: broken"),
        (torch.OutOfMemoryError(), "out of memory"),
        (None, "NaN"),
    ],
)
def test_a_candidate_that_fails_is_a_row_with_its_reason(clock, fault, reason):
    def failing(model):
        if record_of(model) and record_of(model).options.matmul == "auto":
            if fault:
                raise fault
            return [torch.tensor(torch.nan)]

    clock.hook = failing
    model, text = measured(zoo.build("flux"))
    assert reason in rows(model)["weights=int8 matmul=auto"]["reason"] and reason in text
    assert facts(model)["pin"] == "input" and json.dumps(facts(model), allow_nan=False)


def test_one_set_of_weights_is_held_at_a_time_and_a_cancel_leaves_nothing(clock, monkeypatch):
    source, trees, make = zoo.build("flux"), weakref.WeakSet(), candidates.Candidates._quantized
    expected = sample(source)

    def alone(*arguments):
        assert not trees
        trees.add((model := make(*arguments)).model)
        return model

    monkeypatch.setattr(candidates.Candidates, "_quantized", alone)
    clock.hook = lambda model: management.interrupt_current_processing(len(clock.steps) == 10)
    with pytest.raises(management.InterruptProcessingException):
        measured(source, "smallest")
    gc.collect()
    assert not trees and torch.equal(sample(source), expected)
    clock.hook = lambda model: None
    model = measured(source, "smallest")[0]
    assert facts(model)["measured"] and len({row["settings"]["weights"] for row in rows(model).values()}) >= 4
    assert not any("failed" in (row["reason"] or "") for row in rows(model).values())
    assert facts(model)["pin"].startswith("weights=w4a8"), "the smallest of those that are as fast"
    del source, model
    management.unload_all_models()
    gc.collect()
    assert not trees


def test_w4a4_is_calibrated_once_for_every_later_prompt(monkeypatch):
    source = zoo.build("flux")
    assert (
        "CPUs have no int4"
        in rows(measured(source, "fastest", remeasure=1)[0])["weights=W4A4_SVD matmul=auto"]["reason"]
    )
    monkeypatch.setattr(CpuBackend, "why_no_kernel", lambda self, layer: None)  # a simulated device that has one
    monkeypatch.setattr("comfyui_quench.kernels.dispatch._four_bits", lambda *_: ("int4", None))
    model = measured(source, "fastest")[0]
    assert facts(model)["pin"] == "weights=W4A4_SVD matmul=auto"
    assert torch.equal(sample(measured(zoo.build("flux"), "fastest", seed=7)[0]), sample(model))
    assert report(model)["four_bits"]["share"] > 0.8


def test_inputs_that_do_not_suit_the_model_are_named():
    source = zoo.build("flux")
    for options, message in (
        ({"latent": None}, "latent: it is empty or not connected"),
        ({"conditioning": None}, "conditioning: it is empty or not connected"),
        ({"latent": {"samples": torch.ones(1, 4, 16, 16)}}, r"latent: its shape is \[1, 4, 16, 16\].* 16 channels"),
        ({"latent": {"samples": torch.zeros(1, 16, 3, 16, 16)}}, "latent: its shape"),
        (
            {"conditioning": [[torch.randn(1, 40, 77), {"pooled_output": torch.randn(1, 768)}]]},
            "conditioning: this MODEL",
        ),
        (
            {"conditioning": [[zoo.prompt(source)[0][0] * torch.nan, zoo.prompt(source)[0][1]]]},
            "conditioning and latent",
        ),
        ({"max_error": -1}, "max_error: -1"),
    ):
        with pytest.raises(QuenchError, match=f"^{message}"):
            measured(source, **options)
    assert "max_error is not used" in QuenchOptimize.execute(source, max_error=0.1).result[1]


@pytest.mark.parametrize("held", [None, (1, 0)], ids=["both streams", "a mask holds the video"])
def test_audio_counts_as_video_does(held):
    source = zoo.build("ltx2")
    model = measured(source, side=8, latent=zoo.latent(source, held=held))[0]
    assert 1e-3 < rows(model)["weights=int8 matmul=auto"]["error"] < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family(family):
    source = zoo.build(family)
    given = {"conditioning": zoo.prompt(source), "latent": zoo.latent(source)}
    model = QuenchOptimize.execute(source, max_error=0.1, **given).result[0]
    assert facts(model)["pin"].startswith("weights=int8"), facts(model)["summary"]
    assert 0 < error(zoo.sample(model), zoo.sample(source)) < 0.15


@pytest.mark.slow
def test_compiling_is_a_candidate_and_another_prompt_compiles_nothing(clock, monkeypatch):
    monkeypatch.delenv("CXX")
    source, clock.factors["compile"] = zoo.build("flux"), 0.8
    model = measured(source)[0]
    graphs = report(model)["graphs_compiled"]
    sample(again := measured(source, seed=3)[0], cfg=3.0)
    assert "compile=blocks" in facts(again)["pin"] and report(again)["blocks_compiled"]
    assert report(again)["graphs_compiled"] == graphs
