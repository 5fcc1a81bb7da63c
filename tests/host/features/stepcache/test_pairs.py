"""Quench Step Cache with our other nodes and the host's, in either order."""

import itertools

import pytest
import torch

from support import error
from support.models import (
    build,
    compiled,
    flux_controlnet,
    make_lora,
    quantize,
    report,
    with_lora,
)
from support.stepcache import CAPPED, FixedControl, cached, last_run, reference, run, skipped, smooth

# isort: split
import folder_paths
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchAttention
from comfyui_quench.stepcache.coefficients import COEFFICIENTS
from support.graphs import BACKEND, graphs, start_counting
from support.offload import limit_memory, on_card
from support.server import node


@pytest.mark.parametrize("method", ["teacache", pytest.param("first_block", marks=pytest.mark.slow)])
def test_quantize_and_lora_in_any_order(method, monkeypatch):
    source, lora = smooth(), make_lora()
    nodes = [lambda m: quantize(m, "uint4", matmul="off"), lambda m: with_lora(m, lora)]
    polynomial = COEFFICIENTS["flux"][0] if method == "teacache" else None
    expected = reference(nodes[1](nodes[0](source)), "flux", polynomial=polynomial, steps=4)[0]
    for index, order in enumerate(itertools.permutations([*nodes, lambda m: cached(m, method=method)])):
        if index == 3:
            limit_memory(monkeypatch, 0)
        model = source
        for apply in order:
            model = apply(model)
        assert error(run(model, steps=4), expected) < 1e-4 and report(model)["steps_skipped"] == 2


@pytest.mark.parametrize(
    ("family", "method"), [("wan", "first_block"), pytest.param("flux", "teacache", marks=pytest.mark.slow)]
)
def test_skipping_compiles_nothing_new(family, method):
    start_counting()
    source = quantize(smooth(family), matmul="off")
    settings = dict(backend=BACKEND, fullgraph=True)
    run(compiled(source, **settings), steps=1, cfg=2.0)
    count, expected = len(graphs), run(cached(source, method=method), cfg=2.0)
    for model in (
        cached(compiled(source, **settings), method=method),
        compiled(cached(source, method=method), **settings),
    ):
        assert error(run(model, cfg=2.0), expected) < 1e-4
        assert skipped(model) == CAPPED and len(graphs) == count and not report(model)["blocks_eager"]


@pytest.mark.slow
def test_saved_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    source, settings = quantize(smooth("wan"), matmul="off"), dict(save_packages=True, strict_packages=True)
    expected, built = run(cached(source)), 0
    for model in (cached(compiled(source, **settings)), compiled(cached(source), **settings)):
        assert error(run(model), expected) < 1e-4 and skipped(model) == CAPPED
        assert report(model)["blocks_by_runner"] == {"package": 3}
        built += report(model)["packages_built"]
    assert built == 1


def test_attention():
    source = smooth()
    expected = run(cached(source))
    attend = lambda model: QuenchAttention.execute(model, backend="sdpa").result[0]  # noqa: E731
    for model in (cached(attend(source)), attend(cached(source))):
        assert error(run(model), expected) < 1e-4 and skipped(model) == CAPPED


def test_a_flux_controlnet():
    control = flux_controlnet(8)
    control.control_model.time_in.in_layer.weight.zero_()
    source, options = smooth(), {"positive": {"control": control}}
    model, expected = cached(source, max_skips=1), run(source, **options)
    assert error(run(model, **options), expected) < error(run(source), expected) / 10
    assert skipped(model) == [1, 3, 5]


def test_a_unet_keeps_the_control_residuals_that_it_consumes():
    source = build("sd15")
    control = FixedControl({"input": [], "middle": [], "output": [(1, 320, 4, 4)] * 2 + [(1, 320, 2, 2)] * 2})
    options = dict(positive={"control": control}, steps=4)
    model, expected = cached(source, method="first_block"), run(source, **options)
    assert error(run(model, **options), expected) < error(run(source, steps=4), expected) / 3
    assert skipped(model) == [1, 2]


def stock_compile(model):
    model = model.clone()
    set_torch_compile_wrapper(model, backend=BACKEND)
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda model: compiled(model, scope="model", backend=BACKEND), "set scope to blocks"),
        (stock_compile, "Use Quench Compile"),
        (lambda model: EasyCacheNode.execute(model, 0.2, 0.15, 0.95, False).result[0], "EasyCache.*Remove one"),
        (lambda model: LazyCacheNode.execute(model, 0.2, 0.15, 0.95, False).result[0], "LazyCache.*Remove one"),
    ],
)
def test_what_cannot_work_with_it_is_refused_by_name(other, message):
    source = build("wan")
    expected = run(source, steps=2)
    for model in (cached(other(source)), other(cached(source))):
        with pytest.raises(QuenchError, match=message):
            run(model)
    assert torch.equal(run(source, steps=2), expected)


def test_with_the_multi_gpu_node_the_report_says_that_each_gpu_decides_alone():
    """The second GPU is simulated. At this threshold both decide alike."""
    source, other = smooth(), on_card(smooth())
    expected = run(cached(source), cfg=2.0)
    other.is_multigpu_base_clone = True
    source.set_additional_models("multigpu", [other])
    model = cached(source, method="first_block")
    assert error(run(model, cfg=2.0), expected) < 1e-4
    assert last_run(model)["skipped"] and "each GPU decides alone" in last_run(model)["reason"]


def test_a_node_that_takes_over_the_forward_is_reported():
    source = build("wan")
    source.add_wrapper_with_key("diffusion_model", "test", lambda executor, x, *args, **kwargs: x * 0.5)
    model = cached(source)
    assert torch.equal(run(model), run(source)) and "never called its blocks" in last_run(model)["summary"]


@pytest.mark.slow
def test_through_the_server(server):
    expected, _ = server.sample(steps=6)
    latent, result = server.sample(node("QuenchStepCache", threshold=9.0), node("QuenchQuantize"), steps=6)
    assert result["steps_skipped"] == 3 and 0 < error(latent, expected) < 0.5
