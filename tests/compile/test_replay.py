"""CUDA graphs. Without a GPU the capture is simulated: operators are recorded and replayed on the same memory."""

import pytest
import torch

from comfyui_quench import QuenchError, compile_blocks, quantize
from support import error
from support.graphs import BACKEND
from support.networks import Network
from support.replay import count_captures


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    captures = count_captures(monkeypatch, request.param == "simulated")
    with torch.no_grad():
        yield ("cpu" if request.param == "simulated" else "cuda"), captures


def history_of(model):
    return model.stages[0].forward.quench_runner.compiler.history


def test_captured_once_per_shape_and_again_when_weights_move(card):
    device, captures = card
    eager = quantize(Network().to(device))
    model = compile_blocks(eager, backend="none", cuda_graphs=True)
    history = history_of(model)

    def check(rows, times):
        inputs = [torch.randn(rows, 16, device=device) for _ in range(times)]
        results = [model(x) for x in inputs]  # all kept, so a result that a later replay overwrites is caught
        assert all(error(result, eager(x)) < 1e-5 for x, result in zip(inputs, results, strict=True))

    check(40, 4)
    check(50, 3)
    check(40, 1)
    assert len(captures) == 24 and set(history.ways.values()) == {"cuda graph"}
    for each in (eager, model):
        each.stages[3].norm.weight.data = each.stages[3].norm.weight * -2
    check(40, 1)
    assert "stay in one place" in history.blocks["stages.3"] and history.blocks["stages.4"] is None
    check(40, 2)
    assert len(captures) == 25


def test_a_block_with_a_hook_runs_eagerly_and_says_why(card):
    device, captures = card
    model, seen = compile_blocks(Network().to(device), backend="none", cuda_graphs=True), []
    model.stages[1].norm.register_forward_hook(lambda *_: seen.append(1))
    for _ in range(3):
        model(torch.randn(4, 16, device=device))
    assert (len(seen), len(captures)) == (3, 11)
    assert "a hook" in history_of(model).blocks["stages.1"]


def test_declined_up_front_with_the_remedy():
    with pytest.raises(QuenchError, match=r"cuda_graphs: CUDA graphs need an NVIDIA or AMD card.*turn cuda_graphs off"):
        compile_blocks(Network(), backend="none", cuda_graphs=True)
    with pytest.warns(UserWarning, match="cuda_graphs is not used: CUDA graphs need an NVIDIA or AMD card"):
        model = compile_blocks(Network(), backend=BACKEND, cuda_graphs=True)
    model(torch.randn(4, 16))
    assert set(history_of(model).ways.values()) == {"torch.compile"}


def test_torchs_own_graphs_take_priority():
    with pytest.warns(UserWarning, match="torch.compile takes priority"):
        compile_blocks(Network(), backend="cudagraphs", cuda_graphs=True)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_an_unknown_block_that_is_compiled_must_be_traced_whole(fullgraph, card):
    device, captures = card
    eager = Network().to(device)
    model = compile_blocks(eager, backend=BACKEND, fullgraph=fullgraph, cuda_graphs=True)
    for _ in range(4):
        x = torch.randn(4, 16, device=device)
        assert error(model(x), eager(x)) < 1e-5
    reasons = {None if fullgraph else "its code is not known to be free of side effects"}
    assert len(captures) == 12 * fullgraph and set(history_of(model).graphs.values()) == reasons


def test_a_block_whose_weights_keep_moving_is_given_up(card):
    device, captures = card
    eager = Network().to(device)
    model, x, kept = compile_blocks(eager, backend="none", cuda_graphs=True), torch.randn(4, 16, device=device), []
    for _ in range(6):
        kept.append(eager.stages[3].norm.weight * 1.5)
        for each in (eager, model):
            each.stages[3].norm.weight.data = kept[-1]
        assert all(error(model(x), eager(x)) < 1e-5 for _ in range(2))
    assert len(captures) == 11 + 3 and history_of(model).graphs["stages.3"] == "its weights keep moving"


def test_only_so_many_shapes_have_graphs(card):
    device, captures = card
    eager = Network().to(device)
    model = compile_blocks(eager, keys="stages.0", backend="none", cuda_graphs=True)
    for rows in range(1, 20):
        x = torch.randn(rows, 16, device=device)
        assert all(error(model(x), eager(x)) < 1e-5 for _ in range(3))
    assert len(captures) == 16 and history_of(model).graphs["stages.0"] == "16 other shapes have graphs"
