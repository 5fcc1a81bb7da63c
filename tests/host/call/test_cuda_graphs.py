"""CUDA graphs with our other nodes. The card and the capture are simulated."""

import pytest
import torch

from support import error
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora
from support.stepcache import CAPPED, cached, run, skipped, smooth

# isort: split
import comfy.model_management as management

from comfyui_quench.nodes import QuenchAttention, QuenchOffload
from support.cpu import compiler
from support.graphs import BACKEND, start_counting
from support.offload import on_card
from support.replay import count_captures


@pytest.fixture
def captures(monkeypatch):
    return count_captures(monkeypatch)


def graphed(model, cuda_graphs=True):
    return compiled(model, backend="none", cuda_graphs=cuda_graphs)


@pytest.mark.parametrize("weights_dtype", [None, "int8"])
def test_streamed_blocks_are_captured_once_in_a_run(weights_dtype, captures, monkeypatch):
    model, lora = on_card(build()), make_lora()
    model = quantize(model, weights_dtype) if weights_dtype else model
    buffers, copy = {}, management.cast_to_gathered

    def keeping(tensors, buffer, *args):  # so that no later buffer gets this address by luck
        buffers[buffer.data_ptr()] = buffer
        copy(tensors, buffer, *args)

    monkeypatch.setattr(management, "cast_to_gathered", keeping)
    streamed = QuenchOffload.execute(graphed(model), resident_blocks=1).result[0]
    for runs, patch in enumerate((lambda each: each, lambda each: with_lora(each, lora)), 1):
        expected = sample(patch(graphed(model, False)), steps=4)
        captures.clear()
        assert torch.equal(sample(patch(streamed), steps=4), expected)
        assert report(streamed)["blocks_by_runner"] == {"cuda graph": 6}
        assert len(captures) <= 6 and len(buffers) == 2 * runs


def test_compiled_blocks_follow_loras_and_sizes(captures):
    start_counting()
    eager, lora = quantize(build("wan"), "uint4"), make_lora("wan")
    model = compiled(eager, backend=BACKEND, cuda_graphs=True)
    for runs, (strength, size) in enumerate(((1.0, 16), (0.3, 16), (0.3, 24)), 1):
        expected = sample(with_lora(eager, lora, strength), steps=4, size=size)
        assert error(sample(with_lora(model, lora, strength), steps=4, size=size), expected) < 1e-5
        result = report(model)
        assert not result["cuda_graphs"]["without"] and result["blocks_by_runner"] == {"torch.compile": 3}
        assert len(captures) == 3 * runs


@pytest.mark.parametrize("method", ["teacache", "first_block"])
def test_with_the_step_cache(method, captures):
    source = smooth()
    model = cached(graphed(source), method=method)
    assert torch.equal(run(model, cfg=2.0), run(cached(graphed(source, False), method=method), cfg=2.0))
    assert skipped(model) == CAPPED and len(captures) == 6


def test_each_attention_backend_has_its_own_graphs(captures):
    compiler()
    source, results = build("wan"), []
    shared = graphed(source)
    for backend in ("quench", "sdpa"):
        eager, model = (QuenchAttention.execute(each, backend).result[0] for each in (source, shared))
        results.append(sample(model, steps=4))
        assert torch.equal(results[-1], sample(eager, steps=4))
        assert report(model)["blocks_by_runner"] == {"cuda graph": 3} and not report(model)["attention"]["bypassed"]
    assert len(captures) == 6 and not torch.equal(*results)
