"""Quench Optimize's search at Flux's widths on the null card. Errors are simulated, and times are the host's."""

import gc
import weakref

import pytest
import torch

from support.null_card import Card, device, models

# isort: split
from comfyui_quench.nodes import QuenchOptimize
from comfyui_quench.nodes.host.measuring.tuning import candidates, choose, identity, runner
from comfyui_quench.tuning import search

pytestmark = pytest.mark.slow


def measured(goal, depth):
    """The text, the sets of weights that were alive whenever one was made, and two runs for different prompts."""
    runner.prediction_error = lambda found, expected: 0.0 if found is expected else 0.001
    identity._digest, choose.calibrate = lambda patcher: "flux", lambda model, **_: (models.calibration(model), "")
    search.Search._affords = lambda *_: True  # a step here takes no card's time
    search._HOPELESS = search._LOSING = 100.0
    trees, alive, make = weakref.WeakSet(), [], candidates.Candidates._quantized

    def counted(*arguments):
        alive.append((len(trees), device.paged_bytes() if trees else 0))
        trees.add((model := make(*arguments)).model)
        return model

    candidates.Candidates._quantized = counted
    source, runs = models.load("flux", depth), []
    for tokens in (512, 300):
        prompt = [[torch.zeros(1, tokens, 4096), {"pooled_output": torch.zeros(1, 768)}]]
        given = {"conditioning": prompt, "latent": {"samples": torch.zeros(1, 16, 128, 128)}}
        runs.append(models.observe(QuenchOptimize.execute(source, goal=goal, **given).result[0], tokens=tokens))
        gc.collect()
    return alive, runs


def tried(run):
    trials = run.report["optimize"]["trials"]
    assert not [row for row in trials if row["reason"]] and all(row["ms"] for row in trials)
    return {name: {row["settings"][name] for row in trials} for name in trials[0]["settings"]}


def test_every_kind_of_candidate_runs_and_another_prompt_costs_nothing(tmp_path):
    alive, (first, second) = Card(sm=89, env={"QUENCH_CACHE_DIR": tmp_path}).run(measured, "fastest", 2)
    found = tried(first)
    assert found["weights"] == {"kept", "int8", "float8_e4m3fn", "W4A4_SVD"} and found["attention"] == {"kept", "auto"}
    assert "blocks" in found["compile"] and set(alive) == {(0, 0)} and len(alive) <= 4
    assert first.report["optimize"]["measured"] and not second.report["optimize"]["measured"]
    assert second.report["graphs_compiled"] == first.report["graphs_compiled"] and second.steady.waits == 0


def test_on_a_card_that_holds_one_candidate_streaming_meets_fewer_bits(tmp_path):
    alive, (first, _) = Card(gb=4, env={"QUENCH_CACHE_DIR": tmp_path}).run(measured, "balanced", 5)
    found = tried(first)
    assert {"int8", "w6a8", "w4a8"} <= found["weights"] and found["offload"] == {"blocks", "off"}
    assert set(alive) == {(0, 0)}
