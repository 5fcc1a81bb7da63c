"""Quench Parallel with Compile, Step Cache and Attention, on real workers."""

import pytest
import torch

from comfyui_quench import QuenchError, gather
from comfyui_quench.stepcache.schedule import Schedule
from support import error, models
from support.parallel import build, parallel, sample, weights
from support.stepcache import smooth
from support.workers import facts, unequal_prompts

# isort: split

from comfyui_quench.nodes import QuenchStepCache
from comfyui_quench.nodes.host.features.attention import set_attention

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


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


@pytest.mark.parametrize("mode", ["tp_size", "ulysses_size"])
def test_four_bit_activations(mode):
    """A code that rounds the other way moves the result, so the workers are compared with the float model."""
    source = build("flux")
    with gather(source.model.diffusion_model, memory_gb=0.05) as calibration:
        exact = sample(source)
    packed = models.quantize(source, algorithm="W4A4_SVD", matmul="int4", calibration=calibration)
    assert error(sample(model := parallel(packed, **{mode: 2})), exact) < 1.2 * error(sample(packed), exact)
    assert models.report(model)["kernels"]["int4_torch"]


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
        changes.extend(stream.norm() for stream in indicator)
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
