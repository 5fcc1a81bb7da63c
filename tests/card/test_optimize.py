"""Quench Optimize on full-size models through the stock sampler, on a 24 GB null card with ComfyUI's defaults."""

import functools
from typing import NamedTuple

import pytest

from support.null_card import device, models, on_null_card

# isort: split
import comfy.model_management as management

from comfyui_quench.goals import GOALS


class Counts(NamedTuple):
    blocks: int
    matmuls: int  # quantized linear layers that see many rows
    fused: int  # of these, the least that get their input quantized by the step before
    attentions: int
    waits: int = 0  # for the device, in the model's own forward


FAMILIES = {
    "sdxl": Counts(70, 722, 420, 140),
    "flux": Counts(57, 228, 190, 57),
    "zimage": Counts(34, 170, 136, 34),
    "wan": Counts(40, 400, 240, 80, waits=1),
}
CASES = (*GOALS, "lora", "after a cancel")
every_family = pytest.mark.parametrize("family", [pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES])


def int8_layers(run):
    return sum(count for kernel, count in run.report["kernels"].items() if kernel.startswith("int8_triton"))


def cancel(model):
    """Inside the second step."""
    with pytest.raises(management.InterruptProcessingException):
        models.run_sampler(model, 4, lambda: management.interrupt_current_processing(True))


@functools.cache
@on_null_card()
def runs(family):
    source = models.load(family)
    found = {"stock": models.observe(source)}
    found["balanced"] = models.observe(model := models.optimized(source))
    found["lora"] = models.observe(models.with_lora(model))
    cancel(model)
    found["after a cancel"] = models.observe(model)
    found |= {goal: models.observe(models.optimized(source, goal)) for goal in GOALS if goal not in found}
    found["stock again"] = models.observe(source)
    return found


@on_null_card()
def test_one_wan_block():
    source = models.load("wan", depth=1)
    stock, run = models.observe(source), models.observe(models.optimized(source))
    assert run.report["blocks_compiled"] == 1 and int8_layers(run) == 10
    assert run.steady.count("fused_quantize") > 0 and run.steady.count("matmul_kernel") > 0
    assert run.steady.count("cublas") == stock.steady.count("cublas") - 10
    assert run.steady.waits == stock.steady.waits and run.paged_bytes < stock.paged_bytes
    assert device.paged_bytes() == 0


@every_family
@pytest.mark.parametrize("case", CASES)
def test_every_block_is_compiled_once_and_steps_are_alike(family, case):
    run = runs(family)[case]
    assert run.report["blocks_compiled"] == FAMILIES[family].blocks
    assert run.report["blocks_eager"] == run.report["recompiles"] == []
    assert run.steady.kernels == run.steps[-2].kernels


@every_family
@pytest.mark.parametrize("case", CASES)
def test_every_block_is_captured_once_and_replayed(family, case):
    """The null card is always idle, so Python sets the pace."""
    run, stock = runs(family)[case], runs(family)["stock"]
    if family == "wan" and case != "smallest":  # beside 14 GB of weights, a video leaves no room for graphs
        ((reason, blocks),) = run.report["cuda_graphs"]["without"].items()
        assert "free that they may need" in reason and blocks == 40 and not any(step.captures for step in run.steps)
        return
    assert sum(step.captures for step in run.steps) == run.steady.graph_launches == FAMILIES[family].blocks
    assert run.steady.captures == 0
    assert run.steady.launches.total() + run.steady.graph_launches < 0.4 * stock.steady.launches.total()


@every_family
@pytest.mark.parametrize("case", CASES)
def test_a_steady_step_neither_waits_nor_sends_weights(family, case):
    steady = runs(family)[case].steady
    assert runs(family)["stock"].steady.waits == FAMILIES[family].waits
    assert {step.waits for step in runs(family)[case].steps[1:]} == {FAMILIES[family].waits}
    assert steady.uploaded_bytes < 16e6  # the prompt


@every_family
@pytest.mark.parametrize("case", CASES)
def test_memory(family, case):
    run, stock = runs(family)[case], runs(family)["stock"]
    assert run.report["bytes"] < (0.3 if case == "smallest" else 0.55) * stock.report["bytes"]
    assert run.paged_bytes == pytest.approx(run.report["bytes"], rel=0.03, abs=64 << 20)
    peak = max(step.peak_bytes for step in run.steps)  # only a capture shows a graph's scratch
    assert peak < 1.7 * stock.steady.peak_bytes  # graphs keep copies of a block's inputs and outputs
    assert peak + run.paged_bytes < 0.85 * (stock.steady.peak_bytes + stock.paged_bytes)


@every_family
@pytest.mark.parametrize("goal", GOALS)
def test_the_kernels_that_ran(family, goal):
    run, counts = runs(family)[goal], FAMILIES[family]
    steady, floats = run.steady, runs(family)["stock"].steady.count("cublas")
    if goal == "closest":
        assert int8_layers(run) == steady.count("matmul_kernel|quantize_kernel") == 0
    else:
        assert int8_layers(run) == counts.matmuls and steady.count("cublas") <= floats - counts.matmuls
        assert counts.matmuls / 2 < steady.count("matmul_kernel") <= counts.matmuls  # some launches serve several
        assert sum(run.report["fused_kernels"].values()) >= counts.fused
        assert steady.count("^fused_quantize_kernel") >= 3 * counts.blocks
    rounded = steady.count("^attention_kernel")
    assert rounded + steady.count("flash_fwd|cudnn_sdpa") == counts.attentions
    assert rounded >= counts.attentions / 2 if goal == "fastest" else rounded == 0


@every_family
def test_a_lora_compiles_nothing_and_adds_one_small_matmul_a_layer(family):
    plain, lora = runs(family)["balanced"], runs(family)["lora"]
    assert lora.report["graphs_compiled"] == plain.report["graphs_compiled"]
    adapted = sum("lora" in layer for layer in lora.report["layers"])
    assert adapted >= FAMILIES[family].matmuls and int8_layers(lora) == int8_layers(plain)
    assert lora.steady.count("cublas") - plain.steady.count("cublas") == adapted


@every_family
def test_a_cancel_leaves_no_trace(family):
    before, after = runs(family)["balanced"], runs(family)["after a cancel"]
    assert after.steady.kernels == before.steady.kernels and after.paged_bytes == before.paged_bytes
    assert after.report["graphs_compiled"] == before.report["graphs_compiled"]


@every_family
def test_the_input_model_runs_as_before(family):
    before, after = runs(family)["stock"].steady, runs(family)["stock again"].steady
    assert after.launches == before.launches and after.graph_launches == 0
    assert after.peak_bytes < before.peak_bytes + (32 << 20)  # cuBLAS keeps a workspace for each stream
