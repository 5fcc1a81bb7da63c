"""Attention that cannot be traced costs no compiled block. SageAttention's kernel is simulated by torch's attention."""

import pytest
import torch

from support import error
from support.models import build, quantize, report, sample

# isort: split
import comfy.ldm.flux.math
import comfy.ldm.modules.attention as host

from comfyui_quench.compile.options import CompileOptions
from comfyui_quench.kernels.attention.ops import AttentionWatch, watching
from comfyui_quench.nodes.host.call.overrides import OVERRIDE, default_override, launches_on_our_stream
from comfyui_quench.nodes.host.features.attention import HostKernel, Override
from comfyui_quench.nodes.host.features.compile import compile_model
from support.graphs import BACKEND, calls, graphs, start_counting


def as_optimize_does(model):
    return compile_model(model, CompileOptions.parse(backend=BACKEND), optional=True)


@pytest.fixture
def sage(monkeypatch):
    """As after --use-sage-attention. Gives a list that grows with each call of the kernel."""
    start_counting()
    ran = []

    @torch.compiler.disable
    def sageattn(q, k, v, tensor_layout, sm_scale, **_):
        ran.append(tensor_layout)
        turned = (lambda x: x.transpose(1, 2)) if tensor_layout == "NHD" else (lambda x: x)
        return turned(torch.nn.functional.scaled_dot_product_attention(*map(turned, (2 * q, k, v)), scale=sm_scale))

    monkeypatch.setattr(host, "sageattn", sageattn, raising=False)
    for module in (host, comfy.ldm.flux.math):
        monkeypatch.setattr(module, "optimized_attention", host.attention_sage)
    return ran


@pytest.mark.parametrize("family", ["flux", pytest.param("sd15", marks=pytest.mark.slow)])
def test_sage_attention_runs_inside_one_graph(family, sage):
    eager = quantize(build(family), matmul="off")
    expected, count = sample(eager), len(sage)
    model = as_optimize_does(eager)
    assert error(sample(model), expected) < 1e-5 and len(sage) == 2 * count > 0
    assert not report(model)["blocks_eager"] and all(calls(graph, "quench.host_attention") for graph in graphs)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_the_compiler_knows_the_shape_of_its_result(skip_reshape, skip_output_reshape, sage):
    q, k = (torch.randn((2, 4, tokens, 8) if skip_reshape else (2, tokens, 32)) for tokens in (5, 7))
    arguments = ("attention_sage", q, k, k, 4, None, None, skip_reshape, skip_output_reshape, 0.3, False, True)
    torch.library.opcheck(torch.ops.quench.host_attention, arguments, test_utils=("test_schema", "test_faketensor"))
    expected = host.attention_sage(*arguments[1:9], scale=0.3)
    assert torch.equal(torch.ops.quench.host_attention(*arguments), expected)


def test_sage_attention_is_never_captured(sage):
    assert not launches_on_our_stream(None) and not launches_on_our_stream(default_override(torch.device("cuda")))
    for kernel, safe in (("sdpa", True), (HostKernel(host.attention_sage).name, False)):
        with watching(torch.device("cpu"), AttentionWatch({(kernel, None): None})):
            assert launches_on_our_stream(Override("auto")) == safe


def test_another_nodes_override_runs_between_two_graphs(sage):
    eager, seen = build(), []

    def override(function, *args, **kwargs):
        seen.append(kwargs["transformer_options"]["block_index"])
        return host.attention_sage(*args, **kwargs)

    eager.model_options["transformer_options"][OVERRIDE] = override
    expected, order = sample(eager), seen[:]
    model = as_optimize_does(eager)
    assert error(sample(model), expected) < 1e-5 and seen == 2 * order
    result = report(model)
    assert result["blocks_by_runner"] == {"torch.compile": 6} and not result["notes"]
    assert not [entry for entry in result["recompiles"] if "block_index" in entry["guard"]]
    assert sum(calls(graph, "<built-in function linear") for graph in graphs) >= 13  # of both kinds of block
