"""Quench Optimize on ComfyUI's own models. tests/test_goals.py has the table of its choices."""

import gc
import json

import pytest
import torch

from support import error
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora, write_files
from support.shelves import load, use_folders

# isort: split
import comfy.model_management as management
import comfy.sd

from comfyui_quench.errors import QuenchError
from comfyui_quench.goals import GOALS
from comfyui_quench.nodes import QuenchAttention, QuenchOffload, QuenchOptimize, QuenchReport
from comfyui_quench.nodes.host.call.plan import plan_of
from comfyui_quench.nodes.host.features import optimize as host
from support.offload import CARD


def optimize(model, goal="balanced"):
    return QuenchOptimize.execute(model, goal=goal).result[0]


def chosen(model):
    choices = report(model)["optimize"]["choices"]
    return " ".join("later" if each["replaced"] else each["value"] for each in choices.values())


def types(model):
    return {layer["weights_dtype"] for layer in report(model)["layers"] if layer["kernel"] != "host"}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.mark.parametrize("family", ["flux", "wan", pytest.param("sd15", marks=pytest.mark.slow)])
def test_each_goal_does_what_it_says(family, no_compiler):
    source = build(family)
    expected = sample(source)
    models = {goal: optimize(source, goal) for goal in GOALS}
    errors = {goal: error(sample(model), expected) for goal, model in models.items()}
    assert 0 < errors["closest"] < errors["balanced"] < errors["smallest"] < 0.3
    assert errors["balanced"] < 0.02 and errors["fastest"] < 0.05
    assert models["smallest"].model_size() < models["balanced"].model_size() < 0.5 * source.model_size()
    assert torch.equal(sample(source), expected) and "optimize" not in report(source)
    assert "attention" in report(models["fastest"]) and "attention" not in report(models["balanced"])


def test_it_is_the_nodes_that_it_names_and_foresees_their_size():
    source, lora = build(), make_lora()
    model, expected = optimize(source, "smallest"), quantize(source, "w4a8")
    assert torch.equal(sample(with_lora(model, lora)), sample(with_lora(expected, lora)))
    assert host.describe(source).sizes["w4a8"] == pytest.approx(model.model_size(), rel=0.001)


def test_the_node_and_the_report_say_what_was_chosen_and_why(no_compiler):
    output = QuenchOptimize.execute(build(), goal="fastest")
    model, text = output.result
    assert output.ui.as_dict()["text"] == (text,)
    assert "weights: int8 (" in text and "compile: off (compiling for the CPU needs a C++ compiler" in text
    assert plan_of(model).compiler is None
    data, readable = QuenchReport.execute(model).result
    assert text in readable and json.loads(data)["optimize"]["goal"] == "fastest"
    with pytest.raises(QuenchError, match="goal: unknown value 'quick'"):
        optimize(model, "quick")


def test_other_quench_nodes_win_in_either_order():
    source = build()
    later = QuenchAttention.execute(compiled(quantize(optimize(source, "fastest"), "int5"), backend="none"), "sdpa")[0]
    earlier = optimize(
        QuenchAttention.execute(compiled(quantize(source, "int5"), backend="none"), "sdpa")[0], "fastest"
    )
    assert (chosen(later), chosen(earlier)) == ("later later later later off", "kept kept kept kept off")
    assert types(later) == types(earlier) == {"int5"}
    assert torch.equal(sample(later), sample(earlier))
    assert "weights: a later node set it" in report(later)["optimize"]["summary"]


@pytest.mark.parametrize("first", ["fastest", "smallest"])
def test_a_second_one_replaces_the_first(first):
    source = build()
    before = optimize(source, first)
    said, model = chosen(before), optimize(before, "closest")
    assert chosen(model) == "int8 off off kept off" and chosen(before) == said
    assert plan_of(model).compiler is None and not plan_of(model).features
    assert torch.equal(sample(model), sample(optimize(source, "closest")))


def test_a_quantized_file_keeps_its_codes_unless_the_goal_needs_fewer_bits(monkeypatch, tmp_path):
    name = write_files("flux", tmp_path).name
    use_folders(monkeypatch, tmp_path)
    int8, uint4 = load(name, weights_dtype="int8"), load(name, weights_dtype="uint4")
    assert optimize(int8).model is int8.model and optimize(uint4, "smallest").model is uint4.model
    smaller = optimize(int8, "smallest")
    assert types(smaller) == {"w4a8"} and "the two errors add up" in report(smaller)["optimize"]["summary"]

    expected, closest = sample(uint4), optimize(uint4, "closest")
    assert torch.equal(sample(closest), sample(load(name, weights_dtype="uint4", matmul="off")))
    assert not torch.equal(sample(closest), expected)
    assert torch.equal(sample(uint4), expected) and torch.equal(sample(optimize(closest)), expected)


