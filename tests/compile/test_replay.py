"""CUDA graphs. Without a GPU the capture is simulated: operators are recorded and replayed on the same memory."""

import pytest
import torch

from comfyui_quench import QuenchError, compile_blocks, quantize
from comfyui_quench.compile import toolchain
from support import error
from support.graphs import BACKEND
from support.networks import Network
from support.replay import count_captures


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    captures = count_captures(monkeypatch, request.param == "simulated")
    with torch.no_grad():
        yield ("cpu" if request.param == "simulated" else "cuda"), captures


def test_captured_once_per_shape_and_again_when_weights_move(card):
    device, captures = card
    eager = quantize(Network().to(device))
    model = compile_blocks(eager, backend="none", cuda_graphs=True)
    history = model.stages[0].forward.quench_runner.compiler.history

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
    assert "a hook" in model.stages[1].forward.quench_runner.compiler.history.blocks["stages.1"]


def test_declined_up_front_with_the_remedy(monkeypatch):
    with pytest.raises(QuenchError, match=r"cuda_graphs: CUDA graphs need an NVIDIA or AMD card.*turn cuda_graphs off"):
        compile_blocks(Network(), backend="none", cuda_graphs=True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")  # simulated
    assert "--disable-cuda-malloc" in toolchain.graph_refusal(torch.device("cuda", 0))


def test_torch_compile_takes_priority():
    with pytest.warns(UserWarning, match="torch.compile takes priority"):
        model = compile_blocks(Network(), backend=BACKEND, cuda_graphs=True)
    model(torch.randn(4, 16))
    assert set(model.stages[0].forward.quench_runner.compiler.history.ways.values()) == {"torch.compile"}
