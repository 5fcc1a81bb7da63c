"""Every node that changes the plan, together, in any order. The card that blocks are streamed to is simulated."""

import itertools
import random

import pytest

from support import error
from support.models import (
    build,
    compiled,
    flux_controlnet,
    make_lora,
    quantize,
    report,
    sample,
    with_lora,
)

# isort: split
import folder_paths

from comfyui_quench.nodes import QuenchAttention, QuenchOffload, QuenchStepCache
from support.graphs import BACKEND, graphs, start_counting
from support.offload import on_card

STEPS = 9
NODES = {
    "quantize": lambda model: quantize(model, "uint4", fit="fast"),
    "compile": lambda model: compiled(model, backend=BACKEND, fullgraph=True),
    "lora": lambda model: with_lora(model, make_lora()),
    "attention": lambda model: QuenchAttention.execute(model, backend="quench").result[0],
    "cache": lambda model: QuenchStepCache.execute(model, method="first_block", threshold=1e6).result[0],
    "offload": lambda model: QuenchOffload.execute(model, resident_blocks=2).result[0],
}


@pytest.fixture
def control():
    return {"control": flux_controlnet()}


def chain(names, nodes=NODES):
    model = on_card(build())
    for name in names:
        model = nodes[name](model)
    return model


def orders(count):
    """Forwards and backwards, which has each pair both ways round, then shuffled ones."""
    shuffled = random.Random(0).sample(list(itertools.permutations(NODES)), count - 2)
    return [tuple(NODES), tuple(reversed(NODES)), *shuffled]


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_the_order_of_nodes_changes_nothing(count, control):
    changing = [name for name in NODES if name not in ("compile", "offload")]
    expected = sample(chain(changing), steps=STEPS, positive=control)
    assert error(sample(chain(changing), steps=STEPS), expected) > 0.05
    assert error(sample(chain(set(changing) - {"lora"}), steps=STEPS, positive=control), expected) > 0.05
    start_counting()
    for order in orders(count):
        model = chain(order)
        assert error(sample(model, steps=STEPS, positive=control), expected) < 1e-5, order
        found = report(model)
        assert found["steps_skipped"] and found["offload"]["blocks_streamed"] and found["attention"]["kernels"]
        assert (found["blocks_compiled"], found["blocks_eager"]) == (6, [])
    assert len(graphs) == 3  # double blocks, the first single block with its float modulation, and the others


@pytest.mark.slow
def test_all_of_them_run_from_saved_packages(control, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    nodes = NODES | {
        "quantize": lambda model: quantize(model, "uint4", fit="fast", matmul="off", overrides="modulation: uint4"),
        "compile": lambda model: compiled(model, save_packages=True, strict_packages=True),
    }
    expected = sample(chain(["quantize", "lora", "attention", "cache"], nodes), steps=STEPS, positive=control)
    for order, built in zip(orders(2), (2, 0), strict=True):
        model = chain(order, nodes)
        assert error(sample(model, steps=STEPS, positive=control), expected) < 1e-3
        found = report(model)
        assert (found["blocks_by_runner"], found["packages_built"]) == ({"package": 6}, built)
        assert found["steps_skipped"] and found["offload"]["blocks_streamed"]