def test_quench_quantize_wins_on_a_quantized_file_too(monkeypatch, tmp_path):
    name = write_files("flux", tmp_path).name
    use_folders(monkeypatch, tmp_path)
    asked = quantize(load(name, weights_dtype="int8"), "int8", matmul="int8")
    for goal in ("smallest", "closest"):
        model = optimize(asked, goal)
        assert chosen(model).startswith("kept kept") and torch.equal(sample(model), sample(asked))


def test_a_second_one_keeps_the_codes_where_it_cannot_start_over(monkeypatch, tmp_path):
    name = write_files("flux", tmp_path).name
    use_folders(monkeypatch, tmp_path)
    for smallest in (optimize(load(name, weights_dtype="int8"), "smallest"), optimize(build(), "smallest")):
        gc.collect()  # nothing holds the float MODEL
        model = optimize(smallest, "closest")
        assert model.model is smallest.model and chosen(model).startswith("kept off")
        assert "bits already" in report(model)["optimize"]["summary"]
        assert torch.equal(sample(optimize(model)), sample(smallest))
    closest = optimize(build(), "closest")
    gc.collect()
    assert torch.equal(sample(optimize(closest)), sample(optimize(build())))
    assert types(optimize(optimize(closest), "smallest")) == {"w4a8"}


def test_an_fp8_model(tmp_path):
    source = comfy.sd.load_diffusion_model(str(write_files("flux", tmp_path)), {"dtype": torch.float8_e4m3fn})
    assert optimize(source, "closest").model is source.model
    model = optimize(source)
    assert types(model) == {"int8"} and error(sample(model), sample(source)) < 0.02


def test_weights_of_another_pack_are_left_alone():
    class Theirs(torch.nn.Parameter):
        pass

    source = build()
    for layer in source.model.diffusion_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = Theirs(layer.weight.data, requires_grad=False)
    assert chosen(optimize(source, "fastest")) == "kept kept off auto off"


def test_a_refusal_names_this_node():
    source = build()
    block = source.model.diffusion_model.double_blocks[0]
    source.add_object_patch("diffusion_model.double_blocks.0", torch.nn.Sequential(block))
    with pytest.raises(QuenchError, match="Move that node after Quench Optimize"):
        optimize(source)


@pytest.mark.slow
def test_a_compiler_that_fails_costs_only_the_compiling(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    torch._dynamo.reset()
    source = build()
    model = optimize(source, "fastest")
    assert error(sample(model), sample(source)) < 0.02
    blocks = report(model)["blocks_eager"]
    assert len(blocks) == 6 and all("Python.h" in block["reason"] for block in blocks)


def on_a_card(monkeypatch, source, room):
    """Only the card's size is simulated."""
    source.load_device = CARD
    total = management.get_total_memory(CARD) - host.room_for(source) + room
    monkeypatch.setattr(management, "get_total_memory", lambda *_, **__: total)
    return source


def test_a_model_too_large_for_the_card(monkeypatch):
    sizes = host.describe(build()).sizes
    source = on_a_card(monkeypatch, build(), sizes["w6a8"])
    assert chosen(optimize(source)) == "w6a8 auto off kept off"
    source = on_a_card(monkeypatch, source, sizes["uint5"] - 1)
    model = optimize(source)
    assert chosen(model) == "uint5 auto off kept blocks"
    assert torch.equal(sample(model), sample(quantize(build(), "uint5")))
    offload = report(model)["offload"]
    assert 0 < len(offload["blocks_streamed"]) < 6
    assert offload["resident_bytes"] + offload["buffer_bytes"] < sizes["uint5"]


def test_only_an_offload_that_it_chose_gives_way(monkeypatch):
    source = on_a_card(monkeypatch, build(), host.describe(build()).sizes["uint5"] - 1)
    streamed = optimize(source)
    sample(streamed)
    dropped, asked = streamed.clone(), QuenchOffload.execute(streamed)[0]
    for model in (dropped, asked):
        host.drop_chosen_offload(model)
    assert "offload" in report(asked) and "offload" in report(streamed)
    for model in (dropped, optimize(streamed, "smallest")):
        sample(model)
        assert "offload" not in report(model) and model.loaded_size() == model.model_size()


def test_the_room_follows_reserve_vram_and_not_the_load(monkeypatch):
    source = on_a_card(monkeypatch, build(), 10**10)
    monkeypatch.setattr(management, "get_free_memory", lambda *_, **__: 0)
    assert host.room_for(source) == pytest.approx(10**10, abs=1)
    monkeypatch.setattr(management, "EXTRA_RESERVED_VRAM", management.EXTRA_RESERVED_VRAM + 10**9)
    assert host.room_for(source) == pytest.approx(9 * 10**9, abs=1)
