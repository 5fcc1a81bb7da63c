"""`compile_blocks` on a network that Quench has never seen."""

import copy
import inspect
import threading

import pytest
import torch

from comfyui_quench import QuenchError, compile_blocks, quantize
from comfyui_quench.compile.options import CompileOptions
from comfyui_quench.compile.rules import tracing_rules
from comfyui_quench.compile.toolchain import check_device
from support import error
from support.graphs import BACKEND, calls, graphs, start_counting
from support.networks import Network, Stage


@pytest.fixture(autouse=True)
def _fresh_compiler():
    start_counting()


def test_one_graph_serves_every_block_in_either_order():
    network, x = Network(), torch.randn(40, 16)
    expected = quantize(network)(x)
    first = compile_blocks(quantize(network), backend=BACKEND, fullgraph=True)
    second = quantize(compile_blocks(network, backend=BACKEND, fullgraph=True))
    for model in (first, second, copy.deepcopy(first), compile_blocks(first, backend=BACKEND, fullgraph=True)):
        assert torch.equal(model(x), expected)
    assert [calls(graph, "quench.linear") for graph in graphs] == [2]
    assert list(first.state_dict()) == list(quantize(network).state_dict())
    assert not any("forward" in vars(module) for module in network.modules())


def test_a_module_without_blocks_is_compiled_whole():
    stage, x = Stage(), torch.randn(4, 64)
    assert torch.equal(compile_blocks(stage, backend=BACKEND)(x), stage(x))
    assert len(graphs) == 1


def test_a_compiled_model_can_be_traced_again():
    model, x = compile_blocks(quantize(Network()), backend=BACKEND), torch.randn(40, 16)
    assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)) < 1e-6


def test_settings_reach_torch():
    seen = []

    def backend(module, inputs, **settings):
        seen.append((settings, any(isinstance(value, torch.SymInt) for value in inputs)))
        return module.forward

    compile_blocks(Network(), backend=backend, options='{"a": 1}', dynamic=True)(torch.randn(40, 16))
    assert seen == [({"options": {"a": 1}}, True)]


def test_options_are_merged_over_the_modes():
    settings = CompileOptions.parse(mode="max-autotune", options={"triton.cudagraphs": False, "epilogue_fusion": True})
    arguments = settings.torch_arguments()
    assert arguments["mode"] is None and not settings.replays
    assert {"max_autotune": True, "triton.cudagraphs": False, "epilogue_fusion": True}.items() <= arguments[
        "options"
    ].items()


def test_fullgraph_failures_name_the_block_and_the_remedy():
    network, x = Network(), torch.randn(4, 16)
    network.stages[3].norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert torch.equal(compile_blocks(network, backend=BACKEND)(x), network(x))
    start_counting()
    with pytest.raises(QuenchError, match=r"Could not compile stages\.3 \(Stage\)\. Turn fullgraph off"):
        compile_blocks(network, backend=BACKEND, fullgraph=True)(x)


def test_cuda_graph_modes_decline_under_the_async_allocator(monkeypatch):
    """The card and its allocator are simulated."""
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(QuenchError, match="--disable-cuda-malloc"):
        check_device(CompileOptions.parse(mode="reduce-overhead"), torch.device("cuda", 0))


def test_forward_keeps_its_signature():
    assert list(inspect.signature(compile_blocks(Stage(), backend=BACKEND).forward).parameters) == ["x", "gain"]


def test_a_wrapper_that_would_call_the_original_is_refused():
    decorated, in_place = Stage(), Stage()
    decorated.forward = torch.no_grad()(decorated.forward)
    in_place.compile(backend=BACKEND)
    for module in (decorated, in_place, torch.compile(Stage(), backend=BACKEND)):
        with pytest.raises(QuenchError, match="would go on calling the original"):
            quantize(module)


def test_threads_leave_the_compilers_settings_as_they_were():
    before, entered, leave = torch._dynamo.config.recompile_limit, threading.Event(), threading.Event()

    def other():
        with tracing_rules():
            entered.set()
            leave.wait()

    (thread := threading.Thread(target=other)).start()
    entered.wait()
    with tracing_rules():
        leave.set()
        thread.join()
        assert torch._dynamo.config.recompile_limit > before
    assert torch._dynamo.config.recompile_limit == before


def test_a_new_closure_for_each_call_is_neither_a_new_graph_nor_stale():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x, attend):
            return x + self.second(attend(self.first(x).sin()).cos())

    class Caching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Block() for _ in range(4))

        def forward(self, x, cache):
            for index, block in enumerate(self.blocks):
                x = block(x, lambda keys, name=f"block {index}": keys + cache.setdefault(name, keys))
            return x

    eager = Caching().requires_grad_(False)
    model, counts = compile_blocks(eager, backend=BACKEND), set()
    for _ in range(2):
        caches = {}, {}
        for x in torch.randn(3, 5, 8):
            assert error(model(x, caches[0]), eager(x, caches[1])) < 1e-6
            counts.add(len(graphs))
    assert counts == {2}
