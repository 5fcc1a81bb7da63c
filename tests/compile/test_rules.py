"""The settings and the arguments that the compiler sees."""

import itertools
import sys

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import check_cacheable
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfyui_quench import compile_blocks
from comfyui_quench.compile import rules
from comfyui_quench.compile.arguments import as_argument
from support.graphs import BACKEND, graphs, start_counting


@pytest.fixture(autouse=True)
def _fresh_compiler():
    start_counting()


def test_a_graph_that_orders_attention_kernels_can_be_cached():
    class Attend(torch.nn.Module):
        def forward(self, q):
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):  # as ComfyUI on a GPU
                return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    def backend(module, inputs):
        check_cacheable(module)
        graphs.append(module)
        return module.forward

    compile_blocks(Attend(), backend=backend, fullgraph=True)(torch.zeros(1, 1, 8, 8))
    assert "_sdpa_kernel" in graphs[0].code
    assert not torch._inductor.config.unsafe_marked_cacheable_functions


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_plane_never_has_a_variable_offset(mode):
    total = torch.compile(lambda scales: scales.sum(), backend=BACKEND)
    with mode():
        for rows in (64, 128, 256):  # scales that lie behind their codes, in layers of three widths
            buffer = torch.zeros(rows * rows + 4 * rows, dtype=torch.uint8)
            plane = as_argument(buffer[rows * rows :].view(torch.float32))
            buffer[rows * rows :].view(torch.float32).fill_(2)
            del buffer
            assert total(plane) == 2 * rows
    examples = [node.meta["example_value"] for graph in graphs for node in graph.graph.find_nodes(op="placeholder")]
    assert [repr(example.storage_offset()) for example in examples if torch.is_tensor(example)] == ["0", "0"]


@pytest.mark.parametrize(("platform", "names"), [("win32", False), ("linux", "original_aten")])
def test_kernels_have_short_names_on_windows(platform, names, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)  # simulated
    monkeypatch.setattr(rules, "_rules", rules._rules.__wrapped__)
    with rules.tracing_rules():
        assert torch._inductor.config.triton.descriptive_names == names


def test_state_that_is_kept_under_a_formatted_position_is_found_again():
    class Remembers(torch.nn.Module):
        def forward(self, x, position, kept):
            key = "block_{}".format(position["index"])
            if key not in kept:
                kept[key] = x
            return x + kept[key]

    fast, kept = compile_blocks(Remembers(), backend=BACKEND, fullgraph=True), {}
    for step, index in itertools.product((1.0, 10.0), range(4)):
        assert fast(torch.full((2,), step + index), {"index": index}, kept)[0] == step + 1 + 2 * index
